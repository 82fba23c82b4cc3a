"""`rollstore tag`"""

from typing import Annotated

import typer

import rollstore as rs
from rollstore_cli.options import Format, FormatOption, StorePath
from rollstore_cli.output import counted, print_rows, printable


def tag(
    store: StorePath,
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="The tag's name. Without it, tags are listed.")
    ] = None,
    delete: Annotated[bool, typer.Option("--delete", help="Remove the tag.")] = False,
    format: FormatOption = Format.table,
) -> None:
    """Keep the store as it is now under a name, for rollstore.open(path, version=NAME)."""
    opened = rs.open(store)
    if name is None:
        if delete:
            raise rs.InputError("--delete needs the name of a tag")
        print_rows(["tag", "episodes"], [[each, len(rs.open(store, version=each))] for each in opened.tags], format)
    elif delete:
        opened.untag(name)
        print(printable(f"removed the tag {name}"))
    else:
        opened.tag(name)
        print(printable(f"tagged {counted(len(rs.open(store, version=name)), 'episode')} as {name}"))
