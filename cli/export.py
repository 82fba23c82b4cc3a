"""`rollstore export`"""

from typing import Annotated

import typer

import rollstore as rs
from rollstore_cli.options import Steps, StorePath, Where
from rollstore_cli.progress import print_summary, progress_bar, totals


def export(
    store: StorePath,
    out: Annotated[str, typer.Argument(metavar="OUT", help="A new file or folder.")],
    to: Annotated[
        str,
        typer.Option(metavar="FORMAT", help="The format: lerobot, minari, atropos, chat, pairs, parquet or rollstore."),
    ],
    where: Where = None,
    steps: Steps = None,
    fps: Annotated[float | None, typer.Option(help="For lerobot, a frame rate in place of the episodes' own.")] = None,
) -> None:
    """Write episodes in another format. What that cannot hold is listed. Only parquet takes --steps."""
    with progress_bar("nothing was written") as progress:
        summary = rs.export(rs.open(store).select(where, steps=steps), out, to, fps=fps, progress=progress)
    print_summary(f"wrote {totals(summary)} to {out}", summary)
