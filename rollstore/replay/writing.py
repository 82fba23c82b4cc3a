"""`ReplayBuffer.write`: from keys and values to the entries that they stand for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rollstore.replay.contents import PRIORITY
from rollstore.replay.drawing import Drawing
from rollstore.replay.ring import ROW
from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.field import OBSERVATION, RAW, Spec
from rollstore.schema.values import as_array, cast
from rollstore.train.fields import FLAGS
from rollstore.train.items import as_keys
from rollstore.write.annotations import checked_name
from rollstore.write.catalog import default_axis

_MADE = frozenset({"discount", "weight", "is_demo", *FLAGS})  # entries that batches make for themselves


class _Given(NamedTuple):
    """offsets: None if there is one value for each key."""

    spec: Spec
    values: np.ndarray
    offsets: np.ndarray | None


def write(drawing: Drawing, keys: Any, values: Mapping[str, Any], mask: Any) -> None:
    contents, keys = drawing.contents, as_keys(keys)
    if not isinstance(values, Mapping):
        raise InputError(f"values must be a dict of arrays by field, got {type(values).__name__}")
    mask, given = None if mask is None else _checked_mask(mask, len(keys)), dict[str, _Given]()
    for name, each in names.flatten(values).items():
        try:
            one = _converted(drawing, name, each, len(keys), mask)
            names.check_new(one.spec.name, given)
            if given.setdefault(one.spec.name, one) is not one:
                raise InputError(f"another of the names stands for {one.spec.name!r} too")
        except InputError as error:
            raise InputError(f"cannot write {name!r}: {error}; nothing was written") from None
    if contents.hold([each.spec for each in given.values()]):
        return write(drawing, keys, values, mask)  # The store has just been read, and may have widened a column.
    if not contents.ring.pushed:
        return None
    slots, pool = contents.ring.find(keys), contents.pool
    places = [_places(drawing, each, keys, slots, mask) for each in given.values()]
    # Copying can fail, and changes no value. So it comes before anything is written.
    for name, (rows, entries) in zip(given, places, strict=True):
        pool.make_writable(name, rows, entries)
    for (name, each), (rows, entries) in zip(given.items(), places, strict=True):
        pool.written[name].scatter(rows, entries, each.values)


def _checked_mask(mask: Any, count: int) -> np.ndarray:
    try:
        array = as_array(mask)[0]
    except InputError as error:
        raise InputError(f"mask: {error}") from None
    if array.dtype != bool or array.ndim not in (1, 2) or len(array) != count:
        raise InputError(f"mask must be bool, of shape ({count},) or ({count}, T), got {array.dtype} {array.shape}")
    return array


def _converted(drawing: Drawing, name: str, given: Any, count: int, mask: np.ndarray | None) -> _Given:
    values, may_round = as_array(given)
    if not values.ndim or len(values) != count:
        raise InputError(f"expected values for each of {count} keys, got shape {values.shape}")
    shape, offsets, stored = values.shape[1:], drawing.layout.offsets(name), _stored_name(drawing, name)
    window = None if offsets is None else (len(offsets),)
    if (spec := drawing.contents.spec_of(stored)) is None:
        is_window = shape[:1] == window and (mask is None or mask.ndim == 2)
        spec = _new_spec(drawing, stored, values.dtype, shape[is_window:])
    if not spec.is_timed or spec.codec != RAW or spec.ragged or spec.is_clock:
        kind = "a clock" if spec.is_clock else spec.describe()
        raise InputError(f"it is {kind}, and write takes plain numbers of a step or an observation")
    if stored == PRIORITY:
        raise InputError("priorities are set by update")
    if shape == spec.shape:
        offsets = None
    elif window is None or shape != window + spec.shape:
        whole = f", or {(count, *window, *spec.shape)} for whole windows" if window else ""
        raise InputError(f"expected shape {(count, *spec.shape)}{whole}, got {values.shape}")
    if mask is not None and mask.ndim == 2 and (offsets is None or mask.shape[1:] != window):
        raise InputError(f"mask has shape {mask.shape}, which does not fit values of shape {values.shape}")
    return _Given(spec, np.ascontiguousarray(cast(values, may_round, spec.numpy)), offsets)


def _stored_name(drawing: Drawing, name: str) -> str:
    for new, stored in (drawing.fields or {}).items():
        if name == (new := names.clean(new)) or name.startswith(f"{new}/"):
            return stored + name.removeprefix(new)
    return name


def _new_spec(drawing: Drawing, name: str, dtype: np.dtype, shape: tuple[int, ...]) -> Spec:
    """A name that clashes with an entry of the batch would stop every later draw, and so is refused now."""
    specs = drawing.contents.pool.specs
    observed = specs.get(name.removeprefix("next_"))
    is_mask = name.removesuffix("_mask").removeprefix("next_") in specs and name.endswith("_mask")
    if name in _MADE or is_mask or (observed and observed.axis == OBSERVATION):
        raise InputError("it is not a field, but an entry that batches make")
    if other := next((each for each in specs if each.startswith(f"{name}/") or name.startswith(f"{each}/")), None):
        raise InputError(f"it would clash with the field {other!r}")
    if 0 in shape:
        raise InputError(f"an entry of shape {shape} holds nothing")
    return Spec(checked_name(name), default_axis(name), RAW, dtype.name, shape, is_written=True)


def _places(
    drawing: Drawing, given: _Given, keys: np.ndarray, slots: np.ndarray, mask: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The row and the entry of each value. Those that are passed over have an entry below 0."""
    ring = drawing.contents.ring
    if given.offsets is not None:
        rows, entries = drawing.layout.places(given.spec, slots, given.offsets)
    else:
        if (slots < 0).any():  # A final observation has no slot, and goes with the step before it.
            slots = np.where(slots < 0, ring.find(keys - [0, 1]), slots)
        rows, entries = ring.slots[slots, ROW], np.where(slots < 0, -1, keys[:, 1])
    if mask is not None:
        entries[~mask] = -1
    return rows.ravel(), entries.ravel()
