"""Putting new goals in the place of a batch's desired ones."""

import numpy as np

from rollstore.read.addresses import memcpy
from rollstore.schema.compiled import kernel
from rollstore.schema.errors import InputError
from rollstore.train.fields import BatchField
from rollstore.train.goals.held import unshared
from rollstore.train.goals.leaves import Leaf


@kernel
def _put_rows(values: np.ndarray, rows: np.ndarray, goals: np.ndarray, frames: int) -> None:
    """values, goals: bytes. numpy's own assignment takes several times as long."""
    size, target, source = len(goals) // len(rows), np.int64(values.ctypes.data), np.int64(goals.ctypes.data)
    for i in range(len(rows)):
        for frame in range(frames):
            memcpy(target + (rows[i] * frames + frame) * size, source + i * size, size)


def _bytes(array: np.ndarray) -> np.ndarray:
    """A view. It raises unless the array is contiguous, as a gather's are."""
    return np.ndarray(array.nbytes, np.uint8, array)


def with_goals(
    values: np.ndarray, rows: np.ndarray, goals: np.ndarray, is_stacked: bool, leaf: Leaf, field: BatchField
) -> np.ndarray:
    """`values`, changed in place if its dtype holds the goals. Every frame of a stack gets the same goal."""
    shape = values.shape[1 + is_stacked :]
    if shape != goals.shape[1:] or values.dtype.hasobject != goals.dtype.hasobject:
        raise InputError(
            f"{leaf.achieved.name!r} cannot replace {field.name!r} as a goal: it comes in the shape {goals.shape[1:]}, "
            f"and not {shape}. Give both the same resize="
        )
    if values.dtype != goals.dtype:
        values = values.astype(np.promote_types(values.dtype, goals.dtype))
    elif field.is_array and leaf.achieved.is_array and len(rows):
        _put_rows(_bytes(values), rows, _bytes(goals), values.shape[1] if is_stacked else 1)
        return values
    values[rows] = goals[:, None] if is_stacked else goals
    return unshared(values)
