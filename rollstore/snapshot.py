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
    """A fixed set of episodes, from `Store.select`. Later writes, deletes and compactions do not change it.

    `len`, indexing and iteration give its episodes in the order of their ids, each as `Store.episode` would. They are
    whole also if steps were selected.

    Attributes:
        ids: The episodes' ids in ascending order, as an int64 array.
    """

    def __init__(self, selection: Selection) -> None:
        self._selection, self.ids = selection, selection.ids

    @property
    def lengths(self) -> np.ndarray:
        """How many steps each episode has, as an int64 array."""
        return self._selection.lengths

    @property
    def fingerprint(self) -> str:
        """Equal for snapshots of the same episodes and steps, wherever the store lies and however it was compacted."""
        return self._selection.fingerprint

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
        """Divide the episodes at random into two snapshots. Those with the same `group_id` stay together.

        Each group, or episode without one, draws its own lot, so it stays on its side as the store grows.

        Args:
            fraction: About this share of the episodes, from 0 to 1, goes to the first.
            seed: The seed of the lots.
            exact: Give the first `round(fraction * len(snapshot))` episodes, or as near as whole groups allow, and
                leave neither empty if that can be helped. Episodes may then change sides as the store grows.
        """
        selection = self._selection
        lots = groups.lots(self.ids, selection.column("group_id"), whole_number("seed", seed, 0))
        fraction = number("fraction", fraction, 0, 1)
        first = groups.exact_share(lots, fraction) if exact else lots < fraction
        return Snapshot(selection.take(np.flatnonzero(first))), Snapshot(selection.take(np.flatnonzero(~first)))

    def info(self, *, stats: bool = False) -> dict[str, Any]:
        """Describe these episodes, with `episodes`, `steps`, `interrupted`, `trimmed` and `fields` as in `Store.info`.

        If steps were selected, `steps` counts those, and `fields` still describe whole episodes.

        Args:
            stats: Read everything, and add `stats` for each dimension and `warnings` about signs of bad data. Idle
                ends, gaps in clocks and duplicates are also `findings`, each with its `kind`, its `episodes`, its
                `warning` and the `command` that deals with it.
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
        """Work out the `Stats` of a field or attribute, over all its entries or those at the selected steps.

        Args:
            name: A field or attribute that holds numbers or frames.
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
        """Give each episode its score less its group's mean, as a dict by id that `Store.annotate` takes.

        If `score` or `by` goes by steps, as `reward` and `step` do, each episode gets an array with a value for each
        step. What has no score, or NaN, gets 0 and does not count in its group. So does a step that is not selected.
        If nothing has a score, there is a warning.

        Args:
            score: A name or an SQL expression.
            by: The name or SQL expression that tells the groups, or a list of them. A group is equal in all.
            scale: Also divide by the group's standard deviation plus `eps`.
            ddof: The variance divides by the group's size less this: 1 for a sample's, and 0 for a population's.
            eps: What is added to the deviation, so that a group of equal scores gets 0.
        """
        ddof, eps = whole_number("ddof", ddof, 0), number("eps", eps)
        found = advantages(self._selection, score, by, self._evaluate, scale, ddof, eps)
        return dict(zip(self.ids.tolist(), found, strict=True))

    def _evaluate(self, expression: str, prefers_steps: bool) -> Values:
        from rollstore.query.expressions import evaluate  # All else that a snapshot does needs no Lance or DuckDB.

        return evaluate(self._selection, expression, prefers_steps)

    def to_datasets(self, fields: Iterable[str] | None = None) -> Any:
        """Make a Hugging Face dataset with a row for each episode.

        Conversations are as TRL's trainers take them, with their pictures in `images`.

        Args:
            fields: The fields and attributes that a row has beside `id`. The default is all. The name `messages` stands
                for the whole conversation, however it was stored. An episode with restarts then has a row for each
                sequence.
        """
        self._selection.refuse_steps("to_datasets")
        return to_datasets(self._selection, fields)

    def to_ray(self, fields: Iterable[str] | None = None) -> Any:
        """Make a Ray Data dataset with a row for each episode. Unless `ray.init` was called, this starts Ray here.

        `metadata` is JSON text, `created_at` is UTC without a zone, and bfloat16 becomes float32. Ragged numbers are
        padded. They, and numbers with missing entries, come with `<field>_mask`, as in a batch.

        Args:
            fields: The fields and attributes that a row has beside `id`. The default is all.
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
