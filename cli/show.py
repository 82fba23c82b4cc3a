"""`rollstore show`"""

import json
import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

import rollstore as rs
from rollstore.display.strict_json import strict
from rollstore_cli.options import Format, StorePath
from rollstore_cli.output import cell, print_rows, printable

_ENDS = 8  # steps shown at each end


def show(
    store: StorePath,
    id: Annotated[int, typer.Argument(metavar="ID")],
    out: Annotated[
        Path | None, typer.Option(help="Write its frames: a contact sheet (.png), a .gif or an .mp4.")
    ] = None,
) -> None:
    """Print one episode, or write its frames to a file."""
    from rollstore.display import conversation, film
    from rollstore.read.snapshot import value_of

    episode = rs.open(store)._one(id)
    if out:
        film.write(episode, out)
        print(printable(f"wrote {out}"))
        return
    columns, length = episode._columns, int(episode.lengths[0])
    values = {name: value_of(episode, name, 0) for name, column in columns.items() if not column.spec.is_image}
    turns, about = conversation.turns(values), {}
    for name, column in columns.items():
        spec, count = column.spec, int(column.counts[0])
        if spec.is_image:
            about[name] = f"{count} x {'x'.join(map(str, spec.shape)) or 'picture'}, {spec.codec}"
        elif not spec.is_timed and name != "source_key" and not (turns and name in conversation.TEXTS):
            about[name] = _short(values[name])
    for name, text in about.items():
        print(f"{printable(name):{max(map(len, about))}}  {text}")
    for role, text in turns:
        print(f"\n{printable(role)}:")
        print(textwrap.indent(printable(text, "\n\t"), "  "))
    timed = [name for name in values if columns[name].spec.is_timed]
    if timed and length and not turns:
        steps = [step for step in range(length) if step < _ENDS or step >= length - _ENDS]
        rows = [[step, *(_entry(values[name][step]) for name in timed)] for step in steps]
        print()
        print_rows(["step", *timed], rows, Format.table)
        if len(steps) < length:
            print(f"({length - len(steps):,} steps in between are left out; the SQL view `steps` has them all)")


def _entry(value: Any) -> Any:
    return value if isinstance(value, str) else value.tolist()


def _short(value: Any) -> str:
    if isinstance(value, dict):
        value = json.dumps(strict({key: part for key, part in value.items() if key != "_atropos"}), ensure_ascii=False)
    return cell(value.tolist() if hasattr(value, "tolist") else value)
