"""The form of a joined batch: its entries, with their dtypes, sizes and masks, worked out from samples."""

import functools
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rollstore.schema.errors import InputError
from rollstore.train.padding import Joining, Pad, joining_of, mask_name, masks_of

_NAMES = ["bool", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))]
NUMPY_DTYPES = {getattr(torch, name): np.dtype(name) for name in (*_NAMES, "float16", "float32", "float64")}


class Mask(NamedTuple):
    """rank: how many dimensions it has. is_inverse: it is true for padding, as LeRobot's `<key>_is_pad` is."""

    name: str
    rank: int
    is_inverse: bool = False


class Entry(NamedTuple):
    """dtype: None for a list. shape: of a row, or for a list of its mask's.

    sources: the numbers of the samples that have it, with its mask in each.
    """

    name: str
    dtype: torch.dtype | None
    device: torch.device
    shape: tuple[int, ...]
    pad: Pad
    cut: str | None = None
    masks: tuple[Mask, ...] = ()
    sources: Mapping[int, Mask | None] = {}


class Form(NamedTuple):
    entries: list[Entry]
    joining: Joining
    is_evident: bool


def form_of(samples: Sequence[Mapping[str, Any]], is_mixture: bool = False) -> Form:
    """Only a mixture may differ in any dimension, and in the dtypes of whatever is not a float."""
    # One batch's `action_mask` may be a padding mask and another's a stored field, so masks are set apart first.
    masks = [_with_ranks(sample, masks_of(sample), False) for sample in samples]
    inverses = [_with_ranks(sample, joining_of(sample).inverses, True) for sample in samples]
    values = [
        _without(sample, {mask.name for mask in (*own.values(), *inverse.values())})
        for sample, own, inverse in zip(samples, masks, inverses, strict=True)
    ]
    masks = [inverse | own for own, inverse in zip(masks, inverses, strict=True)]
    names = dict.fromkeys(name for each in values for name in each)
    joinings = list({id(each): each for each in map(joining_of, samples)}.values())
    pads = {name: pad for each in reversed(joinings) for name, pad in each.pads.items()}
    known_cuts = {name: cut for each in reversed(joinings) for name, cut in each.cuts.items()}
    layouts = {name: is_last for each in reversed(joinings) for name, is_last in each.channels_last.items()}
    ragged = set[str]().union(*(each.ragged for each in joinings))
    entries, cuts = [], {name: cut for name, cut in known_cuts.items() if name in names}
    for name in _without(names, set(cuts.values())):
        cut, pad, own = cuts.get(name), pads.get(name, Pad()), tuple(each.get(name) for each in masks)
        parts = [each[name] for each in values if name in each]
        covered = [sample[mask.name].shape for sample, mask in zip(samples, own, strict=True) if mask]
        rank = max(map(len, covered), default=1)
        dtype, device, uneven = None, torch.device("cpu"), 0
        if all(isinstance(part, torch.Tensor) for part in parts):
            dtype, device = _dtype(name, parts, is_mixture, max(rank, 2)), parts[0].device
            sizes = [set(each) for each in zip(*{part.shape[1:] for part in parts}, strict=True)]
            uneven = max((dim + 1 for dim, each in enumerate(sizes, 1) if len(each) > 1), default=0)
        else:
            sizes = [set(each) for each in zip(*(each[1:] for each in covered if len(each) == rank), strict=True)]
        # A batch without an entry's cut has no rows of it to mask.
        is_lacking = any(name not in each and (cut is None or cut in each) for each in values)
        inverse = max((each[name] for each in inverses if name in each), default=None)
        made = [inverse] if inverse else []
        if is_lacking or uneven > (inverse.rank if inverse else 0) or any(each and not each.is_inverse for each in own):
            made.append(Mask(mask_name(name, names), max(rank, uneven)))
        for mask in made:
            if mask.name in names:
                raise InputError(
                    f"{mask.name!r} clashes with the mask of {name!r}; give it another name with fields={{...}}"
                )
            cuts |= {mask.name: cut} if cut else {}
        if is_mixture and uneven and uneven > parts[0].ndim - 3:
            ragged.add(name)
        pad = Pad(pad.value) if cut else pad  # Packed, its second dimension is not that of the steps.
        sources = {at: own[at] for at, each in enumerate(values) if name in each}
        entries.append(Entry(name, dtype, device, tuple(map(max, sizes)), pad, cut, tuple(made), sources))
    inverted = {name: mask.name for each in inverses for name, mask in each.items()}
    joining = Joining(frozenset(entry.name for entry in entries), pads, cuts, layouts, frozenset(ragged), inverted)
    return Form(entries, joining, joining.is_evident)


def _without(entries: Mapping[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: each for name, each in entries.items() if name not in names}


def _with_ranks(sample: Mapping[str, Any], masks: Mapping[str, str], is_inverse: bool) -> dict[str, Mask]:
    return {name: Mask(mask, sample[mask].ndim, is_inverse) for name, mask in masks.items() if mask in sample}


def _dtype(name: str, parts: Sequence[torch.Tensor], is_mixture: bool, rank: int) -> torch.dtype:
    """One that holds every value of each part exactly. Outside a mixture, only `rank` dimensions may differ."""
    dtypes = {part.dtype for part in parts}
    dtype: torch.dtype | None = None
    if len(dtypes) == 1 or all(each.is_floating_point or each.is_complex for each in dtypes):
        dtype = functools.reduce(torch.promote_types, dtypes)
    elif is_mixture and not any(each.is_complex for each in dtypes):
        given = [NUMPY_DTYPES.get(each, np.dtype("float32")) for each in dtypes]
        wider = np.result_type(*given)
        if wider.kind != "f" or not any(each.kind in "iu" and each.itemsize == 8 for each in given):
            dtype = getattr(torch, wider.name)
    if dtype is None or len({(part.ndim, () if is_mixture else part.shape[rank:]) for part in parts}) > 1:
        advice = ". Make them alike with transform=, or keep them apart with fields={...}" if is_mixture else ""
        raise InputError(f"cannot put {name!r} in one batch: it comes as {kinds_of(parts)}{advice}")
    return dtype


def kinds_of(parts: Sequence[torch.Tensor]) -> str:
    return " and as ".join(sorted({f"{part.dtype} {tuple(part.shape[1:])}" for part in parts}))
