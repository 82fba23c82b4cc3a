"""Whether a position in a window means the same time in each part of a mixture."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rollstore.schema.errors import InputError
from rollstore.schema.names import lerobot_name
from rollstore.train.dataset import DatasetCore
from rollstore.train.transitions import TransitionReader
from rollstore.train.windows import WindowReader

Batches = Sequence[Mapping[str, Any]]


def check_offsets(cores: Sequence[DatasetCore], read: Batches, finished: Batches) -> None:
    """A shorter window is padded at its end, so it must be how the longer begins. The batches are each part's."""
    windows = [_windows(*each) for each in zip(cores, read, finished, strict=True)]
    for (first, ours), (second, theirs) in itertools.permutations(enumerate(windows), 2):
        for name, short in ours.items():
            if len(long := theirs.get(name, short)) <= len(short):
                continue
            times = [short, long[: len(short)]]
            if short.dtype.kind != long.dtype.kind:
                times = [_in_seconds(times[0], cores[first]), _in_seconds(times[1], cores[second])]
            if not np.allclose(times[0], times[1]):
                raise InputError(
                    f"{name!r} is at the offsets {short.tolist()} in dataset {first} and {long.tolist()} in dataset "
                    f"{second}, which padding at the end would not align. Give them as many offsets or the same "
                    "frame_stack, or keep them apart with fields={...}"
                )


def warn_of_rates(cores: Sequence[DatasetCore]) -> None:
    stepping = [
        (number, rates, {name for name, each in core.reader.asked.items() if each.dtype.kind == "i" and each.any()})
        for number, core in enumerate(cores)
        if isinstance(core.reader, WindowReader) and (rates := _rates(core))
    ]
    for (first, ours, names), (second, theirs, others) in itertools.combinations(stepping, 2):
        if ours != theirs and names & others:
            rates_text = [", ".join(f"{rate:g}" for rate in each) for each in (ours, theirs)]
            warnings.warn(
                f"the offsets of {min(names & others)!r} count steps, but dataset {first} is at {rates_text[0]} fps "
                f"and dataset {second} at {rates_text[1]}. For the same times in both, give them with unit='seconds'",
                stacklevel=3,
            )
            return


def _windows(core: DatasetCore, read: Mapping[str, Any], finished: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The offsets of the entries whose name and dimension of time have outlasted the transform."""
    found = {}
    for name, offsets in core.reader.asked.items() if isinstance(core.reader, WindowReader | TransitionReader) else ():
        for later in {name, lerobot_name(name, False), lerobot_name(name, True)} & finished.keys():
            before, after = read[name], finished[later]
            are_tensors = isinstance(before, torch.Tensor) and isinstance(after, torch.Tensor)
            if not are_tensors or (after.ndim >= before.ndim and after.shape[1:2] == (len(offsets),)):
                found[later] = offsets
    return found


def _rates(core: DatasetCore) -> list[float]:
    rates = core.selection.rates
    return list(np.unique(rates[rates > 0]))


def _in_seconds(offsets: np.ndarray, core: DatasetCore) -> np.ndarray:
    if offsets.dtype.kind == "f":
        return offsets
    rates = _rates(core)
    return np.where(offsets == 0, 0, offsets / (rates[0] if len(rates) == 1 else np.nan))
