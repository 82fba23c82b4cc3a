"""Arrays that hold all episodes end to end, as D4RL's do: finding where each one ends, and cutting it out."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from rollstore.formats.interface import Episode, Records, Request
from rollstore.formats.mapping import FieldMap, matching
from rollstore.formats.progress import ANEW
from rollstore.formats.rollout import ENDS, NEXT, Rollout, to_episode, usual_names
from rollstore.formats.rows import BLOCK_BYTES, Rows
from rollstore.schema.errors import InputError
from rollstore.schema.spelling import argument

_AHEAD_BYTES = 1 << 20
_LISTED = 30
_ESSENTIAL = ("observation", NEXT, "action", "reward", *ENDS)


def read_ahead(rows: Rows, unit: int = 1, least: int = _AHEAD_BYTES) -> Rows:
    """The same entries, read in blocks of a multiple of `unit`. The last block is kept for the next episode."""
    size = max(least // max(rows.entry_bytes * unit, 1), 1) * unit
    kept: dict[int, np.ndarray] = {}

    def read(start: int, stop: int) -> np.ndarray:
        if start >= stop:
            return np.empty((0, *rows.shape), rows.dtype)
        parts = []
        for first in range(start - start % size, stop, size):
            if first not in kept:
                kept.clear()
                kept[first] = rows.between(first, first + size)
            parts.append(kept[first][max(start - first, 0) : stop - first])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    return replace(rows, read=read)


def flagged(flags: Rows) -> np.ndarray:
    """The rows at which a flag is set."""
    found, start = [np.empty(0, np.int64)], 0
    for block in flags.blocks():
        if block.size != len(block) or block.dtype.kind not in "biuf" or not ((block == 0) | (block == 1)).all():
            raise InputError(f"{flags.what} tells where episodes end, so it needs one flag a step, true or false")
        found.append(np.flatnonzero(block) + start)
        start += len(block)
    return np.concatenate(found)


def edges_after(lasts: Iterable[np.ndarray], count: int) -> np.ndarray:
    """Where each episode begins, and then `count`. lasts: rows that end an episode."""
    return np.unique(np.concatenate([[0, count], *(each + 1 for each in lasts)]))


def _breaks(present: Rows, following: Rows) -> np.ndarray:
    """The rows at which `following` is not the next row of `present`."""
    found, size = [np.empty(0, np.int64)], max(BLOCK_BYTES // max(present.entry_bytes, 1), 1)
    for start in range(0, len(present) - 1, size):
        one = present.between(start + 1, start + 1 + size)
        other = following.between(start, start + len(one))
        differs = (one != other) & ((one == one) | (other == other))  # NaN equals NaN here.
        found.append(np.flatnonzero(differs.reshape(len(one), -1).any(1)) + start)
    return np.concatenate(found)


class Flat:
    """columns: by the source's names. unread: those that cannot be read, and that the user has left out.

    After it is made, `edges` says where episodes begin, `others` has the arrays that have not one entry a step and
    so are not imported, and `notes` has the guesses.
    """

    def __init__(self, columns: Mapping[str, Rows], field_map: FieldMap, unread: Collection[str] = ()) -> None:
        self._field_map, self.notes = field_map, list[str]()
        usual = usual_names(columns)
        # What is left out still tells where episodes end.
        roles = {name: [column] for column, name in usual.items() if field_map.leaves_out(column, name)}
        roles |= field_map.plan(usual, unread)
        actions = [found[0] for name, found in roles.items() if name.partition("/")[0] == "action"]
        if not actions:
            raise InputError(unrecognised(columns))
        count = len(columns[actions[0]])
        self.others = {column: rows for column, rows in columns.items() if len(rows) != count}
        for name, found in roles.items():
            for column in self.others.keys() & found:
                if name.partition("/")[0] in _ESSENTIAL and not field_map.leaves_out(column, name):
                    raise InputError(f"{column!r} has {len(columns[column]):,} entries, and {actions[0]!r} {count:,}")
        self._columns = {column: read_ahead(rows) for column, rows in columns.items() if column not in self.others}
        self._roles = {name: found for name, found in roles.items() if self.others.keys().isdisjoint(found)}
        self._unread = [*unread, *self.others]
        self._guessed: set[int] = set()  # the last rows of episodes that no flag ends
        self.edges = edges_after(self._lasts(), count)
        for column in self._roles.get("reward", ()):
            if (rows := self._columns[column]).shape == (1,) and len(self._roles["reward"]) == 1:
                self._columns[column] = as_numbers(rows)

    def _lasts(self) -> Iterator[np.ndarray]:
        if pattern := self._field_map.role("episode"):
            if not (found := matching(pattern, self._columns)):
                asked = argument("map", {"episode": pattern})
                raise InputError(f"{asked} finds nothing (the source has {_listed(self._columns)})")
            yield from (_breaks(self._columns[column], self._columns[column]) for column in found)
            return
        flags = {name: flagged(self._columns[self._roles[name][0]]) for name in ENDS if name in self._roles}
        yield from flags.values()
        if "truncated" in flags:
            return
        ways = (argument("map", {role: "NAME"}) for role in ("truncated", "episode"))
        advice = f"{' or '.join(ways)} tells where episodes end{ANEW}"
        unmapped = {name: [column] for column, name in usual_names(self._columns).items()}
        if pairs := list(self._observed_twice(self._roles)) or list(self._observed_twice(unmapped)):
            breaks = np.concatenate([_breaks(*pair) for pair in pairs])
            self._guessed = set(np.setdiff1d(breaks, flags.get("terminated", [])).tolist())
            yield breaks
        elif flags:
            self.notes.append(f"source has no timeouts, so an episode that ran out of time joins the next; {advice}")
        else:
            self.notes.append(f"source has no flags, so it is taken for one episode; {advice}")

    def _observed_twice(self, roles: Mapping[str, list[str]]) -> Iterator[tuple[Rows, Rows]]:
        """Each observation that also comes as the next one."""
        for name, found in roles.items():
            if name.partition("/")[0] == NEXT:
                for own, later in zip(roles.get(name.removeprefix("next_"), ()), found, strict=False):
                    present, following = self._columns[own], self._columns[later]
                    if (present.shape, present.dtype) == (following.shape, following.dtype):
                        yield present, following

    def records(self, layout: str, path: Path, request: Request) -> Records:
        """layout: the beginning of each episode's `source_key`."""

        def load(number: int) -> Episode:
            start, stop = self.edges[number : number + 2].tolist()
            columns = {column: _entries(rows.part(start, stop)) for column, rows in self._columns.items()}
            attributes = {"source": path.stem, "episode_index": number}
            rollout = Rollout(layout, number, columns, attributes=attributes, unread=self._unread)
            if stop - 1 in self._guessed:
                attributes["truncated"] = True
                rollout.notes.append(
                    "episode is taken to be truncated where the next observation is not the next row's"
                )
            return to_episode(rollout, self._field_map)

        for note in self.notes:
            request.progress.note(note, request.is_mine(0))
        yield from request.records(range(len(self.edges) - 1), path, load)


def _entries(rows: Rows) -> Rows | list[str]:
    return rows.between(0, len(rows)).tolist() if rows.dtype.kind in "OU" else rows


def as_numbers(rows: Rows) -> Rows:
    """Some files keep rewards as a column of a matrix, which would be a vector to the store."""
    return replace(rows, read=lambda start, stop: rows.between(start, stop)[:, 0], shape=())


def _listed(columns: Collection[str]) -> str:
    return ", ".join(list(columns)[:_LISTED]) + ", ..." * (len(columns) > _LISTED) or "no arrays"


def unrecognised(columns: Collection[str]) -> str:
    """The message for a file in which no actions are found."""
    return (
        f"its layout is not known: it has {_listed(columns)}. If its arrays have an entry for each step, name them "
        f"with {argument('map', dict.fromkeys(('action', 'observation', 'terminated'), 'NAME'))}. "
        "In place of 'terminated', 'episode' can name an array that tells the episodes apart"
    )
