"""`rollstore verify`"""

from typing import Annotated

import typer

import rollstore as rs
from rollstore_cli.options import Format, FormatOption, StorePath
from rollstore_cli.output import counted, print_rows, printable, ranges, say


def verify(
    store: StorePath,
    repair: Annotated[bool, typer.Option("--repair", help="Restore what can be, and set aside the rest.")] = False,
    format: FormatOption = Format.table,
    undo: Annotated[bool, typer.Option("--undo", help="Put back what the last repair set aside.")] = False,
    accept: Annotated[bool, typer.Option("--accept", help="Take another Lance tool's edits as right.")] = False,
) -> None:
    """Check checksums, lengths and references. Damage that is left gives exit code 1."""
    opened = rs.open(store)
    damage = opened.verify(repair=repair, undo=undo, accept=accept)
    if format != Format.table:
        print_rows(["episodes", "problem"], [[each.episodes, each.problem] for each in damage], format)
    elif not damage:
        print(f"{counted(len(opened), 'episode')}, no damage")
    else:
        for each in damage:
            noun = "episode" if len(each.episodes) == 1 else "episodes"
            print(printable(f"{noun} {ranges(each.episodes)}: {each.problem}" if each.episodes else each.problem))
    if damage and not repair:
        raise rs.StorageError(
            "the store is damaged. If you can, finish its copy or put the files back from a backup. Otherwise "
            "--repair restores what it can and sets the rest aside. After an edit with another tool, use --accept"
        )
    if damage:
        say(f"the damaged files are kept in {opened.path}/_rollstore/damaged; {counted(len(opened), 'episode')} left")
    if any(each.problem.startswith("tag ") for each in damage):
        raise rs.StorageError("a tag is still damaged, since no repair changes one")
    if any("is a clock, and runs backwards" in each.problem for each in damage):
        raise rs.StorageError("a clock still runs backwards, since no repair changes recorded times")
