"""What a vision-language model takes beside the ids: patches and grids end to end, and mRoPE's positions."""

from collections.abc import Mapping

import numpy as np

from rollstore.read.columns import Column
from rollstore.read.sparse import existing
from rollstore.schema.errors import InputError
from rollstore.schema.field import RAW, TEXT
from rollstore.schema.layout import starts_of
from rollstore.schema.sparse import lengths_in
from rollstore.train.fields import Gathered
from rollstore.train.padding import counts_name
from rollstore.train.tokens import kernels
from rollstore.train.tokens.alignment import Aligned, PerToken
from rollstore.train.tokens.runs import joined_runs
from rollstore.train.tokens.sequences import Placement, Sequences

GRID, VIDEO_GRID, TOKEN_TYPES, POSITIONS = "image_grid_thw", "video_grid_thw", "mm_token_type_ids", "position_ids"
# transformers' names for the inputs that have rows of their own, each with the ranks that one row can have.
ROW_RANKS = {
    "pixel_values": (1, 3),
    "pixel_values_videos": (1, 4),
    GRID: (1,),
    VIDEO_GRID: (1,),
    "image_sizes": (1,),
    "second_per_grid_ts": (0,),
}


class VisionInput:
    """Sequence s has `counts[s]` of its episode's values, from `firsts[s]` on."""

    def __init__(self, name: str, column: Column, sequences: Sequences, is_whole: bool) -> None:
        self.name, self._values, self._episodes = name, existing(column), sequences.episodes
        spec, turns = column.spec, sequences.turns
        if spec.codec == TEXT or (spec.is_scalar and 0 not in ROW_RANKS[name]):
            raise InputError(f"{name!r} must hold a processor's arrays, but {spec.label} is {spec.describe()}")
        if turns.has(spec):
            firsts, sizes = turns.spans_of(column)
            sizes, opens = lengths_in(spec, sizes), sequences.opens
            if is_whole and spec.ragged:  # The last turn has the pictures of the entire context.
                opens = sequences.closes - 1
            edges = starts_of(sizes)
            self.firsts, self.counts = firsts[opens], edges[sequences.closes] - edges[opens]
        else:
            self.counts = np.maximum(self._values.counts[self._episodes], 0).astype(np.int64)
            self.firsts = np.zeros_like(self.counts)
            if (is_unclear := (self.counts > 0) & (sequences.recorded[self._episodes] > 1)).any():
                raise InputError(
                    f"episode {turns.ids[self._episodes[is_unclear.argmax()]]} has several sequences, and {spec.label} "
                    "does not say which has which picture; record it as a ragged step field"
                )
        self._is_stacked = len(spec.shape) - 1 in ROW_RANKS[name] and not spec.ragged  # An entry has several rows.

    def gather(self, out: Gathered, items: np.ndarray) -> None:
        episodes, firsts, counts = self._episodes[items], self.firsts[items], self.counts[items]
        if not counts.any():  # A model takes no pictures as no argument, and fails on an empty one.
            out[counts_name(self.name)] = counts
            return
        column, spec = self._values, self._values.spec
        if spec.is_scalar:
            values = column.at(episodes[counts > 0], firsts[counts > 0])
        elif spec.codec == RAW:
            values = joined_runs(column, episodes, firsts, counts)
        else:
            runs = [column.run(*run) for run in zip(episodes, firsts, firsts + counts, strict=True) if run[2] > run[1]]
            runs = [np.concatenate(list(run)) for run in runs] if spec.ragged else runs
            values = np.concatenate(runs)
            counts[counts > 0] = [len(run) for run in runs]
        if self._is_stacked:
            values, counts = values.reshape(-1, *values.shape[2:]), counts * values.shape[1]
        out[self.name], out[counts_name(self.name)] = values, counts


class Mrope:
    """Positions as `[4, total]`: along the text, from which a model tells packed sequences apart, and then mRoPE's."""

    def __init__(
        self, sequences: Sequences, inputs: Mapping[str, VisionInput], stored: Aligned | None, image_id: int | None
    ) -> None:
        self._sequences, self._image_id = sequences, image_id
        if stored is not None and not (isinstance(stored, PerToken) and stored.column.spec.shape in ((3,), (4,))):
            raise InputError(
                f"{POSITIONS!r} is made by this dataset, unless mRoPE's are stored with a row of 3 or 4 for each "
                f"token; but {stored.column.spec.label} is {stored.column.spec.describe()}"
            )
        self._stored = stored
        has_stored = False if stored is None else (stored.firsts[sequences.opens] >= 0).any(1)
        for name in inputs.keys() & ({VIDEO_GRID} if stored is None else {GRID, VIDEO_GRID}):
            if (is_lacking := (inputs[name].counts > 0) & np.logical_not(has_stored)).any():
                raise InputError(
                    f"{sequences.turns.place(sequences.opens[is_lacking.argmax()])} has {name!r} but no {POSITIONS!r}; "
                    "record what the model's get_rope_index gives, as [tokens, 3]"
                )

    def positions(self, out: Gathered, placed: Placement) -> np.ndarray:
        positions = np.tile(out[POSITIONS], (4, 1))
        if self._stored:
            stored = np.ascontiguousarray(self._stored.gather(placed)[:, -3:], np.int64)
            kernels.continue_positions(
                stored, self._stored.exists(placed), placed.starts, placed.lengths, positions[1:]
            )
        elif counts_name(GRID) in out:
            is_image = out[TOKEN_TYPES] == 1 if self._image_id is None else out["input_ids"] == self._image_id
            grids, edges = out.get(GRID, np.zeros(0)).astype(np.int64).reshape(-1, 3), starts_of(out[counts_name(GRID)])
            row = kernels.place_pictures(is_image, placed.starts, placed.lengths, grids, edges, positions[1:])
            if row >= 0:
                place = self._sequences.turns.place(self._sequences.opens[placed.items[row]])
                count, own = (
                    is_image[placed.starts[row] :][: placed.lengths[row]].sum(),
                    grids[edges[row] : edges[row + 1]],
                )
                raise InputError(f"the {count} image tokens from {place} do not fit its {GRID!r}, {own.tolist()}")
        return positions
