"""A table with a row for each step, in CSV or Parquet."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollstore.formats.arrow import entries
from rollstore.formats.files import blaming, head, reading, whole
from rollstore.formats.frames import digest, from_files
from rollstore.formats.interface import Episode, Request, Source
from rollstore.formats.mapping import FieldMap
from rollstore.formats.progress import ANEW
from rollstore.formats.recognition import binary_kind
from rollstore.formats.rollout import ENDS, Rollout, rename, to_episode, usual_name
from rollstore.formats.tables.columns import MAIN, aligned, plan_of, root_of, spelt
from rollstore.formats.tables.episodes import find_episodes
from rollstore.formats.tables.file import TableFile, column_names, is_bytes, is_list, is_number, leaf_of
from rollstore.formats.tables.text import read_text
from rollstore.schema import names
from rollstore.schema.arrow import is_present, list_counts
from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE, OBSERVATION, RAW, STEP, Spec
from rollstore.schema.layout import spans
from rollstore.schema.sparse import MISSING, Sparse, spans_of
from rollstore.schema.spelling import argument

TEXT_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")


def detect(path: Path) -> bool:
    if column_names(path):
        return True
    if not path.is_file() or not path.name.lower().endswith(TEXT_SUFFIXES):
        return False
    with reading(path):
        start = head(path)
    return not binary_kind(start) and not start.lstrip().startswith(b"{")


def read(path: Path, request: Request) -> Source:
    notes, is_parquet = list[str](), bool(column_names(path))
    table = TableFile(path) if is_parquet else read_text(path, request.field_map, notes)
    with blaming(path), reading("the table"):
        steps = _Steps(table, request, notes)
    request.progress.notes.update(notes if request.is_mine(0) else ())
    records = request.records(steps.positions, path, steps.episode)
    return Source(
        records, specs=list(steps.ragged.values()), layout=f"step table ({'Parquet' if is_parquet else 'CSV'})"
    )


class _Steps:
    """The table is read twice, in blocks of whole episodes: to see what each column is, and then for the values."""

    def __init__(self, table: TableFile, request: Request, notes: list[str]) -> None:
        if not table.count:
            raise InputError("it has no rows")
        self._table, self._plan = table, plan_of(table.types, request.field_map, notes)
        self._found = found = find_episodes(table, self._plan, notes)
        self._blocks = list(spans(np.diff(found.starts), table.block_rows))
        self._held: tuple[slice, dict[str, pa.Array]] = slice(0, 0), {}
        counter = self._plan.step if found.counts_steps else None
        known = request.known_specs()
        fields = aligned(self._plan.fields, known, notes)
        self._fields = {name: columns for name, columns in fields.items() if columns != counter}
        self._labels = {
            each: table.take(each, found.rows[found.starts[:-1]]).to_pylist() for each in self._plan.episode
        }
        self.positions = {number: position for position, number in enumerate(self._numbers())}
        self._attributes, self._observed, self.ragged = set[str](), set[str](), dict[str, Spec]()
        self._survey(known, notes)

    def _numbers(self) -> list[int]:
        """The table's own if it numbers its episodes, or that in the name of a file that is one episode."""
        count = len(self._found.has_final)
        own: list[Any] = list(map(whole, *self._labels.values())) if len(self._labels) == 1 else [None]
        if all(type(each) is int and 0 <= each < 2**63 for each in own):
            self._labels = {}
            return own
        digits = re.findall(r"\d{1,18}", self._table.path.name) if count == 1 else []
        return [int(digits[-1])] if digits else list(range(count))

    def _block(self, block: slice) -> dict[str, pa.Array]:
        if self._held[0] != block:
            rows = self._found.rows[self._found.starts[block.start] : self._found.starts[block.stop]]
            self._held = block, {column: self._table.take(column, rows) for column in self._table.types}
        return self._held[1]

    def _survey(self, known: dict[str, Spec], notes: list[str]) -> None:
        """Find the fields that are empty, constant or ragged, and those with a value beside a final observation."""
        found, types, fields = self._found, self._table.types, self._fields
        single = {name: columns[0] for name, columns in fields.items() if len(columns) == 1}
        # One episode, or episodes of one step, do not show whether a column is meant to change.
        is_telling = 1 < len(found.has_final) < self._table.count
        constant = {
            name
            for name, column in single.items()
            if root_of(name) not in MAIN and (is_number(types[column]) or _is_text(types[column]))
            if (known[name].axis == EPISODE if name in known else is_telling or name == "task")
        }
        sizes = {name: set[int]() for name, column in single.items() if is_list(types[column])}
        shapes, filled = dict[str, tuple[int, ...]](), set[str]()
        for block in self._blocks:
            cells, starts = self._block(block), found.starts[block.start : block.stop + 1] - found.starts[block.start]
            finals = (starts[1:] - 1)[found.has_final[block]]
            firsts = np.repeat(starts[:-1], np.diff(starts))
            for name, columns in fields.items():
                present = np.any([is_present(cells[column]) for column in columns], 0)
                filled |= {name} if present.any() else set()
                self._observed |= {name} if present[finals].any() else set()
                values = cells[columns[0]]
                if name in constant:
                    compared = np.delete(np.arange(len(values)), finals[~present[finals]])
                    constant -= set() if values.take(compared).equals(values.take(firsts[compared])) else {name}
                if name in sizes and is_number(leaf_of(values.type)):
                    sizes[name].update(np.unique(list_counts(values.drop_null())).tolist())
                    if name not in shapes and len(rows := values.flatten()):
                        shapes[name] = entries(rows[:1]).shape[1:]
        for name in [name for name in fields if name not in filled]:
            notes.append(f"table's {fields.pop(name)[0]!r} is empty, and is left out")
        self._attributes = constant & filled
        self._observed |= {name for name in fields if names.is_observation(name)}
        self._observed -= {*ENDS}
        notes += [
            f"table's {name!r} is constant in each episode, so it is an attribute"
            for name in fields
            if name in constant
        ]
        for name in (name for name in shapes if len(sizes[name]) > 1 or (name in known and known[name].ragged)):
            dtype = np.dtype(leaf_of(types[single[name]]).to_pandas_dtype()).name
            axis = OBSERVATION if name in self._observed else STEP
            self.ragged[name] = Spec(name, axis, RAW, dtype, shapes[name], ragged=True)
            notes.append(f"table's {name!r} has lists of several lengths, so it is ragged")
        for name, column in single.items():
            kind = leaf_of(types[column])
            if name in fields and not (is_number(kind) or _is_text(types[column]) or is_bytes(types[column])):
                notes.append(f"table's {column!r} is of type {types[column]}, and is kept as text")
            if name == "reward" and name in fields and not is_number(kind):
                raise InputError(f"column {column!r} is the reward, so it must hold numbers, and it holds {kind}")

    def episode(self, number: int) -> Episode:
        at, starts = self.positions[number], self._found.starts
        block = self._held[0]
        block = block if block.start <= at < block.stop else next(each for each in self._blocks if at < each.stop)
        first, count = int(starts[at] - starts[block.start]), int(starts[at + 1] - starts[at])
        cells = {column: values.slice(first, count) for column, values in self._block(block).items()}
        length = count - int(self._found.has_final[at])
        attributes = {usual_name(spelt(column)): values[at] for column, values in self._labels.items()}
        attributes = {name.replace("episode_index", "source/episode_index"): each for name, each in attributes.items()}
        attributes |= {"source": self._table.path.name, "episode_index": number}
        columns, labels = dict[str, Any](), dict[str, list[str]]()
        notes = ["episode's last row is its final observation"] * (length < count)
        for name, own in self._fields.items():
            if name in self._attributes:
                attributes[name] = cells[own[0]][0].as_py()
                continue
            parts = {column: cells[column][: count if name in self._observed else length] for column in own}
            with blaming(f"column {own[0]!r}" if len(own) == 1 else f"field {name!r}"):
                columns[name] = _values(name, parts, self.ragged.get(name))
            if name in ENDS and length < count and cells[own[0]][length].as_py():
                columns[name] = np.append(columns[name][:-1], True) if isinstance(columns[name], np.ndarray) else None
            labels |= {name: list(map(spelt, own))} if len(own) > 1 and _are_scalars(parts) else {}
            if isinstance(columns[name], Sparse) and parts[own[0]].null_count:
                notes.append(f"episode has empty cells in {name!r}, which are missing entries")
        axes = {name: OBSERVATION for name in self._observed if not names.is_observation(name)}
        same = {name: name for name in columns}
        rollout = Rollout("table", number, columns, same, attributes, {}, axes, labels, notes)
        episode = to_episode(rollout, FieldMap())
        if all(episode.attributes.get(name) for name in ENDS):
            notes.append(
                "episode is both terminated and truncated; "
                f"if its done flag means any end, {argument('without')} drops it{ANEW}"
            )
        # The key must not depend on what the user has mapped or left out. Labels are part of the content, and the
        # number of a labelled episode changes when the table grows.
        episode.attributes["source_key"] = f"table:{digest(*_content(cells))}:{'' if self._labels else number}"
        episode.origins = {
            name: [column for each in own for column in self._fields[each]] for name, own in episode.origins.items()
        } | {name: self._fields[name] for name in self._attributes}
        return episode


