"""Storing an array that is too large to hold."""

import tempfile

import numpy as np

from rollstore import codecs
from rollstore.formats.rows import Rows
from rollstore.schema.errors import InputError
from rollstore.storage.failures import reported
from rollstore.write.blocks import Clips
from rollstore.write.catalog import default_axis
from rollstore.write.sink import Sink


def in_blocks(sink: Sink, name: str, rows: Rows) -> Clips | np.ndarray:
    """Frames are encoded as they are read. Lance takes other entries only in one piece, which is a mapped file."""
    catalog = sink.catalog
    axis = catalog.axis(name, default_axis(name))
    try:
        first = None if catalog.is_ragged(name) else catalog.convert(name, rows.between(0, 1), axis)
        if first is None or not first.spec.is_image or first.spec.codec == "encoded":
            return through_file(rows)
        spec, clips = first.spec, []
        size = codecs.codec(spec.codec).chunk_frames(spec.itemsize)
        for block in rows.blocks(size):
            frames = (catalog.convert(name, block, axis, spec) or first).entries
            chunks = (frames[start : start + size].copy() for start in range(0, len(frames), size))
            clips += [sink.pipeline.frames(spec, chunk, catalog.field(name).quality) for chunk in chunks]
    except InputError as error:
        raise InputError(f"field {name!r}: {error}") from None
    return Clips(spec.codec, spec.shape, clips, spec.dtype)


def through_file(rows: Rows) -> np.memmap:
    """The file has no name."""
    with reported(f"copy {rows.what} through {tempfile.gettempdir()}"), tempfile.TemporaryFile() as file:
        for block in rows.blocks():
            file.write(np.ascontiguousarray(block, rows.dtype).reshape(-1).view(np.uint8).data)
        file.flush()
        return np.memmap(file, rows.dtype, "r", shape=(len(rows), *rows.shape))
