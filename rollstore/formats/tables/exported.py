"""The Parquet file that an export wrote. Its footer describes the columns; without that, they are guessed."""

import datetime
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rollstore import codecs
from rollstore.codecs import container, encoded
from rollstore.formats import parquet, store
from rollstore.formats.arrow import entries
from rollstore.formats.copied_steps import CopiedSteps
from rollstore.formats.files import blaming, parse, reading
from rollstore.formats.frames import Encoded, Part, digest
from rollstore.formats.interface import Request, Source
from rollstore.formats.rows import Rows
from rollstore.formats.tables.file import TableFile, column_names, is_bytes, is_list, is_number, leaf_of
from rollstore.read.frames import is_files
from rollstore.schema import documents, names
from rollstore.schema.arrow import is_present, list_counts
from rollstore.schema.errors import InputError
from rollstore.schema.field import BUILTIN, EPISODE, OBSERVATION, RAW, STEP, TEXT, Field, Spec, is_interrupted
from rollstore.schema.layout import spans
from rollstore.schema.rates import is_automatic
from rollstore.schema.sparse import MISSING, Sparse, spans_of
from rollstore.schema.spelling import argument
from rollstore.schema.values import cast
from rollstore.storage import annotations
from rollstore.store import database_of
from rollstore.write.annotations import annotate
from rollstore.write.facts import DEFAULT_RATES

Take = Callable[[np.ndarray], pa.Array]
_GUESSED = "file does not describe its columns, so attributes, axes and codecs are guessed from their values"


def detect(path: Path) -> bool:
    return {"episode_id", "step", "length", "created_at"} <= set(column_names(path))


def read(path: Path, request: Request) -> Source:
    if request.field_map.patterns:
        raise InputError(
            f"{path} is an export, whose fields keep their names, "
            f"so it takes {argument('without')} but not {argument('map')}"
        )
    table = TableFile(path)
    with blaming(path), reading("the export"):
        file = _Exported(table)
        ids = set(request.asked_for(file.ids, path))
        keys, groups = file.keys(), file.attribute("group_id")
    # Shards take whole groups, since one may be renumbered.
    lots = [int(digest(key if group is None else group), 16) for key, group in zip(keys, groups, strict=True)]
    asked = [at for at, id in enumerate(file.ids) if id in ids]
    mine = [at for at in asked if request.is_mine(lots[at])]
    recorded = {name: spec for name, spec in file.specs.items() if name not in file.annotations}
    request.progress.notes.update(file.notes if request.is_mine(0) else ())

    def values(number: int) -> dict[str, Any]:
        with reading("the episode"):
            found = {name: file.value(name, mine[number]) for name in recorded if name != "length"}
        return {name: value for name, value in found.items() if value is not None and not file.is_implied(name, value)}

    copies = [store.Copy(f"{path}, episode {file.ids[at]}", keys[at], groups[at]) for at in mine]
    records = store.copied(BUILTIN | recorded, copies, values, request)
    specs = [spec for name, spec in recorded.items() if name not in BUILTIN]
    finish = partial(_annotate, file, {at: keys[at] for at in asked}, request)
    return Source(records, file.facts, specs, finish, "rollstore's Parquet export")


