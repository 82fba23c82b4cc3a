"""Putting a batch together from items or smaller batches that were read one by one."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from rollstore.schema.errors import InputError
from rollstore.schema.layout import ramps, starts_of
from rollstore.train.forms import NUMPY_DTYPES, Entry, Form, Mask, form_of
from rollstore.train.padding import Batch, Item, Joining, Pad, joining_of, tasks_of

Rows = slice | np.ndarray
_CPU = torch.device("cpu")


class Piece(NamedTuple):
    """A batch that is like its form's sample number `source`, and the rows that it gets in the joined batch."""

    source: int
    batch: Mapping[str, Any]
    rows: Rows


def first_item(batch: Any, joining: Joining) -> Any:
    """The item in a batch of one. A transform may have given the batch any form."""
    if isinstance(batch, Mapping):
        item = {
            key: value if joining.is_packed(key) else first_item(value, Batch.joining) for key, value in batch.items()
        }
        return Item.of(item, joining, tasks_of(batch))
    if isinstance(batch, tuple):
        return tuple(first_item(part, joining) for part in batch)
    return batch[0] if isinstance(batch, list) or getattr(batch, "ndim", 0) > 0 else batch


def join_items(items: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    joining = joining_of(items[0])

    def batched(key: str, value: Any) -> Any:
        if joining.is_packed(key):
            return value
        if value is None or isinstance(value, str | list | Mapping | tuple):
            return [value]
        return torch.as_tensor(value, dtype=torch.float64 if type(value) is float else None)[None]

    batches = [
        Batch.of({key: batched(key, value) for key, value in item.items()}, joining_of(item), tasks_of(item))
        for item in items
    ]
    batch = join(batches, [1] * len(items))
    for key, value in items[0].items():
        if isinstance(value, Mapping | tuple):
            batch[key] = default_collate(batch[key])
    return batch


def join(batches: Sequence[Mapping[str, Any]], sizes: Sequence[int]) -> dict[str, Any]:
    """Concatenate batches. What one of them lacks, or has less of, is padded and masked."""
    rows = itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0)))
    return join_pieces(form_of(batches), list(map(Piece, itertools.count(), batches, rows)), sum(sizes))


def join_pieces(form: Form, pieces: Sequence[Piece], count: int) -> dict[str, Any]:
    """A batch of `count` rows with all of the form's entries, each at least as large as the form says."""
    joined: dict[str, Any] = {}
    layouts: dict[str | None, tuple[list[Rows], int]] = {None: ([piece.rows for piece in pieces], count)}
    for cut in dict.fromkeys(form.joining.cuts.values()):
        places, starts = _packed_rows(pieces, cut, count)
        layouts[cut], joined[cut] = (places, int(starts[-1])), torch.from_numpy(starts.astype(np.int32))
    for entry in form.entries:
        places, total = layouts[entry.cut]
        found = [(piece, rows) for piece, rows in zip(pieces, places, strict=True) if piece.source in entry.sources]
        parts = [(piece.batch[entry.name], rows) for piece, rows in found]
        values = _listed(parts, total) if entry.dtype is None else _stacked(entry, parts, total, len(pieces))
        joined[entry.name] = values
        for mask in entry.masks:
            joined[mask.name] = _mask(entry, mask, values, found)
    if any(tasks_of(piece.batch) for piece in pieces):
        tasks = _listed([(own, piece.rows) for piece in pieces if (own := tasks_of(piece.batch))], count)
        if any(tasks):
            return Batch.of(joined, form.joining, tasks)
    return joined if form.is_evident else Batch.of(joined, form.joining)


def stretched(values: torch.Tensor, dim: int, size: int, pad: Pad) -> torch.Tensor:
    """`values`, padded to `size` along one dimension."""
    shape = (*values.shape[1:dim], size, *values.shape[dim + 1 :])
    if shape == values.shape[1:]:
        return values
    return _stacked(Entry("", values.dtype, values.device, shape, pad), [(values, slice(None))], len(values), 1)


