"""A store at one moment. This is the only place where annotations are laid over what was recorded."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from rollstore.schema.arrow import one_array
from rollstore.schema.errors import InputError, whole_number
from rollstore.schema.field import BUILTIN, Spec
from rollstore.schema.layout import Layout
from rollstore.storage.origin import Origin
from rollstore.storage.rows import Index, Rows, by_fragment

EPISODES, MEDIA, ANNOTATION = "episodes", "media", "annotation_"


@dataclass(frozen=True)
class Version:
    tables: dict[str, Rows]
    origin: Origin

    @property
    def episodes(self) -> Rows:
        return self.tables[EPISODES]

    @property
    def media(self) -> Rows:
        return self.tables[MEDIA]

    @property
    def facts(self) -> dict[str, Any]:
        return self.episodes.facts

    @cached_property
    def annotations(self) -> dict[str, Rows]:
        return {rows.schema.names[1]: rows for name, rows in self.tables.items() if name.startswith(ANNOTATION)}

    @cached_property
    def specs(self) -> dict[str, Spec]:
        """Every field, attribute and annotation."""
        return BUILTIN | self.episodes.specs | {name: rows.specs[name] for name, rows in self.annotations.items()}

    def recorded(self) -> "Version":
        """The same version without its annotations."""
        return Version({EPISODES: self.episodes, MEDIA: self.media}, self.origin)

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
                    both = pa.concat_arrays([values, columns[name].cast(values.type)])
                    values = both.take(np.arange(len(values)) + len(values) * (addresses < 0))
                columns[name] = values
            elif name not in columns:
                columns[name] = pa.nulls(len(index.ids), self.specs[name].entry_type)
        return {name: columns[name] for name in names}

    def layout(self, index: Index, name: str) -> Layout:
        """Where the values of a list or text column lie in files."""
        is_recorded = name in self.episodes.specs
        layout = self.episodes.layout(name, index.addresses) if is_recorded else Layout.absent(len(index.ids))
        if overlay := self._overlay(index, name):
            rows, addresses = overlay
            return layout.overlay(rows.layout(name, addresses))
        return layout

    def lengths(self, index: Index) -> np.ndarray:
        return self.read(index, ["length"])["length"].to_numpy()
