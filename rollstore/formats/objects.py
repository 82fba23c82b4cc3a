"""The objects of a JSON file, one at a time: on a line each, in one array, or indented over many lines."""

import json
import re
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path

from rollstore.formats import files
from rollstore.formats.files import Line, as_text, lines
from rollstore.schema.errors import InputError

_BLOCK = 1 << 18  # characters
_BLANK = "\ufeff\x1a\0 \t\r\n"
# An array of objects, or an object whose first line is not all of it. Any other file has an object on each line.
_SPREAD = re.compile(r'\[\s*[{\]]|\{([^\n]*[,\[])?\s*\n\s*"')
_GAP = re.compile(f"[{_BLANK}]*")
_CUT_WORD = re.compile(r"[\w.+\\-]{0,12}")  # what the end of a block may leave of a number, a keyword or an escape


def objects(path: Path, warn: bool = True) -> Iterator[Line]:
    """Memory holds about one of them. A last one that is cut short is left out with a warning."""
    try:
        with path.open("rb") as raw, as_text(raw) as file:
            is_spread = bool(_SPREAD.match(file.read(4096).lstrip(_BLANK)))
    except (OSError, EOFError, zlib.error):
        is_spread = False  # Reading by lines says how far the file is whole.
    return _spread(path, warn) if is_spread else lines(path, warn)


def _spread(path: Path, warn: bool) -> Iterator[Line]:
    number, text, at, in_array = 1, "", 0, False
    decoder = json.JSONDecoder()
    try:
        with path.open("rb") as raw, as_text(raw) as file:
            while True:
                at = _GAP.match(text, at).end()  # type: ignore[union-attr]
                if text[at : at + 1] in ((",", "]") if in_array else ("[",)):
                    in_array, at = text[at] != "]", at + 1
                elif (end := _end_of_value(decoder, text, at, f"{path}, record {number}")) is not None:
                    yield Line(number, text[at:end], raw.tell(), "record")
                    number, at = number + 1, end
                elif more := file.read(max(_BLOCK, len(text) - at)):  # Doubling keeps the retries linear in time.
                    text, at = text[at:] + more, 0
                elif in_array or at < len(text):
                    raise EOFError
                else:
                    return
    except EOFError:
        if number == 1:
            raise InputError(f"{path} is cut short in its first record") from None
        if warn:
            warnings.warn(f"{path} is cut short in record {number}, which is left out", stacklevel=2)
    except (OSError, zlib.error) as error:
        raise InputError(f"cannot read {path} after record {number - 1}: {error}") from None


def _end_of_value(decoder: json.JSONDecoder, text: str, at: int, place: str) -> int | None:
    """None if it takes more text. Unlike a bad line, a bad value leaves no way to find the next, so it is an error."""
    try:
        return decoder.raw_decode(text, at)[1]
    except json.JSONDecodeError as error:
        if not error.msg.startswith("Unterminated") and not _CUT_WORD.fullmatch(text, error.pos):
            raise InputError(
                f"{place}: not valid JSON: {error.msg} near {text[error.pos : error.pos + 30]!r}"
            ) from None
    except RecursionError:
        raise InputError(f"{place}: it is nested more than {files.MAX_NESTING} levels deep") from None
    except ValueError as error:
        raise InputError(f"{place}: not valid JSON: {error}") from None
    if len(text) - at > files.MAX_LINE:
        raise InputError(f"{place} is over the limit of {files.MAX_LINE:,} characters")
    return None
