"""The inside of a snapshot: a fixed set of episodes, and their columns by name."""

import datetime
import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from rollstore.read import faults
from rollstore.read.columns import Column, ScalarColumn
from rollstore.read.documents import Decoder
from rollstore.read.fetching import mapped_column
from rollstore.read.frames import FrameColumn
from rollstore.read.maps import Pages
from rollstore.read.packed import packed
from rollstore.read.sparse import SparseColumn
from rollstore.read.steps import StepRuns
from rollstore.schema import documents, names
from rollstore.schema.documents import PICTURES
from rollstore.schema.errors import InputError, StorageError, suggest
from rollstore.schema.field import BUILTIN, EPISODE, OBSERVATION, TIMESTAMP, Spec, is_interrupted
from rollstore.schema.layout import COUNT, Layout
from rollstore.schema.rates import FPS, holds_rates, is_automatic, only_rate, unknown_rate
from rollstore.storage.checks import EpisodeChecks
from rollstore.storage.origin import Origin


@dataclass(frozen=True, eq=False)
class Selection:
    """Episodes are in id order, and are named by their position. It pickles as paths and offsets."""

    columns: Mapping[str, Column]  # those that some selected episode has, with annotations applied
    specs: Mapping[str, Spec]  # every column of the store
    annotated: frozenset[str]
    facts: dict[str, Any]
    origin: Origin
    checks: EpisodeChecks | None = None  # if each episode is to be checked before it is first read
    default_rates: tuple[float, ...] = ()  # the frame rates that an episode which does not say may have
    trimmed: np.ndarray | None = None  # `[n, 2]`: the steps that are hidden at each end, if the store has trims
    steps: StepRuns | None = None  # the only ones that are items, if a condition chose them

    @property
    def ids(self) -> np.ndarray:
        return self.scalars("id")

    @property
    def lengths(self) -> np.ndarray:
        return self.scalars("length")

    def __len__(self) -> int:
        return len(self.ids)

    def column(self, name: str) -> Column:
        name = names.clean(name)
        if name not in self.specs:
            raise InputError(f"no field or attribute {name!r}{suggest(name, self.specs)}")
        return (
            self._with_default(self.specs[name]) or self.columns.get(name) or absent_column(self.specs[name], len(self))
        )

    def _with_default(self, spec: Spec) -> Column | None:
        """The store's own `interrupted` and `fps` are stored only where unusual. As in SQL, every episode has them."""
        if is_interrupted(spec):
            return ScalarColumn(spec, self.scalars(spec.name), np.ones(len(self), bool))
        if is_automatic(spec):
            return ScalarColumn(spec, np.nan_to_num(self.rates), ~np.isnan(self.rates))
        return None

    def with_defaults(self, names: Collection[str]) -> "Selection":
        """For handing these columns to another tool, which would not know what an absent value stands for."""
        filled = {name: column for name in names if (column := self._with_default(self.specs[name]))}
        return replace(self, columns={**self.columns, **filled})

    def scalars(self, name: str) -> np.ndarray:
        """A numeric attribute of every episode, with 0 where it is absent."""
        column = self.columns.get(name)
        return column.values if isinstance(column, ScalarColumn) else np.zeros(len(self), self.specs[name].numpy)

    def _peek(self, name: str) -> np.ndarray:
        column = self.columns.get(name)
        return column.peek() if isinstance(column, ScalarColumn) else self.scalars(name)

    def check(self, positions: int | np.ndarray | None = None) -> None:
        """Call before reading these episodes, or all."""
        faults.rearm()
        if self.checks:
            self.checks.check(slice(None) if positions is None else np.atleast_1d(positions))

    def refuse_steps(self, who: str, advice: str = "select without it") -> None:
        """For what takes only whole episodes."""
        if self.steps:
            raise InputError(f"{who} takes whole episodes, and this snapshot was selected with steps=; {advice}")

    def lacks(self, name: str) -> bool:
        """Whether some episode has no value in a column, or may have missing entries."""
        column = self.column(name)
        return isinstance(column, SparseColumn) or bool((column.counts < 0).any())

    @cached_property
    def terminated(self) -> np.ndarray:
        return self.scalars("terminated")

    @cached_property
    def is_open(self) -> np.ndarray:
        """Whether each episode may still grow, which a stored one never does."""
        return np.zeros(len(self), bool)

    @cached_property
    def transitions(self) -> np.ndarray:
        """int32: how many each episode has. A last step with no final observation and no termination is none."""
        observations = np.full(len(self), -1, np.int32)
        for column in self.columns.values():
            if column.spec.axis == OBSERVATION:
                observations = np.maximum(observations, column.counts)
        lengths = self._peek("length").astype(np.int32)
        is_open_ended = (observations == lengths) & ~self.terminated
        return np.maximum(lengths - is_open_ended, 0)

    def lacks_final(self, name: str) -> bool:
        """Whether some episode's last transition has no next value of an observation."""
        return bool(((self.column(name).counts == self.transitions) & (self.transitions > 0)).any())

    def value(self, name: str, position: int, as_files: bool = False, as_text: bool = False) -> Any:
        """One episode's value as users get it, or None.

        as_files: images as picture files. as_text: documents as JSON text, for a tool that has no lists and dicts.
        """
        self.check(position)
        column = self.columns.get(name)
        if column is None or (count := int(column.counts[position])) < 0:
            return None
        if as_files and isinstance(column, FrameColumn):
            return list(column.files(position))
        entries = column.run(position, 0, count)
        column.check()
        value = plain(column.spec, entries)
        if not documents.may_hold(column.spec):
            return value
        decoder = Decoder(self.columns.get(PICTURES.name), [position])
        return decoder.as_text(value) if as_text else decoder.decode(value)

    def with_placeholders(self) -> "Selection":
        """The same episodes, whose documents come without their pictures being read."""
        return replace(self, columns={name: column for name, column in self.columns.items() if name != PICTURES.name})

    def packed(self) -> "Selection":
        """The same episodes in less memory."""
        return replace(self, columns={name: packed(column) for name, column in self.columns.items()})

    def episode(self, position: int) -> dict[str, Any]:
        present = [name for name, column in self.columns.items() if column.counts[position] >= 0]
        if any(documents.may_hold(self.specs[name]) for name in present):  # They have their pictures in them.
            present = [name for name in present if name != PICTURES.name]
        return dict.fromkeys(BUILTIN) | {name: self.value(name, position) for name in present}

    def take(self, positions: np.ndarray, only: Collection[str] | None = None) -> "Selection":
        kept = self.columns.keys() if only is None else {"id", "length", *documents.with_pictures(only, self.specs)}
        columns = {name: column.take(positions) for name, column in self.columns.items() if name in kept}
        trimmed = None if self.trimmed is None else self.trimmed[positions]
        checks, steps = self.checks and self.checks.take(positions), self.steps and self.steps.take(positions)
        return replace(self, columns=columns, checks=checks, trimmed=trimmed, steps=steps)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name in ("id", "length", "created_at"):
            digest.update(np.ascontiguousarray(self._peek(name)).view(np.uint8).data)
        if self.trimmed is not None and self.trimmed.any():  # Two ranges of one length are different steps.
            digest.update(self.trimmed.tobytes())
        if steps := self.steps:
            digest.update(b"steps" + np.stack([steps.episodes, steps.starts, steps.stops]).tobytes())
        return digest.hexdigest()[:16]

    @cached_property
    def rates(self) -> np.ndarray:
        """Each episode's frame rate, and NaN where that is not known."""
        rates = np.full(len(self), only_rate(self.default_rates))
        if FPS.name in self.columns and holds_rates(self.specs[FPS.name]):
            own = self.scalars(FPS.name).astype(np.float64)
            np.copyto(rates, own, where=(own > 0) & (own < np.inf))
        return rates

    def frame_rate(self, otherwise: str) -> float:
        """The one frame rate that these episodes have."""
        if len(unknown := self.ids[np.isnan(self.rates)]):
            raise unknown_rate(unknown[0], self.default_rates, otherwise)
        found = [int(rate) if rate.is_integer() else rate for rate in np.unique(self.rates).tolist()]
        if len(found) > 1:
            raise InputError(
                f"this needs one frame rate, and the episodes have several: {found}; "
                f'select those of one, as by "fps = {found[0]}", or {otherwise}'
            )
        return found[0]

    def playing_rate(self) -> float:
        """Frames a second at which to show the first episode, whether or not its rate is known."""
        return float(np.nan_to_num(self.rates[0]) or self.facts.get("fps") or 10)


def plain(spec: Spec, entries: np.ndarray) -> Any:
    """Text is left as it is stored."""
    if spec.axis != EPISODE:
        return entries.tolist() if entries.dtype == object else entries
    if spec.name == "metadata":
        try:
            return json.loads(entries[0])
        except ValueError:
            raise StorageError(f"{spec.label} is not JSON; run `rollstore verify`") from None
    if spec.dtype == TIMESTAMP:
        return entries[0].item().replace(tzinfo=datetime.UTC)
    return entries.tolist()[0] if spec.is_scalar else entries[0]


def absent_column(spec: Spec, episodes: int) -> Column:
    """A column that none of the episodes has."""
    values = absent_values(spec, episodes)
    return SparseColumn(spec, values, absent_values(spec.spans, episodes)) if spec.ragged else values


def absent_values(spec: Spec, episodes: int) -> Column:
    layout = Layout.absent(episodes)
    if not spec.is_image:
        return mapped_column(spec, layout)
    bases, starts = np.zeros(episodes, int), np.zeros(0, int)
    return FrameColumn(spec, bases, layout.rows[:, COUNT], starts, layout.rows[:0], Pages([]))
