"""Finding plain values in Lance 2.0 data files, so that readers can map them.

Only encodings that are recognised in full are mapped. Anything else is `None` here and goes through the cache.
"""

import re
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from lance.file import LanceFileReader

from rollstore.schema.errors import StorageError
from rollstore.schema.layout import COUNT, OFFSET, PAGE, Layout, Page, starts_of
from rollstore.storage.backends.bucket import Home

_NOISE = re.compile(r"ArrayEncoding|array_encoding|Some|[^\w]+")
_FLAT = r"Flat Flat bits_per_value {} buffer Buffer buffer_index {} buffer_type Page compression None"
_NO_NULLS = "Nullable Nullable nullability NoNulls NoNull values "
_OFFSETS = _NO_NULLS + _FLAT.format(64, 0)
_VECTOR = _NO_NULLS + r"FixedSizeList FixedSizeList dimension (\d+) has_validity false items "
_VALUES = re.compile(f"(?:{_VECTOR})?" + _NO_NULLS + _FLAT.format("(8|16|32|64)", 0))
_LIST = re.compile(rf"List List offsets {_OFFSETS} null_offset_adjustment (\d+) num_items (\d+)")
_BYTES = re.compile(rf"Binary Binary indices {_OFFSETS} bytes {_FLAT.format(8, 1)} null_adjustment (\d+)")
_ALL_NULL = "Nullable Nullable nullability AllNulls AllNull"

_FOOTERS_KEPT = 4096


@dataclass(frozen=True)
class _Stored:
    """One page as the footer describes it: its encoding in plain words, and its buffers' positions and sizes."""

    encoding: str
    buffers: tuple[tuple[int, int], ...]


_footers: OrderedDict[str, list[list[_Stored]]] = OrderedDict()
_encodings: dict[str, str] = {}
_footers_lock = threading.Lock()


def _footer(path: str, options: dict[str, str] | None) -> list[list[_Stored]]:
    """The pages of each column. Data files never change, so recent ones are remembered."""
    known = _footers.get(path)
    columns = None if known else LanceFileReader(path, storage_options=options).metadata().columns
    with _footers_lock:
        _footers[path] = footer = known or [[_describe(page) for page in column.pages] for column in columns or ()]
        _footers.move_to_end(path)
        if len(_footers) > _FOOTERS_KEPT:
            _footers.popitem(last=False)
    return footer


def _describe(page: Any) -> _Stored:
    text = page.encoding
    if len(_encodings) > 1000:
        _encodings.clear()
    if text not in _encodings:
        _encodings[text] = " ".join(_NOISE.sub(" ", text).split())
    return _Stored(_encodings[text], tuple((buffer.position, buffer.size) for buffer in page.buffers))


def map_column(folder: Home, table: str, fragment: Any, field_ids: list[int], kind: pa.DataType) -> Layout | None:
    """The layout of a column's physical rows in one fragment.

    field_ids: Lance's id of the column and, for a list, of its items.
    """
    if fragment.overlays:
        return None
    file = next((file for file in fragment.files if field_ids[-1] in file.fields), None)
    if file is None:
        return Layout.absent(fragment.physical_rows)
    if (file.file_major_version, file.file_minor_version) != (2, 0) or getattr(file, "base_id", None) is not None:
        return None
    name = f"{table}/data/{file.path}"
    path, size = folder.path(name), 0 if folder.is_local else file.file_size_bytes
    if not size:
        if (entry := folder.stat(name)) is None:
            raise StorageError(f"{path} is missing; run `rollstore verify`")
        size = entry.size
    whole = Page(path, 0, 0, size, remote=folder.remote(name, size))
    if file.file_size_bytes and size != file.file_size_bytes:
        raise StorageError(
            f"{path} is damaged: it has {size} bytes, not {file.file_size_bytes}; run `rollstore verify`"
        )
    footer = _footer(path, folder.options)
    columns = [footer[file.column_indices[file.fields.index(field)]] for field in field_ids]
    if any(position + length > size for column in columns for page in column for position, length in page.buffers):
        raise StorageError(f"{path} is damaged: a page lies beyond its end; run `rollstore verify`")

    is_list = len(columns) > 1
    pages = _leaf_pages(whole, columns[-1], kind.value_type if is_list else kind)
    if pages is None:
        return None
    extents = _list_extents(whole, columns[0]) if is_list else _scalar_extents(pages)
    if extents is None:
        return None
    counts, null = extents
    if is_list and any(
        page.ends >= 0 and _read_ends(page, page.ends, page.entries).max() >= page.modulus for page in pages
    ):
        return None  # NULL text inside a list
    if len(counts) != fragment.physical_rows or counts.min() < 0 or counts.sum() != sum(page.entries for page in pages):
        if any(page.encoding == _ALL_NULL for page in columns[-1]):
            return None
        raise StorageError(f"{path} is damaged: its row lengths do not match its values; run `rollstore verify`")
    return locate_rows(pages, counts, null)


