"""`rollstore query`"""

from typing import Annotated, Any

import typer

import rollstore as rs
from rollstore_cli.options import Format, FormatOption, StorePath, Where, open_quickly
from rollstore_cli.output import print_arrow

_ALWAYS = ("id", "length", "total_reward", "terminated", "truncated", "start", "stop")


def query(
    store: StorePath,
    sql: Annotated[
        str | None,
        typer.Argument(metavar="[SQL]", help="A SELECT over episodes, steps, entries('axis'), messages or tool_calls."),
    ] = None,
    where: Where = None,
    order_by: Annotated[
        str | None,
        typer.Option(metavar="SQL", help="How to sort the episodes, such as 'total_reward desc'. Default: id."),
    ] = None,
    limit: Annotated[int | None, typer.Option(min=0, help="Print at most this many episodes.")] = None,
    format: FormatOption = Format.table,
) -> None:
    """Run SQL, or list episodes with their attributes."""
    opened = open_quickly(store)
    if sql is not None:
        if (where, order_by, limit) != (None, None, None):
            raise rs.InputError("give either SQL or --where, --order-by and --limit, not both")
        print_arrow(opened.sql(sql), format)
        return
    columns = ", ".join(map(quoted, scalar_columns(opened)))
    order = f"{order_by}\n, id" if order_by else "id"
    table = opened.sql(f"select {columns} from episodes where ({where or 'true'}\n) order by {order} limit ?", [limit])
    if format == Format.table:
        table = table.select([name for name in table.column_names if name in _ALWAYS or _tells(opened, name, table)])
    if len(table) or format != Format.table or where is None:
        print_arrow(table, format)
    if where is not None and limit != 0 and not len(table):
        raise rs.InputError(f"no episode matches {where}")


def _tells(store: "rs.Store", name: str, table: Any) -> bool:
    """Whether a column is worth its room in a table. `info` lists `interrupted` only if it is a user's own."""
    if table[name].null_count == len(table):
        return False
    if name != "interrupted" or any(table[name].to_pylist()):
        return True
    return any(field["name"] == name for field in store.select("false").info()["fields"])


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def scalar_columns(store: "rs.Store") -> list[str]:
    """The columns of `episodes` that are one short value a row."""
    schema = store.sql("select * from episodes limit 0").schema
    return [field.name for field in schema if not field.type.num_fields and field.name != "metadata"]
