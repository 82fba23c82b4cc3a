"""A buffer's arguments: which go together, and what they ask to be read."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rollstore.replay.across import StepReader
from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.field import Field
from rollstore.schema.values import as_array
from rollstore.train.goals.options import Goals, sources_of
from rollstore.train.reader import Reader
from rollstore.train.transitions import TransitionReader
from rollstore.train.windows import Offsets, WindowReader


def reader_for(
    transition: tuple[int, float, int],
    offsets: Offsets | None,
    pad: bool,
    across_episodes: bool,
    timing: tuple[str, str, float | None],
    goals: Goals | None,
) -> Reader:
    """transition: `n_step`, `gamma` and `frame_stack`. timing: `unit`, `match` and `tolerance`."""
    (n_step, gamma, frame_stack), is_by_time = transition, timing != ("steps", "nearest", None)
    for name, value in (("pad", pad), ("across_episodes", across_episodes)):
        if not isinstance(value, bool | np.bool_):
            raise InputError(f"{name} is True or False, got {value!r}")
    if offsets is None:
        if is_by_time:
            raise InputError("unit, match and tolerance are for windows, so they need offsets")
        if across_episodes or not pad:
            raise InputError("pad and across_episodes are for windows, so they need offsets")
        return TransitionReader(*transition)
    if (n_step, frame_stack) != (1, 1):
        raise InputError("offsets give windows, which have no n_step or frame_stack")
    if goals is not None:
        raise InputError("goals are for transitions, so they cannot go with offsets")
    if not across_episodes:
        return WindowReader(offsets, pad, *timing)
    if is_by_time or isinstance(offsets, Mapping):
        raise InputError("across_episodes takes one list of offsets, in steps, and no unit, match or tolerance")
    return StepReader(gamma, offsets)


def declared_and_read(fields: Iterable[str] | None) -> tuple[dict[str, Field] | None, dict[str, str] | None]:
    """`fields=` as declarations for the writer, and as the stored names to read by their name in the batch."""
    if not isinstance(fields, Mapping):
        return None, None if fields is None else names.renames(fields)
    declared = {name: field for name, field in fields.items() if not isinstance(field, str)}
    return declared, None if len(declared) == len(fields) else names.renames(fields)


def read_and_wanted(
    read: dict[str, str] | None, offsets: Offsets | None, goals: Goals | None
) -> tuple[dict[str, str] | None, list[str] | None]:
    """`read`, which a dict of offsets makes exact, and the stored names that the pool needs. None is the usual ones."""
    wanted = None if read is None else list(read.values())
    if isinstance(offsets, Mapping):
        read = read or {}
        wanted = [*names.listed(name for name in offsets if name not in read), *read.values()]
    if wanted and "task" in wanted:
        wanted.append("step_task")
    if wanted and goals is not None:
        wanted += sources_of(goals)
    return read, wanted


def vector_flags(terminated: Any, truncated: Any) -> tuple[np.ndarray, ...]:
    """Both, with a value for each environment."""
    flags = as_array(terminated)[0], as_array(truncated)[0]
    if flags[0].size != len(flags[0]) or (flags[1].size != 1 and flags[1].shape != flags[0].shape):
        shapes = " and ".join(str(each.shape) for each in flags)
        raise InputError(f"terminated and truncated need a value for each environment, got shapes {shapes}")
    return tuple(np.broadcast_arrays(*flags))
