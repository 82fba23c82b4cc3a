"""A space's values as fields. Sequences and graphs become ragged, and the parts that a OneOf leaves out are missing."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollstore.envs.spaces import dtype_of, is_fixed, leaf_spaces, may_be_picture, parts_of
from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.field import is_storable
from rollstore.schema.values import as_array
from rollstore.write.catalog import Catalog

Space = Mapping[str, Any]  # as `describe_space` gives it
_PLAIN = (np.ndarray, int, np.generic)


class Flattener:
    """For one space's observations or actions. Making it tells the catalog what the space says of its fields."""

    def __init__(self, name: str, space: Space, catalog: Catalog, renames: Mapping[str, str] | None = None) -> None:
        """renames: the fields that are stored under other names."""
        self._name, self._space, self._renames = name, space, renames or {}
        self._is_fixed = is_fixed(space)
        self._is_simple = self._is_fixed and not self._renames
        self.leaves = self._renamed(leaf_spaces(name, space))
        for field, leaf in self.leaves.items():
            if (dtype := dtype_of(leaf)) is not None and is_storable(dtype):
                held = catalog.fitting.preferred.setdefault(field, dtype)  # Agents may share a field.
                catalog.fitting.preferred[field] = np.result_type(held, dtype)
            if not may_be_picture(leaf):
                catalog.pictures.symbols.add(field)
            if leaf.get("ragged"):
                declare_ragged(catalog, field)
        if rendered := catalog.pictures.rendered:  # Its name lies under that of the observation, which may be ragged.
            declare_ragged(catalog, rendered, False)
        # A custom space's tuple is one entry, and not several fields, where the user has declared it ragged.
        self._whole = [field for field, leaf in self.leaves.items() if "class" in leaf and catalog.is_ragged(field)]

    def _renamed(self, values: dict[str, Any]) -> dict[str, Any]:
        return {self._renames.get(name, name): value for name, value in values.items()} if self._renames else values

    def __call__(self, value: Any) -> dict[str, Any]:
        if self._is_simple and isinstance(value, _PLAIN):
            return {self._name: value}
        if self._is_fixed:
            return self._renamed(names.flatten({self._name: value}, self._whole))
        try:
            return self._renamed(_entry(self._name, self._space, value))
        except InputError:
            raise
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            raise InputError(
                f"the {self._name} does not fit its {self._space['type']} space: {type(error).__name__}: {error}"
            ) from error

    def copied(self, action: Any) -> dict[str, Any]:
        """An action's fields, which stay as they are when the environment clips it in place."""
        if self._is_simple and isinstance(action, _PLAIN) and self._space["type"] != "Tuple":
            return {self._name: action.copy() if isinstance(action, np.ndarray) else action}
        if self._is_fixed and action is not None:
            is_tuple = self._space["type"] == "Tuple"
            action = tuple(action) if is_tuple else list(action) if isinstance(action, tuple) else action
        return {name: own(part) for name, part in self(action).items()}


def declare_ragged(catalog: Catalog, name: str, is_ragged: bool = True) -> None:
    if catalog.is_ragged(name) != is_ragged and (is_ragged or name not in catalog.declared | catalog.known):
        catalog.declare(name, dataclasses.replace(catalog.field(name), ragged=is_ragged))


def own(value: Any) -> Any:
    """A copy of a flat value, with tensors as arrays."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, list):
        return [own(part) for part in value]
    if isinstance(value, dict):
        return copy.deepcopy(value)
    return as_array(value)[0].copy() if hasattr(value, "detach") else value


def _entry(name: str, space: Space, value: Any) -> dict[str, Any]:
    """One value's entry in each field."""
    if value is None:
        return dict.fromkeys(leaf_spaces(name, space))
    if feature := space.get("feature_space"):
        return _rows(name, feature, value, space["stack"])
    if (parts := parts_of(space)) is None:
        return names.flatten({name: value})
    given = _by_key(name, space, value)
    flat: dict[str, Any] = {}
    for key, part in parts.items():
        flat |= _entry(f"{name}/{names.clean(key)}", part, given.get(key))
    return flat


def _rows(name: str, space: Space, values: Any, is_stacked: bool) -> dict[str, Any]:
    """Any number of values as one ragged entry in each field. Stacked, they are as `batch_space` has them."""
    if isinstance(values, tuple) and not values:
        is_stacked = False
    if feature := space.get("feature_space"):
        inner = [_rows(f"{name}/values", feature, value, space["stack"]) for value in values]
        lengths = [len(next(iter(each.values()))) for each in inner]  # The first field has a row for every value.
        flat: dict[str, Any] = {f"{name}/lengths": np.array(lengths, np.int64)}
        for field, leaf in leaf_spaces(f"{name}/values", feature, True).items():
            flat[field] = [row for each in inner for row in each[field]] or _no_rows(leaf)
        return flat
    if (parts := parts_of(space)) is None:
        if not len(values):
            return {name: _no_rows(leaf_spaces(name, space)[name])}
        return {name: list(values) if isinstance(values, tuple) else values}
    is_stacked = is_stacked and space["type"] in ("Dict", "Tuple")
    if is_stacked:
        columns = _by_key(name, space, values)
    else:
        given = [_by_key(name, space, value) for value in values]
        columns = {key: [each[key] for each in given if key in each] for key in parts}
    flat = {}
    for key, part in parts.items():
        flat |= _rows(f"{name}/{names.clean(key)}", part, columns[key], is_stacked)
    return flat


def _no_rows(leaf: Space) -> Any:
    """An empty entry that shows its field's type, where the space tells it."""
    dtype = dtype_of(leaf)
    return [] if dtype is None else np.empty((0, *leaf["shape"]), dtype)


def _by_key(name: str, space: Space, value: Any) -> dict[str, Any]:
    """The parts of a value, under the keys of `parts_of`."""
    kind, keys = space["type"], (parts_of(space) or {}).keys()
    if kind == "OneOf":
        index, chosen = value
        if str(int(index)) not in keys:
            raise InputError(f"field {name!r}: its OneOf space has no part {index}")
        return {"index": index, str(int(index)): chosen}
    if kind == "Graph":
        parts = zip(("nodes", "edges", "edge_links"), value, strict=True)
        given = {key: () if part is None else part for key, part in parts if part is not None or key in keys}
    else:
        given = {str(key): part for key, part in (value.items() if kind == "Dict" else enumerate(value))}
    if given.keys() != keys:
        raise InputError(f"field {name!r}: its {kind} space has the parts {list(keys)}, got {list(given)}")
    return given
