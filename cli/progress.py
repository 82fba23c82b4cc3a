"""A progress bar on standard error."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import typer

from rollstore_cli.output import counted, printable, say


class Summary(Protocol):
    """What `rollstore.ingest` and `rollstore.export` return."""

    episodes: int
    steps: int
    notes: Counter[str]


def totals(summary: Summary) -> str:
    """Episodes of text alone have no steps, and "0 steps" would read like a failure."""
    episodes = counted(summary.episodes, "episode")
    return episodes if summary.episodes and not summary.steps else f"{episodes}, {counted(summary.steps, 'step')}"


def print_summary(headline: str, summary: Summary) -> None:
    print(printable(headline))
    for note, count in summary.notes.items():
        print(printable(f"  {count:,} x {note}"))


@contextmanager
def progress_bar(interrupted: str) -> Iterator[Callable[[Summary, float | None], None]]:
    """Yields the `progress` argument. After Ctrl-C it says `interrupted`, filled in with the totals."""
    from rich import console, progress

    columns = progress.BarColumn(), progress.TaskProgressColumn(), "{task.description}", progress.TimeRemainingColumn()
    bar = progress.Progress(
        *columns, console=console.Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    )
    task = bar.add_task("starting", total=None)

    def show(summary: Summary, fraction: float | None) -> None:
        bar.update(task, description=totals(summary), completed=fraction or 0, total=None if fraction is None else 1)

    try:
        with bar:
            yield show
    except KeyboardInterrupt:
        done = bar.tasks[0].description
        say("interrupted" if done == "starting" else f"interrupted: {interrupted.format(done)}")
        raise typer.Exit(130) from None
