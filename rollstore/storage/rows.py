"""Reading one version of one table."""

import json
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from lance import FragmentMetadata, LanceDataset
from lance.file import LanceFileReader

from rollstore.schema.arrow import one_array
from rollstore.schema.errors import StorageError
from rollstore.schema.field import CHECKSUM, RAW, Spec, is_described
from rollstore.schema.layout import COUNT, PAGE, Layout, spans
from rollstore.schema.rates import STATED_KEY, facts_key
from rollstore.schema.renames import Renames, summed_name
from rollstore.storage import cache, copies
from rollstore.storage.backends.base import Backend
from rollstore.storage.checks import RowChecks
from rollstore.storage.checksums import holds, remainders
from rollstore.storage.decoded import cached_column
from rollstore.storage.failures import reported
from rollstore.storage.index import Groups, Index, by_fragment, in_id_order
from rollstore.storage.pages import entry_bytes, map_column

BATCH_BYTES = 4 << 20  # With larger ones, the allocator keeps hundreds of MB after a few merges.
LARGE_ROW_BYTES = 32 << 20  # Such a row is checked in pieces, since Lance reads it only whole.
_SCANNED_ROW_BYTES = 1 << 20
FragmentKey = tuple[int | str, ...]
_warned: set[tuple[str, str]] = set()


class Known(NamedTuple):
    """What a table's versions share about single fragments: their ids, and which have passed their checksums."""

    indexes: dict[FragmentKey, Index]
    checked: set[FragmentKey]


def _is_mapped(field: pa.Field) -> bool:
    return bool(pa.types.is_large_list(field.type) or field.type in (pa.large_string(), pa.large_binary()))


def files_of(fragment: FragmentMetadata) -> list[str]:
    """A fragment's files, relative to its table."""
    files = [f"data/{file.path}" for file in fragment.files]
    files += [f"data/{overlay.data_file.path}" for overlay in fragment.overlays or ()]
    return [*files, fragment.deletion_file.path(fragment.id)] if fragment.deletion_file else files


