"""The entry point: it gathers the commands, and turns errors into one message."""

import os
import sys
import warnings
from typing import Annotated, Any

import typer

import rollstore as rs
from rollstore_cli import (
    annotate,
    compact,
    delete,
    drop,
    export,
    info,
    ingest,
    query,
    rename,
    search,
    serve,
    show,
    tag,
    trim,
    verify,
    view,
)
from rollstore_cli.output import say

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for module in (
    ingest,
    query,
    info,
    show,
    search,
    view,
    annotate,
    trim,
    rename,
    drop,
    delete,
    export,
    verify,
    compact,
    tag,
    serve,
):
    # A negative VALUE is not an option.
    app.command(context_settings={"ignore_unknown_options": module is annotate})(
        getattr(module, module.__name__.rpartition(".")[2])
    )


def _version(asked: bool) -> None:
    if asked:
        print(rs.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Record, query and curate reinforcement-learning rollouts."""


def _warn(message: Any, *_: Any, **__: Any) -> None:
    say(f"warning: {message}")


def main() -> None:
    os.environ.setdefault("LANCE_LOG", "error")  # its warnings are about details that users cannot act on
    os.environ["_ROLLSTORE_IS_COMMAND"] = "1"  # Messages then name flags, and not Python's arguments.
    warnings.showwarning = _warn
    try:
        app(ingest.with_ray_address(sys.argv[1:]), prog_name="rollstore")
    except (rs.RollstoreError, OSError) as error:
        say(f"error: {error}")
        sys.exit(1)
