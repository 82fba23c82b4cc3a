"""Taking the values of shared fields out of rows, and noticing a field that had better be shared."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from rollstore.schema.field import BUILTIN, ID, TEXT, Row, Spec
from rollstore.write.blocks import Chunk, Spilled, to_bytes, weight
from rollstore.write.reports import Reports

_LEAST_VALUE, _LEAST_SAVING = 1 << 10, 8 << 20  # bytes, for a hint
_SAMPLE_BYTES, _SAMPLES_KEPT = 256, 4096


class SharedValue(NamedTuple):
    """A row of `shared` to be. It is numbered like a chunk, and so is protected from clean-up like one."""

    chunk: Chunk
    spec: Spec
    value: Any
    episode: int  # the first that has it, in whose journal it may lie

    @property
    def row(self) -> Row:
        return {ID.name: (ID, self.chunk.id), self.spec.name: (self.spec, self.value)}


def can_be_shared(spec: Spec) -> bool:
    """One number takes no more room than a reference to it."""
    return not (spec.name in BUILTIN or spec.is_private or (spec.is_scalar and spec.codec != TEXT))


def taken_out(row: Row, names: Collection[str]) -> tuple[Row, list[SharedValue]]:
    """The row with references in place of its values in these columns, and those values. Frames are chunks already."""
    row, values = dict(row), []
    for name in [name for name, (spec, _) in row.items() if name in names and not spec.is_image]:
        spec, value = row.pop(name)
        digest = hashlib.sha256(f"{name}\0{spec.dtype}\0".encode())
        for content in _contents(spec, value):
            digest.update(content)
        values.append(SharedValue(chunk := Chunk(0, digest=digest.digest()), spec, value, row[ID.name][1]))
        row[spec.references.name] = spec.references, chunk
    return row, values


def _contents(spec: Spec, value: Any) -> Iterator[bytes | memoryview]:
    """A value's bytes, however it is cut into parts. No UTF-8 has the byte that ends each text."""
    for part in value.parts() if isinstance(value, Spilled) else [[value] if spec.is_scalar else value]:
        if spec.codec == TEXT:
            yield from (text.encode() + b"\xff" for text in part)
        else:
            yield to_bytes(spec, part)


class Repeats:
    """It samples the values that describe a whole episode, and reads one in full only if its sample has come before."""

    def __init__(self, reports: Reports) -> None:
        self._reports = reports
        self._seen: set[tuple[object, ...]] = set()  # samples, alone and with the CRC of a whole value
        self._repeated: Counter[str] = Counter()
        self._total = 0
        self._has_hinted = False

    def watch(self, rows: list[Row], size: int) -> None:
        self._total += size
        for spec, value in () if self._has_hinted else (column for row in rows for column in row.values()):
            is_plain = isinstance(value, np.ndarray | str | list) and not spec.is_image
            if is_plain and (spec.ragged or not spec.is_timed) and weight(value) > _LEAST_VALUE and can_be_shared(spec):
                self._note(spec, value)

    def _note(self, spec: Spec, value: Any) -> None:
        content = b"".join(_contents(spec, value)) if spec.codec == TEXT else to_bytes(spec, value)
        sample = np.frombuffer(content, np.uint8)[:: len(content) // _SAMPLE_BYTES | 1].tobytes()
        key = spec.name, len(content), zlib.crc32(sample)
        whole = (*key, zlib.crc32(content)) if key in self._seen else key
        if whole in self._seen:
            self._repeated[spec.name] += len(content)
        if len(self._seen) > _SAMPLES_KEPT:
            self._seen.clear()
        self._seen.add(whole)
        if (repeated := self._repeated[spec.name]) > max(_LEAST_SAVING, self._total / 3):
            self._has_hinted = True
            self._reports.advise(
                "sharing",
                f"{spec.label} has the same value in several episodes, which has taken {repeated / 1e6:.0f} MB so far. "
                f"With fields={{{spec.name!r}: Field(shared=True)}}, each value is stored once",
            )
