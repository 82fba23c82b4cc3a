"""`rollstore drop`"""

from collections.abc import Iterable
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
    going = _described(opened, name.replace(".", "/"))
    for line in going:
        say(line)
    if going and not yes:  # If the name covers nothing, `drop` says why.
        typer.confirm("Drop it?" if len(going) == 1 else "Drop them?", abort=True, err=True)
    print(f"dropped {', '.join(opened.drop(name))}; `rollstore compact` frees the space")


def _described(store: "rs.Store", name: str) -> list[str]:
    """A line for each column that a name covers."""

    def covered(names: Iterable[str]) -> list[str]:
        return [each for each in names if each == name or each.startswith(f"{name}/")]

    fields = {field["name"]: field for field in store.info()["fields"]}
    lines = [_line(fields[each]) for each in covered(fields)]
    # `info` leaves out the store's own columns, which end with `stop`, and lists that another tool has added.
    columns = store.sql("select * from episodes limit 0").column_names
    others = [each for each in covered(columns[columns.index("stop") + 1 :]) if each not in fields]
    return lines + [f"column {each}" for each in others if each in store.table().schema.names]


def _line(field: dict[str, Any]) -> str:
    kind = "annotation" if field["annotation"] else "attribute" if field["axis"] == "episode" else "field"
    return f"{kind} {field['name']}: {size(field['bytes'])} in {counted(field['episodes'], 'episode')}"
