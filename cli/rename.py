"""`rollstore rename`"""

from typing import Annotated

import typer

import rollstore as rs
from rollstore_cli.options import StorePath


def rename(
    store: StorePath,
    old: Annotated[str, typer.Argument(metavar="OLD", help="A field, attribute or annotation, or a parent of some.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="Its new name.")],
) -> None:
    """Give a column another name, without copying it. Tags keep the old one."""
    names = rs.open(store).rename(old, new)
    print(f"renamed {old}; it is now {', '.join(names)}")
