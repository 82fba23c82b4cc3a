"""`rollstore ingest`"""

from typing import Annotated

import typer

import rollstore as rs
from rollstore_cli.options import StorePath
from rollstore_cli.output import printable
from rollstore_cli.progress import progress_bar, totals


def ingest(
    store: StorePath,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A Gymnasium id, such as ALE/Pong-v5.")],
    episodes: Annotated[int | None, typer.Option(help="How many to play. Without it and --steps: 10.")] = None,
    steps: Annotated[int | None, typer.Option(help="Stop after this many steps in all.")] = None,
    seed: Annotated[int | None, typer.Option(help="Episode i is played from this plus i. Default: random.")] = None,
    policy: Annotated[
        str | None, typer.Option(metavar="MODULE:CALLABLE", help="From observation to action. Default: random.")
    ] = None,
    pixels: Annotated[bool, typer.Option("--pixels", help="Keep rendered frames, as observation/pixels.")] = False,
    infos: Annotated[bool, typer.Option("--infos", help="Keep the environment's info dicts.")] = False,
    workers: Annotated[int, typer.Option(help="Processes that play.")] = 1,
) -> None:
    """Record episodes. The store is made if it is missing."""
    with progress_bar("{} kept") as progress:
        summary = rs.ingest(
            store,
            source,
            episodes=episodes,
            steps=steps,
            seed=seed,
            policy=policy,
            pixels=pixels,
            infos=infos,
            workers=workers,
            progress=progress,
        )
    print(printable(f"added {totals(summary)} to {store}"))
    for note, count in summary.notes.items():
        print(printable(f"  {count:,} x {note}"))
