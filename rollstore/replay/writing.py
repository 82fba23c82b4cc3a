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
from rollstore.train.goals.hindsight import GOAL, OFFSET
from rollstore.train.items import as_keys
from rollstore.train.reader import from_tensor
from rollstore.train.transitions import TransitionReader
from rollstore.write.annotations import checked_name
from rollstore.write.catalog import default_axis

_MADE = frozenset({"discount", "weight", "is_demo", *FLAGS})  # entries that batches make for themselves


class _Target(NamedTuple):
    """offsets: None if there is one value for each key."""

    spec: Spec
    offsets: np.ndarray | None


class Writes:
    def __init__(self, drawing: Drawing) -> None:
        self._drawing = drawing
        # A learner writes the same names and shapes at every step, so each form is checked once for a pool's columns.
        self._targets: dict[tuple[Any, ...], _Target] = {}
        self._revision = -1

    def write(self, keys: Any, values: Mapping[str, Any], mask: Any) -> None:
        drawing, keys = self._drawing, as_keys(from_tensor(keys))
        contents, pool = drawing.contents, drawing.contents.pool
        if type(values) is not dict and not isinstance(values, Mapping):
            raise InputError(f"values must be a dict of arrays by field, got {type(values).__name__}")
        if self._revision != (revision := pool.revision):
            self._targets, self._revision = {}, revision
        mask = None if mask is None else _checked_mask(mask, len(keys))
        given: dict[str, tuple[_Target, np.ndarray]] = {}
        for name, each in names.flatten(values).items():
            try:
                target, array = self._converted(name, from_tensor(each), len(keys), mask)
                if given:
                    names.check_new(target.spec.name, given)
                if target.spec.name in given:
                    raise InputError(f"another of the names stands for {target.spec.name!r} too")
                given[target.spec.name] = target, array
            except InputError as error:
                raise InputError(f"cannot write {name!r}: {error}; nothing was written") from None
        if not given.keys() <= pool.specs.keys():
            contents.hold([target.spec for target, _ in given.values()])
            return self.write(keys, values, mask)  # The store has just been read, and may have widened a column.
        if not contents.ring.pushed:
            return None
        keys = contents.handed.current(keys)
        slots, ready = contents.ring.find(keys), []
        for name, (target, array) in given.items():
            rows, entries = _places(drawing, target, keys, slots, mask)
            pool.make_writable(name, rows, entries)  # It can fail, and changes no value, so it comes first.
            ready.append((pool.written[name], rows, entries, array))
        for written, rows, entries, array in ready:
            written.scatter(rows, entries, array)
        return None

    def _converted(self, name: str, given: Any, count: int, mask: np.ndarray | None) -> tuple[_Target, np.ndarray]:
        is_plain = type(given) is np.ndarray and given.dtype == np.float32
        values, may_round = (given, False) if is_plain else as_array(given)
        if not values.ndim or len(values) != count:
            raise InputError(f"expected values for each of {count} keys, got shape {values.shape}")
        form = name, values.shape[1:], None if mask is None else mask.shape[1:]
        if (target := self._targets.get(form)) is None:
            target = _target(self._drawing, name, values, mask)
            if target.spec.name in self._drawing.contents.pool.specs:
                self._targets[form] = target
        return target, cast(values, may_round, target.spec.numpy)


def _checked_mask(mask: Any, count: int) -> np.ndarray:
    try:
        array = as_array(mask)[0]
    except InputError as error:
        raise InputError(f"mask: {error}") from None
    if array.dtype != bool or array.ndim not in (1, 2) or len(array) != count:
        raise InputError(f"mask must be bool, of shape ({count},) or ({count}, T), got {array.dtype} {array.shape}")
    return array


def _target(drawing: Drawing, name: str, values: np.ndarray, mask: np.ndarray | None) -> _Target:
    count = len(values)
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
    return _Target(spec, offsets)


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
    has_goals = isinstance(drawing.reader, TransitionReader) and drawing.reader.goals is not None
    is_goal = has_goals and name.partition("/")[0] in (GOAL, f"{GOAL}_mask", OFFSET)
    if name in _MADE or is_mask or is_goal or (observed and observed.axis == OBSERVATION):
        raise InputError("it is not a field, but an entry that batches make")
    if other := next((each for each in specs if each.startswith(f"{name}/") or name.startswith(f"{each}/")), None):
        raise InputError(f"it would clash with the field {other!r}")
    if 0 in shape:
        raise InputError(f"an entry of shape {shape} holds nothing")
    return Spec(checked_name(name), default_axis(name), RAW, dtype.name, shape, is_written=True)


def _places(
    drawing: Drawing, target: _Target, keys: np.ndarray, slots: np.ndarray, mask: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The row and the entry of each value. Those that are passed over have an entry below 0."""
    ring = drawing.contents.ring
    if target.offsets is not None:
        rows, entries = drawing.layout.places(target.spec, slots, target.offsets)
    else:
        if (slots < 0).any():  # A final observation has no slot, and goes with the step before it.
            slots = np.where(slots < 0, ring.find(keys - [0, 1]), slots)
        rows, entries = ring.slots[slots, ROW], np.where(slots < 0, -1, keys[:, 1])
    if mask is not None:
        entries[~mask] = -1
    return rows.ravel(), entries.ravel()
