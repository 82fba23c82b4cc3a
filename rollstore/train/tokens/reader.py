"""Reading sequences into a batch that a causal language model takes."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from rollstore.read.columns import Column
from rollstore.read.selection import Selection
from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE, RAW, TEXT, Spec
from rollstore.train.fields import BatchField, Gathered
from rollstore.train.padding import BOUNDARIES, LENGTHS, SEQUENCE_KEY, Batch, TokenForm, counts_name
from rollstore.train.reader import Reader, to_tensor
from rollstore.train.tokens import kernels
from rollstore.train.tokens.alignment import Aligned, align
from rollstore.train.tokens.history import RESTART, WHOLE
from rollstore.train.tokens.loss import Loss
from rollstore.train.tokens.runs import joined_runs
from rollstore.train.tokens.sequences import Placement, Sequences
from rollstore.train.tokens.turns import Turns
from rollstore.train.tokens.vision import GRID, POSITIONS, ROW_RANKS, TOKEN_TYPES, VIDEO_GRID, Mrope, VisionInput

_INPUTS = ("input_ids", "labels", POSITIONS, "attention_mask")
_MADE = ("input_ids", "labels", "attention_mask", LENGTHS, SEQUENCE_KEY, *BOUNDARIES)
# A model hands the arguments that it does not know to its layers and its loss, which have these already.
_TAKEN = ("query", "key", "value", "module", "dropout", "scaling", "hidden_states", "logits", "target")


class TokenReader(Reader):
    episodes: Selection

    def __init__(
        self, ids: Sequence[str], form: TokenForm, loss: Sequence[str] | None, history: str | None, image_id: int | None
    ) -> None:
        self._ids, self.form, self._loss_names, self._history, self._image_id = ids, form, loss, history, image_id

    def choose(self, fields: Iterable[str] | None) -> dict[str, str]:
        """What a model needs for its pictures comes unasked, since it would run without them and be wrong."""
        self.sequences = Sequences(self.episodes, Turns(self.episodes, self._ids), self._history)
        self._loss = Loss(self.episodes, self.sequences, self._loss_names)
        specs = {name: column.spec for name, column in self.episodes.columns.items()}
        if fields is None:
            sources = {name: name for name, spec in specs.items() if self._is_usual(spec)}
        else:
            sources = super().choose(fields)
        needed = [*ROW_RANKS, TOKEN_TYPES, *([POSITIONS] if POSITIONS in specs and specs[POSITIONS].shape else [])]
        return {name: name for name in needed if name in specs and name not in sources.values()} | sources

    def _is_usual(self, spec: Spec) -> bool:
        """Whether a column is in a batch without `fields=`."""
        used = (*self._ids, RESTART, *(mask.column.spec.name for mask in self._loss.masks))
        if spec.codec != RAW or spec.name in (*used, *_MADE, *_TAKEN, *ROW_RANKS, POSITIONS):
            return False
        if spec.axis == EPISODE:
            return spec.is_scalar and spec.name in (*self.episodes.annotated, "advantage", "advantages")
        with suppress(InputError):
            return bool(align(self.episodes.column(spec.name), self.sequences))
        return False

    def plan(self) -> None:
        sequences, is_whole = self.sequences, self._history == WHOLE
        self._vision: dict[str, VisionInput] = {}
        self._aligned: dict[str, Aligned] = {}
        self._listed: list[BatchField] = []
        for field in self.fields:
            if field.name in ROW_RANKS:
                self._vision[field.name] = VisionInput(field.name, field.column, sequences, is_whole)
            elif field.column.spec.codec != RAW:
                self._listed.append(field)
            elif self.sources[field.name] not in self.episodes.specs:
                raise InputError(f"{self.sources[field.name]!r} is a flag of steps, which Tokens does not give")
            else:
                self._aligned[field.name] = align(field.column, sequences)
        self._plan_positions(self._aligned.pop(POSITIONS, None))
        partial = [name for name, each in self._aligned.items() if each.is_partial]
        self._masks = {field.name: field.mask for field in self.fields if field.name in partial}
        self.check_keys([*_MADE, *self._masks.values(), *map(counts_name, self._vision)])
        self.joining = replace(self.joining, tokens=self.form)
        # Samplers announce and count what `fields` has.
        others = [*map(self.episodes.column, self._ids), *(mask.column for mask in self._loss.masks)]
        unread = [column for column in others if column.spec.name not in self.sources.values()]
        self.fields = [*(BatchField(column.spec.name, column, False, "") for column in unread), *self.fields]

    def _plan_positions(self, stored: Aligned | None) -> None:
        has_grids = GRID in self._vision or VIDEO_GRID in self._vision
        self._mrope = Mrope(self.sequences, self._vision, stored, self._image_id) if has_grids or stored else None
        if GRID in self._vision and not stored and self._image_id is None and TOKEN_TYPES not in self._aligned:
            raise InputError(
                f"with {GRID!r}, positions depend on which tokens are pictures. "
                f"Give image_id=model.config.image_token_id, or record {TOKEN_TYPES!r} or {POSITIONS!r}"
            )

    def step_tasks(self) -> Column | None:
        return None

    def outputs(self) -> list[BatchField]:
        return []  # None is padded as other datasets' are.

    def offsets_of(self, field: BatchField) -> None:
        return None

    def items(self, selection: Selection) -> Sequences:
        return self.sequences

    def gather(self, episodes: np.ndarray, steps: np.ndarray) -> Gathered:
        placed = Placement(self.sequences, self.sequences.at(episodes, steps), self.form)
        out = self._inputs(placed)
        for name, each in self._aligned.items():
            out[name] = each.gather(placed)
            if name in self._masks:
                out[self._masks[name]] = each.exists(placed)
        by_token = list(out)
        for vision in self._vision.values():
            vision.gather(out, placed.items)
        positions = self._mrope.positions(out, placed) if self._mrope else None
        for name in by_token:
            out[name] = out[name].reshape(placed.shape + out[name].shape[1:])
        if positions is not None:
            out[POSITIONS] = positions.reshape(-1, *placed.shape)
        out[LENGTHS] = placed.lengths
        return out

    def _inputs(self, placed: Placement) -> Gathered:
        form, turns, sequences = self.form, placed.turns, self.sequences
        arrays = tuple(np.empty(placed.total * (at < 3 or not form.packed), np.int64) for at in range(len(_INPUTS)))
        firsts, in_loss = sequences.turns.firsts[turns] + sequences.skipped[turns], self._loss.runs[turns]
        for field, column in enumerate(sequences.turns.values):
            values = joined_runs(column, placed.episodes, firsts[:, field].copy(), placed.sizes[:, field].copy())
            kernels.write_ids(values, field, placed.sizes, placed.places, in_loss, arrays)
        kernels.write_frame(placed.starts, placed.lengths, form.pad_id, form.packed, arrays)
        self._loss.mask(arrays[1], placed)
        return dict(zip(_INPUTS[: 3 if form.packed else 4], arrays, strict=False))

    def _batch(self, episodes: np.ndarray, steps: np.ndarray, weights: np.ndarray | None) -> dict[str, Any]:
        batch = Batch.of(super()._batch(episodes, steps, weights), self.joining)
        batch[SEQUENCE_KEY] = batch.pop("key")
        if self.form.packed:
            batch |= self.form.boundaries(batch[LENGTHS].numpy())
        for field in self._listed:
            batch[field.name] = [self._value(field, item) for item in self.sequences.at(episodes, steps).tolist()]
        return batch

    def _value(self, field: BatchField, item: int) -> Any:
        """A sequence's text or pictures: an attribute's value, or a list with those of its turns or its episode."""
        sequences, column, spec = self.sequences, field.column, field.column.spec
        episode = int(sequences.episodes[item])
        if (count := int(column.counts[episode])) < 0:
            return None if spec.axis == EPISODE else []
        start, stop = 0, count
        if sequences.turns.has(spec):
            edges = np.array([sequences.opens[item], sequences.closes[item]]) - sequences.turns.starts[episode]
            start, stop = np.minimum(edges, count).tolist()
        if spec.codec == TEXT:
            value = self.episodes.value(spec.name, episode)
            return value if spec.axis == EPISODE else value[start:stop]
        frames = column.run(episode, start, stop)
        column.check()
        is_missing = [mask.all() for mask in np.ma.getmaskarray(frames)]
        pictures = [
            None if missing or frame is None else to_tensor(frame)
            for frame, missing in zip(np.ma.getdata(frames), is_missing, strict=True)
        ]
        return pictures[0] if spec.axis == EPISODE else pictures