class _Exported:
    def __init__(self, table: TableFile) -> None:
        self._table, self.notes = table, list[str]()
        owners = table.whole("episode_id").to_numpy()
        self._starts = np.flatnonzero(np.diff(owners, prepend=-1, append=-1))
        self.ids: list[int] = owners[self._starts[:-1]].tolist()
        self.lengths: list[int] = table.take("length", self._starts[:-1]).to_pylist()
        about = parse(table.metadata.get(parquet.KEY, b"{}").decode())
        if about.get("version", 1) > parquet.VERSION:
            raise InputError("a later release wrote it; upgrade rollstore")
        if about.get("is_partial"):
            raise InputError("it has only the steps that a condition selected, which do not make whole episodes")
        usual = {name: f"final_{name}" for name in table.types}
        self._finals = {name: own for name, own in about.get("finals", usual).items() if own in table.types}
        self._counts: dict[str, dict[str, int]] = about.get("counts", {})
        self.annotations: list[str] = [name for name in about.get("annotations", ()) if name in table.types]
        self.facts = about["facts"] | {DEFAULT_RATES: tuple(about["rates"])} if about.get("facts") else {}
        self._rates: list[float] = about.get("rates", [])
        self.has_trims = bool(about.get("trimmed"))
        described = {each["name"]: each for each in about.get("columns", ())}
        self.specs: dict[str, Spec] = {}
        for name in (name for name in table.types if name not in ("episode_id", "step", *self._finals.values())):
            spec = _spec(described[name]) if name in described else BUILTIN.get(name) or self._guess(name)
            self.specs |= {name: spec} if spec else {}
        self.notes += [_GUESSED] * (not described.keys() >= self.specs.keys() - BUILTIN.keys())
        self.notes += [
            f"field {name!r} was video, and comes back as lossless frames"
            for name, each in described.items()
            if each["codec"] == "video"
        ]

    def _rows(self, at: int) -> np.ndarray:
        return np.arange(self._starts[at], self._starts[at + 1])

    def _guess(self, name: str) -> Spec | None:
        """None for a column without values."""
        kind, sample = self._table.types[name], None
        is_constant, is_in_first_rows = not is_bytes(kind) and self._table.count > len(self.ids), True
        for block in spans(np.diff(self._starts), self._table.block_rows):
            starts = self._starts[block.start : block.stop + 1]
            cells = self._table.take(name, np.arange(starts[0], starts[-1]))
            firsts = np.repeat(starts[:-1], np.diff(starts)) - starts[0]
            is_constant = is_constant and cells.equals(cells.take(firsts))
            is_in_first_rows &= not is_present(cells)[firsts != np.arange(len(cells))].any()
            cells = (cells.flatten() if pa.types.is_large_list(kind) else cells).drop_null()
            sample = cells[:1] if sample is None and len(cells) else sample
        if sample is None:
            self.notes.append(f"column {name!r} is empty, and is left out")
            return None
        is_observed = name in self._finals or names.is_observation(name)
        axis, is_ragged = OBSERVATION if is_observed else STEP, pa.types.is_large_list(kind)
        if is_ragged and is_in_first_rows and not is_observed:
            axis, is_ragged = f"{name.replace('/', '_')}_entry", False
        elif (is_constant or not any(self.lengths)) and not (is_observed or is_ragged):
            axis = STEP if name.partition("/")[0] in ("action", "reward") else EPISODE
        if is_bytes(sample.type):
            shape = encoded.check(sample[0].as_py()) if axis in (STEP, OBSERVATION) else ()
            is_jpeg = shape and sample[0].as_py().startswith(b"\xff\xd8")
            return Spec(name, axis, "jpeg" if is_jpeg else "encoded", "uint8", shape if is_jpeg else self._size(name))
        if not is_number(leaf_of(kind)):
            return Spec(name, axis, TEXT, ragged=is_ragged)
        values = entries(sample)
        return Spec(name, axis, RAW, values.dtype.name, values.shape[1:], ragged=is_ragged)

    def _size(self, name: str) -> tuple[int, ...]:
        """The shape of a column's pictures, if the first of every episode has the same."""
        firsts = (self._table.take(name, self._starts[at : at + 1])[0].as_py() for at in range(len(self.ids)))
        shapes = {encoded.check(file) for file in firsts if isinstance(file, bytes)}
        return shapes.pop() if len(shapes) == 1 else ()

    def is_implied(self, name: str, value: Any) -> bool:
        """An export fills in `interrupted` and `fps`, which a store has only where they are unusual."""
        spec = self.specs[name]
        return (is_interrupted(spec) and not value) or (is_automatic(spec) and [value] == self._rates)

    def attribute(self, name: str) -> list[Any]:
        if name not in self.specs:
            return [None] * len(self.ids)
        return list(self._table.take(name, self._starts[:-1]).to_pylist())

    def keys(self) -> list[str]:
        """Those that a merge of the exported store gives."""
        moments = self._table.take("created_at", self._starts[:-1]).cast(pa.timestamp("us", "UTC")).cast(pa.int64())
        triples = zip(self.attribute("source_key"), self.ids, moments.to_pylist(), strict=True)
        return [key or store.key_of(id, moment) for key, id, moment in triples]

    def value(self, name: str, at: int) -> Any:
        """As a merge hands it over, or None if the episode has none."""
        spec, rows, length = self.specs[name], self._rows(at), self.lengths[at]
        if name == "created_at":
            steps = self._table.take("step", rows).drop_null().to_numpy()
            if len(rows) != max(length, 1) or not np.array_equal(steps, np.arange(length)):
                raise InputError(f"it needs a row for each of its {length} steps, together and in order")
        with blaming(spec.label):
            return self._timed(spec, at, rows[:length], rows[-1:]) if spec.is_timed else self._whole(spec, rows[:1])

    def _whole(self, spec: Spec, row: np.ndarray) -> Any:
        cells = self._table.take(spec.name, row)
        if cells.null_count:
            return None
        if spec.name in BUILTIN:
            value = cells[0].as_py()
            is_naive = isinstance(value, datetime.datetime) and not value.tzinfo
            return (
                value.replace(tzinfo=datetime.UTC) if is_naive else parse(value) if spec.name == "metadata" else value
            )
        cells = cells if spec.axis == EPISODE else cells.flatten()
        values = _field(spec, cells.take, is_present(cells))
        return values[0] if spec.axis == EPISODE and not isinstance(values, Encoded) else values

    def _timed(self, spec: Spec, at: int, rows: np.ndarray, last: np.ndarray) -> Any:
        name, table = spec.name, self._table
        final = table.take(self._finals[name], last) if name in self._finals else pa.nulls(1, table.types[name])
        size = table.block_rows
        parts = [is_present(table.take(name, rows[start : start + size])) for start in range(0, len(rows), size)]
        present = np.concatenate([*parts, is_present(final)])
        count = self._counts.get(name, {}).get(str(self.ids[at]), parquet.seeming_count(present))

        def take(numbers: np.ndarray) -> pa.Array:
            own = table.take(name, rows[numbers[numbers < len(rows)]])
            return own if len(own) == len(numbers) else pa.concat_arrays([own, final.cast(own.type)])

        return None if count < 0 else _field(spec, take, present[:count])