class Rows:
    """A table at one version, which never changes. Every table has an int64 column `id`."""

    def __init__(self, folder: Backend, home: str, dataset: LanceDataset, known: Known) -> None:
        self.known = known
        self._indexes, self._checked = known
        self.folder, self.home, self.uri = folder, home, folder.path(home)
        self.dataset = dataset
        self.version: int = dataset.version

    @cached_property
    def schema(self) -> pa.Schema:
        return self.dataset.schema

    @cached_property
    def specs(self) -> dict[str, Spec]:
        specs = (Spec.from_arrow(field) for field in self.schema if field.name != CHECKSUM.name)
        return {spec.name: spec for spec in specs if spec}

    @cached_property
    def renames(self) -> Renames:
        return Renames.of(self.schema)

    @cached_property
    def facts(self) -> dict[str, Any]:
        return dict(json.loads(self.dataset.metadata.get(facts_key(len(self.renames)), "{}")))

    @property
    def stated_rates(self) -> list[float]:
        return list(json.loads(self.dataset.metadata.get(STATED_KEY, "[]")))

    @cached_property
    def fragments(self) -> dict[int, FragmentMetadata]:
        return {fragment.fragment_id: fragment.metadata for fragment in self.dataset.get_fragments()}

    @cached_property
    def _field_ids(self) -> dict[str, list[int]]:
        def family(field: Any) -> list[int]:
            return [field.id(), *(each for child in field.children() for each in family(child))]

        return {field.name(): family(field) for field in self.dataset.lance_schema.fields()}

    def ids_of(self, names: Sequence[str]) -> list[int]:
        """The numbers by which data files name these columns and their items."""
        return [each for name in names for each in self._field_ids[name]]

    def written(self, name: str, fragments: Collection[int] | None = None) -> bool:
        """Whether any data file has the column. If none has, it is NULL throughout."""
        ids = set(self._field_ids[name])  # From format 2.1 on, a file names only a list's items.
        chosen = (self.fragments[number] for number in (self.fragments if fragments is None else fragments))
        return any(part.overlays or any(ids.intersection(file.fields) for file in part.files) for part in chosen)

    def size(self, fragment: int) -> int:
        return sum(file.file_size_bytes or 0 for file in self.fragments[fragment].files)

    def check_sizes(self, fragment: int) -> None:
        for file in self.fragments[fragment].files:
            entry = self.folder.stat(f"{self.home}/data/{file.path}")
            if entry is None or (file.file_size_bytes or entry.size) != entry.size:
                problem = f"it has {entry.size} bytes, not {file.file_size_bytes}" if entry else "it is missing"
                raise StorageError(f"{self.uri}/data/{file.path} is damaged, so run `rollstore verify`: {problem}")

    def file_reader(self, name: str) -> LanceFileReader:
        return LanceFileReader(f"{self.uri}/{name}", storage_options=self.folder.options)

    def dropped_columns(self, fragment: int) -> list[str]:
        """The columns that rollstore wrote into a fragment, and that the table no longer has."""
        with suppress(StorageError), reported(f"read {self.uri}"):
            written = self.file_reader(files_of(self.fragments[fragment])[0]).metadata().schema
            present = set(map(summed_name, self.schema))
            return [field.name for field in written if is_described(field) and summed_name(field) not in present]
        return []

    def check_schema(self) -> None:
        """Raise unless every column's description can be read, and fits its type."""
        try:
            described = [(field, self.specs.get(field.name)) for field in self.schema if is_described(field)]
            wrong = [field.name for field, spec in described if spec and not spec.fits(field.type)]
            problem = f"{wrong[0]!r} does not fit its description" if wrong else None
            self.facts, self.stated_rates  # noqa: B018
        except (ValueError, TypeError, KeyError, pa.ArrowException) as error:
            problem = f"a description cannot be read ({error})"
        if problem:
            raise copies.damaged(self.folder, f"in version {self.version} of {self.home}, {problem}")

    def check_mapping(self, fragment: int) -> None:
        with reported(f"read {self.uri}"):
            for field in self.schema:
                if _is_mapped(field):
                    self._map(fragment, field)

    def _map(self, fragment: int, field: pa.Field) -> Layout | None:
        return map_column(self.folder, self.home, self.fragments[fragment], self._field_ids[field.name], field.type)

    @cached_property
    def files(self) -> set[str]:
        return {name for fragment in self.fragments.values() for name in files_of(fragment)}

    @property
    def deletion_files(self) -> list[str]:
        return [each.deletion_file.path(number) for number, each in self.fragments.items() if each.deletion_file]

    @cached_property
    def keys(self) -> dict[int, FragmentKey]:
        """For each fragment, something that changes whenever its rows do."""
        return {number: (number, *files_of(fragment)) for number, fragment in self.fragments.items()}

    @cached_property
    def index(self) -> Index:
        return self.index_of(self.fragments)

    def forget_index(self) -> None:
        """It takes 32 bytes a row, and is read again when it is next needed."""
        vars(self).pop("index", None)
        self._indexes.clear()

    def last_id(self) -> int:
        """The highest id, or -1."""
        return max((int(part.ids[-1]) for part in self._fragment_indexes(self.fragments) if len(part.ids)), default=-1)

    def index_of(self, fragments: Collection[int]) -> Index:
        ids, addresses = zip(np.zeros((2, 0), np.int64), *self._fragment_indexes(fragments), strict=True)
        return in_id_order(Index(np.concatenate(ids), np.concatenate(addresses)))

    def lookup(self, ids: np.ndarray) -> np.ndarray:
        """As `index.lookup`, at a cost that does not grow with the number of rows."""
        if "index" in self.__dict__ or len(ids) * len(self.fragments) > 1 << 20:
            return self.index.lookup(ids)
        addresses = np.full(len(ids), -1)
        for part in self._fragment_indexes(self.fragments):
            np.maximum(addresses, part.lookup(ids), out=addresses)
        return addresses

    def _fragment_indexes(self, fragments: Collection[int]) -> list[Index]:
        found = {number: self._indexes.get(self.keys[number]) for number in fragments}
        if unread := sorted(number for number, index in found.items() if index is None):
            index = self.read_index(unread)
            index = index.take(np.argsort(index.addresses >> 32, kind="stable"))
            edges = np.searchsorted(index.addresses >> 32, [*unread, unread[-1] + 1]).tolist()
            for number, start, stop in zip(unread, edges, edges[1:], strict=False):
                found[number] = self._indexes[self.keys[number]] = index.take(slice(start, stop))
            for key in set(self._indexes) - set(self.keys.values()):
                self._indexes.pop(key, None)
        return [index for index in found.values() if index is not None]

    def read_index(self, fragments: Collection[int]) -> Index:
        with self._reading(fragments):
            table = self._scan(fragments, ["id"], with_addresses=True)
        return in_id_order(Index(table["id"].to_numpy(), table["_rowaddr"].to_numpy().view(np.int64)))

    @contextmanager
    def _reading(self, fragments: Collection[int]) -> Iterator[None]:
        """Where Lance fails, name the file that is missing or cut short, if one is."""
        try:
            with reported(f"read {self.uri}"):
                yield
        except StorageError:
            with reported(f"read {self.uri}"):
                for number in fragments:
                    self.check_sizes(number)
            raise

    def take(self, addresses: np.ndarray, columns: Sequence[str]) -> pa.Table:
        """Columns of the given rows, in their order, through Lance. An address of -1 gives NULL."""
        schema = pa.schema([self.schema.field(name) for name in columns])
        found = addresses >= 0
        if not found.all():
            return self.take(addresses[found], columns).take(pa.array(np.cumsum(found) - 1, mask=~found))
        if not len(addresses):
            return schema.empty_table()
        groups = by_fragment(addresses)
        stored = {name: f"`{name}`" for name in columns if self.written(name, groups)}
        with self._reading(groups):
            taken = self._take_stored(addresses, groups, list(stored.values())).columns if stored else []
        values = dict(zip(stored, taken, strict=False))
        arrays = [values.get(field.name, pa.nulls(len(addresses), field.type)) for field in schema]
        return pa.Table.from_arrays(arrays, schema=schema)

    def _take_stored(self, addresses: np.ndarray, groups: Groups, columns: list[str]) -> pa.Table:
        total = sum(self.fragments[number].physical_rows for number in groups)
        # A scan also reads the rows that are not wanted, of which one may be a long episode.
        are_small = len(addresses) >= total or sum(map(self.size, groups)) < total * _SCANNED_ROW_BYTES
        if len(addresses) > 0.8 * total and are_small:
            table, positions, first = self._scan(groups, columns), np.empty_like(addresses), 0
            for number, members in groups.items():
                positions[members] = self._live_rows(number, addresses[members]) + first
                first += self.fragments[number].num_rows
            if first != len(table):
                raise copies.damaged(self.folder, f"{self.home} has {len(table)} rows where its manifest lists {first}")
            is_as_scanned = len(positions) == len(table) and (positions[1:] > positions[:-1]).all()
            return table if is_as_scanned else table.take(positions)
        if (addresses[1:] <= addresses[:-1]).any():  # Older releases of Lance panic at some rows that are out of order.
            ordered, places = np.unique(addresses, return_inverse=True)
            return self._take_stored(ordered, by_fragment(ordered), columns).take(places)
        rows = {number: self._live_rows(number, addresses[members]) for number, members in groups.items()}
        # A dataset reads many fragments more quickly than they do one by one, but is slow to skip deleted rows.
        if len(addresses) > 100 * len(rows) and any(self.fragments[number].deletion_file for number in rows):
            parts = self.folder.each(lambda at: self.dataset.get_fragment(at).take(rows[at].tolist(), columns), rows)
            return pa.concat_tables(parts)
        positions = np.concatenate([self._first_rows[number] + rows[number] for number in rows])
        return self.dataset.take(positions.tolist(), columns)

    def _live_rows(self, fragment: int, addresses: np.ndarray) -> np.ndarray:
        """Positions in a fragment as Lance counts them, which is without the deleted rows."""
        has_deletions = self.fragments[fragment].deletion_file
        return np.searchsorted(self._live(fragment), addresses) if has_deletions else addresses & 0xFFFFFFFF

    @cached_property
    def _first_rows(self) -> dict[int, int]:
        counts = (fragment.num_rows for fragment in self.fragments.values())
        return dict(zip(self.fragments, accumulate(counts, initial=0), strict=False))

    def _live(self, fragment: int) -> np.ndarray:
        """The addresses of the rows that are not deleted, in order."""
        return np.sort(self._fragment_indexes([fragment])[0].addresses, kind="stable")

    def _scan(self, fragments: Collection[int], columns: list[str], with_addresses: bool = False) -> pa.Table:
        chosen = [self.dataset.get_fragment(number) for number in fragments]
        return self.dataset.scanner(
            columns, fragments=chosen, with_row_address=with_addresses, batch_size=1 << 16
        ).to_table()

    def batches(self, addresses: np.ndarray, columns: Sequence[str]) -> Iterator[pa.Table]:
        """`take`, a few MB at a time."""
        numbers, which = np.unique(addresses >> 32, return_inverse=True)
        widths = [self.size(number) // self.fragments[number].physical_rows + 1 for number in numbers.tolist()]
        for span in spans(np.array(widths, np.int64)[which], BATCH_BYTES):
            yield self.take(addresses[span], columns)

    def checked_batches(self, addresses: np.ndarray) -> Iterator[pa.Table]:
        """`batches` of the columns that are written, for whatever copies rows or relies on them to destroy others."""
        fragments = by_fragment(addresses)
        for table in self.batches(addresses, [name for name in self.schema.names if self.written(name, fragments)]):
            with reported(f"read {self.uri}"):
                table.validate(full=True)
                failing = table["id"].filter(~holds(table))
            if len(failing):
                raise self._failing(failing[0].as_py())
            yield table

    def _failing(self, id: int) -> StorageError:
        return copies.damaged(self.folder, f"in {self.home}, the row with id {id} fails its checksum")

    @property
    def arrays(self) -> dict[str, Spec]:
        """The columns that hold lists of numbers."""
        return {name: spec for name, spec in self.specs.items() if spec.codec == RAW and not spec.is_scalar}

    def array_bytes(self, addresses: np.ndarray) -> np.ndarray:
        sizes = np.zeros(len(addresses), np.int64)
        for name, spec in self.arrays.items():
            sizes += np.maximum(self.layout(name, addresses).rows[:, COUNT], 0).astype(np.int64) * spec.itemsize
        return sizes

    def check(self, addresses: np.ndarray) -> None:
        if any(self.size(number) > LARGE_ROW_BYTES for number in by_fragment(addresses)):
            is_large = self.array_bytes(addresses) > LARGE_ROW_BYTES
            for one in addresses[is_large, None]:
                with reported(f"read {self.uri}"):
                    is_intact = self.row_checks(one).holds(0)
                if not is_intact:
                    raise self._failing(self.take(one, ["id"])["id"][0].as_py())
            addresses = addresses[~is_large]
        for _ in self.checked_batches(addresses):
            pass

    def check_once(self, fragments: Collection[int] | None = None) -> None:
        """Check every row of some fragments or of all, unless that has been done before."""
        for number in self.fragments if fragments is None else fragments:
            if self.keys[number] not in self._checked:
                self.check(self.index_of([number]).addresses)
                self._checked.add(self.keys[number])

    def row_checks(self, addresses: np.ndarray) -> RowChecks:
        """What it takes to check these rows later, one by one and without Lance."""
        fragments = by_fragment(addresses)
        described = [field for field in self.schema if is_described(field) and self.written(field.name, fragments)]
        numbers = self.take(addresses, [field.name for field in described if not _is_mapped(field)])
        columns = []
        for field in filter(_is_mapped, described):
            is_list = pa.types.is_large_list(field.type)
            width = entry_bytes(field.type.value_type) if is_list else 0
            columns.append((summed_name(field), self.layout(field.name, addresses), width, is_list))
        return RowChecks(*remainders(numbers, len(addresses)), columns)

    def layout(self, name: str, addresses: np.ndarray) -> Layout:
        """Where the given rows of a list, text or binary column lie in files."""
        result = Layout.absent(len(addresses))
        groups = by_fragment(addresses)
        with self._reading(groups):
            parts = self.folder.each(lambda members: self._fragment_layout(name, addresses[members]), groups.values())
            for members, part in zip(groups.values(), parts, strict=True):
                part.rows[:, PAGE] += len(result.pages)
                result.rows[members] = part.rows
                result.pages.extend(part.pages)
        return result

    def _fragment_layout(self, name: str, addresses: np.ndarray) -> Layout:
        number, field = int(addresses[0] >> 32), self.schema.field(name)
        if mapped := self._map(number, field):
            return mapped.take(addresses & 0xFFFFFFFF)
        key = json.dumps([self.uri, name, self.ids_of([name]), self.fragments[number].to_json()], default=str)
        tables = self.batches(self._live(number), [name])
        layout = cached_column(key, field, (one_array(table.column(0)) for table in tables))
        if (self.uri, name) not in _warned:
            _warned.add((self.uri, name))
            message = f"{name!r} in {self.uri} is not stored as plain arrays, so it is decoded into {cache.folder()}"
            warnings.warn(message, stacklevel=2)
        return layout.take(self._live_rows(number, addresses))
