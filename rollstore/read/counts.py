"""Checks of how many entries a column claims, made once as it is loaded. Readers size their batches by these."""

from collections.abc import Collection, Mapping

import numpy as np

from rollstore.read.columns import Column, ScalarColumn
from rollstore.schema.errors import StorageError
from rollstore.schema.field import EPISODE, OBSERVATION, Spec
from rollstore.storage.rows import Rows
from rollstore.storage.shared import locate

_MOST = 2**31 - 1
_UNKNOWN = 256  # frames allowed to a chunk that is missing, so that only the episodes that need it fail


def check_counts(columns: Mapping[str, Column], ids: np.ndarray, annotated: Collection[str]) -> None:
    """Each episode has as many entries in each column as the axis gives it."""
    lengths = columns["length"]
    assert isinstance(lengths, ScalarColumn)
    if len(ids) and not 0 <= lengths.values.min() <= lengths.values.max() < _MOST:
        raise StorageError("the length of an episode is damaged; run `rollstore verify`")
    steps = lengths.values.astype(np.int32)
    for column in columns.values():
        spec = column.spec
        if spec.is_timed or (spec.axis == EPISODE and not spec.is_scalar):
            extra, most = column.counts - (steps if spec.is_timed else 1), int(spec.axis == OBSERVATION)
            if extra.min(initial=0) >= 0 and extra.max(initial=0) <= most:
                continue
            # An episode may lack the column, and one that has been deleted keeps its annotations but has no length.
            if (wrong := ((extra < 0) | (extra > most)) & (column.counts >= 0) & lengths.present).any():
                problem = f"{spec.label} does not fit the length of episode {ids[wrong][0]}"
                raise StorageError(f"{problem}; run `rollstore verify`")
    # Annotations may differ on an axis where nothing was recorded.
    _check_named_axes([column for name, column in columns.items() if name not in annotated], ids)


def _check_named_axes(columns: list[Column], ids: np.ndarray) -> None:
    axes: dict[str, np.ndarray] = {}
    for column in (column for column in columns if not column.spec.is_timed and column.spec.axis != EPISODE):
        spec, counts = column.spec, column.counts
        others = axes.setdefault(spec.axis, counts)
        if (wrong := (counts != others) & (counts >= 0) & (others >= 0)).any():
            problem = f"{spec.label} does not fit the {spec.axis} axis of episode {ids[wrong][0]}"
            raise StorageError(f"{problem}; run `rollstore verify`")
        axes[spec.axis] = np.maximum(others, counts)


def checked_clips(spec: Spec, clips: np.ndarray, media: Rows) -> np.ndarray:
    """clips: `[n, 3]`: a chunk's id, a first frame and a count."""
    chunks, firsts, counts = clips.T
    is_sound = not len(clips) or (min(firsts.min(), counts.min()) >= 0 and max(firsts.max(), counts.max()) < _MOST)
    if is_sound and not spec.is_timed and (is_long := counts > 1).any():  # No length bounds these, so the chunks must.
        frames = media.take(locate(media, chunks[is_long]), ["frames"])["frames"].fill_null(_UNKNOWN).to_numpy()
        is_sound = ((firsts + counts)[is_long] <= frames).all()
    if not is_sound:
        raise StorageError(f"{spec.label} refers to frames that are missing; run `rollstore verify`")
    return clips