def _spec(described: dict[str, Any]) -> Spec:
    tuples: dict[str, Any] = {key: tuple(value) for key, value in described.items() if isinstance(value, list)}
    spec = Spec(**described | tuples)
    Field(axis=spec.axis, codec=None if spec.codec == TEXT else spec.codec, ragged=spec.ragged)  # It checks them.
    if spec.name in BUILTIN or spec.is_spans:
        return spec if spec.name == "group_id" and spec.codec == TEXT else BUILTIN[spec.name]
    if spec.codec != TEXT and (spec.itemsize > parquet.MAX_ENTRY_BYTES or spec.numpy.kind in "OSU"):
        raise InputError(f"{spec.label} cannot be {spec.describe()}")
    return replace(spec, codec="lossless" if spec.codec == "video" else spec.codec, widened_from="")


def _field(spec: Spec, take: Take, present: np.ndarray) -> Any:
    """take: gives the cells of these entries. present: whether each entry exists."""
    numbers = np.flatnonzero(present)
    if spec.ragged:
        cells = take(np.arange(len(present)))
        values, sizes = _plain(spec, cells.flatten()), list_counts(cells)
        if spec.is_image:
            values = np.split(values, np.cumsum(sizes[present]))[:-1]
        return Sparse(values, spans_of(spec, sizes))
    if spec.codec == TEXT:
        values = _plain(spec, take(numbers))
    elif spec.is_image and (is_files(spec) or spec.format_version == 1):
        values = Encoded(spec.codec, spec.shape, partial(_chunks, spec, take, numbers))
    else:
        rows = Rows(lambda start, stop: _plain(spec, take(numbers[start:stop])), len(numbers), spec.shape, spec.numpy)
        values = rows.if_small()
    return values if present.all() else Sparse(values, spans_of(spec, np.where(present, 1, MISSING)))


