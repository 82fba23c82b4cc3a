"""Putting a batch together from items or smaller batches that were read one by one."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from rollstore.schema.errors import InputError
from rollstore.schema.layout import starts_of
from rollstore.train import token_batches
from rollstore.train.forms import NUMPY_DTYPES, Entry, Form, Mask, form_of
from rollstore.train.padding import LENGTHS, Batch, Item, Joining, Pad, joining_of, tasks_of
from rollstore.train.placing import Rows, place, region

_CPU = torch.device("cpu")


class Piece(NamedTuple):
    """A batch that is like its form's sample number `source`, and the rows that it gets in the joined batch."""

    source: int
    batch: Mapping[str, Any]
    rows: Rows


def first_item(batch: Any, joining: Joining) -> Any:
    """The item in a batch of one. A transform may have given the batch any form."""
    if joining.tokens and token_batches.is_tokens(batch):
        return token_batches.split(batch, joining.tokens)[0]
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
    if joining.tokens and LENGTHS in items[0]:
        if any(joining_of(item).tokens not in (None, joining.tokens) or "input_ids" not in item for item in items):
            raise InputError(
                "items of Tokens can be joined only with others of the same packed=, pad_id= and multiple="
            )
        return token_batches.assemble(items, joining.tokens)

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
        # A stored dict, whose keys may differ from item to item, stays in a list. One that a transform made has arrays.
        is_stored = isinstance(value, Mapping) and key in joining.entries and not _has_arrays(value)
        if isinstance(value, Mapping | tuple) and not is_stored:
            batch[key] = default_collate(batch[key])
    return batch


def _has_arrays(value: Any) -> bool:
    return any(map(_has_arrays, value.values())) if isinstance(value, Mapping) else hasattr(value, "dtype")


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
    return _stacked(
        Entry("", values.dtype, values.device, shape, pad), [(values, np.arange(len(values)))], len(values), 1
    )


def _packed_rows(pieces: Sequence[Piece], cut: str, count: int) -> tuple[list[Rows], np.ndarray]:
    """The rows of each piece among the entries that go by a cut, and the joined cumulative lengths."""
    lengths, places = np.zeros(count, np.int64), list[Rows]()
    edges = [batch[cut].cpu().numpy() if cut in batch else None for _, batch, _ in pieces]
    for piece, own in zip(pieces, edges, strict=True):
        lengths[piece.rows] = 0 if own is None else own[1:] - own[:-1]
    starts = starts_of(lengths)
    for (_, _, rows), own in zip(pieces, edges, strict=True):
        if isinstance(rows, slice):
            places.append(slice(starts[rows.start], starts[rows.stop]))
        else:
            places.append(
                rows[:0] if own is None else (starts[rows] - own[:-1]).repeat(lengths[rows]) + np.arange(own[-1])
            )
    return places, starts


def _listed(parts: Iterable[tuple[Any, Rows]], total: int) -> list[Any]:
    values: list[Any] = [None] * total
    for part, rows in parts:
        listed = part.tolist() if getattr(part, "ndim", 0) == 1 else part  # numbers, beside another piece's text
        for row, value in zip(range(total)[rows] if isinstance(rows, slice) else rows.tolist(), listed, strict=True):
            values[row] = value
    return values


def _stacked(entry: Entry, parts: Sequence[tuple[torch.Tensor, Rows]], total: int, pieces: int) -> torch.Tensor:
    """pieces: how many there are, with those that lack the entry."""
    shape, dtype, pad = entry.shape, entry.dtype, entry.pad
    sizes = [tuple(part.shape)[1:] for part, _ in parts]
    if sizes.count(shape) < len(sizes):
        if not entry.masks and len(set(sizes)) > 1:
            raise InputError(f"cannot put {entry.name!r} in one batch: it has no mask, and has the shapes {set(sizes)}")
        shape = tuple(map(max, zip(shape, *sizes, strict=True)))
    is_full = sizes.count(shape) == pieces
    if is_full and (pieces == 1 or type(parts[0][1]) is slice):
        return parts[0][0].to(dtype) if pieces == 1 else torch.cat([part.to(dtype) for part, _ in parts])
    if dtype not in NUMPY_DTYPES or entry.device != _CPU or any(part.requires_grad for part, _ in parts):
        tensor = torch.full((total, *shape), pad.value, dtype=dtype, device=entry.device)
        for (part, rows), own in zip(parts, sizes, strict=True):
            tensor[region(rows, own, shape, pad.side)] = part.to(dtype)
        return tensor
    out = (np.empty if is_full or pad.value else np.zeros)((total, *shape), NUMPY_DTYPES[dtype])
    if pad.value and not is_full:
        out.fill(pad.value)
    for (part, rows), own in zip(parts, sizes, strict=True):
        place(out, (part if part.dtype is dtype else part.to(dtype)).numpy(), rows, own, pad.side)
    return torch.from_numpy(out)


def _mask(entry: Entry, mask: Mask, values: Any, found: Sequence[tuple[Piece, Rows]]) -> torch.Tensor:
    """A piece's own mask may cover fewer dimensions. Without one, all of the piece is real."""
    reals = [_real(entry, piece, mask.rank) for piece, _ in found]
    if entry.dtype is None:
        known = (real.shape[1:] for real in reals if real.ndim == mask.rank)
        shape = tuple(map(max, zip(entry.shape[: mask.rank - 1], *known, strict=True)))
        sizes = [real.shape[1:] + shape[real.ndim - 1 :] for real in reals]
    else:
        shape = tuple(values.shape)[1 : mask.rank]
        sizes = [tuple(piece.batch[entry.name].shape)[1 : mask.rank] for piece, _ in found]
    out = np.zeros((len(values) if entry.dtype is None else values.shape[0], *shape), bool)
    for (_, rows), real, own in zip(found, reals, sizes, strict=True):
        place(out, real, rows, own, entry.pad.side)
    joined = torch.from_numpy(~out if mask.is_inverse else out)
    return joined if entry.device == _CPU else joined.to(entry.device)


def _real(entry: Entry, piece: Piece, rank: int) -> np.ndarray:
    """Where a piece's entry is real, in at most `rank` dimensions."""
    if (own := entry.sources[piece.source]) is None:
        values = piece.batch[entry.name]
        return np.ones(len(values) if entry.dtype is None else tuple(values.shape)[: max(rank - 1, 1)], bool)
    real = piece.batch[own.name].cpu().numpy()
    real = ~real if own.is_inverse else real
    return np.any(real, tuple(range(rank, real.ndim))) if real.ndim > rank else real
