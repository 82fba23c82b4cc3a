"""Decoding ROS messages by their definitions.

A definition is interpreted. `rosbags` would turn it into Python and run that, so it is never given a file's.
"""

import re
import struct
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from rollstore.schema.errors import InputError, require
from rollstore.schema.names import MAX_DEPTH

_NUMBERS = ("bool", "float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
_MEMBER = re.compile(r"([\w/]+)(?:<=\d+)?(?:\[(<=)?(\d*)\])?\s+(\w+)\s*(=)?")
_ONE, _COUNTED = -1, -2
_SPARE_PARTS = 1024  # Parts without members take no bytes in ROS 1, so a message's size alone does not bound them.


class Member(NamedTuple):
    """length: that of an array, `_COUNTED` if each message gives it, or `_ONE`."""

    name: str
    type: np.dtype | str
    length: int


Types = dict[str, list[Member]]


class Undecodable(InputError):
    """Nothing says how to read a channel's messages. The text completes "left out, since"."""


def short_name(type: str) -> str:
    return type.replace("/msg/", "/")


@cache
def standard_definition(type: str) -> str:
    """As of ROS 2 Humble, the last release whose databases have no definitions."""
    library = require("rosbags.typesys", "ros")
    known = library.get_typestore(library.Stores.ROS2_HUMBLE)
    if type not in known.fielddefs:
        raise Undecodable(f"the bag has no .msg definition of {type}, which is no standard type")
    return str(known.generate_msgdef(type, ros_version=2)[0])


def parse(type: str, definition: str, is_ros1: bool) -> Types:
    """The definition of a type, followed by those of the types that it uses."""
    numbers = {name: np.dtype(name) for name in _NUMBERS}
    numbers |= {"char": np.dtype("uint8"), "byte": np.dtype("int8" if is_ros1 else "uint8")}
    types: Types = {
        name: [Member("sec", numbers[kind], _ONE), Member("nanosec", numbers[kind], _ONE)]
        for name, kind in (("time", "uint32"), ("duration", "int32"))
    }
    types[owner := short_name(type)] = []
    for line in (line.partition("#")[0].strip() for line in definition.splitlines()):
        if line.startswith("MSG:"):
            types[owner := short_name(line.removeprefix("MSG:").strip())] = []
        elif line.strip("="):
            if not (found := _MEMBER.match(line)):
                raise Undecodable(f"its definition has the line {line[:60]!r}")
            kind, bound, length, name, is_constant = found.groups()
            if "/" not in kind and kind not in (*numbers, "string", "wstring", "time", "duration"):
                kind = "std_msgs/Header" if kind == "Header" else f"{owner.partition('/')[0]}/{kind}"
            if not is_constant:
                count = _ONE if length is None else _COUNTED if bound or not length else int(length)
                types[owner].append(Member(name, numbers.get(kind, short_name(kind)), count))
    for name in ("Time", "Duration"):
        types.setdefault(f"builtin_interfaces/{name}", [types["duration"][0], types["time"][1]])
    used = {member.type for members in types.values() for member in members if isinstance(member.type, str)}
    if unknown := used - {"string", *types}:
        raise Undecodable(f"its definition uses {min(unknown)}, which cannot be read")
    return types


def decode(types: Types, type: str, is_ros1: bool, data: bytes) -> dict[str, Any]:
    """Numbers come as numpy's, and other arrays as lists."""
    cursor = _Cursor(types, is_ros1, data)
    try:
        message = cursor.message(short_name(type), 0)
    except UnicodeDecodeError:
        raise InputError("it has text that is not UTF-8") from None
    except (ValueError, OverflowError, struct.error) as error:
        cause = error if isinstance(error, InputError) else "it is too short"
        raise InputError(f"it does not fit the definition of {type}: {cause}") from None
    if len(rest := data[cursor.at :]) > 3 and any(rest):  # Writers pad a message.
        raise InputError(f"it does not fit the definition of {type}: {len(rest):,} bytes are left over")
    return message


class _Cursor:
    """ROS 1 packs little-endian values. ROS 2's CDR has a header of four bytes, and aligns each value after it."""

    def __init__(self, types: Types, is_ros1: bool, data: bytes) -> None:
        if not is_ros1 and data[:2] not in (b"\0\0", b"\0\1"):
            raise InputError(f"it is not plain CDR, but begins {data[:4]!r}")
        self._types, self._is_ros1, self._data = types, is_ros1, data
        self._is_big_endian = not is_ros1 and not data[1]
        self._parts_left = 4 * len(data) + _SPARE_PARTS
        self.at = 0 if is_ros1 else 4

    def message(self, type: str, depth: int) -> dict[str, Any]:
        members, found = self._types[type], dict[str, Any]()
        self._parts_left -= 1
        if depth > MAX_DEPTH or self._parts_left < 0:
            raise InputError(f"it is nested more than {MAX_DEPTH} levels deep, or has more parts than bytes")
        if not members and not self._is_ros1:
            self.at += 1
        for name, kind, length in members:
            count = self._count() if length == _COUNTED else length
            if not isinstance(kind, str):
                found[name] = self._numbers(kind, 1)[0] if count == _ONE else self._numbers(kind, count)
            elif count == _ONE:
                found[name] = self._part(kind, depth)
            else:
                found[name] = [self._part(kind, depth) for _ in range(count)]
        return found

    def _part(self, type: str, depth: int) -> str | dict[str, Any]:
        if type != "string":
            return self.message(type, depth + 1)
        size = self._count()
        (text,) = struct.unpack_from(f"{size}s", self._data, self.at)
        self.at += size
        return str((text if self._is_ros1 else text[:-1]).decode())

    def _count(self) -> int:
        self.at += 4 if self._is_ros1 else 4 + -self.at % 4
        return int(struct.unpack_from(">I" if self._is_big_endian else "<I", self._data, self.at - 4)[0])

    def _numbers(self, dtype: np.dtype, count: int) -> np.ndarray:
        if count and not self._is_ros1:
            self.at += (4 - self.at) % dtype.itemsize
        values = np.frombuffer(self._data, dtype, count, self.at)
        self.at += values.nbytes
        return values.byteswap() if self._is_big_endian else values
