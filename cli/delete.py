"""`rollstore delete`"""

from typing import Annotated

import typer

import rollstore as rs
from rollstore_cli.options import StorePath, Yes, chosen
from rollstore_cli.output import counted, ranges, say


def delete(
    store: StorePath,
    where: Annotated[str, typer.Option(metavar="SQL", help="Which episodes, such as 'length < 10'.")],
    yes: Yes = False,
) -> None:
    """Delete episodes. Tags keep theirs, and `compact` frees the space."""
    opened = rs.open(store)
    found = chosen(opened, where)
    ids, steps = found["id"].to_pylist(), sum(found["length"].to_pylist())
    if not ids:
        raise rs.InputError(f"no episode matches {where}")
    say(f"{counted(len(ids), 'episode')} of {len(opened):,}, with {counted(steps, 'step')}: {ranges(ids)}")
    if not yes:
        typer.confirm("Delete them?", abort=True, err=True)
    # By id, so that episodes which arrive while the question is open are not deleted unseen.
    count = opened.delete("id in (select unnest(?))", [ids])
    print(f"deleted {counted(count, 'episode')}; `rollstore compact` frees the space")
