"""From the text in a CSV file's cells to numbers, flags and lists. A column has one type, which all its cells fit."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollstore.formats.files import blaming
from rollstore.formats.mapping import FieldMap
from rollstore.formats.rollout import usual_name
from rollstore.formats.tables.columns import episode_columns
from rollstore.formats.tables.file import TableFile, is_number, leaf_of
from rollstore.query.csv import read_cells
from rollstore.schema.errors import InputError
from rollstore.schema.spelling import argument
from rollstore.storage.failures import reported

# These find cells that are meant as values, though no kind reads them, so that they do not pass for text.
_DIGITS = r"[.,]?\p{Nd}[\p{Nd}.,'\x{2019}\pZ]*(e[-+]?\d+)?"
_NUMBER = rf"['=]?[-+\x{{2212}}(]?\s?\p{{Sc}}?\s?[-+]?{_DIGITS}(%|\p{{Sc}}|[a-z°/]{{1,3}})?[-)]?"
_LIST = r"([a-z.]*\d*\(|\[)([\[(\s]|[a-z.]+\d*\()*([-+]?\.?\d|nan|none|null|true|false).*[\])]"
_MEANT_AS_VALUE = rf'(?s)^(="?)?({_NUMBER}|{_LIST}|true|false)"?$'
_MEANT_AS_EMPTY = r"^(n/?a|<na>|nan|null|none|missing|[-?.]+|#\S+)$"
_DATE = r"^\d+\.\d\d?\.\d+$"
_GROUPED = r"^[-+]?[1-9]\d?\d?[.,]\d\d\d$"
_JSON = {"(": "[", ")": "]", "nan": "NaN", "inf": "Infinity", "True": "true", "False": "false", ".": ".0"}


def _integers(kind: pa.DataType, cells: pa.Array) -> pa.Array:
    numbers = cells.cast(kind)
    if pc.any(pc.starts_with(cells.filter(pc.less(numbers, pa.scalar(0, kind))), "0")).as_py():
        raise ValueError("Arrow wraps a large hexadecimal number around")
    return numbers


def _floats(cells: pa.Array) -> pa.Array:
    numbers = cells.cast(pa.float64())
    large = cells.filter(pc.greater_equal(pc.abs(numbers), 2.0**53)).to_pylist()
    if any(cell[-1].isdigit() and np.isinf(float(cell)) for cell in large):
        raise ValueError("a number is too large for a float")
    if any(cell.lstrip("+-").isdigit() and int(cell) != int(float(cell)) for cell in large):
        raise ValueError("an integer would be rounded")
    return numbers


def _comma_floats(cells: pa.Array) -> pa.Array:
    if pc.any(pc.match_substring(cells, ".")).as_py():
        raise ValueError("it has both points and commas")
    return _floats(pc.replace_substring(cells, ",", "."))


def _flags(cells: pa.Array) -> pa.Array:
    return cells.cast(pa.bool_())


def _list(cell: str) -> object:
    """As JSON, Python or NumPy print one."""
    if "," not in cell:
        cell = re.sub(r"(?<=[^\s\[(])\s+(?=[^\s\])])", ",", cell)
    return json.loads(re.sub(r"[()]|nan|inf|True|False|(?<=\d)\.(?!\d)", lambda found: _JSON[found[0]], cell))


def _lists(leaf: pa.DataType, depth: int, cells: pa.Array) -> pa.Array:
    if not pc.all(
        pc.match_substring_regex(cells, rf"^(\[|\(.*,)(\s*[\[(]){{{depth - 1}}}|^\[\]$"), min_count=0
    ).as_py():
        raise ValueError("these are no lists")
    lists, kind = pa.array([cell and _list(cell) for cell in cells.to_pylist()]), leaf
    if leaf_of(lists.type) not in (leaf, pa.null(), pa.int64() if leaf == pa.float64() else leaf):
        raise ValueError("these are lists of another type")
    for _ in range(depth):
        kind = pa.list_(kind)
    return lists.cast(kind)


# A column is of the first kind that reads all of its cells, and otherwise text.
_KINDS: tuple[Callable[[pa.Array], pa.Array], ...] = (
    partial(_integers, pa.int64()),
    partial(_integers, pa.uint64()),
    _floats,
    _comma_floats,
    _flags,
    *(partial(_lists, leaf, depth) for depth in (1, 2, 3) for leaf in (pa.int64(), pa.float64(), pa.bool_())),
)
_MARKS = {_KINDS.index(_floats): ".", _KINDS.index(_comma_floats): ","}


def _attempt(kind: int, cells: pa.Array) -> pa.Array | None:
    with suppress(ValueError, TypeError, OverflowError, RecursionError, pa.ArrowException):
        return _KINDS[kind](cells)
    return None


class _Column:
    def __init__(self, name: str, is_id: bool) -> None:
        self.name, self.kind, self._is_id = name, 0, is_id
        self.restart()

    def restart(self) -> None:
        self.filled = self.meant_as_values = 0
        self.odd: tuple[int, str] | None = None  # the cell that made it text, and its row
        self.doubtful: tuple[int, str] | None = None  # a cell whose mark may separate thousands
        self.has_decimals = False
        self._spellings: dict[object, str] = {}  # of each id
        self._confused: tuple[str, str] | None = None  # two ids that are one number

    def read(self, given: pa.Array, cells: pa.Array, rows: np.ndarray) -> pa.Array:
        """cells: those given, without the spaces around them."""
        self.filled += len(cells) - cells.null_count
        while self.kind < len(_KINDS) and (values := _attempt(self.kind, cells)) is None:
            self.kind += 1
        if self.kind == len(_KINDS):
            self._weigh_text(cells, rows)
            self._confused = None
            return given
        assert values is not None
        if self._is_id and is_number(values.type):
            self._compare_ids(cells.drop_null().unique())
        if self.kind in _MARKS and not self.has_decimals:
            is_grouped = pc.match_substring_regex(cells, _GROUPED)
            is_marked = pc.match_substring(cells, _MARKS[self.kind])
            self.has_decimals = bool(pc.any(pc.and_not(is_marked, is_grouped)).as_py())
            if not self.doubtful and (at := pc.index(is_grouped, True).as_py()) >= 0:
                self.doubtful = rows[at], cells[at].as_py()
        return values

    def _compare_ids(self, cells: pa.Array) -> None:
        for number, cell in zip(_KINDS[self.kind](cells).to_pylist(), cells.to_pylist(), strict=True):
            spelling = re.sub(r"[.,]0*$", "", cell.lower())
            if (first := self._spellings.setdefault(number, spelling)) != spelling:
                self._confused = first, spelling

    def _weigh_text(self, cells: pa.Array, rows: np.ndarray) -> None:
        is_value = pc.match_substring_regex(cells, _MEANT_AS_VALUE, ignore_case=True)
        count = pc.sum(pc.and_not(is_value, pc.match_substring_regex(cells, _DATE)), min_count=0).as_py()
        self.meant_as_values += count
        self.filled -= pc.sum(pc.match_substring_regex(cells, _MEANT_AS_EMPTY, ignore_case=True), min_count=0).as_py()
        if self.meant_as_values and not self.odd:
            # The cell to blame is the one after the longest run that some kind reads.
            at = max(_readable(kind, cells) for kind in range(len(_KINDS)))
            self.odd = (rows[at], cells[at].as_py()) if at < len(cells) else None

    def check(self, marks: set[str], delimiter: str) -> None:
        """marks: those that some cell of the file shows to be decimal."""
        if self._confused:
            raise InputError(
                f"column {self.name!r} tells episodes, and {' and '.join(map(repr, self._confused))} are one number. "
                "Write them alike if they are one episode, or else put a letter before every id"
            )
        if self.meant_as_values * 2 >= self.filled > 0:
            place = f"row {self.odd[0]} has {self.odd[1][:60]!r}" if self.odd else "it has values of several kinds"
            raise InputError(
                f"column {self.name!r} seems to hold numbers, flags or lists, but {place}. Write them plainly and in "
                "one way, without units or thousands separators, and leave a missing one empty; or leave the column "
                f"out with {argument('without')}. A column that is really text can come in a Parquet file"
            )
        if self.doubtful and not self.has_decimals:
            mark = _MARKS[self.kind]
            if marks != {mark} and (mark == "," or marks or delimiter == ";"):
                raise InputError(
                    f"column {self.name!r}, row {self.doubtful[0]}: the {mark!r} in {self.doubtful[1]!r} may mark "
                    "decimals or thousands; save the table with commas between cells, decimal points and no separators"
                )


def _readable(kind: int, cells: pa.Array) -> int:
    """How many of the first cells are of a kind."""
    low, high = 0, len(cells)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (low, middle - 1) if _attempt(kind, cells[:middle]) is None else (middle, high)
    return low


class _Sheet:
    def __init__(self, path: Path, field_map: FieldMap) -> None:
        self.path, self._map, self.columns = path, field_map, list[_Column]()
        self.delimiter, self.above = ",", 0

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Without empty rows. The columns' kinds may change from one batch to the next."""
        done, has_header = 0, False
        for column in self.columns:
            column.restart()
        with closing(read_cells(self.path)) as parts:
            for batch, self.delimiter, skipped in parts:
                cells = [_trimmed(each) for each in batch.columns]
                filled = np.sum([each.is_valid().to_numpy(zero_copy_only=False) for each in cells], 0)
                kept = np.flatnonzero(filled)
                if not has_header and len(kept):
                    # A spreadsheet pads a title to the width of its table.
                    titles = int(np.argmax(filled[kept] > 1))
                    self.columns = self.columns or _header([each[kept[titles]].as_py() for each in cells], self._map)
                    self.above, has_header, kept = titles, True, kept[titles + 1 :]
                if len(kept):
                    rows, triples = kept + done + skipped + 1, zip(self.columns, batch.columns, cells, strict=True)
                    arrays = [column.read(given.take(kept), own.take(kept), rows) for column, given, own in triples]
                    yield pa.record_batch(arrays, [column.name for column in self.columns])
                done += len(batch)

    def write(self, file: IO[bytes]) -> bool:
        """False if a later row has changed a column's type, so that all must be read again."""
        writer, is_settled = None, True
        file.truncate(file.seek(0))
        try:
            for batch in self.batches():
                kinds = [column.kind for column in self.columns]
                if writer is None:
                    writer, first = (
                        pq.ParquetWriter(file, batch.schema, compression="none", use_dictionary=False),
                        kinds,
                    )
                if is_settled := kinds == first:
                    writer.write_batch(batch)
        finally:
            if writer:
                writer.close()
        if writer is None:
            raise InputError("it has no rows below a header")
        return is_settled


