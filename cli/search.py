"""`rollstore search`"""

from typing import Annotated

import typer

import rollstore as rs
from rollstore_cli.options import Format, FormatOption, StorePath, Where
from rollstore_cli.output import print_arrow

_WORDS = """Words that must all occur in an episode's text. A phrase has quotes of its own: '"sys.exit(0)"'."""


def search(
    store: StorePath,
    text: Annotated[str | None, typer.Argument(metavar="[WORDS]", help=_WORDS)] = None,
    role: Annotated[str | None, typer.Option(metavar="NAME", help="Look only at this role's messages.")] = None,
    like: Annotated[int | None, typer.Option(metavar="ID", help="Find episodes with a similar embedding.")] = None,
    embedding: Annotated[
        str | None, typer.Option(metavar="NAME", help="The embedding that --like compares, if there are several.")
    ] = None,
    where: Where = None,
    limit: Annotated[int, typer.Option(help="Print at most this many episodes.")] = 10,
    format: FormatOption = Format.table,
) -> None:
    """Find episodes by the words in their tasks, prompts and messages, or by an example."""
    found = rs.open(store).search(text, role=role, like=like, embedding=embedding, where=where, limit=limit)
    if len(found) or format != Format.table:
        print_arrow(found, format)
    if not len(found):
        raise rs.InputError("no episode matches")
