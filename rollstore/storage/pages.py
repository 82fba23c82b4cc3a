"""Finding plain values in Lance 2.0 data files, so that readers can map them.

Only encodings that are recognised in full are mapped. Anything else is `None` here and goes through the cache.
"""

import os
from functools import partial

import numpy as np
import pyarrow as pa
from lance.fragment import FragmentMetadata

from rollstore import posix
from rollstore.schema.errors import StorageError
from rollstore.schema.layout import COUNT, OFFSET, PAGE, Layout, Page, starts_of
from rollstore.storage.backends.base import Backend
from rollstore.storage.footer import StoredPage, read_columns


def map_column(
    folder: Backend, table: str, fragment: FragmentMetadata, ids: list[int], kind: pa.DataType
) -> Layout | None:
    """The layout of a column's physical rows in one fragment. ids: Lance's for the column and for a list's items."""
    if fragment.overlays:
        return None
    file = next((file for file in fragment.files if ids[-1] in file.fields), None)
    if file is None:
        return Layout.absent(fragment.physical_rows)
    if (file.file_major_version, file.file_minor_version) != (2, 0) or file.base_id is not None:
        return None
    name = f"{table}/data/{file.path}"
    size = file.file_size_bytes or (entry.size if (entry := folder.stat(name)) else 0)
    whole = Page(folder.path(name), 0, 0, size, remote=folder.remote(name, size))
    try:
        indices = [file.column_indices[file.fields.index(field)] for field in ids]
        return _map_pages(whole, read_columns(partial(_read, whole), size, indices), kind, fragment.physical_rows)
    except ValueError as error:
        raise StorageError(f"{whole.path} is damaged: {error}; run `rollstore verify`") from None


def _map_pages(file: Page, columns: list[list[StoredPage]], kind: pa.DataType, rows: int) -> Layout | None:
    is_list = len(columns) > 1
    pages = _leaf_pages(file, columns[-1], entry_bytes(kind.value_type if is_list else kind))
    if pages is None or any(
        page.encoding.kind not in ("list" if is_list else "binary", "nulls") for page in columns[0]
    ):
        return None
    if sum(page.rows for page in columns[0]) != rows:
        raise ValueError("its pages do not have the rows that the manifest lists")
    counts, null = map(np.concatenate, zip(*(_extents(file, page) for page in columns[0]), strict=True))
    if is_list and any(page.encoding.kind == "binary" and _extents(file, page)[1].any() for page in columns[1]):
        return None  # There is NULL text inside a list.
    if len(counts) != rows or counts.min() < 0 or counts.sum() != sum(page.entries for page in pages):
        if any(page.encoding.kind == "nulls" for page in columns[-1]):
            return None  # There are NULL values inside a list.
        raise ValueError("its row lengths do not match its values")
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


def _leaf_pages(file: Page, column: list[StoredPage], width: int) -> list[Page] | None:
    pages = []
    for encoding, rows, buffers in column:
        if not rows:
            continue  # Lance writes such a page, in any encoding, for lists that are all empty.
        if encoding.kind == "binary" and not width:
            (ends, ends_size), (position, size) = buffers
            pages.append(Page(file.path, ends_size // 8, position, size, ends, encoding.modulus, file.remote))
        elif encoding.kind == "values" and encoding.width == width and buffers[0][1] % width == 0:
            pages.append(Page(file.path, buffers[0][1] // width, *buffers[0], remote=file.remote))
        elif encoding.kind != "nulls":
            return None
    return [page for page in pages if page.entries]


def entry_bytes(kind: pa.DataType) -> int:
    """The width of a fixed-width entry, and 0 for any other."""
    if pa.types.is_fixed_size_list(kind):
        return int(kind.list_size) * entry_bytes(kind.value_type)
    return int(kind.bit_width) // 8 if pa.types.is_primitive(kind) else 0


def _read(file: Page, position: int, size: int) -> bytes:
    if not 0 <= position <= file.size - size:
        raise ValueError("its footer points outside it")
    if file.remote:
        return file.remote.read(position, position + size)
    descriptor = os.open(file.path, os.O_RDONLY)
    try:
        content = posix.read_at(descriptor, size, position)
    finally:
        os.close(descriptor)
    if len(content) < size:
        raise ValueError("it is cut short")
    return content


def _extents(file: Page, page: StoredPage) -> tuple[np.ndarray, np.ndarray]:
    """How many entries each row of a page has, and whether it is NULL."""
    if page.encoding.kind == "nulls":
        return np.zeros(page.rows, np.int64), np.ones(page.rows, bool)
    ends = np.frombuffer(_read(file, *page.buffers[0]), np.int64)
    null = ends >= page.encoding.modulus
    ends = ends - null * page.encoding.modulus
    sizes = np.diff(ends, prepend=0)
    # Lance trusts these too, and may be given the page next.
    most = page.buffers[1][1] if page.encoding.kind == "binary" else page.encoding.modulus - 1
    if len(ends) != page.rows or (len(ends) and (min(ends.min(), sizes.min()) < 0 or ends[-1] > most)):
        raise ValueError("its offsets are out of order or point outside their page")
    return np.ones(len(ends), np.int64) if page.encoding.kind == "binary" else sizes, null
