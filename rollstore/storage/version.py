"""A store at one moment. This is the only place where annotations are laid over what was recorded."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollstore.schema.arrow import list_counts, list_values, one_array, retyped
from rollstore.schema.errors import InputError, whole_number
from rollstore.schema.field import BUILTIN, PRIVATE, SPANS, Spec
from rollstore.schema.layout import COUNT, Layout
from rollstore.schema.rates import default_rates
from rollstore.storage.checks import EpisodeChecks
from rollstore.storage.decoded import cached_column
from rollstore.storage.origin import Origin
from rollstore.storage.rows import Index, Rows, by_fragment

EPISODES, MEDIA, ANNOTATION = "episodes", "media", "annotation_"


@dataclass(frozen=True)
class Version:
    tables: dict[str, Rows]
    origin: Origin
    is_checked: bool = False  # whether readers check each episode's checksum before they use it
    shows_private: bool = False

    @property
    def episodes(self) -> Rows:
        return self.tables[EPISODES]

    @property
    def media(self) -> Rows:
        return self.tables[MEDIA]

    @property
    def facts(self) -> dict[str, Any]:
        return self.episodes.facts

    @property
    def default_rates(self) -> tuple[float, ...]:
        return default_rates(self.facts, self.episodes.stated_rates)

    @cached_property
    def annotations(self) -> dict[str, Rows]:
        found = {rows.schema.names[1]: rows for name, rows in self.tables.items() if name.startswith(ANNOTATION)}
        return {name: rows for name, rows in found.items() if self.shows_private or not name.startswith(PRIVATE)}

    @cached_property
    def specs(self) -> dict[str, Spec]:
        """Every field, attribute and annotation."""
        recorded = {name: spec for name, spec in self.episodes.specs.items() if not spec.is_spans}
        return BUILTIN | recorded | {name: rows.specs[name] for name, rows in self.annotations.items()}

    def recorded(self) -> "Version":
        """The same version without its annotations."""
        return replace(self, tables={EPISODES: self.episodes, MEDIA: self.media})

    def with_private(self) -> "Version":
        return replace(self, shows_private=True)

    def checked(self) -> "Version":
        return replace(self, is_checked=True)

    def find(self, ids: np.ndarray) -> Index:
        """The rows of those episodes that exist."""
        addresses = self.episodes.lookup(ids)
        return Index(ids, addresses).take(addresses >= 0)

    def find_one(self, id: int) -> Index:
        index = self.find(np.array([min(whole_number("the episode id", id, 0), 2**63 - 1)]))
        if not len(index.ids):
            raise InputError(f"there is no episode {id} in {self.origin.folder.uri}")
        return index

    def stored(self, index: Index) -> list[str]:
        """The columns in which these episodes may have a value. All others are NULL for them."""
        fragments = list(by_fragment(index.addresses))
        written = {name for name in self.episodes.specs if self.episodes.written(name, fragments)}
        return [name for name in self.specs if name in written or name in self.annotations]

    def _overlay(self, index: Index, name: str) -> tuple[Rows, np.ndarray] | None:
        """The table that overlays a column, and each episode's address in it: -1 where the recorded value holds."""
        rows = self.annotations.get(name)
        return None if rows is None else (rows, rows.lookup(index.ids))

    def read(self, index: Index, names: Collection[str]) -> dict[str, pa.Array]:
        """Columns as they are stored, with NULL where an episode has no value."""
        recorded = [name for name in names if name != "id" and name in self.episodes.schema.names]
        table = self.episodes.take(index.addresses, recorded)
        columns = {"id": pa.array(index.ids)} | {name: one_array(table[name]) for name in recorded}
        for name in names:
            if overlay := self._overlay(index, name):
                rows, addresses = overlay
                values = one_array(rows.take(addresses, [name])[name])
                if name in columns:
                    beneath = retyped(columns[name], self.episodes.specs[name], self.specs[name])
                    both = pa.concat_arrays([values, beneath.cast(values.type)])
                    values = both.take(np.arange(len(values)) + len(values) * (addresses < 0))
                columns[name] = values
            elif name not in columns:
                columns[name] = pa.nulls(len(index.ids), self.specs[name].entry_type)
        return {name: columns[name] for name in names}

    def layout(self, index: Index, name: str) -> Layout:
        """Where the values of a list or text column lie in files."""
        is_recorded = name in self.episodes.specs
        layout = self._recorded_layout(index, name) if is_recorded else Layout.absent(len(index.ids))
        if overlay := self._overlay(index, name):
            rows, addresses = overlay
            return layout.overlay(rows.layout(name, addresses))
        return layout

    def has_spans(self, name: str) -> bool:
        """Whether a field or annotation has ever had ragged or missing entries."""
        tables = (self.episodes, self.annotations.get(name, self.episodes))
        return any(SPANS + name in rows.specs for rows in tables)

    def _span_sources(self, index: Index, name: str) -> list[tuple[Rows, np.ndarray]]:
        """The tables that have spans of a field, and in each the addresses of the episodes whose values it holds."""
        if not self.has_spans(name):
            return []
        overlay = self._overlay(index, name)
        recorded = np.where(overlay[1] < 0, index.addresses, -1) if overlay else index.addresses
        sources = [(self.episodes, recorded), *([overlay] if overlay else [])]
        return [(rows, addresses) for rows, addresses in sources if SPANS + name in rows.specs]

    def spans(self, index: Index, name: str) -> Layout | None:
        """Where a field's spans lie in files, if any of these episodes has ragged or missing entries in it."""
        layouts = [rows.layout(SPANS + name, addresses) for rows, addresses in self._span_sources(index, name)]
        layout = reduce(Layout.overlay, layouts) if layouts else None
        return layout if layout and (layout.rows[:, COUNT] >= 0).any() else None

    def read_spans(self, index: Index, name: str) -> pa.Array | None:
        """As `spans`, for the values that `read` gives."""
        sources = self._span_sources(index, name)
        arrays = [one_array(rows.take(addresses, [SPANS + name]).column(0)) for rows, addresses in sources]
        spans = pc.coalesce(*arrays) if arrays else None
        return spans if spans is not None and spans.null_count < len(spans) else None

    def _recorded_layout(self, index: Index, name: str) -> Layout:
        """Between the two commits that widen a column and its annotation, the recorded values are converted."""
        rows, old, new = self.episodes, self.episodes.specs[name], self.specs[name]
        if old.dtype == new.dtype or not len(index.ids):
            return rows.layout(name, index.addresses)
        key = repr((rows.uri, new, sorted(rows.keys.values()), hashlib.sha256(index.addresses.tobytes()).hexdigest()))
        arrays = (retyped(one_array(part[name]), old, new) for part in rows.batches(index.addresses, [name]))
        return cached_column(key, new.to_arrow(), arrays)

    def lengths(self, index: Index) -> np.ndarray:
        return self.read(index, ["length"])["length"].to_numpy()

    def checks(self, index: Index, only: Collection[str] | None = None) -> EpisodeChecks:
        """Checks for these episodes. Annotations are checked now and whole, since a damaged id would hide a row."""
        for name, rows in self.annotations.items():
            if only is None or name in only:
                rows.check_once()
        count, owners, referenced = len(index.ids), [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for name in self.stored(index):
            if (spec := self.specs[name]).is_image:
                clips = self.read(index, [name])[name]
                owners.append(np.repeat(np.arange(count), np.maximum(list_counts(clips), 0)))
                referenced.append(list_values(spec, clips)[:, 0])
        chunk_ids, chunks_of = np.unique(np.concatenate(referenced), return_inverse=True)
        order = np.argsort(owner := np.concatenate(owners), kind="stable")
        starts = np.searchsorted(owner[order], np.arange(count + 1))
        episodes, chunks = (
            self.episodes.row_checks(index.addresses),
            self.media.row_checks(self.media.lookup(chunk_ids)),
        )
        uri, pending = self.origin.folder.uri, np.ones(count, bool)
        return EpisodeChecks(uri, index.ids, np.arange(count), episodes, chunks, chunks_of[order], starts, pending)

    def check_now(self, index: Index, names: Collection[str]) -> None:
        """Check the rows from which these columns would be read, without their frames."""
        self.episodes.check_once(by_fragment(index.addresses))
        for name in self.annotations.keys() & names:
            self.annotations[name].check_once()

    def check_column(self, index: Index, name: str) -> None:
        """Check the rows that hold these episodes' values of a column, before those are written anew."""
        overlay = self._overlay(index, name)
        recorded = index.addresses if overlay is None else index.addresses[overlay[1] < 0]
        sources = [(self.episodes, recorded)] if name in self.episodes.specs else []
        for rows, addresses in sources + ([overlay] if overlay else []):
            rows.check(addresses[addresses >= 0])
