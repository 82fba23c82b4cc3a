"""Episodes that repeat earlier ones."""

import hashlib
import math
from collections.abc import Callable, Collection, Iterator

import numpy as np

from rollstore.analysis.stats import BLOCK_VALUES
from rollstore.read import groups
from rollstore.read.columns import Column, ScalarColumn
from rollstore.read.selection import Selection
from rollstore.read.sparse import SparseColumn, existing
from rollstore.schema.clocks import may_be_clock
from rollstore.schema.field import BUILTIN, EPISODE, TEXT, Spec
from rollstore.schema.sparse import SIZE

# These say where an episode came from or where it lay, and not what happened in it.
_BOOKKEEPING = ("id", "created_at", "source", "source_key", "metadata", "group_id", "episode_index")


def duplicates(
    selection: Selection, recorded: Collection[str], check_time: Callable[[], None] = lambda: None
) -> np.ndarray:
    """int64 `[n, 2]`: the position of each duplicate, and that of the first episode that it repeats.

    Rollouts of one prompt may well be equal, so a group counts only if all of it repeats an earlier group.
    recorded: the names of the columns that are not mere annotations.
    """
    names = [name for name in selection.columns if name in recorded and name not in _BOOKKEEPING]
    columns = [selection.columns[name] for name in names if not may_be_clock(selection.specs[name])]
    has_content = [each.counts > 0 for each in columns if each.spec.name not in BUILTIN]
    candidates = np.flatnonzero(np.any([np.zeros(len(selection)), *has_content], 0))
    contents = _contents(selection, columns, candidates, check_time)
    values, is_grouped = groups.attribute(selection.column("group_id"))
    labels = groups.labelled("group_id", values, is_grouped) if is_grouped.any() else np.arange(len(selection))
    suspects = np.flatnonzero(~np.isin(labels, labels[contents < 0]))
    suspects = suspects[contents[suspects].argsort(kind="stable")]
    seen, found = dict[bytes, np.ndarray](), [np.zeros((0, 2), np.int64)]
    for members in (suspects[each] for each in groups.members(labels[suspects])):
        if (originals := seen.setdefault(contents[members].tobytes(), members)) is not members:
            found.append(np.stack([members, originals], 1))
    pairs = np.concatenate(found)
    return pairs[pairs[:, 0].argsort()]


def _contents(
    selection: Selection, columns: list[Column], suspects: np.ndarray, check_time: Callable[[], None]
) -> np.ndarray:
    """For each episode, a number that those of equal content share, and -1 if there is no other.

    Each column is read only for the episodes that cheaper ones have not told apart, so frames seldom are.
    """
    classes = np.zeros(len(suspects), np.int64)
    for column in sorted(columns, key=_cost):
        if isinstance(column, ScalarColumn):
            bits = column.values[suspects].view(f"u{column.values.itemsize}")  # so that NaN equals NaN
            own = np.where(column.present[suspects], np.unique(bits, return_inverse=True)[1] + 1, 0)
        else:
            digests = np.zeros(len(suspects), "S16")
            for at, position in enumerate(suspects.tolist()):
                check_time()
                selection.check(position)
                digests[at] = _digest(column, position)
            own = np.unique(digests, return_inverse=True)[1]
        _, classes, sizes = np.unique(classes * (len(suspects) + 1) + own, return_inverse=True, return_counts=True)
        suspects, classes = suspects[sizes[classes] > 1], classes[sizes[classes] > 1]
    contents = np.full(len(selection), -1)
    contents[suspects] = classes
    return contents


def _cost(column: Column) -> tuple[bool, ...]:
    """Actions and observations tell episodes apart best, and rewards and flags least."""
    spec = column.spec
    return not isinstance(column, ScalarColumn), spec.is_image, spec.axis == EPISODE, not spec.shape


def _digest(column: Column, position: int) -> bytes:
    count, values = int(column.counts[position]), existing(column)
    digest = hashlib.sha256(b"%d " % count)
    if isinstance(column, SparseColumn) and count > 0:
        digest.update(column.spans_between(position, 0, count)[:, SIZE].astype(np.int64).tobytes())
    total, most = int(values.counts[position]), _at_once(values.spec)
    for start in range(0, total, most):
        for piece in _pieces(values.run(position, start, min(start + most, total))):
            digest.update(piece)
    column.check()
    return digest.digest()[:16]


def _at_once(spec: Spec) -> int:
    if spec.codec == TEXT or (spec.is_image and (spec.ragged or not spec.shape)):
        return 32
    return max(BLOCK_VALUES // max(math.prod(spec.shape), 1), 32 if spec.is_image else 1)


def _pieces(entries: np.ndarray) -> Iterator[bytes]:
    """Entries of varying size come with that size, so that no two lists of them give the same bytes."""
    if entries.dtype != object:
        yield entries.tobytes()
        return
    for entry in entries:
        data, shape = (entry.encode(), len(entry)) if isinstance(entry, str) else (entry.tobytes(), entry.shape)
        yield f"{shape} ".encode() + data
