"""What `info(stats=True)` says about idle ends, gaps and duplicates, and the command that deals with each.

A command names a view of SQL, which looks again when it runs. So it is short, and a second run changes nothing.
"""

import shlex
from collections.abc import Collection
from typing import Any

import numpy as np

from rollstore.analysis.duplicates import duplicates
from rollstore.analysis.gaps import gaps
from rollstore.analysis.idle import idle_ends
from rollstore.read.columns import HERE
from rollstore.read.selection import Selection
from rollstore.schema.errors import ranges
from rollstore.schema.field import RAW
from rollstore.schema.layout import merged, ramps

GAP_LABEL = "clock_gap"
Finding = dict[str, Any]


def findings(selection: Selection, recorded: Collection[str], is_whole_store: bool) -> list[Finding]:
    """recorded: as for `duplicates`. The commands for a part of a store touch only the episodes found in it."""
    is_limited = not is_whole_store or bool(selection.steps)
    found = _idle(selection, is_limited), _gaps(selection, is_limited), _duplicates(selection, recorded, is_limited)
    return list(filter(None, found))


def _idle(selection: Selection, is_limited: bool) -> Finding | None:
    found = idle_ends(selection)
    if steps := selection.steps:
        episodes, starts, stops = found.T
        found = found[steps.touch(episodes, 0, starts) | steps.touch(episodes, stops, selection.lengths[episodes])]
    if not len(found):
        return None
    episodes, starts, stops = found.T
    ids, tails = selection.ids[episodes], selection.lengths[episodes] - stops
    ends = " and ".join(
        f"{each.sum():,} at the {end}" for end, each in (("start", starts), ("end", tails)) if each.any()
    )
    warning = f"steps are idle in {_episodes(ids)}: {ends}"
    if truncated := int((selection.terminated[episodes] & (tails > 0)).sum()):
        warning += f"; trimming makes {truncated:,} of them truncated in place of terminated"
    query = "select id, start, stop from idle_ends" + _where("id", ids, is_limited)
    return _finding("idle", ids, warning, selection, "trim", "--sql", query)


def _gaps(selection: Selection, is_limited: bool) -> Finding | None:
    found = gaps(selection)
    counts = found.stops - found.starts
    episodes, steps = found.episodes.repeat(counts), found.starts.repeat(counts) + ramps(counts)
    is_open = ~_is_labelled(selection, episodes, steps)
    if selection.steps:
        is_open &= selection.steps.hold(episodes, steps)
    if not is_open.any():
        return None
    found = found.take(np.unique(np.arange(len(counts)).repeat(counts)[is_open]))
    ids, count = selection.ids[np.unique(found.episodes)], len(found.episodes)
    clocks = ", ".join(np.unique(found.clocks))
    warning = (
        f"{count:,} gap{'s' * (count > 1)} of up to {found.seconds.max():.3g} s in {clocks}, in {_episodes(ids)}; "
        f'once labelled, steps="{GAP_LABEL} is not true" leaves their steps out'
    )
    query = "select distinct episode_id, step, true from gaps" + _where("episode_id", ids, is_limited)
    return _finding("gaps", ids, warning, selection, "annotate", GAP_LABEL, "--sql", query)


def _is_labelled(selection: Selection, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
    label = selection.columns.get(GAP_LABEL)
    is_flag = label and label.spec.is_timed and label.spec.codec == RAW and not (label.spec.shape or label.spec.ragged)
    if not (label and is_flag and len(steps)):
        return np.zeros(len(steps), bool)
    values, exists = label.window(episodes, steps, HERE)
    label.check()
    return np.asarray((values[:, 0] == 1) & exists[:, 0])


def _duplicates(selection: Selection, recorded: Collection[str], is_limited: bool) -> Finding | None:
    ids, originals = selection.ids[duplicates(selection, recorded)].T
    if not len(ids):
        return None
    warning = f"{_episodes(ids)} {'repeat' if len(ids) > 1 else 'repeats'} {_episodes(np.unique(originals))}"
    condition = f"id in (select id from duplicates{_where('id', ids, is_limited)})"
    return _finding("duplicates", ids, warning, selection, "delete", "--where", condition)


def _episodes(ids: np.ndarray) -> str:
    return f"episode{'s' * (len(ids) > 1)} {ranges(ids.tolist())}"


def _where(name: str, ids: np.ndarray, is_limited: bool) -> str:
    if not is_limited:
        return ""
    runs = merged(np.stack([ids, ids + 1], 1)).tolist()
    listed = ", ".join(str(id) for start, stop in runs if stop - start < 9 for id in range(start, stop))
    tests = [f"{name} between {start} and {stop - 1}" for start, stop in runs if stop - start >= 9]
    return " where " + " or ".join([f"{name} in ({listed})"] * bool(listed) + tests)


def _finding(kind: str, ids: np.ndarray, warning: str, selection: Selection, command: str, *arguments: str) -> Finding:
    line = shlex.join(["rollstore", command, selection.origin.folder.uri, *arguments])
    return {"kind": kind, "episodes": ids.tolist(), "warning": warning, "command": line}
