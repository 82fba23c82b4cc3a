"""`rollstore show`"""

import json
import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

import rollstore as rs
from rollstore_cli.options import Format, StorePath
from rollstore_cli.output import cell, print_rows, printable, strict

_ENDS = 8  # steps shown at each end
_TEXTS = ("messages", "prompt", "input", "completion", "output")  # those that make a transcript


def show(
    store: StorePath,
    id: Annotated[int, typer.Argument(metavar="ID")],
    out: Annotated[
        Path | None, typer.Option(help="Write its frames: a contact sheet (.png), a .gif or an .mp4.")
    ] = None,
) -> None:
    """Print one episode, or write its frames to a file."""
    opened = rs.open(store)
    if out:
        opened.render(id, out)
        print(printable(f"wrote {out}"))
        return
    turns = opened.transcript(id)
    fields = {each["name"]: each for each in opened.select("id = ?", [id]).info()["fields"] if each["episodes"]}
    values = opened.episode(id, fields=[name for name, field in fields.items() if not field["codec"]])
    timed = [name for name in fields if name in values and fields[name]["axis"] in ("step", "observation")]
    hidden = [*timed, "source_key", *(_TEXTS if turns else ())]
    about = {name: _short(value) for name, value in values.items() if name not in hidden and value is not None}
    for name, field in fields.items():
        if field["codec"]:
            about[name] = f"{field['entries']} x {'x'.join(map(str, field['shape'])) or 'picture'}, {field['codec']}"
    for name, text in about.items():
        print(f"{printable(name):{max(map(len, about))}}  {text}")
    for role, text in turns:
        print(f"\n{printable(role)}:")
        print(textwrap.indent(printable(text, "\n\t"), "  "))
    length = values["length"]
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
