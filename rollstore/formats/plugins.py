"""Formats from other packages, which name them under the entry point `rollstore.formats`."""

import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import numpy as np

from rollstore.formats.files import reading
from rollstore.formats.frames import digest
from rollstore.formats.interface import Episode, Format, Record, Records, Request, Source
from rollstore.formats.rollout import Rollout, to_episode
from rollstore.formats.rows import Rows
from rollstore.schema import names
from rollstore.schema.errors import InputError


def installed() -> Iterator[Format]:
    """One that cannot be loaded must not stop the import of other formats."""
    for point in sorted(entry_points(group="rollstore.formats"), key=lambda point: point.name):
        try:
            module = point.load()
            yield Format(point.name, module.detect, partial(_read, point.name, module.read), is_numbered=True)
        except Exception as error:
            warnings.warn(f"the format {point.name!r} ({point.value}) cannot be loaded: {error!r}", stacklevel=2)


def _read(name: str, read: Any, path: Path, request: Request) -> Source:
    def records() -> Records:
        count = 0
        with reading(path):
            for count, given in enumerate(read(path), 1):
                if request.is_mine(count - 1) and (request.only is None or count - 1 in request.only):
                    load = partial(_episode, name, path, count - 1, given, request)
                    yield Record(f"{path}, episode {count - 1}", load, 0)
        request.asked_for(range(count), path)

    return Source(records())


def _episode(name: str, path: Path, number: int, given: Any, request: Request) -> list[Episode]:
    with reading("the episode"):
        given = given() if callable(given) else given
        if not (isinstance(given, tuple) and len(given) == 2 and all(isinstance(each, Mapping) for each in given)):
            raise InputError(f"the format {name!r} must give two dicts: the episode's fields, and its attributes")
        columns = {column: _entries(column, values) for column, values in names.flatten(given[0]).items()}
        attributes = {"source": path.resolve().name, "episode_index": number, **given[1]}
        label = f"{number}:{sorted(given[1].items())!a}"
        return [to_episode(Rollout(name, digest(label), columns, attributes=attributes), request.field_map)]


def _entries(column: str, values: Any) -> Any:
    if getattr(values, "ndim", 0) and not np.ma.isMaskedArray(values):
        is_numpy = isinstance(getattr(values, "dtype", None), np.dtype)
        return Rows.of(values if is_numpy else np.asarray(values), repr(column))
    is_numbers = isinstance(values, list) and all(isinstance(each, bool | int | float) for each in values)
    return np.array(values) if is_numbers else values