def _packed_rows(pieces: Sequence[Piece], cut: str, count: int) -> tuple[list[Rows], np.ndarray]:
    """The rows of each piece among the entries that go by a cut, and the joined cumulative lengths."""
    lengths = np.zeros(count, np.int64)
    for _, batch, rows in pieces:
        if cut in batch:
            lengths[rows] = np.diff(batch[cut].cpu().numpy())
    starts = starts_of(lengths)
    return [
        slice(starts[rows.start], starts[rows.stop])
        if isinstance(rows, slice)
        else np.repeat(starts[rows], lengths[rows]) + ramps(lengths[rows])
        for _, _, rows in pieces
    ], starts


def _listed(parts: Iterable[tuple[Any, Rows]], total: int) -> list[Any]:
    values: list[Any] = [None] * total
    for part, rows in parts:
        for row, value in zip(range(total)[rows] if isinstance(rows, slice) else rows.tolist(), part, strict=True):
            values[row] = value
    return values


def _stacked(entry: Entry, parts: Sequence[tuple[torch.Tensor, Rows]], total: int, pieces: int) -> torch.Tensor:
    """numpy copies rows much faster than PyTorch, so it does the work wherever it can."""
    shapes = {part.shape[1:] for part, _ in parts}
    is_even = shapes <= {entry.shape}
    shape = entry.shape if is_even else tuple(map(max, zip(entry.shape, *shapes, strict=True)))
    if not is_even and not entry.masks and len(shapes) > 1:
        raise InputError(f"cannot put {entry.name!r} in one batch: it has no mask, and comes in the shapes {shapes}")
    is_full = len(parts) == pieces and shapes == {shape}
    tensors = [part if part.dtype is entry.dtype else part.to(entry.dtype) for part, _ in parts]
    if is_full and (pieces == 1 or isinstance(parts[0][1], slice)):
        return tensors[0] if pieces == 1 else torch.cat(tensors)
    dtype = NUMPY_DTYPES.get(entry.dtype) if entry.device == _CPU else None
    out: Any
    if dtype is None or any(part.requires_grad for part in tensors):
        out, dtype = torch.full((total, *shape), entry.pad.value, dtype=entry.dtype, device=entry.device), None
    else:
        out = np.empty((total, *shape), dtype)
        if not is_full:
            out.fill(entry.pad.value)
    for part, (_, rows) in zip(tensors, parts, strict=True):
        region = rows if is_full else _region(rows, part.shape[1:], shape, entry.pad)
        out[region] = part if dtype is None else part.numpy()
    return out if dtype is None else torch.from_numpy(out)


def _mask(entry: Entry, mask: Mask, values: Any, found: Sequence[tuple[Piece, Rows]]) -> torch.Tensor:
    """A piece's own mask may cover fewer dimensions. Without one, all of the piece is real."""
    owns, is_list = [], entry.dtype is None
    for (source, batch, _), _ in found:
        own = entry.sources[source]
        real = batch[own.name].cpu().numpy() if own else None
        if own and real is not None:
            real = ~real if own.is_inverse else real
            real = real.any(tuple(range(mask.rank, real.ndim))) if real.ndim > mask.rank else real
        owns.append(real)
    if is_list:
        shapes = (real.shape[1:] for real in owns if real is not None and real.ndim == mask.rank)
        shape = tuple(map(max, zip(entry.shape[: mask.rank - 1], *shapes, strict=True)))
    else:
        shape = values.shape[1 : mask.rank]
    out = np.zeros((len(values), *shape), bool)
    for ((_, batch, _), rows), real in zip(found, owns, strict=True):
        sizes = batch[entry.name].shape[1 : mask.rank] if not is_list else () if real is None else real.shape[1:]
        given = True if real is None else real[(..., *[None] * (mask.rank - real.ndim))]
        out[_region(rows, sizes, shape, entry.pad)] = given
    joined = torch.from_numpy(~out if mask.is_inverse else out)
    return joined if entry.device == _CPU else joined.to(entry.device)


def _region(rows: Rows, sizes: Sequence[int], shape: Sequence[int], pad: Pad) -> tuple[Rows, ...]:
    """Only the second dimension, that of the steps, can be padded on the left."""
    if sizes and pad.side == "left":
        return rows, slice(shape[0] - sizes[0], None), *map(slice, sizes[1:])
    return rows, *map(slice, sizes)