def _plain(spec: Spec, cells: pa.Array) -> Any:
    if spec.codec == TEXT:
        return documents.as_stored(entries(cells))
    if not len(cells):
        return np.empty((0, *spec.shape), spec.numpy)
    values = entries(cells) if is_list(cells.type) else cells.to_numpy(zero_copy_only=False)
    if not isinstance(values, np.ndarray) or values.shape[1:] != spec.shape:
        raise InputError(f"expected {spec.describe()}, got {cells.type}")
    return values if values.dtype == spec.numpy else cast(values, False, spec.numpy)


def _chunks(spec: Spec, take: Take, numbers: np.ndarray) -> Iterator[Part]:
    """JPEG, and pictures that were stored as files, keep their bytes."""
    size = 16 if spec.codec == "encoded" else codecs.codec(spec.codec).chunk_frames(spec.itemsize)
    for start in range(0, len(numbers), size):
        with blaming(spec.label), reading("its frames"):
            cells = take(numbers[start : start + size])
            files = cells.to_pylist() if is_files(spec) else []
            for shape in map(encoded.check, files):
                encoded.check_size(shape[0], shape[1], spec.shape)
            if spec.codec == "encoded":
                yield from ((file, 1, 0, 1) for file in files)
            elif spec.codec == "jpeg":
                if not all(file.startswith(b"\xff\xd8") for file in files):
                    raise InputError("expected JPEG files")
                yield container.pack(files), len(files), 0, len(files)
            else:
                frames = np.empty((len(files), *spec.shape), np.uint8) if files else _plain(spec, cells)
                for file, frame in zip(files, frames, strict=False):
                    encoded.decode(memoryview(file), [0], [frame], spec.shape)
                yield codecs.codec(spec.codec).encode(frames, None), len(frames), 0, len(frames)


def _annotate(file: _Exported, keys: dict[int, str], request: Request) -> None:
    """keys: the `source_key` of the episode at each position. What the target has already annotated stays."""
    if not file.annotations:
        return
    database = database_of(request.target)
    copies, ids = store.by_key(target := database.version(), "id"), np.full(len(file.ids), -1)
    ids[list(keys)] = [copies.get(key, -1) for key in keys.values()]
    steps = CopiedSteps(target, ids, np.array(file.lengths), file.specs, file.value, file.has_trims)
    for name in file.annotations:
        with reading(f"annotation {name!r}"):
            wanted = (ids >= 0) & ~annotations.is_annotated(target, name, ids)
            wanted = steps.fitting(file.specs[name], wanted, request.progress)
        fresh = [(at, int(ids[at])) for at in np.flatnonzero(wanted).tolist()]
        for span in spans(np.array([file.lengths[at] + 64 for at, _ in fresh], np.int64), 1 << 20):
            with reading(f"annotation {name!r}"):
                values = {id: _listed(value) for at, id in fresh[span] if (value := file.value(name, at)) is not None}
            annotate(database, name, values, file.specs[name].axis, like=file.specs[name])


def _listed(values: Any) -> Any:
    """As `annotate` takes them."""
    if isinstance(values, Rows):
        return values.between(0, len(values))
    if not isinstance(values, Sparse):
        return values
    existing = _listed(values.values)
    return [None if size == MISSING else existing[first] for first, size in values.spans.tolist()]
