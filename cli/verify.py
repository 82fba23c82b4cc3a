"""`rollstore verify`"""

from typing import Annotated

import typer

import rollstore as rs
from rollstore_cli.options import Format, FormatOption, StorePath
from rollstore_cli.output import counted, print_rows, printable, ranges, say


def verify(
    store: StorePath,
    repair: Annotated[bool, typer.Option("--repair", help="Set aside what is damaged and keep the rest.")] = False,
    format: FormatOption = Format.table,
) -> None:
    """Check checksums, lengths and references. Damage that is left gives exit code 1."""
    opened = rs.open(store)
    damage = opened.verify(repair=repair)
    if format != Format.table:
        print_rows(["episodes", "problem"], [[each.episodes, each.problem] for each in damage], format)
    elif not damage:
        print(f"{counted(len(opened), 'episode')}, no damage")
    else:
        for each in damage:
            noun = "episode" if len(each.episodes) == 1 else "episodes"
            print(printable(f"{noun} {ranges(each.episodes)}: {each.problem}" if each.episodes else each.problem))
    if damage and not repair:
        raise rs.StorageError("the store is damaged; --repair sets those episodes aside and keeps the rest")
    if damage:
        say(f"the damaged files are kept in {opened.path}/_rollstore/damaged; {counted(len(opened), 'episode')} left")
