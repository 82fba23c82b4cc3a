"""A store at one moment. This is the only place where dicts, shared values, annotations and trims are applied."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollstore.schema.arrow import is_present, list_counts, list_values, one_array, retyped
from rollstore.schema.errors import InputError, StorageError, whole_number
from rollstore.schema.field import BUILTIN, DICTS, PRIVATE, REFERENCES, SPANS, TEXT, Spec
from rollstore.schema.layout import COUNT, Layout
from rollstore.schema.rates import default_rates
from rollstore.storage import copies
from rollstore.storage.checks import EpisodeChecks, Referred
from rollstore.storage.cuts import Cuts
from rollstore.storage.decoded import cached_column
from rollstore.storage.index import Index, by_fragment
from rollstore.storage.origin import Origin
from rollstore.storage.rows import Rows
from rollstore.storage.shared import ids_in, locate, overlaid_specs, rows_behind, shared_names
from rollstore.storage.trims import TRIMS, Trims

EPISODES, MEDIA, SHARED, ANNOTATION = "episodes", "media", "shared", "annotation_"
REFERRED = (MEDIA, SHARED)  # Their rows are numbered by writers, and are committed before the episodes that use them.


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
    def shared(self) -> Rows | None:
        return self.tables.get(SHARED)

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
        annotated = {name: rows.specs[name] for name, rows in self.annotations.items()}
        specs = overlaid_specs(self.episodes, self.shared, annotated)
        shown, taken = dict(BUILTIN), {name.lower() for name in specs}
        for name, spec in specs.items():
            if not spec.is_private or name in annotated:
                shown[name] = spec
            elif name.startswith(DICTS) and (own := name.removeprefix(DICTS)).lower() not in taken:
                shown[own] = replace(spec, name=own)
        return shown

    def _has_dicts(self, name: str) -> bool:
        """Whether dicts lie beneath a name. They give way to a column of that name that cannot hold them."""
        spec = self.specs.get(name) if DICTS + name in self.episodes.specs else None
        return spec is not None and spec.codec == TEXT and spec.is_scalar

    def recorded(self) -> "Version":
        """The same version without its annotations. It is still trimmed."""
        kept = (EPISODES, TRIMS, *REFERRED)
        return replace(self, tables={name: rows for name, rows in self.tables.items() if name in kept})

    def untrimmed(self) -> "Version":
        """The same version with every recorded step. Annotations are stored in its numbering."""
        return self._untrimmed if TRIMS in self.tables else self

    @cached_property
    def _untrimmed(self) -> "Version":
        return replace(self, tables={name: rows for name, rows in self.tables.items() if name != TRIMS})

    @property
    def has_trims(self) -> bool:
        """Whether any episode has ever been trimmed."""
        return TRIMS in self.tables

    def trims(self, index: Index) -> Trims:
        """What these episodes keep of each axis."""
        return cuts.trims if (cuts := self._cuts(index)) else Trims(None, index.ids)

    def trimmed(self, index: Index) -> np.ndarray:
        """int64 `[n, 2]`: how many recorded steps are hidden at the start and at the end of each episode."""
        return cuts.trims.hidden if (cuts := self._cuts(index)) else np.zeros((len(index.ids), 2), np.int64)

    def _cuts(self, index: Index) -> Cuts | None:
        """None unless one of the episodes is trimmed. The last are kept, since columns are read one by one."""
        if TRIMS not in self.tables:
            return None
        cuts: Cuts | None = vars(self).get("_last_cuts")
        if cuts is None or cuts.index is not index:
            cuts = vars(self)["_last_cuts"] = Cuts(self._untrimmed, index, Trims(self.tables[TRIMS], index.ids))
        return cuts if cuts.trims.is_trimmed.any() else None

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
        columns = [name for name in self.episodes.specs if self.episodes.written(name, fragments)]
        written = {name.removeprefix(REFERENCES) for name in columns}
        written |= set(filter(self._has_dicts, (name.removeprefix(DICTS) for name in columns)))
        return [name for name in self.specs if name in written or name in self.annotations]

    def _overlay(self, index: Index, name: str) -> tuple[Rows, np.ndarray] | None:
        """The table that overlays a column, and each episode's address in it: -1 where the recorded value holds."""
        rows = self.annotations.get(name)
        return None if rows is None else (rows, rows.lookup(index.ids))

    def references(self, addresses: np.ndarray, name: str) -> np.ndarray:
        """The id of each episode's shared value of a column, and -1 where it has none."""
        if REFERENCES + name not in self.episodes.specs:
            return np.full(len(addresses), -1)
        return ids_in(self.episodes.take(addresses, [REFERENCES + name]), REFERENCES + name)

    def _shared_values(self, index: Index, name: str) -> tuple[Rows, np.ndarray, np.ndarray] | None:
        """The table of shared values, the addresses of those in use, and which one each episode has, or -1."""
        if REFERENCES + name not in self.episodes.specs:
            return None
        ids = self.references(index.addresses, name)
        if not (is_shared := ids >= 0).any():
            return None
        rows = self.shared
        found = locate(rows, ids[is_shared]) if rows and name in rows.specs else -ids[is_shared] - 1
        if rows is None or (found < 0).any():
            raise self._lost(index.ids[is_shared][found < 0][0], name)
        which = np.full(len(ids), -1)
        addresses, which[is_shared] = np.unique(found, return_inverse=True)
        return rows, addresses, which

    def _lost(self, episode: int, name: str) -> StorageError:
        return copies.damaged(self.origin.folder, f"the shared value of {name!r} in episode {episode} is missing")

    def read(self, index: Index, names: Collection[str]) -> dict[str, pa.Array]:
        """Columns as they are stored, with NULL where an episode has no value."""
        if cuts := self._cuts(index):
            return cuts.read(names)
        recorded = [name for name in names if name != "id" and name in self.episodes.schema.names]
        table = self.episodes.take(index.addresses, recorded)
        columns = {"id": pa.array(index.ids)} | {name: one_array(table[name]) for name in recorded}
        for name in names:
            if name in recorded and name in self.specs:
                columns[name] = retyped(columns[name], self.episodes.specs[name], self.specs[name])
            if self._has_dicts(name):
                dicts = one_array(self.episodes.take(index.addresses, [DICTS + name]).column(0))
                columns[name] = pc.coalesce(columns[name].cast(dicts.type), dicts) if name in columns else dicts
            if shared := self._shared_values(index, name):
                rows, addresses, which = shared
                values = retyped(one_array(rows.take(addresses, [name])[name]), rows.specs[name], self.specs[name])
                if (is_lost := np.append(~is_present(values), False)[which]).any():
                    raise self._lost(index.ids[is_lost][0], name)
                columns[name] = _laid_over(columns[name], values, which)
            if overlay := self._overlay(index, name):
                rows, addresses = overlay
                values = one_array(rows.take(addresses, [name])[name])
                if name in columns:
                    values = _laid_over(columns[name], values, np.where(addresses < 0, -1, np.arange(len(values))))
                columns[name] = values
            elif name not in columns:
                columns[name] = pa.nulls(len(index.ids), self.specs[name].entry_type)
        return {name: columns[name] for name in names}

    def layout(self, index: Index, name: str) -> Layout:
        """Where the values of a list or text column lie in files."""
        if cuts := self._cuts(index):
            return cuts.layout(name)
        is_recorded = name in self.episodes.specs
        layout = self._layout_in(self.episodes, index.addresses, name) if is_recorded else Layout.absent(len(index.ids))
        if self._has_dicts(name):
            layout = self.episodes.layout(DICTS + name, index.addresses).overlay(layout)
        if shared := self._shared_values(index, name):
            rows, addresses, which = shared
            values = self._layout_in(rows, addresses, name).take(which)
            if (is_lost := (values.rows[:, COUNT] < 0) & (which >= 0)).any():
                raise self._lost(index.ids[is_lost][0], name)
            values.rows[which < 0] = 0, 0, -1
            layout = layout.overlay(values)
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
        if cuts := self._cuts(index):
            return cuts.spans(name)
        layouts = [rows.layout(SPANS + name, addresses) for rows, addresses in self._span_sources(index, name)]
        layout = reduce(Layout.overlay, layouts) if layouts else None
        return layout if layout and (layout.rows[:, COUNT] >= 0).any() else None

    def read_spans(self, index: Index, name: str) -> pa.Array | None:
        """As `spans`, for the values that `read` gives."""
        if cuts := self._cuts(index):
            return cuts.read_spans(name)
        sources = self._span_sources(index, name)
        arrays = [one_array(rows.take(addresses, [SPANS + name]).column(0)) for rows, addresses in sources]
        spans = pc.coalesce(*arrays) if arrays else None
        return spans if spans is not None and spans.null_count < len(spans) else None

    def _layout_in(self, rows: Rows, addresses: np.ndarray, name: str) -> Layout:
        """Between the commits that widen a column in each of its tables, the values that lag are converted."""
        old, new = rows.specs[name], self.specs[name]
        if old.dtype == new.dtype or not len(addresses):
            return rows.layout(name, addresses)
        digest = hashlib.sha256(addresses.tobytes()).hexdigest()
        key = repr((rows.uri, new, rows.ids_of([name]), sorted(rows.keys.values()), digest))
        arrays = (retyped(one_array(part[name]), old, new) for part in rows.batches(addresses, [name]))
        return cached_column(key, new.to_arrow(), arrays)

    def lengths(self, index: Index) -> np.ndarray:
        return self.read(index, ["length"])["length"].to_numpy()

    def checks(self, index: Index, only: Collection[str] | None = None) -> EpisodeChecks:
        """Checks for these episodes. Annotations are checked now and whole, since a damaged id would hide a row."""
        self._check_trims()
        for name, rows in self.annotations.items():
            if only is None or name in only:
                rows.check_once()
        count, chunks, values = len(index.ids), [np.zeros((2, 0), np.int64)], [np.zeros((2, 0), np.int64)]
        for name in self.stored(index):
            if (spec := self.specs[name]).is_image:
                clips = self.read(index, [name])[name]
                owners = np.repeat(np.arange(count), np.maximum(list_counts(clips), 0))
                chunks.append(np.stack([owners, list_values(spec, clips)[:, 0]]))
            elif spec.is_shared:
                ids = self.references(index.addresses, name)
                values.append(np.stack([np.flatnonzero(ids >= 0), ids[ids >= 0]]))
        tables = ((self.media, chunks), (self.shared, values))
        referred = [_referred(rows, count, *np.hstack(references)) for rows, references in tables if rows]
        uri, episodes = self.origin.folder.uri, self.episodes.row_checks(index.addresses)
        return EpisodeChecks(uri, index.ids, np.arange(count), episodes, referred, np.ones(count, bool))

    def check_now(self, index: Index, names: Collection[str]) -> None:
        """Check the rows from which these columns would be read, without their frames."""
        self._check_trims()
        self.episodes.check_once(by_fragment(index.addresses))
        if self.shared:
            self.shared.check_once(by_fragment(self._shared_rows(self.shared, index.addresses, names)))
        for name in self.annotations.keys() & names:
            self.annotations[name].check_once()

    def _check_trims(self) -> None:
        if self.has_trims:
            self.tables[TRIMS].check_once()

    def check_column(self, index: Index, name: str) -> None:
        """Check the rows that hold these episodes' values of a column, before those are written anew."""
        overlay = self._overlay(index, name)
        recorded = index.addresses if overlay is None else index.addresses[overlay[1] < 0]
        sources = [(self.episodes, recorded)] if name in self.episodes.specs or self._has_dicts(name) else []
        sources += [(self.shared, self._shared_rows(self.shared, recorded, [name]))] if self.shared else []
        for rows, addresses in sources + ([overlay] if overlay else []):
            rows.check(addresses[addresses >= 0])

    def _shared_rows(self, shared: Rows, addresses: np.ndarray, names: Collection[str]) -> np.ndarray:
        """The addresses of the shared values that some episodes have in these columns, and of their aliases."""
        ids = [self.references(addresses, name) for name in shared_names(self.episodes) if name in names]
        used = np.setdiff1d(np.concatenate([addresses[:0], *ids]), [-1])
        return np.unique(rows_behind(shared, used, used)[1])


def _laid_over(beneath: pa.Array, values: pa.Array, which: np.ndarray) -> pa.Array:
    """For each row, the value that `which` names, or its own where that is -1."""
    if beneath.null_count == len(beneath):
        return values.take(pa.array(which, mask=which < 0))
    both = pa.concat_arrays([values, beneath.cast(values.type)])
    return both.take(np.where(which < 0, len(values) + np.arange(len(which)), which))


def _referred(rows: Rows, count: int, owners: np.ndarray, ids: np.ndarray) -> Referred:
    owners, addresses = rows_behind(rows, owners, ids)
    distinct, which = np.unique(addresses, return_inverse=True)
    order = np.argsort(owners, kind="stable")
    return Referred(rows.row_checks(distinct), which[order], np.searchsorted(owners[order], np.arange(count + 1)))