def locate_rows(pages: list[Page], counts: np.ndarray, null: np.ndarray) -> Layout:
    """The layout of rows that fill `pages` in order. A NULL row may hide entries, which it skips."""
    page_starts = starts_of(np.array([page.entries for page in pages], np.int64))
    row_starts = starts_of(counts)[:-1]
    rows = np.empty((len(counts), 3), np.int32)
    page = np.searchsorted(page_starts[1:-1], row_starts, "right")
    offset = row_starts - page_starts[page]
    if max(offset.max(initial=0), counts.max(initial=0)) >= 2**31:
        raise StorageError("a row or page has 2**31 entries or more, which is more than can be mapped")
    rows[:, PAGE], rows[:, OFFSET], rows[:, COUNT] = page, offset, np.where(null, -1, counts)
    return Layout(pages, rows)


def _leaf_pages(file: Page, column: list[_Stored], kind: pa.DataType) -> list[Page] | None:
    pages = []
    for page in column:
        if page.encoding == _ALL_NULL:
            continue  # the page of rows that are all empty; if it does hold NULLs, the counts will not add up
        if match := _BYTES.fullmatch(page.encoding):
            (ends, ends_size), (position, size) = page.buffers
            pages.append(Page(file.path, ends_size // 8, position, size, ends, int(match[1]), file.remote))
        elif match := _VALUES.fullmatch(page.encoding):
            width = int(match[1] or 1) * int(match[2]) // 8
            ((position, size),) = page.buffers
            if width != entry_bytes(kind) or size % width:
                return None
            pages.append(Page(file.path, size // width, position, size, remote=file.remote))
        else:
            return None
    return [page for page in pages if page.entries]


def entry_bytes(kind: pa.DataType) -> int:
    """The width of a fixed-width entry, and 0 for any other."""
    if pa.types.is_fixed_size_list(kind):
        return int(kind.list_size) * entry_bytes(kind.value_type)
    return int(kind.bit_width) // 8 if pa.types.is_primitive(kind) else 0


def _read_ends(file: Page, position: int, count: int) -> np.ndarray:
    if file.remote:
        return np.frombuffer(file.remote.read(position, position + 8 * count), np.int64)
    return np.fromfile(file.path, np.int64, count, offset=position)


def _list_extents(file: Page, column: list[_Stored]) -> tuple[np.ndarray, np.ndarray] | None:
    counts, null = [], []
    for page in column:
        match = _LIST.fullmatch(page.encoding)
        if match is None:
            return None
        position, size = page.buffers[0]
        ends, modulus = _read_ends(file, position, size // 8), int(match[1])
        null.append(ends >= modulus)
        counts.append(np.diff(np.where(null[-1], ends - modulus, ends), prepend=0))
    return (np.concatenate(counts), np.concatenate(null)) if counts else None


def _scalar_extents(pages: list[Page]) -> tuple[np.ndarray, np.ndarray] | None:
    if not pages or any(page.ends < 0 for page in pages):
        return None
    null = np.concatenate([_read_ends(page, page.ends, page.entries) >= page.modulus for page in pages])
    return np.ones(len(null), np.int64), null