def _is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_dictionary(kind))


def _are_scalars(parts: dict[str, pa.Array]) -> bool:
    return all(is_number(part.type) for part in parts.values())


def _content(cells: dict[str, pa.Array]) -> Iterator[Any]:
    """Numbers count as floats, since a later row may turn a column of integers into one."""
    for column in sorted(cells, key=spelt):
        values = cells[column]
        while is_list(values.type):
            yield list_counts(values)
            values = values.flatten()
        yield spelt(column)
        if not is_number(values.type):
            yield values.to_pylist()
            continue
        yield (floats := values.to_numpy(zero_copy_only=False).astype(float))
        yield [int(each) for each in values.filter(np.isfinite(floats) & (np.abs(floats) >= 2**53)).to_pylist()]


def _values(name: str, parts: dict[str, pa.Array], ragged: Spec | None) -> Any:
    """A field's entries, from those of its columns."""
    (first, cells), *others = parts.items()
    present = is_present(cells)
    for column, other in others:
        if (cells.null_count or other.null_count) and len(wrong := np.flatnonzero(is_present(other) != present)):
            empty = column if present[wrong[0]] else first
            raise InputError(f"column {empty!r} is empty at step {wrong[0]}, and others of the vector are not")
    if ragged:
        rows = cells.flatten()
        values = _entries(rows) if len(rows) else np.empty((0, *ragged.shape), ragged.numpy)
        return Sparse(values, spans_of(ragged, list_counts(cells)))
    if len(cells) and not present.any() and not is_number(cells.type):
        return Sparse([], spans_of(Spec(name, STEP), np.full(len(cells), MISSING)))
    gathered = Episode({column: _entries(part.drop_null()) for column, part in parts.items()}, {})
    rename(gathered, {name: list(parts)})
    values = gathered.fields[name]
    return Sparse(values, spans_of(Spec(name, STEP), np.where(present, 1, MISSING))) if cells.null_count else values


def _entries(cells: pa.Array) -> Any:
    if is_number(cells.type):
        return cells.to_numpy(zero_copy_only=False)
    if is_bytes(cells.type):
        return from_files(cells.to_pylist())
    if pa.types.is_decimal(cells.type):
        raise InputError(f"{cells.type} has no exact form in a store; cast it to a float, or use {argument('without')}")
    inner = cells
    while is_list(inner.type):
        if (inner := inner.flatten()).null_count:
            raise InputError("a list has an empty place")
    return entries(pc.cast(cells, pa.string()) if pa.types.is_temporal(cells.type) else cells)