def _trimmed(cells: pa.Array) -> pa.Array:
    cells = pc.utf8_trim(cells, " \t\r\n\xa0\u200b\ufeff\x1a")
    return pc.if_else(pc.equal(cells, ""), None, cells)


def _header(cells: list[str | None], field_map: FieldMap) -> list[_Column]:
    names = [cell or f"column {number}" for number, cell in enumerate(cells, 1)]
    if 2 * sum(bool(re.fullmatch(r"[-+\d.,e]*\d", name)) for name in names) > len(names):
        raise InputError(f"its first row must be a header that names the columns, and it is {', '.join(names):.200}")
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"its header names two columns {twice[0]!r}")
    ids = episode_columns(names, field_map)
    return [_Column(name, name in ids) for name in names]


def _ends_within_a_line(path: Path) -> bool:
    """A number that has lost its last digits is still a number. Gzip has a checksum, which tells of that."""
    with path.open("rb") as file:
        is_gzipped = file.read(2) == b"\x1f\x8b"
        file.seek(-1, os.SEEK_END)
        return not is_gzipped and file.read() not in b"\r\n\x1a"


def read_text(path: Path, field_map: FieldMap, notes: list[str]) -> TableFile:
    """The table passes through a Parquet file that has no name."""
    sheet = _Sheet(path, field_map)
    with reported(f"copy {path} through {tempfile.gettempdir()}"), blaming(path):
        with tempfile.TemporaryFile() as file:
            while not sheet.write(file):
                pass
            file.flush()
            table = TableFile(path, pa.OSFile(os.dup(file.fileno())))
        marks = {_MARKS[column.kind] for column in sheet.columns if column.has_decimals}
        wanted = [column for column in sheet.columns if not field_map.leaves_out(column.name, usual_name(column.name))]
        for column in wanted:
            column.check(marks, sheet.delimiter)
    notes += [f"column {each.name!r} is text, though some cells are numbers" for each in wanted if each.meant_as_values]
    if _ends_within_a_line(path):
        notes.append(f"{path.name} has no line end after its last row, so its last cell may be cut short")
    notes += ["table has decimal commas"] * ("," in marks)
    notes += [f"table has {sheet.above} line(s) above its header, which are left out"] * bool(sheet.above)
    return table
