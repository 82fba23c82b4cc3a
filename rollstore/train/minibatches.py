"""`MiniBatchIterator`: batches cut up for gradient accumulation."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from rollstore.schema.errors import InputError, whole_number
from rollstore.train import token_batches
from rollstore.train.padding import joining_of, known_cuts
from rollstore.train.trimming import trimmed


class MiniBatchIterator:
    """Cuts each batch of a loader into a list of consecutive minibatches, for gradient accumulation.

    Minibatches have the batch's own type. A packed batch is cut between its episodes.

    Args:
        loader: Any iterable of batches.
        mb_size: The most rows in a minibatch.
        num_mb: The most minibatches from one batch. A batch of more than `mb_size * num_mb` rows is an error.
        trim: Cut each padded minibatch to its own width.

    Attributes:
        loader: The loader that it was given.
        mb_size: The most rows in a minibatch.
        num_mb: The most minibatches from one batch.
    """

    def __init__(self, loader: Iterable[Any], mb_size: int, num_mb: int, *, trim: bool = False) -> None:
        self.loader, self._trim = loader, bool(trim)
        self.mb_size = whole_number("mb_size", mb_size, 1)
        self.num_mb = whole_number("num_mb", num_mb, 1)
        self._pass: Iterator[list[Any]] | None = None
        self._earlier: dict[str, set[str | None]] = {}  # the cuts that have fitted each entry so far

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
        if token_batches.is_tokens(batch):
            self._check_size(len(token_batches.lengths_of(batch)))
            return [_refilled(batch, part) for part in token_batches.minibatches(batch, self.mb_size, self._trim)]
        entries: dict[str, Any] = {}
        _mapped(batch, entries.setdefault)
        edges = _edges(batch, entries)
        cuts = {name: self._cut(batch, name, len(rows), edges) for name, rows in entries.items() if name not in edges}
        sizes = {name: len(rows) - (name in edges) for name, rows in entries.items() if not cuts.get(name)}
        if len(set(sizes.values())) != 1:
            raise InputError(f"cannot split a batch whose entries have these numbers of rows: {sizes or 'none'}")
        (size,) = set(sizes.values())
        self._check_size(size)

        def part(start: int, stop: int) -> Any:
            def rows_of(name: str, rows: Any) -> Any:
                if cut := cuts.get(name):
                    return rows[edges[cut][start] : edges[cut][stop]]
                return rows[start : stop + 1] - rows[start] if name in edges else rows[start:stop]

            own = {name: rows_of(name, rows) for name, rows in entries.items()}
            own = trimmed(own, joining_of(batch)) if self._trim and not edges else own
            return _mapped(batch, lambda name, rows: own[name] if rows is entries.get(name) else rows_of(name, rows))

        return [part(start, min(start + self.mb_size, size)) for start in range(0, size, self.mb_size)]

    def _check_size(self, size: int) -> None:
        if size > self.mb_size * self.num_mb:
            raise InputError(f"a batch of {size} does not fit into {self.num_mb} minibatches of {self.mb_size}")

    def _cut(self, batch: Any, name: str, rows: int, edges: dict[str, list[int]]) -> str | None:
        """The cumulative lengths by which an entry of a packed batch is cut, or None if it has a row an episode."""
        if not edges:
            return None
        episodes = len(next(iter(edges.values()))) - 1
        ways: dict[str | None, list[int]] = {None: list(range(episodes + 1))}
        ways |= edges.items()
        fitting = {cut for cut, each in ways.items() if each[-1] == rows}
        joining = joining_of(batch)
        stated = {joining.cuts.get(name)} if name in joining.entries or name in joining.cuts else set()
        # Where sizes coincide, what is known about the name decides, and the surest knowledge counts first.
        for known in (stated, known_cuts(edges, name), self._earlier.get(name, set())):
            fitting = fitting & known or fitting
        self._earlier[name] = fitting
        if len({tuple(ways[cut]) for cut in fitting}) > 1:
            choices = " or ".join(sorted(f"by {cut}" if cut else "by episode" for cut in fitting))
            raise InputError(
                f"cannot tell whether to split {name!r} {choices}, since both have {rows} rows here. "
                "Add or rename that entry after splitting, in each minibatch"
            )
        return next(iter(fitting), None)


def _edges(batch: Any, entries: Mapping[str, Any]) -> dict[str, list[int]]:
    """The entries of a packed batch that hold cumulative lengths. A stored field can have such a name too."""
    joining, found = joining_of(batch), {}
    for name, rows in entries.items():
        if name.endswith("cu_seqlens") and name not in joining.entries and getattr(rows, "ndim", 1) == 1:
            is_one_more = len(rows) == len(entries["key"]) + 1 if "key" in entries else len(rows) > 1
            if is_one_more and rows[0] == 0:
                found[name] = [int(edge) for edge in (rows.tolist() if hasattr(rows, "tolist") else rows)]
    return found


def _refilled(batch: Any, entries: dict[str, Any]) -> Any:
    """Just these entries, in the batch's own type."""
    if not isinstance(batch, MutableMapping):
        return entries
    result = copy.copy(batch)
    result.clear()
    result.update(entries)
    return result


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
