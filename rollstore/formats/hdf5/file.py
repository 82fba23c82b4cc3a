"""Opening and walking an HDF5 file. What an array declares is checked before any of it is read."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from rollstore.formats.files import parse, reading
from rollstore.formats.flat import read_ahead
from rollstore.formats.rows import Rows
from rollstore.schema import names
from rollstore.schema.errors import InputError, require

MAX_MEMBERS = 10_000  # of one episode, or of a file of flat arrays
MAX_PIECE = 256 << 20  # the bytes of an entry or a chunk, which can only be read whole
MAX_RATIO = 2000  # twice what gzip can reach
_ALLOWANCE = 64 << 20  # bytes that need no room in the file, since HDF5 does not store what was never written


@contextmanager
def guarded(what: object) -> Iterator[None]:
    """h5py reports damage as these errors too."""
    with reading(what):
        try:
            yield
        except (KeyError, RuntimeError, MemoryError) as error:
            raise InputError(f"cannot read {what}: {error}") from None


@contextmanager
def opened(path: Path, extra: str = "hdf5") -> Iterator["Node"]:
    """The file's root. extra: the one to name if h5py is missing."""
    h5py = require("h5py", extra)
    with guarded(path):
        try:
            file = h5py.File(path, "r", locking=False)
        except OSError as error:
            if "file locking" not in str(error):
                raise
            file = h5py.File(path, "r")  # This process has it open already, and HDF5 insists on the same locking.
    with file:
        yield Node(h5py, file, "", path.stat().st_size)


