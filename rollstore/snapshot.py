"""`Snapshot`: the public front of a `Selection`."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from rollstore.analysis.advantages import Values, advantages
from rollstore.analysis.findings import findings
from rollstore.analysis.info import describe
from rollstore.analysis.stats import Stats
from rollstore.cluster.ray_data import to_ray
from rollstore.huggingface.dataset import to_datasets
from rollstore.read import groups
from rollstore.read.selection import Selection
from rollstore.schema import names
from rollstore.schema.documents import PICTURES
from rollstore.schema.errors import InputError, number, whole_number
from rollstore.schema.field import EPISODE


class Snapshot:
    """Made by `Store.select`. Later writes, deletes and compactions do not change it.

    ids, lengths: int64 arrays, in id order. These, and the episodes that it hands out, are whole also with `steps=`.
    """

    def __init__(self, selection: Selection) -> None:
        self._selection, self.ids, self.lengths = selection, selection.ids, selection.lengths

    @property
    def fingerprint(self) -> str:
        """Equal for snapshots of the same episodes and steps, wherever the store lies and however it was compacted."""
        return self._selection.fingerprint

    @property
    def steps(self) -> np.ndarray | None:
        """int64 `[n, 3]`: the runs of steps that `steps=` selected, each an id, a start and a stop. Else None."""
        runs = self._selection.steps
        return None if runs is None else np.stack([self.ids[runs.episodes], runs.starts, runs.stops], 1)

    def __len__(self) -> int:
        return len(self._selection)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """The episode at a position: its fields as numpy arrays (text as lists), and its attributes."""
        if isinstance(index, slice):
            raise TypeError("a snapshot cannot be sliced; use store.select with a condition on id, or split")
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"the snapshot has {len(self)} episodes, so there is none at position {index}")
        return self._selection.episode(index % len(self))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    def split(self, fraction: float, seed: int = 0, *, exact: bool = False) -> "tuple[Snapshot, Snapshot]":
        """Two snapshots, the first with about `fraction` of the episodes.

        Each group, or episode without one, draws its own lot, so it stays on its side as the store grows.
        exact: the first has `round(fraction * len(self))` episodes, or as near as whole groups allow, and neither is
        empty if that can be helped. Episodes may then change sides as the store grows.
        """
        selection = self._selection
        lots = groups.lots(self.ids, selection.column("group_id"), whole_number("seed", seed, 0))
        fraction = number("fraction", fraction, 0, 1)
        first = groups.exact_share(lots, fraction) if exact else lots < fraction
        return Snapshot(selection.take(np.flatnonzero(first))), Snapshot(selection.take(np.flatnonzero(~first)))

    def info(self, *, stats: bool = False) -> dict[str, Any]:
        """`episodes`, `steps` and `fields` as in `Store.info`, for these episodes.

        stats: read everything, and add `stats` for each dimension and `warnings` about signs of bad data.
        Idle ends, gaps in clocks and duplicates are also `findings`, each with the `command` that deals with it.
        With `steps=`, `steps` counts the selected ones and `all_steps` all, and `fields` describe whole episodes.
        """
        described = describe(self._selection, stats)
        if stats:
            from rollstore.query.expressions import version_of

            version = version_of(self._selection)
            is_whole_store = len(self) == len(version.episodes.index.ids)
            described["findings"] = findings(self._selection, version.recorded().specs, is_whole_store)
            described["warnings"] += [finding["warning"] for finding in described["findings"]]
        return described

    def stats(self, name: str) -> Stats:
        """`.mean`, `.std`, `.min`, `.max` and `.quantile(q)` over every entry of a field or attribute.

        With `steps=`, a field's cover only the selected steps.
        """
        return Stats(self._selection, name)

    def advantages(
        self,
        score: str = "total_reward",
        by: str | Sequence[str] = "group_id",
        *,
        scale: bool = True,
        ddof: int = 1,
        eps: float = 1e-8,
    ) -> dict[int, Any]:
        """By episode id: the score less its group's mean and, with `scale`, over its group's deviation plus `eps`.

        score, by: a name or an SQL expression. `by` may list several, and a group is then equal in all of them.
        If one of them goes by steps, as `reward` and `step` do, each episode gets an array with a value for each step.
        What has no score, or NaN, gets 0 and does not count in its group. So does a step that is not selected.
        """
        ddof, eps = whole_number("ddof", ddof, 0), number("eps", eps)
        found = advantages(self._selection, score, by, self._evaluate, scale, ddof, eps)
        return dict(zip(self.ids.tolist(), found, strict=True))

    def _evaluate(self, expression: str, prefers_steps: bool) -> Values:
        from rollstore.query.expressions import evaluate  # All else that a snapshot does needs no Lance or DuckDB.

        return evaluate(self._selection, expression, prefers_steps)

    def to_datasets(self, fields: Iterable[str] | None = None) -> Any:
        """A Hugging Face dataset with a row for each episode: its `id`, and the given fields and attributes, or all.

        Conversations are as TRL's trainers take them, with their pictures in `images`. The name `messages` stands
        for the whole conversation, however it was stored. An episode with restarts then has a row for each sequence.
        """
        self._selection.refuse_steps("to_datasets")
        return to_datasets(self._selection, fields)

    def to_ray(self, fields: Iterable[str] | None = None) -> Any:
        """A Ray Data dataset with a row for each episode: its `id`, and the given fields and attributes, or all.

        `metadata` is JSON text, `created_at` is UTC without a zone, and bfloat16 becomes float32.
        Ragged numbers are padded. They, and numbers with missing entries, come with `<field>_mask`, as in a batch.
        Unless `ray.init` has been called, this starts Ray on this machine.
        """
        selection = selection_of(self)
        selection.refuse_steps("to_ray")
        chosen = names.each_once(
            selection.columns if fields is None else names.named(fields, selection.specs), selection.specs
        )
        chosen = [name for name in chosen if fields is not None or name != PICTURES.name]
        return to_ray(selection, list(dict.fromkeys(["id", *chosen])))

    def __repr__(self) -> str:
        fields = ", ".join(name for name, column in self._selection.columns.items() if column.spec.axis != EPISODE)
        selected = f"{self._selection.steps.total:,} of " if self._selection.steps else ""
        steps = f"{selected}{int(self.lengths.sum()):,} steps"
        return f"Snapshot({len(self):,} episodes, {steps}, fields: {fields or 'none'})"


def selection_of(snapshot: Snapshot, may_be_empty: bool = False) -> Selection:
    """The inside of a user's snapshot."""
    if not isinstance(snapshot, Snapshot):
        raise InputError(f"expected a snapshot, as from store.select(), got {type(snapshot).__name__}")
    if not len(snapshot) and not may_be_empty:
        raise InputError("the selection is empty: the snapshot has no episodes")
    return snapshot._selection  # noqa: SLF001
