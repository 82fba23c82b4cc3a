"""Arguments and options that several commands take."""

from enum import StrEnum
from typing import Annotated

import typer


class Format(StrEnum):
    table = "table"
    json = "json"
    jsonl = "jsonl"
    csv = "csv"


StorePath = Annotated[
    str, typer.Argument(metavar="STORE", help="The store's folder, or s3://bucket/prefix.", show_default=False)
]
FormatOption = Annotated[Format, typer.Option("--format", help="How to print rows.")]
Where = Annotated[str | None, typer.Option(metavar="SQL", help="A condition on episodes, such as 'total_reward > 0'.")]
Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")]