@dataclass(frozen=True)
class Node:
    """A group or an array. item: h5py's object for it. place: its path in the file."""

    h5py: ModuleType
    item: Any
    place: str
    file_bytes: int

    # These are cached, since asking h5py takes longer than reading a small array.
    @cached_property
    def is_group(self) -> bool:
        return isinstance(self.item, self.h5py.Group)

    @cached_property
    def dtype(self) -> np.dtype:
        return self.item.dtype

    @cached_property
    def chunks(self) -> tuple[int, ...]:
        return self.item.chunks or ()

    @property
    def is_text(self) -> bool:
        return self.dtype.kind in "OS" and self.h5py.check_string_dtype(self.dtype) is not None

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """That of an array without any value is (0,)."""
        return (0,) if (shape := self.item.shape) is None else shape

    def members(self) -> list[str]:
        with guarded(self.place or "the list of its contents"):
            return [key.decode(errors="surrogateescape") for key in self.item.id] if self.is_group else []

    def numbered(self, prefix: str) -> dict[int, str]:
        """The members whose name is the prefix and a number."""
        found: dict[int, str] = {}
        for key in self.members():
            match = re.fullmatch(rf"{re.escape(prefix)}(\d{{1,18}})", key)
            if match and found.setdefault(int(match[1]), key) != key:
                raise InputError(f"{found[int(match[1])]!r} and {key!r} have the same number")
        return found

    def child(self, key: str) -> "Node":
        place, name = f"{self.place}/{key}", key.encode(errors="surrogateescape")
        with guarded(place):
            # Even a link within the file is not followed, since its path can pass through one that leaves it.
            item = self.item[name] if self.item.id.links.get_info(name).type == self.h5py.h5l.TYPE_HARD else None
            is_array = isinstance(item, self.h5py.Dataset)
            if item is None or (is_array and (item.external or item.is_virtual)):
                raise InputError(f"{place} is a link, which could lead outside the dataset's folder")
            child = replace(self, item=item, place=place)
            if is_array:
                child.check_sizes()
                child.check_filters()
            elif not child.is_group:
                raise InputError(f"{place} is neither a group nor an array")
        return child

    def check_sizes(self) -> None:
        size = self.declared_bytes()
        if size > _ALLOWANCE and size > MAX_RATIO * min(self.item.id.get_storage_size(), self.file_bytes) + _ALLOWANCE:
            raise InputError(f"{self.place} claims far more values than the file holds")
        for what, shape in (("an entry", self.shape[1:]), ("a chunk", self.chunks)):
            if math.prod(shape) * self.dtype.itemsize > MAX_PIECE:
                raise InputError(f"{self.place} has {what} of shape {shape}, over the limit of {MAX_PIECE >> 20} MB")

    def declared_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def unwritten(self, name: str) -> list[str]:
        """A note if the array was not written to its end, as when its recorder was interrupted."""
        with guarded(self.place):
            is_whole = 0 in self.shape or self.item.id.get_space_status() == self.h5py.h5d.SPACE_STATUS_ALLOCATED
        return [] if is_whole else [f"{name!r} has parts that were never written, which HDF5 takes for its fill value"]

    def check_filters(self) -> None:
        if not self.chunks:  # Only chunks have filters.
            return
        options = self.item.id.get_create_plist()
        for code, *_ in map(options.get_filter, range(options.get_nfilters())):
            if not self.h5py.h5z.filter_avail(code):
                raise InputError(
                    f"{self.place} is compressed with HDF5's filter {code}, which is not installed; "
                    "pip install hdf5plugin, and set HDF5_PLUGIN_PATH to its hdf5plugin.PLUGIN_PATH"
                )

    def walk(self, may_skip: Callable[[str], bool] = lambda _: False) -> dict[str, "Node"]:
        """All groups and arrays below, by their paths from here. may_skip: is asked about each that is refused."""
        found: dict[str, Node] = {}

        def visit(group: Node, prefix: str) -> None:
            if prefix.count("/") > names.MAX_DEPTH:
                top = prefix.partition("/")[0]
                raise InputError(f"{top!r} holds itself, or is nested more than {names.MAX_DEPTH} levels deep")
            for key in group.members():
                if len(found) >= MAX_MEMBERS:
                    raise InputError(f"{self.place or 'it'} has over {MAX_MEMBERS:,} groups and arrays")
                try:
                    found[prefix + key] = member = group.child(key)
                except InputError:
                    if may_skip(prefix + key):
                        continue
                    raise
                if member.is_group:
                    visit(member, f"{prefix}{key}/")

        visit(self, "")
        total = sum(each.declared_bytes() for each in found.values() if not each.is_group)
        if total > MAX_RATIO * self.file_bytes + _ALLOWANCE:
            raise InputError(f"{self.place or 'it'} claims far more values than the file holds")
        return found

    def attributes(self) -> dict[str, Any]:
        with guarded(f"the attributes of {self.place or '/'}"):
            return dict(self.item.attrs) if self.h5py.h5a.get_num_attrs(self.item.id) else {}

    def whole(self) -> Any:
        """All of an array. Text comes as a list, or as one string."""
        with guarded(self.place):
            return np.asarray(self.item.asstr("utf-8")[()]).tolist() if self.is_text else self.item[()]

    def rows(self, decodes_text: bool = True) -> Rows:
        """An array of at least one dimension."""
        array = self.item.asstr("utf-8") if decodes_text and self.is_text else self.item

        def read(start: int, stop: int) -> np.ndarray:
            with guarded(self.place):
                return array[start:stop]

        dtype = self.dtype if array is self.item else np.dtype(object)
        rows = Rows(read, self.shape[0], self.shape[1:], dtype, self.place)
        if not self.chunks or dtype.hasobject:  # Entries of varying length have no known size.
            return rows
        # A chunk is decompressed whole, however little of it is asked for.
        return read_ahead(rows, min(self.chunks[0], MAX_PIECE // max(rows.entry_bytes, 1)))


def plain(value: Any) -> Any:
    """An attribute as JSON can hold it. A number keeps its dtype."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value.tolist()
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(each) for each in value] if np.iterable(value) else plain(np.asarray(value).item())
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return plain(value.encode(errors="surrogateescape"))
    return value if isinstance(value, bool | int | float | np.bool_ | np.integer | np.floating) else repr(value)


def unpacked(value: Any) -> Any:
    """The same, but text that is a JSON object becomes that."""
    if isinstance(value := plain(value), str) and value.startswith("{"):
        with suppress(InputError):
            return parse(value)
    return value.item() if isinstance(value, np.generic) else value
