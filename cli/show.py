"""`rollstore show`"""

import json
import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

import rollstore as rs
from rollstore_cli.options import Format, StorePath
from rollstore_cli.output import axis_of, cell, print_rows, printable, shape_of, strict

_ENDS = 8  # steps shown at each end
_LARGEST = 16 << 20  # bytes of a field that is read
_TEXTS = ("messages", "prompt", "input", "step_messages", "completion", "output")  # those that make a transcript
_LAYOUTS = ("_atropos", "_chat")  # what imports keep in `metadata` for exports


def show(
    store: StorePath,
    id: Annotated[int, typer.Argument(metavar="ID", help="The episode's id.")],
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
    described = opened.select("id = ?", [id]).info()
    fields = {each["name"]: each for each in described["fields"] if each["episodes"]}
    values = opened.episode(id, fields=[name for name, field in fields.items() if _is_read(field)])
    timed = [name for name in fields if name in values and fields[name]["axis"] in ("step", "observation")]
    hidden = [*timed, "source_key", *(_TEXTS if turns else ())]
    if isinstance(metadata := values.get("metadata"), dict):
        values["metadata"] = {key: part for key, part in metadata.items() if key not in _LAYOUTS} or None
    about = {name: cell(_entry(value)) for name, value in values.items() if name not in hidden and value is not None}
    about |= {"interrupted": "true"} if described["interrupted"] else {}
    about |= {name: _summary(field) for name, field in fields.items() if name not in values}
    for name, text in about.items():
        print(f"{printable(name):{max(map(len, about))}}  {text}")
    for role, text in turns:
        print(f"\n{printable(role)}:")
        print(textwrap.indent(printable(text, "\n\t"), "  "))
    length = values["length"]
    by_turns = turns and any(name in timed for name in ("messages", "step_messages"))
    timed = [name for name in timed if not (by_turns and name in _TEXTS)]
    if timed and length and (by_turns or not turns):
        steps = [step for step in range(length) if step < _ENDS or step >= length - _ENDS]
        rows = [[step, *(_entry(values[name][step]) for name in timed)] for step in steps]
        print()
        print_rows(["step", *timed], rows, Format.table)
        if len(steps) < length:
            print(f"({length - len(steps):,} steps in between are left out; the SQL view `steps` has them all)")


def _is_read(field: dict[str, Any]) -> bool:
    """Frames, large arrays and streams on a clock of their own are only described."""
    is_large = field["bytes"] > _LARGEST and field["dtype"] != "text"  # The size of text is that of shared pages.
    is_stream = field["rate"] and field["axis"] not in ("step", "observation")
    return not (field["codec"] or is_large or is_stream)


def _summary(field: dict[str, Any]) -> str:
    kind = shape_of(field) or ("picture" if field["codec"] == "encoded" else "")
    parts = [f"{field['entries']} x {kind}" if kind else str(field["entries"]), field["codec"] or field["dtype"]]
    if field["rate"]:
        parts.append(f"{'the clock of' if field['clock'] else 'on'} {axis_of(field)}")
    if field["missing"]:
        parts.append(f"{field['missing']:,} missing")
    return printable(", ".join(parts))


def _named_pictures(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _named_pictures(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_named_pictures(part) for part in value]
    return "[image]" if isinstance(value, bytes) or hasattr(value, "getpixel") else value


def _entry(value: Any) -> Any:
    """As plain values, of which `cell` needs only the first few. A missing entry is None."""
    if hasattr(value, "mask") and value.mask.all():
        return None
    if isinstance(value, dict):
        return json.dumps(strict(_named_pictures(value)), ensure_ascii=False)
    if isinstance(value, list) or getattr(value, "shape", None):
        return [_entry(part) for part in value[:21]]
    return value.tolist() if hasattr(value, "tolist") else _named_pictures(value)
