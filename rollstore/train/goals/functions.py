"""Calling a goal's `reward` and `terminated`: what they are given, and what they must give back."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rollstore.read.columns import HERE
from rollstore.read.episode_set import EpisodeSet
from rollstore.schema.errors import InputError
from rollstore.schema.field import OBSERVATION
from rollstore.schema.values import as_array
from rollstore.train.goals.options import INFO


def nested(leaves: Mapping[str, Any]) -> Any:
    """Values by paths such as "/arm/position" as dicts within dicts. The empty path is the value itself."""
    if "" in leaves:
        return leaves[""]
    tree: dict[str, Any] = {}
    for path, values in leaves.items():
        *parents, last = path[1:].split("/")
        inner = tree
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[last] = values
    return tree


class Infos(Sequence[Any]):
    """The infos that these steps returned, read only if a function looks at them.

    It is a list of dicts, as Stable-Baselines3 passes. Like a vector environment's info, it gives arrays by name.
    """

    def __init__(self, source: EpisodeSet, episodes: np.ndarray, steps: np.ndarray) -> None:
        self._source, self._episodes, self._steps = source, episodes, steps

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, at: Any) -> Any:
        if not isinstance(at, str):
            return self._rows[at]
        if not (found := self._read(f"{INFO}/{at}")):
            raise KeyError(f"no field '{INFO}/{at}' is stored; record it, as with infos=True")
        for path, (_, exists) in found.items():
            if not exists.all():
                row = exists.argmin()
                place = f"step {self._steps[row]} of episode {self._source.ids[self._episodes[row]]}"
                raise InputError(f"'{INFO}/{at}{path}' is missing at {place}; go through info row by row instead")
        return nested({path: values for path, (values, _) in found.items()})

    def __contains__(self, name: object) -> bool:
        return bool(self._names(f"{INFO}/{name}"))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if self._names(f"{INFO}/{name}") else default

    def _names(self, prefix: str) -> list[str]:
        specs = (column.spec for column in self._source.columns.values())
        names = (spec.name for spec in specs if spec.is_timed and not spec.is_document)
        return [name for name in names if name == prefix or name.startswith(f"{prefix}/")]

    def _read(self, prefix: str) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        found = {}
        for name in self._names(prefix):
            column = self._source.column(name)
            values, exists = column.window(self._episodes, self._steps + (column.spec.axis == OBSERVATION), HERE)
            column.check()
            found[name.removeprefix(prefix)] = values[:, 0], exists[:, 0]
        return found

    @cached_property
    def _rows(self) -> list[dict[str, Any]]:
        found = self._read(INFO).items()
        return [
            nested({path: values[row] for path, (values, exists) in found if exists[row]}) for row in range(len(self))
        ]


def checked_result(name: str, result: Any, rows: int, shape: tuple[int, ...] = ()) -> np.ndarray:
    """What the function `name` has returned, as `[rows, *shape]`."""
    try:
        values = result if type(result) is np.ndarray and result.dtype.kind in "fiub" else as_array(result)[0]
    except InputError as error:
        raise InputError(f"the {name} function of the goals: {error}") from None
    if values.size != rows * math.prod(shape) or (rows > 1 and len(values) != rows):
        raise InputError(
            f"the {name} function of the goals must return a value for each row: expected shape {(rows, *shape)}, "
            f"got {values.shape}. It is called with many steps at once, so reduce over axis=-1 only"
        )
    return values.reshape(rows, *shape)
