"""Cutting a group's long lists of numbers out of its JSON, as arrays and with no Python object for a token."""

import re
import struct
import uuid
from typing import NamedTuple

import msgspec
import numpy as np

from rollstore.formats import atropos
from rollstore.schema.compiled import kernel

FLAT = {name: dtype for name, dtype in atropos.PER_TOKEN.items() if not name.startswith("distill")}
_START = re.compile(rb'"(%b)": ?(?=\[\[)' % "|".join(FLAT).encode())
_FLOATS = msgspec.json.Decoder(list[list[float]])
_STAND_IN = uuid.uuid4().hex  # No client can have posted it.
_OPEN, _CLOSE, _COMMA, _MINUS, _ZERO, _NINE, _SPACE = b"[],-09 "
_MOST_DIGITS = 18  # Any number of this many fits into int64.
_ONE = np.uint64(1)  # Unsigned indices spare numba a test of their sign.


class Matrix(NamedTuple):
    """The numbers of a list of lists end to end, and how many each has."""

    values: np.ndarray
    lengths: list[int]


def cut_out(body: bytes) -> tuple[bytes, dict[str, Matrix]]:
    """The body with a string in the place of each matrix, and the matrices by those strings.

    Keys are found at any depth, so the caller must see where each string has ended up. Raises `ValueError` at a
    matrix that holds anything but numbers of its key's type, or that is not laid out as `json.dumps` does.
    """
    pieces, matrices, at = [], dict[str, Matrix](), 0
    while found := _START.search(body, at):
        name = f"{_STAND_IN}{len(matrices)}"
        pieces += [body[at : found.end()], f'"{name}"'.encode()]
        at = _end(body, found.end())
        read = _integers if FLAT[found[1].decode()] is np.int64 else _floats
        matrices[name] = read(memoryview(body)[found.end() : at])
    return b"".join([*pieces, body[at:]]), matrices


def _end(body: bytes, at: int) -> int:
    """After the next `]]`. A search for one byte is many times quicker than one for two."""
    while True:
        at = body.index(_CLOSE, at) + 1
        if body[at : at + 1] == b"]":
            return at + 1


@kernel
def _read_integers(text: np.ndarray, values: np.ndarray, lengths: np.ndarray) -> int:
    """The number of lists, or -1. `text` begins with `[[` and ends at its first `]]`, which stops every loop."""
    at, count, first, lists = _ONE + _ONE, np.uint64(0), np.uint64(0), 0
    while True:
        is_negative = text[at] == _MINUS
        at += np.uint64(is_negative)
        start, value = at, np.int64(0)
        while _ZERO <= text[at] <= _NINE:
            value = value * 10 + (np.int64(text[at]) - _ZERO)
            at += _ONE
        if at == start or at - start > _MOST_DIGITS or (text[start] == _ZERO and at - start > _ONE):
            return -1
        values[count] = -value if is_negative else value
        count += _ONE
        ends_list = text[at] == _CLOSE
        if ends_list:
            lengths[lists], first = count - first, count
            lists, at = lists + 1, at + _ONE
            if text[at] == _CLOSE:
                return lists
        if text[at] != _COMMA:
            return -1
        at += _ONE
        if text[at] == _SPACE:
            at += _ONE
        if ends_list:
            if text[at] != _OPEN:
                return -1
            at += _ONE


def _integers(text: memoryview) -> Matrix:
    # A number takes two bytes or more with its comma, and a list four.
    values, lengths = np.empty(len(text) // 2, np.int64), np.empty(len(text) // 4, np.int64)
    if (lists := _read_integers(np.frombuffer(text, np.uint8), values, lengths)) < 0:
        raise ValueError("expected lists of integers, none of them empty")
    counts = lengths[:lists].tolist()
    return Matrix(values[: sum(counts)].copy(), counts)


def _floats(text: memoryview) -> Matrix:
    try:
        rows = _FLOATS.decode(text)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None
    packed = b"".join(struct.pack(f"{len(row)}d", *row) for row in rows)  # This is thrice as quick as numpy.
    return Matrix(np.frombuffer(packed, np.float64), list(map(len, rows)))


def prepare() -> None:
    """Load the kernel, so that no post waits for it."""
    _integers(memoryview(b"[[0]]"))
