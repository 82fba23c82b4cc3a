"""`rollstore trim`"""

from typing import Annotated, Any

import typer

import rollstore as rs
from rollstore_cli.options import StorePath, Where, chosen, step_range
from rollstore_cli.output import counted


def trim(
    store: StorePath,
    where: Where = None,
    steps: Annotated[
        str | None,
        typer.Option(metavar="A:B", help="Keep the steps from A up to B, which goes. Either can be left out."),
    ] = None,
    sql: Annotated[str | None, typer.Option(metavar="SELECT", help="A query that returns id, start and stop.")] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Bring back every recorded step.")] = False,
) -> None:
    """Keep only a range of each episode's steps. No data is removed, so a trim can be undone."""
    if (steps is not None) + (sql is not None) + undo != 1 or (sql is None) == (where is None):
        raise rs.InputError("give --where (--where true for every episode) with --steps or --undo, or else --sql")
    kept = None if steps is None else step_range(steps, "select id, 0, length - 10 from episodes")
    opened = rs.open(store)
    before = chosen(opened, "true" if where is None else where)
    if not opened.trim(sql if sql is not None else dict.fromkeys(before["id"].to_pylist(), kept)):
        raise rs.InputError("no episode matches")
    if not len(changes := _changes(opened, before)):
        print("nothing changed, since " + ("none of those episodes is trimmed" if undo else "every step is kept"))
        return
    episodes, moved = counted(len(changes), "episode"), counted(int(changes.sum()), "step")
    print(f"brought back {moved} of {episodes}" if undo else f"trimmed {moved} off {episodes}; --undo brings them back")


def _changes(store: "rs.Store", before: Any) -> Any:
    """How many steps each episode has lost or gained, for those that have. before: their lengths, in order of id."""
    ends = [before["id"][at].as_py() for at in (0, -1)]
    after = store.sql("select id, length as now from episodes where id between ? and ?", ends)
    both = before.join(after, "id", join_type="inner")
    changes = abs(both["length"].to_numpy() - both["now"].to_numpy())
    return changes[changes > 0]
