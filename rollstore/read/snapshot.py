"""`Snapshot`: a fixed set of episodes, read in place."""

import datetime
import hashlib
import json
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from rollstore.analysis.stats import Stats
from rollstore.cluster.ray_data import to_ray
from rollstore.read import groups
from rollstore.read.columns import Column, ScalarColumn
from rollstore.read.fetching import mapped_column
from rollstore.read.frames import FrameColumn
from rollstore.read.maps import Pages
from rollstore.schema import names
from rollstore.schema.errors import InputError, number, suggest, whole_number
from rollstore.schema.field import BUILTIN, EPISODE, TIMESTAMP, Spec
from rollstore.schema.layout import COUNT, Layout


class Snapshot:
    """Made by `Store.select`. Later writes, deletes and compactions do not change it.

    ids, lengths: int64 arrays, in id order.
    """

    def __init__(
        self,
        columns: Mapping[str, Column],
        specs: Mapping[str, Spec],
        facts: dict[str, Any],
        origin: Any,
        lease: object,
    ) -> None:
        # `_specs` has every column of the store, and `_columns` those that some selected episode has.
        self._columns = columns
        self._specs = specs
        self._facts = facts
        self._origin = origin
        self._lease = lease
        self.ids = self._scalars("id")
        self.lengths = self._scalars("length")
        self.ids.flags.writeable = self.lengths.flags.writeable = False

    def _scalars(self, name: str) -> np.ndarray:
        """A numeric attribute of every episode, with 0 where it is absent."""
        column = self._columns.get(name)
        return column.values if isinstance(column, ScalarColumn) else np.zeros(len(self), self._specs[name].numpy)

    def _column(self, name: str) -> Column:
        name = names.clean(name)
        if name not in self._specs:
            raise InputError(f"no field or attribute {name!r}{suggest(name, self._specs)}")
        return self._columns.get(name) or absent_column(self._specs[name], len(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self._columns, self._specs, self._facts, self._origin, self._lease)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """The episode at a position: its fields as numpy arrays (text as lists), and its attributes."""
        if isinstance(index, slice):
            raise TypeError("a snapshot cannot be sliced; use store.select with a condition on id, or split")
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"the snapshot has {len(self)} episodes, so there is none at position {index}")
        index %= len(self)
        episode: dict[str, Any] = dict.fromkeys(BUILTIN)
        for name, column in self._columns.items():
            if (count := int(column.counts[index])) >= 0:
                entries = column.run(index, 0, count)
                column.check()
                episode[name] = plain(column.spec, entries)
        return episode

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    @cached_property
    def fingerprint(self) -> str:
        """Equal for snapshots of the same episodes, wherever the store lies and however it was compacted."""
        digest = hashlib.sha256()
        for name in ("id", "length", "created_at"):
            digest.update(np.ascontiguousarray(self._scalars(name)).view(np.uint8).data)
        return digest.hexdigest()[:16]

    def split(self, fraction: float, seed: int = 0) -> "tuple[Snapshot, Snapshot]":
        """Two snapshots, the first with about `fraction` of the episodes.

        Each group, or episode without one, draws its own lot, so it stays on its side as the store grows.
        """
        lots = groups.lots(self.ids, self._column("group_id"), whole_number("seed", seed, 0))
        first = lots < number("fraction", fraction, 0, 1)
        return self._take(np.flatnonzero(first)), self._take(np.flatnonzero(~first))

    def stats(self, name: str) -> Stats:
        """`.mean`, `.std`, `.min`, `.max` and `.quantile(q)` over every entry of a field or attribute."""
        return Stats(self._column(name), self._lease)

    def advantages(
        self, score: str = "total_reward", by: str = "group_id", *, scale: bool = True, ddof: int = 1, eps: float = 1e-8
    ) -> dict[int, float]:
        """By episode id: the score less its group's mean and, with `scale`, over its group's deviation plus `eps`.

        An episode without a score, or with NaN, gets 0 and does not count in its group.
        """
        values, present = groups.attribute(self._column(score))
        if values.dtype == object:
            raise InputError(f"the score {score!r} must be a number, but it is text")
        scores = np.where(present, values.astype(np.float64), np.nan)
        if (infinite := self.ids[np.isinf(scores)]).size:
            raise InputError(f"episode {infinite[0]} has an infinite {score}")
        labels = groups.labels(self._column(by))
        found = groups.advantages(scores, labels, scale, whole_number("ddof", ddof, 0), number("eps", eps))
        return dict(zip(self.ids.tolist(), found.tolist(), strict=True))

    def to_ray(self, fields: Iterable[str] | None = None) -> Any:
        """A Ray Data dataset with a row for each episode: its `id`, and the given fields and attributes, or all.

        `metadata` is JSON text, `created_at` is UTC without a zone, and bfloat16 becomes float32.
        Unless `ray.init` has been called, this starts Ray on this machine.
        """
        if not len(self):
            raise InputError("the selection is empty: the snapshot has no episodes")
        chosen = self._columns if fields is None else names.named(fields, self._specs)
        return to_ray(self, list(dict.fromkeys(["id", *chosen])))

    def _take(self, episodes: np.ndarray, only: Collection[str] | None = None) -> "Snapshot":
        kept = self._columns.keys() if only is None else {"id", "length", *only}
        columns = {name: column.take(episodes) for name, column in self._columns.items() if name in kept}
        return Snapshot(columns, self._specs, self._facts, self._origin, self._lease)

    def __repr__(self) -> str:
        fields = ", ".join(name for name in self._columns if self._specs[name].axis != EPISODE)
        return f"Snapshot({len(self):,} episodes, {int(self.lengths.sum()):,} steps, fields: {fields or 'none'})"


def frame_rate(snapshot: Snapshot, otherwise: str) -> float:
    """The store's one frame rate. Episodes do not say which they have, so several are an error."""

    def rates(facts: Mapping[str, Any]) -> set[float]:
        return {facts.get("fps") or 0}.union(*map(rates, facts.get("variants", ())))

    found = sorted(rates(snapshot._facts) - {0})
    if len(found) != 1:
        has = f"several: {found}" if found else "none (a writer takes it as facts={'fps': ...})"
        raise InputError(f"this needs one frame rate, and the store has {has}; {otherwise}")
    return found[0]


def value_of(snapshot: Snapshot, name: str, position: int, as_files: bool = False) -> Any:
    """One episode's value of a column, or None. as_files: images as picture files."""
    column = snapshot._columns.get(name)
    if column is None or (count := int(column.counts[position])) < 0:
        return None
    value = list(column.files(position)) if as_files and isinstance(column, FrameColumn) else None
    value = plain(column.spec, column.run(position, 0, count)) if value is None else value
    column.check()
    return value


def plain(spec: Spec, entries: np.ndarray) -> Any:
    if spec.axis != EPISODE:
        return entries.tolist() if entries.dtype == object else entries
    if spec.name == "metadata":
        return json.loads(entries[0])
    if spec.dtype == TIMESTAMP:
        return entries[0].item().replace(tzinfo=datetime.UTC)
    return entries.tolist()[0] if spec.is_scalar else entries[0]


def absent_column(spec: Spec, episodes: int) -> Column:
    """A column that none of the episodes has."""
    layout = Layout.absent(episodes)
    if spec.is_image:
        return FrameColumn(
            spec, np.zeros(episodes, int), layout.rows[:, COUNT], np.zeros(0, int), layout.rows[:0], Pages([])
        )
    return mapped_column(spec, layout)
