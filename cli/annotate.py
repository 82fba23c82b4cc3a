"""`rollstore annotate`"""

from typing import Annotated, Any

import typer

import rollstore as rs
from rollstore_cli.options import StorePath, Where, chosen, literal, step_range
from rollstore_cli.output import counted, printable


def annotate(
    store: StorePath,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The annotation's name.")],
    value: Annotated[
        str | None, typer.Argument(metavar="[VALUE]", help="true, false, a number or text. null removes the value.")
    ] = None,
    where: Where = None,
    sql: Annotated[
        str | None,
        typer.Option(metavar="SELECT", help="A query that returns id and value, or episode_id, step and value."),
    ] = None,
    steps: Annotated[
        str | None, typer.Option(metavar="A:B", help="Label only steps A to B - 1. Either end may be left out.")
    ] = None,
) -> None:
    """Give episodes a value that reads like a recorded one. What was recorded does not change."""
    if (sql is None) == (value is None) or (sql is None) == (where is None):
        raise rs.InputError("give VALUE and --where (--where true for every episode), or else --sql")
    if (value or "").startswith("--"):
        raise rs.InputError(f"there is no option {value}; to store it as text, put it in JSON quotes")
    span = None if steps is None else step_range(steps, "select episode_id, step, true from steps where reward > 0")
    opened = rs.open(store)
    values: Any = sql
    if value is not None:
        ids = chosen(opened, where or "")["id"].to_pylist()
        columns = opened.sql(f"select * from {'steps' if span else 'episodes'} limit 0").schema
        is_text = name in columns.names and "string" in str(columns.field(name).type)
        values = dict.fromkeys(ids, literal(value, is_text))
    if not (count := opened.annotate(name, values, steps=span)):
        raise rs.InputError("no episode matches")
    print(printable(f"annotated {counted(count, 'episode')} with {name}{f' at steps {steps}' if span else ''}"))
