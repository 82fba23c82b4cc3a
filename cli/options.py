"""Arguments and options that several commands take."""

import gc
import json
import re
from enum import StrEnum
from typing import Annotated, Any

import typer

import rollstore as rs


class Format(StrEnum):
    table = "table"
    json = "json"
    jsonl = "jsonl"
    csv = "csv"


StorePath = Annotated[
    str, typer.Argument(metavar="STORE", help="The store's folder, or s3://bucket/prefix.", show_default=False)
]
FormatOption = Annotated[Format, typer.Option("--format", help="How to print rows.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
Where = Annotated[str | None, typer.Option(metavar="SQL", help="A condition on episodes, such as 'total_reward > 0'.")]
Steps = Annotated[str | None, typer.Option(metavar="SQL", help="A condition on steps, such as 'idle is not true'.")]
Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on. 0 picks a free one.")]


def open_quickly(path: str) -> "rs.Store":
    """For commands whose time is mostly that of loading libraries.

    The garbage collector would go through all that they define again and again, also at exit, and find nothing.
    """
    gc.disable()
    try:
        open_store = rs.open  # The first use of the name loads them.
    finally:
        gc.freeze()
        gc.enable()
    return open_store(path)


def chosen(store: "rs.Store", where: str) -> Any:
    """`id` and `length` of the episodes to change. To SQL any number but 0 is true, so `3` would mean them all."""
    if store.sql(f"select ({where}\n) from episodes limit 0").column(0).type != "bool":
        raise rs.QueryError(f"expected a condition that is true or false, such as 'id = 3', got {where!r}")
    return store.sql(f"select id, length from episodes where ({where}\n) order by id")


def step_range(text: str, instead: str) -> tuple[int | None, int | None]:
    """`A:B`, in which either end may be left out. instead: a SELECT that does what a range cannot."""
    if not (ends := re.fullmatch(r"\s*([0-9]{0,18})\s*:\s*([0-9]{0,18})\s*", text)):
        raise rs.InputError(
            f"--steps takes a range such as 10:50, 10: or :50, got {text!r}; to count from the end or go by a "
            f"condition, give --sql alone, as in --sql '{instead}'"
        )
    return int(ends[1]) if ends[1] else None, int(ends[2]) if ends[2] else None


def literal(text: str, is_text: bool = False) -> Any:
    """true, false, null, a number, or else text. is_text: the column holds text."""
    try:
        value = json.loads(text.lower() if text.lower() in ("true", "false", "null") else text)
    except (ValueError, RecursionError):
        return text
    return text if isinstance(value, list | dict) or (is_text and not isinstance(value, str | None)) else value
