"""`MiniBatchIterator`: batches cut up for gradient accumulation."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from rollstore.schema.errors import InputError, whole_number


class MiniBatchIterator:
    """Yields, for each batch of `loader`, a list of up to `num_mb` minibatches of up to `mb_size` rows.

    They are consecutive views, in the batch's own type. A batch with more rows than that is an error.
    """

    def __init__(self, loader: Iterable[Any], mb_size: int, num_mb: int) -> None:
        self.loader = loader
        self.mb_size = whole_number("mb_size", mb_size, 1)
        self.num_mb = whole_number("num_mb", num_mb, 1)
        self._pass: Iterator[list[Any]] | None = None

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[list[Any]]:
        return map(self._split, self.loader)

    def __next__(self) -> list[Any]:
        self._pass = self._pass or iter(self)
        try:
            return next(self._pass)
        except StopIteration:
            self._pass = None
            raise

    def _split(self, batch: Any) -> list[Any]:
        cuts = _cuts(batch)
        sizes: dict[str, int] = {}

        def measure(name: str, rows: Any) -> Any:
            if name not in cuts:
                sizes[name] = len(rows) - (name in cuts.values())
            return rows

        _mapped(batch, measure)
        if len(set(sizes.values())) != 1:
            raise InputError(f"cannot split a batch whose entries have these numbers of rows: {sizes or 'none'}")
        (size,) = set(sizes.values())
        if size > self.mb_size * self.num_mb:
            raise InputError(f"a batch of {size} does not fit into {self.num_mb} minibatches of {self.mb_size}")
        return [_rows(batch, cuts, start, min(start + self.mb_size, size)) for start in range(0, size, self.mb_size)]


def _cuts(batch: Any) -> Mapping[str, str]:
    """For each concatenated entry of a packed batch, the entry with its cumulative lengths."""
    if not isinstance(batch, Mapping):
        return {}
    known = getattr(batch, "cuts", {})
    # What a transform has added or rebuilt is recognised by its length.
    ends = {int(batch[name][-1]): name for name in batch if str(name).endswith("cu_seqlens")}
    count = len(batch[next(iter(ends.values()))]) - 1 if ends else 0
    guessed = {
        name: ends[len(rows)]
        for name, rows in batch.items()
        if _has_rows(rows) and len(rows) in ends and len(rows) != count and not str(name).endswith("cu_seqlens")
    }
    return guessed | known


def _rows(batch: Any, cuts: Mapping[str, str], start: int, stop: int) -> Any:
    def cut(name: str, rows: Any) -> Any:
        if name in cuts:
            return rows[int(batch[cuts[name]][start]) : int(batch[cuts[name]][stop])]
        return rows[start : stop + 1] - rows[start] if name in cuts.values() else rows[start:stop]

    return _mapped(batch, cut)


def _has_rows(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _mapped(value: Any, change: Callable[[str, Any], Any], name: str = "") -> Any:
    """`value` in its own type, with everything that has rows changed. None and single values stay."""

    def inner(key: Any, part: Any) -> Any:
        return _mapped(part, change, f"{name}/{key}" if name else str(key))

    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        result: Any = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(result, field.name, inner(field.name, getattr(value, field.name)))
        return result
    if isinstance(value, Mapping):
        parts = {key: inner(key, part) for key, part in value.items()}
        if not isinstance(value, MutableMapping):
            return parts
        result = copy.copy(value)
        for key, part in parts.items():
            result[key] = part
        if getattr(result, "_encodings", None):  # a tokenizer's BatchEncoding keeps one for each row
            result._encodings = inner("encodings", result._encodings)  # noqa: SLF001
        return result
    is_record = hasattr(value, "_fields") or (
        not name and isinstance(value, list | tuple) and any(map(_has_rows, value))
    )
    if is_record:
        columns = [inner(at, part) for at, part in enumerate(value)]
        return type(value)(*columns) if hasattr(value, "_fields") else type(value)(columns)
    return change(name, value) if _has_rows(value) else value
