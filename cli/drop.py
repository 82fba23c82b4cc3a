"""`rollstore drop`"""

from typing import Annotated

import typer

import rollstore as rs
from rollstore_cli.options import StorePath
from rollstore_cli.output import counted, say, size


def drop(
    store: StorePath,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A field, attribute or annotation, or a parent of some.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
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
    # Those that follow the store's own include what other tools have added, which `info` may not know.
    columns = store.sql("select * from episodes limit 0").column_names
    lines = {each: each for each in columns[columns.index("stop") + 1 :]}
    for field in store.info()["fields"]:
        kind = "annotation" if field["annotation"] else "attribute" if field["axis"] == "episode" else "field"
        having = counted(field["episodes"], "episode")
        lines[field["name"]] = f"{kind} {field['name']}: {size(field['bytes'])} in {having}"
    return [line for each, line in lines.items() if each == name or each.startswith(f"{name}/")]
