"""`rollstore drop`"""

from typing import Annotated, Any

import typer

import rollstore as rs
from rollstore_cli.options import StorePath, Yes
from rollstore_cli.output import counted, say, size


def drop(
    store: StorePath,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A field, attribute or annotation, or a parent of some.")],
    yes: Yes = False,
) -> None:
    """Remove a column from every episode. Tags keep it, and `compact` frees the space."""
    opened = rs.open(store)
    going = opened.drop(name, dry_run=True)
    fields = {field["name"]: field for field in opened.info()["fields"]}
    for each in going:  # `info` leaves out hidden dicts, and lists that another tool has added.
        say(_line(fields[each]) if each in fields else f"column {each}")
    if not yes:
        typer.confirm("Drop it?" if len(going) == 1 else "Drop them?", abort=True, err=True)
    print(f"dropped {', '.join(opened.drop(name))}; `rollstore compact` frees the space")


def _line(field: dict[str, Any]) -> str:
    kind = "annotation" if field["annotation"] else "attribute" if field["axis"] == "episode" else "field"
    return f"{kind} {field['name']}: {size(field['bytes'])} in {counted(field['episodes'], 'episode')}"
