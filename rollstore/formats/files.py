"""Reading files as people save them, within limits, and never from outside a dataset's folder."""

import gzip
import io
import json
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from rollstore.formats.recognition import refuse_pointer
from rollstore.schema.errors import InputError

MAX_LINE = 128 << 20  # characters
MAX_NESTING = 64
Name = TypeVar("Name", Path, str)


class Line(NamedTuple):
    """text: None if it is too long. position: how many bytes of the file have been read."""

    number: int
    text: str | None
    position: int
    unit: str = "line"  # what `number` counts

    @property
    def place(self) -> str:
        return f"{self.unit} {self.number}"

    def parsed(self) -> dict[str, Any]:
        if self.text is None:
            raise InputError(f"the line is over the limit of {MAX_LINE:,} characters")
        if self.text == "[":
            raise InputError("expected a JSON object on each line, got a list; `jq -c '.[]'` turns one into lines")
        value = parse(self.text)
        if not isinstance(value, dict):
            each = "on each line" if self.unit == "line" else f"for each {self.unit}"
            raise InputError(f"expected a JSON object {each}, got a {type(value).__name__}")
        return value


def whole(value: Any) -> Any:
    """12.0 as 12, since tools that rewrite JSON turn one into the other. Anything else stays as it is."""
    return int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value


def parse(text: str) -> Any:
    """JSON, with NaN and Infinity as Python writes them."""
    if not text.isascii() and (wrong := re.search("[\ud800-\udfff]", text)):
        raise InputError(f"character {wrong.start() + 1} is not UTF-8; save the file as UTF-8")
    try:
        value = json.loads(text)
    except RecursionError:
        raise InputError(f"it is nested more than {MAX_NESTING} levels deep") from None
    except ValueError as error:
        raise InputError(f"not valid JSON: {re.sub(r'line 1 column', 'column', str(error))}") from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        inner = (each.values() if type(each) is dict else each for each in level if type(each) in (dict, list))
        level = [part for each in inner if not {dict, list}.isdisjoint(map(type, each)) for part in each]
        if not level:
            return value
    raise InputError(f"it is nested more than {MAX_NESTING} levels deep")


@contextmanager
def as_text(raw: io.BufferedReader) -> Iterator[io.TextIOWrapper]:
    stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
    encoding = json.detect_encoding(stream.peek(4)[:4])
    with io.TextIOWrapper(stream, encoding, "surrogateescape" if "utf-8" in encoding else "replace") as text:
        yield text


def lines(path: Path, warn: bool = True) -> Iterator[Line]:
    """The lines that are not blank, of a file that may be gzipped. A torn last one is left out with a warning."""
    number = 0
    try:
        with path.open("rb") as raw, as_text(raw) as file:
            while text := file.readline(MAX_LINE + 1):
                number += 1
                if len(text) > MAX_LINE:
                    yield Line(number, None, raw.tell())
                    while text and not text.endswith("\n"):
                        text = file.readline(1 << 20)
                elif content := text.strip("\ufeff\x1a\0 \t\r\n"):
                    line = Line(number, content, raw.tell())
                    if number > 1 and not text.endswith("\n") and _is_torn(content):
                        number -= 1
                        raise EOFError
                    yield line
    except EOFError:
        if warn:
            warnings.warn(f"{path} is cut short in line {number + 1}, which is left out", stacklevel=2)
    except (OSError, zlib.error) as error:
        raise InputError(f"cannot read {path} after line {number}: {error}") from None


def head(path: Path) -> bytes:
    """The first bytes of a file that may be gzipped."""
    with suppress(EOFError), path.open("rb") as raw, as_text(raw) as file:
        return bytes(file.buffer.read(512))
    return b""


def _is_torn(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text.startswith("{")
    return False


def read_json(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as raw, as_text(raw) as file:
            text = file.read(MAX_LINE + 1)
        return Line(1, text.strip("\ufeff\x1a\0") if len(text) <= MAX_LINE else None, 0).parsed()
    except (InputError, OSError, EOFError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Around calls of a library that reads a file, and code that trusts what metadata says."""
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{what} lacks {error}") from None
    except (OSError, pa.ArrowException, ValueError, TypeError, IndexError, AttributeError, OverflowError) as error:
        raise InputError(f"cannot read {what}: {error}") from None


@contextmanager
def blaming(place: object) -> Iterator[None]:
    """Put a place in front of the message of an `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def inside(root: Path, name: str | Path) -> Path:
    """A dataset's file, which is about to be read."""
    refuse_pointer(path := confined(root, name))
    return path


def confined(root: Path, name: str | Path) -> Path:
    """A path in a dataset. Links are followed within the folder, and to the blobs of a Hugging Face cache."""
    root, path = root.resolve(), root / name
    repositories = [parent.parent for parent in root.parents if parent.name == "snapshots"]
    caches = [each.parent for each in repositories if each.name.startswith("datasets--")]  # Some blobs are shared.
    homes = [root, *(each / "blobs" for each in (*repositories, *caches))]
    if "\0" in str(name) or not any(path.resolve().is_relative_to(home) for home in homes):
        raise InputError(f"the path {str(name)!r} leads outside the dataset's folder {root}")
    return path


def in_order(paths: Iterable[Name]) -> list[Name]:
    """By name, with 9 before 10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))
