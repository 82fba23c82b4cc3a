"""A zarr store's arrays.

The zarr library runs whichever codec a store names, pickle among them, and lets a chunk grow to any size. So chunks
are decoded here, by a few codecs that only decompress, into a buffer of the size that the array declares.
"""

import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from rollstore.codecs import pixels
from rollstore.formats.files import reading
from rollstore.formats.flat import read_ahead
from rollstore.formats.rows import Rows
from rollstore.formats.zarr.tree import Tree
from rollstore.schema.errors import InputError, require

MAX_CHUNK_BYTES = 256 << 20
MAX_ABSENT_BYTES = 64 << 20  # beyond a hundred times what the chunks that are there hold
_COMPRESSORS = ("blosc", "zstd", "zlib", "gzip", "lz4", "bz2", "lzma")
_PICTURES = {f"imagecodecs_{name}": name for name in ("jpegxl", "jpeg2k", "jpeg", "png")}


class Array:
    """absent: how many of its chunks have no file, and so hold the fill value."""

    def __init__(self, tree: Tree, name: str, described: dict[str, Any]) -> None:
        self._tree, self.name = tree, name
        with reading(f"the description of {name!r}"):
            meta = _from_version_3(described) if described["zarr_format"] == 3 else described
            self.shape, self._chunk = tuple(meta["shape"]), tuple(meta["chunks"])
            sizes = [*(size + 1 for size in self.shape), *self._chunk]
            if len(self.shape) != len(self._chunk) or not all(type(size) is int and size > 0 for size in sizes):
                raise ValueError(f"the shape {self.shape} and the chunks {self._chunk} do not fit")
            self.dtype = np.dtype(meta["dtype"] if isinstance(meta["dtype"], str) else "V")
            stages = [*(meta.get("filters") or ()), *filter(None, [meta["compressor"]])]
            self._codecs = [str(stage["id"]) for stage in stages]
            self._is_text = self._codecs[:1] == ["vlen-utf8"]
            self._codecs = self._codecs[self._is_text :]
            self._order, self._fill = meta["order"], meta["fill_value"]
            self._prefix, self._separator = meta.get("prefix", []), meta.get("dimension_separator") or "."
        self._grid = [-(-size // chunk) for size, chunk in zip(self.shape, self._chunk, strict=True)]
        self.absent = max(math.prod(self._grid) - tree.chunks_in(name), 0)

    @property
    def is_plain(self) -> bool:
        """Whether it holds numbers or text, and no Python objects or records."""
        return self._is_text or self.dtype.kind in "biufU"

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be read, if it cannot."""
        known = (*_COMPRESSORS, *_PICTURES)
        if len(self._codecs) > 1 or not set(self._codecs) <= set(known):
            return f"is encoded by {' and '.join(self._codecs)}, and not by just one of {', '.join(known)}"
        band = math.prod(self._chunk) * math.prod(self._grid[1:]) * self.dtype.itemsize
        if band > MAX_CHUNK_BYTES:
            return f"has chunks of {band:,} bytes, over the limit of {MAX_CHUNK_BYTES:,}"
        held = math.prod(self._grid) - self.absent
        if (self.absent - 100 * held) * math.prod(self._chunk) * self.dtype.itemsize > MAX_ABSENT_BYTES:
            return f"claims far more values than the store holds: {self.absent:,} of its chunks are absent"
        return None

    def rows(self) -> Rows:
        """An array without dimensions has one entry."""
        if self.obstacle:
            raise InputError(f"{self.name!r} {self.obstacle}")
        count, size = (self.shape or (1,))[0], (self._chunk or (1,))[0]
        dtype = np.dtype(object) if self._is_text else self.dtype.newbyteorder("=")

        def read(start: int, stop: int) -> np.ndarray:
            return np.ascontiguousarray(self._band(start // size)[: stop - start], dtype)

        return read_ahead(Rows(read, count, self.shape[1:], dtype, repr(self.name)), size, least=0)

    def mark(self, row: int, rows: Rows) -> Any:
        """Something of one entry for a key. Versions of a lossy decoder differ, so of a picture it is the file."""
        if set(self._codecs) & set(_PICTURES):
            return self._stored((row // self._chunk[0], *[0] * len(self.shape[1:])))[1]
        return rows.between(row, row + 1)

    def _band(self, number: int) -> np.ndarray:
        """The chunks that begin at the same row, side by side."""
        if not self.shape:
            return self._decoded(()).reshape(1)
        places = list(itertools.product(*map(range, self._grid[1:])))
        if len(places) == 1:
            band = self._decoded((number, *places[0]))
        else:
            shape = [count * size for count, size in zip([1, *self._grid[1:]], self._chunk, strict=True)]
            band = np.empty(shape, object if self._is_text else self.dtype)
            for place in places:
                corner = zip((0, *place), self._chunk, strict=True)
                band[tuple(slice(at * size, (at + 1) * size) for at, size in corner)] = self._decoded((number, *place))
        return band[(slice(None), *map(slice, self.shape[1:]))]

    def _stored(self, place: tuple[int, ...]) -> tuple[str, bytes | None]:
        name = f"{self.name}/{self._separator.join([*self._prefix, *map(str, place)]) or 0}"
        return name, self._tree.read(name, 2 * MAX_CHUNK_BYTES)

    def _decoded(self, place: tuple[int, ...]) -> np.ndarray:
        name, data = self._stored(place)
        if data is None:
            if self._fill is None:
                raise InputError(f"the chunk {name} is missing")
            is_text = self._is_text or self.dtype.kind == "U"
            return np.full(self._chunk, self._fill or "" if is_text else self._fill, object if is_text else self.dtype)
        size = MAX_CHUNK_BYTES if self._is_text else math.prod(self._chunk) * self.dtype.itemsize
        try:
            if self._codecs and self._codecs[0] in _PICTURES:
                out = np.zeros([each for each in self._chunk if each > 1], self.dtype)
                return _decoder(_PICTURES[self._codecs[0]])(data, out=out).reshape(self._chunk)
            content = _decompressed(self._codecs[0], data, size) if self._codecs else memoryview(data)
            values = _texts(content) if self._is_text else np.frombuffer(content, self.dtype)
            return values.reshape(self._chunk, order=self._order)
        except (RuntimeError, ValueError) as error:
            raise InputError(f"the chunk {name} is damaged: {error}") from None


def _decoder(codec: str) -> Any:
    return getattr(require("imagecodecs", "zarr"), f"{codec}_decode")


def _decompressed(codec: str, data: bytes, size: int) -> memoryview:
    if codec == "blosc" and (len(data) < 16 or int.from_bytes(data[12:16], "little") != len(data)):
        raise ValueError("it is not as long as its header says")  # Blosc would read past its end.
    out = np.empty(size + 1, np.uint8)  # Some decoders stop without a word when the buffer is full.
    return memoryview(_decoder(codec)(data, out=out.data, **({"header": True} if codec == "lz4" else {})))


def _texts(content: memoryview) -> np.ndarray:
    """After a count, each text follows its length."""
    texts, at = [], 4
    while at < len(content):
        start = at + 4
        at = start + int.from_bytes(content[at:start], "little")
        texts.append(str(content[start:at], "utf-8"))
    if at != len(content):
        raise ValueError("its last text is cut short")
    return np.array(texts, object)


def _from_version_3(described: dict[str, Any]) -> dict[str, Any]:
    stages = {stage["name"]: stage.get("configuration", {}) for stage in described["codecs"]}
    order = ">" if stages.pop("bytes", {}).get("endian") == "big" else "<"
    kind, keys = described["data_type"], described["chunk_key_encoding"]
    is_number = isinstance(kind, str) and kind.startswith(("bool", "int", "uint", "float"))
    is_default = keys["name"] == "default"
    return {
        "shape": described["shape"],
        "chunks": described["chunk_grid"]["configuration"]["chunk_shape"],
        "dtype": np.dtype(kind).newbyteorder(order).str if is_number else "O",
        "filters": [{"id": name} for name in stages],
        "compressor": None,
        "order": "C",
        "fill_value": described["fill_value"],
        "prefix": ["c"] * is_default,
        "dimension_separator": keys.get("configuration", {}).get("separator", "/" if is_default else "."),
    }


def arrays_of(tree: Tree) -> dict[str, Array]:
    described = {name: tree.json(file) for name, file in sorted(tree.described.items())}
    return {name: Array(tree, name, each) for name, each in described.items() if each.get("node_type") != "group"}


def as_bytes(rows: Rows) -> Rows | None:
    """RGB pictures of floats as uint8, if every value of the whole array is exactly one. Those in 0..1 stay."""
    is_rgb = len(rows.shape) == 3 and 3 in (rows.shape[0], rows.shape[2])
    if rows.dtype.kind != "f" or not is_rgb or not pixels.is_frame(np.dtype(np.uint8), rows.shape):
        return None
    brightest = 0
    for block in rows.blocks():
        with np.errstate(invalid="ignore"):
            levels = block.astype(np.uint8)
        if not np.array_equal(levels, block):
            return None
        brightest = max(brightest, int(levels.max()))
    converted = replace(rows, read=lambda start, stop: rows.read(start, stop).astype(np.uint8), dtype=np.dtype("u1"))
    return converted if brightest > 1 else None
