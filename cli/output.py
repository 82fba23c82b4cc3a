"""Printing rows. Stored text stays text: no control codes in a terminal, no formulas in a spreadsheet."""

import csv
import decimal
import itertools
import json
import logging
import math
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from rich.cells import cell_len

from rollstore_cli.options import Format

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_CELL_WIDTH = 60
_DOCUMENT = "\t \r\t \r\t"  # ends the JSON of a stored list or dict, as docs/format.md says


def printable(text: str, keep: str = "") -> str:
    """`text` with control characters, except those in `keep`, written as escapes."""
    return _CONTROL.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def say(message: str) -> None:
    print(printable(message, "\n"), file=sys.stderr)


class _Log(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(printable(f"{record.levelname.lower()}: {record.getMessage()}"))


def print_log(name: str) -> None:
    log = logging.getLogger(name)
    log.addHandler(_Log())
    log.setLevel(logging.INFO)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shape_of(field: dict[str, Any]) -> str:
    """field: as `Store.info` describes it."""
    return (
        "x".join(map(str, field["shape"]))
        if not field["ragged"]
        else f"ragged {'x'.join(map(str, ['n', *field['shape']]))}"
    )


def axis_of(field: dict[str, Any]) -> str:
    return str(field["axis"]) + (f" at {field['rate']:g} Hz" if field["rate"] else "")


def strict(value: Any) -> Any:
    """A value that strict JSON can hold. NaN and infinity become the strings that JavaScript and Python read back."""
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, decimal.Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, dict):
        return {str(key): strict(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [strict(part) for part in value]
    if hasattr(value, "tolist"):
        return strict(value.tolist())
    if hasattr(value, "isoformat"):
        return value.isoformat()
    return value if value is None or isinstance(value, str | int) else str(value)


def ranges(ids: Sequence[int]) -> str:
    """Ascending ids as `1, 4-9`, in the form that --only takes."""
    runs = [[id for _, id in run] for _, run in itertools.groupby(enumerate(ids), lambda pair: pair[1] - pair[0])]
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:20])
    return text + (f" and {sum(map(len, runs[20:])):,} more" if len(runs) > 20 else "")


def print_rows(names: Sequence[str], rows: Iterable[Sequence[Any]], format: Format) -> None:
    if format == Format.table:
        _print_table(names, [list(row) for row in rows])
    elif format == Format.csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(map(_csv_cell, names))
        writer.writerows([_csv_cell(value) for value in row] for row in rows)
    else:
        keys = [name if name not in names[:at] else f"{name}_{at}" for at, name in enumerate(names)]
        lines = (json.dumps(strict(dict(zip(keys, row, strict=True)))) for row in rows)
        if format == Format.json:
            print("[" + ",\n ".join(lines) + "]")
        else:
            sys.stdout.writelines(line + "\n" for line in lines)


def print_arrow(table: Any, format: Format) -> None:
    batches = table.to_batches(max_chunksize=4096)
    rows = (row for batch in batches for row in zip(*(column.to_pylist() for column in batch.columns), strict=True))
    is_json = format not in (Format.table, Format.csv)
    print_rows(table.column_names, ([_document(value, is_json) for value in row] for row in rows), format)


def _document(value: Any, is_json: bool) -> Any:
    """A stored list or dict is part of JSON output, and otherwise JSON text."""
    if isinstance(value, str) and value.endswith(_DOCUMENT):
        with suppress(ValueError, RecursionError):
            document = json.loads(value)
            return document if is_json or isinstance(document, str) else value.removesuffix(_DOCUMENT)
    return value


def _csv_cell(value: Any) -> Any:
    if isinstance(value, str):
        text = printable(value, "\n\t\r") if sys.stdout.isatty() else value
        return "'" + text if text.lstrip()[:1] in tuple("=+-@") or text[:1] in ("\t", "\r") else text
    value = strict(value)
    return json.dumps(value) if isinstance(value, list | dict | bool) else value


def figure(value: float, digits: int = 6) -> str:
    """Times since 1970, from seconds to nanoseconds, differ only in their last digits, so they keep them all."""
    if not 1e9 <= abs(value) < 1e19:
        return f"{value:.{digits}g}"
    return f"{value:.0f}" if value % 1 == 0 else str(round(float(value), 6))


def cell(value: Any) -> str:
    if isinstance(value, float):
        return figure(value)
    if isinstance(value, list):
        return f"[{', '.join(map(cell, value[:20]))}{', …' if len(value) > 20 else ''}]"
    if hasattr(value, "strftime") and hasattr(value, "date"):
        return str(value.strftime("%Y-%m-%d %H:%M:%S"))
    return "NULL" if value is None else str(value).lower() if isinstance(value, bool) else printable(str(value)[:200])


def _print_table(names: Sequence[str], rows: list[list[Any]]) -> None:
    """Rich measures the cells. Its `Table` would take a minute over a hundred thousand episodes."""
    columns = []
    for at, name in enumerate(names):
        cells = [printable(name), *(cell(row[at]) for row in rows)]
        cells = [text if len(text) <= _CELL_WIDTH else text[: _CELL_WIDTH - 1] + "…" for text in cells]
        width = max(map(cell_len, cells))
        cells.insert(1, "-" * width)
        is_numeric = any(type(row[at]) in (int, float, decimal.Decimal) for row in rows)
        gaps = (" " * (width - cell_len(text)) for text in cells)
        columns.append([gap + text if is_numeric else text + gap for gap, text in zip(gaps, cells, strict=True)])
    for line in zip(*columns, strict=True):
        print("  ".join(line).rstrip())
