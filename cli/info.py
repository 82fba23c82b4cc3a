"""`rollstore info`"""

from typing import Annotated, Any

import typer

import rollstore as rs
from rollstore_cli.options import Format, FormatOption, Steps, StorePath
from rollstore_cli.output import axis_of, counted, figure, print_rows, printable, shape_of, size

_BINS, _BAR, _DIMENSIONS = 10, 40, 64


def info(
    store: StorePath,
    stats: Annotated[bool, typer.Option("--stats", help="Read everything, for statistics and warnings.")] = False,
    format: FormatOption = Format.table,
    steps: Steps = None,
) -> None:
    """Say what a store holds. --stats also finds idle ends, gaps and duplicates, and prints a command for each."""
    opened = rs.open(store)
    found = opened.info()
    examined = opened.select(steps=steps).info(stats=stats) if stats or steps is not None else {}
    figures, warnings, findings = (examined.get(key, []) for key in ("stats", "warnings", "findings"))
    total = found["steps"]
    if steps is not None:
        found["steps"] = examined["steps"]
    if format == Format.csv:
        if steps is not None and not stats:
            raise rs.InputError("as CSV, info lists the fields, which --steps does not change; add --stats")
        _print_dicts(figures if stats else found["fields"], format)
    elif format != Format.table:
        more = {"stats": figures, "warnings": warnings, "findings": findings} if stats else {}
        _print_dicts([found | {"facts": opened.facts} | more], format)
    else:
        selected = "" if steps is None else f"{found['steps']:,} of "
        counts = f"{counted(found['episodes'], 'episode')}, {selected}{counted(total, 'step')}"
        interrupted = f", {found['interrupted']:,} interrupted" if found["interrupted"] else ""
        trimmed = f", {found['trimmed']:,} trimmed" if found["trimmed"] else ""
        print(printable(f"{store}: {counts}, {size(found['bytes'])}{interrupted}{trimmed}"))
        _print_fields(found["fields"])
        episodes = opened.sql("select total_reward, length from episodes")
        for name in episodes.column_names:
            _print_histogram(name, episodes[name].drop_null().to_numpy())
        if figures:
            print()
            shown = [
                row for row in figures if not (row["dimension"].isdigit() and int(row["dimension"]) >= _DIMENSIONS)
            ]
            _print_dicts(shown, format)
            if len(shown) < len(figures):
                print(f"({len(figures) - len(shown):,} more dimensions: --format csv has them all)")
        commands = {finding["warning"]: finding["command"] for finding in findings}
        for warning in warnings:
            print(printable(f"warning: {warning}"))
            if warning in commands:
                print(printable(f"  {commands[warning]}"))


def _print_dicts(rows: list[dict[str, Any]], format: Format) -> None:
    print_rows(list(rows[0]) if rows else ["name"], [list(row.values()) for row in rows], format)


def _print_fields(fields: list[dict[str, Any]]) -> None:
    rows = [
        {
            "field": field["name"],
            "axis": _axis(field),
            "dtype": field["dtype"],
            "shape": shape_of(field),
            "codec": field["codec"] or "",
            "episodes": field["episodes"],
            **({"missing": field["missing"]} if any(each["missing"] for each in fields) else {}),
            "size": size(field["bytes"]),
            "compression": _compression(field) if field["compression"] else "",
        }
        for field in fields
    ]
    if rows:
        print()
        _print_dicts(rows, Format.table)


def _compression(field: dict[str, Any]) -> str:
    return f"{field['compression']:g}x, {size(field['bytes'] / (field['entries'] - field['missing']))} a frame"


def _axis(field: dict[str, Any]) -> str:
    kinds = [kind for kind in ("clock", "annotation", "shared") if field[kind]]
    return axis_of(field) + (f" ({', '.join(kinds)})" if kinds else "")


def _print_histogram(name: str, values: Any) -> None:
    import numpy as np

    values = values[np.isfinite(values)]
    if not len(values):
        return
    print(f"\n{name}: mean {figure(values.mean())}, from {figure(values.min())} to {figure(values.max())}")
    distinct, counts = np.unique(values, return_counts=True)
    labels = [figure(value) for value in distinct]
    if len(distinct) > _BINS:
        is_whole = bool((distinct % 1 == 0).all())
        width = (distinct[-1] - distinct[0]) // _BINS + 1 if is_whole else (distinct[-1] - distinct[0]) / _BINS
        counts = np.bincount(np.minimum((values - distinct[0]) // width, _BINS - 1).astype(int))
        starts = distinct[0] + width * np.arange(len(counts))
        labels = [f"{figure(start, 5)} to {figure(start + width - is_whole, 5)}" for start in starts]
    for label, count in zip(labels, counts, strict=True):
        print(f"  {label:>{max(map(len, labels))}} {'█' * -(-count * _BAR // counts.max())} {count:,}")
