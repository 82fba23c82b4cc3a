"""What cannot be mapped in place is decoded once by Lance into a local Arrow file, and that is mapped."""

import os
import uuid
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa

from rollstore import posix
from rollstore.schema.arrow import is_present, leaves
from rollstore.schema.errors import StorageError
from rollstore.schema.layout import Layout, Page
from rollstore.storage import cache
from rollstore.storage.pages import locate_rows


def cached_column(key: str, field: pa.Field, arrays: Iterator[pa.Array]) -> Layout:
    """The layout of the rows of `arrays`, which are read only if they are not cached. `key` must identify them."""
    path = os.path.join(cache.folder(), cache.name_of(key) + cache.DECODED)
    with suppress(OSError, pa.ArrowInvalid):  # The file is not there yet, or is torn.
        os.utime(path)
        return _locate(path)
    os.makedirs(cache.folder(), 0o700, exist_ok=True)
    scratch = f"{path}.{uuid.uuid4().hex}.tmp"
    schema = pa.schema([("values", pa.large_string() if pa.types.is_string(field.type) else field.type)])
    try:
        with open(scratch, "wb") as file:
            with pa.ipc.new_file(file, schema) as writer:
                for array in arrays:
                    writer.write_batch(pa.record_batch([_plain(field.name, array)], schema=schema))
            file.flush()
            posix.sync(file.fileno())
        cache.make_room(os.path.getsize(scratch))
        os.replace(scratch, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(scratch)
    return _locate(path)


def _plain(name: str, array: pa.Array) -> pa.Array:
    """`array` without NULL inside its rows, which mapped values cannot express. A missing float is NaN."""
    if not pa.types.is_large_list(array.type):
        return array.cast(pa.large_string()) if pa.types.is_string(array.type) else array
    entries = array.values
    values = leaves(entries)
    if not entries.null_count and not values.null_count:
        return array
    if not pa.types.is_floating(values.type):
        raise StorageError(f"field {name!r} has NULL inside an episode, which only a float field can hold (as NaN)")
    filled = values.to_numpy(zero_copy_only=False).reshape(len(entries), -1).copy()
    filled[~is_present(entries)] = np.nan
    values = pa.array(filled.reshape(-1))
    if pa.types.is_fixed_size_list(entries.type):
        values = pa.FixedSizeListArray.from_arrays(values, entries.type.list_size)
    offsets = pa.array(array.offsets.to_numpy())
    return pa.LargeListArray.from_arrays(offsets, values, mask=array.is_null())


def _locate(path: str) -> Layout:
    with pa.memory_map(path) as file:
        mapped = file.read_buffer()
    reader = pa.ipc.open_file(mapped)
    pages, counts, null = [], [], []
    for index in range(reader.num_record_batches):
        array = reader.get_batch(index).column(0)
        is_list = pa.types.is_large_list(array.type)
        counts.append(np.diff(array.offsets.to_numpy()) if is_list else np.ones(len(array), np.int64))
        null.append(~is_present(array))
        entries = array.values if is_list else array
        count = int(counts[-1].sum())
        if not count:
            continue
        buffers = leaves(entries).buffers()
        if pa.types.is_large_string(entries.type) or pa.types.is_large_binary(entries.type):
            position = buffers[2].address - mapped.address if buffers[2] and buffers[2].size else 0
            size = buffers[2].size if position else 0
            # Arrow's offsets begin with a 0 that a Lance page leaves out.
            pages.append(Page(path, count, position, size, buffers[1].address - mapped.address + 8, 2**62))
        else:
            size = len(leaves(entries)) // len(entries) * count * leaves(entries).type.byte_width
            pages.append(Page(path, count, buffers[1].address - mapped.address, size))
    return locate_rows(pages, np.concatenate(counts), np.concatenate(null))
