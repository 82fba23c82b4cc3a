"""Taking a batch of `Tokens` apart into its sequences, and putting sequences together.

A batch describes itself by its names and shapes, so this also works on one that was rebuilt as a plain dict.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rollstore.schema.errors import InputError
from rollstore.train.padding import (
    BOUNDARIES,
    IGNORED,
    LENGTHS,
    SEQUENCE_KEY,
    Batch,
    Item,
    Joining,
    TokenForm,
    counts_name,
    joining_of,
)

TOKEN, POSITION, COUNTED, ROW, CONSTANT = "token", "position", "counted", "row", "constant"


class Kind(NamedTuple):
    """How an entry goes: by token; by token in its last dimension; in counted rows; by sequence; or not at all.

    dtype: None unless it is a tensor. shape: of one token's value, or one row's. mask: says where a sequence has it.
    """

    goes: str
    dtype: torch.dtype | None = None
    shape: tuple[int, ...] = ()
    mask: str | None = None


def is_tokens(batch: Any) -> bool:
    if not isinstance(batch, Mapping) or getattr(batch.get("input_ids"), "ndim", 0) != 2:
        return False
    return BOUNDARIES[0] in batch or (SEQUENCE_KEY in batch and LENGTHS in batch)


def form_of(batch: Mapping[str, Any]) -> TokenForm:
    return joining_of(batch).tokens or TokenForm(BOUNDARIES[0] in batch)


def lengths_of(batch: Mapping[str, Any]) -> np.ndarray:
    """A transform may have cut a padded batch short."""
    lengths = np.array(batch[LENGTHS].tolist()) if LENGTHS in batch else np.diff(batch[BOUNDARIES[0]].tolist())
    rows, width = batch["input_ids"].shape
    if (rows != 1 or lengths.sum() > width) if BOUNDARIES[0] in batch else rows != len(lengths):
        raise InputError(f"'input_ids' of shape {(rows, width)} cannot hold sequences of {lengths.tolist()} tokens")
    return np.minimum(lengths, width)


def kinds_of(batch: Mapping[str, Any]) -> dict[str, Kind]:
    shape, count, kinds = tuple(batch["input_ids"].shape), len(lengths_of(batch)), {}
    for name, values in batch.items():
        if name in BOUNDARIES:
            continue
        own, dtype = tuple(getattr(values, "shape", ())), values.dtype if isinstance(values, torch.Tensor) else None
        if dtype and getattr(batch.get(counts_name(name)), "ndim", None) == 1:
            kinds[name] = Kind(COUNTED, dtype, own[1:])
        elif name == "position_ids" and own[1:] == shape:
            kinds[name] = Kind(POSITION, dtype, own[:1])
        elif own[:2] == shape and name != SEQUENCE_KEY and dtype:
            kinds[name] = Kind(TOKEN, dtype, own[2:])
        elif not own and not isinstance(values, list | tuple | Mapping):
            kinds[name] = Kind(CONSTANT)
        elif len(values) == count and not isinstance(values, Mapping):
            kinds[name] = Kind(ROW, dtype, own[1:])
        else:
            raise InputError(
                f"{name!r} is neither a tensor that begins with the shape of 'input_ids', {shape}, nor has it a row "
                f"for each of the {count} sequences; add it after the batch is split or joined"
            )
    return kinds


def split(batch: Mapping[str, Any], form: TokenForm) -> list[Item]:
    """Views of each sequence, without padding."""
    lengths, (rows, width) = lengths_of(batch), batch["input_ids"].shape
    starts = np.cumsum(lengths) - lengths if BOUNDARIES[0] in batch else np.arange(rows) * width
    sizes = np.column_stack([lengths, np.append(starts[1:], rows * width) - starts - lengths]).reshape(-1).tolist()
    joining = Joining(tokens=form)
    items = [Item.of({}, joining) for _ in lengths]
    for name, kind in kinds_of(batch).items():
        values = batch[name]
        if kind.goes == TOKEN:
            values = values.flatten(0, 1).split(sizes)[::2]
        elif kind.goes == POSITION:
            values = values.flatten(1).split(sizes, 1)[::2]
        elif kind.goes == COUNTED:
            values = values.split(batch[counts_name(name)].tolist())
        for item, value in zip(items, [values] * len(items) if kind.goes == CONSTANT else values, strict=True):
            if kind.goes != COUNTED or len(value):
                item[name] = value
    return items


def merged(samples: Sequence[Mapping[str, Kind]]) -> dict[str, Kind]:
    """The entries of a batch that holds sequences from all of these. What some lack is masked."""
    kinds, names = {}, dict.fromkeys(name for sample in samples for name in sample)
    for name in names:
        found = [sample[name] for sample in samples if name in sample]
        if any(kind.goes == POSITION for kind in found):  # In plain text, all of mRoPE's positions are the same.
            found = [kind for kind in found if kind.goes == POSITION]
        dtypes = {kind.dtype for kind in found if kind.dtype}
        is_exact = len(dtypes) < 2 or len({dtype.is_floating_point for dtype in dtypes}) == 1
        if len({(kind.goes, kind.shape, not kind.dtype) for kind in found}) > 1 or not is_exact:
            ways = " and as ".join(sorted({f"{kind.dtype} {kind.shape} by {kind.goes}" for kind in found}))
            raise InputError(f"cannot put {name!r} in one batch: it comes as {ways}")
        kinds[name] = found[0]._replace(dtype=functools.reduce(torch.promote_types, dtypes) if dtypes else None)
    masks = {f"{name}_mask" for name in names} | {name for name in names if name.endswith("_counts")}
    for name, kind in kinds.items():
        is_lacking = name not in masks and any(name not in sample for sample in samples)
        if kind.dtype and kind.goes in (TOKEN, ROW) and (is_lacking or f"{name}_mask" in names):
            kinds[name] = kind._replace(mask=f"{name}_mask")
    return kinds


def assemble(items: Sequence[Mapping[str, Any]], form: TokenForm, kinds: Mapping[str, Kind] | None = None) -> Batch:
    """kinds: the batch's entries. By default they are whatever the items have."""
    kinds = kinds or merged([kinds_of(_as_batch(item)) for item in items])
    lengths, device = np.array([len(item["input_ids"]) for item in items]), items[0]["input_ids"].device
    shape, starts = form.lay_out(lengths)
    gaps = (np.append(starts[1:], shape[0] * shape[1]) - starts - lengths).tolist()

    def joined(name: str, kind: Kind, parts: list[Any]) -> torch.Tensor:
        def full(size: tuple[int, ...], value: int) -> torch.Tensor:
            return torch.full((*size, *kind.shape), value, dtype=kind.dtype, device=device)

        if kind.goes == ROW:
            return torch.stack([full((), 0) if part is None else part.to(kind.dtype) for part in parts])
        fill = form.pad_id if name == "input_ids" else IGNORED if name.endswith("labels") else 0
        padding, pieces = full((max(gaps),), fill), []
        if name == "position_ids" and form.packed:  # The padding is a sequence of its own.
            padding += torch.arange(len(padding), device=device).reshape(-1, *[1] * len(kind.shape))
        for part, length, gap in zip(parts, lengths.tolist(), gaps, strict=True):
            pieces.append(full((length,), fill) if part is None else part)
            pieces += [padding[:gap]] if gap else []
        return torch.cat(pieces).to(kind.dtype).reshape(*shape, *kind.shape)

    batch = Batch.of({}, Joining(tokens=form))
    for name, kind in kinds.items():
        parts: list[Any] = [item.get(name) for item in items]
        if kind.goes == COUNTED:
            continue
        if kind.goes == POSITION:
            parts = [part.expand(*kind.shape, -1).T for part in parts]
            batch[name] = joined(name, kind, parts).permute(2, 0, 1).contiguous()
        elif kind.goes == CONSTANT and all(part is parts[0] or part == parts[0] for part in parts):
            batch[name] = parts[0]
        elif name not in batch:
            batch[name] = joined(name, kind, parts) if kind.dtype else parts
        if kind.mask and kinds.get(kind.mask, Kind(ROW, torch.bool)).dtype == torch.bool:
            reals = [_real(item, name, kind) for item in items]
            batch[kind.mask] = joined(kind.mask, Kind(kind.goes, torch.bool), reals)
    for name in {name for item in items for name in item if _is_counted(item, name)}:
        batch[name] = _concatenated(name, [item[name] for item in items if name in item])
    batch[LENGTHS] = torch.from_numpy(lengths).to(device)
    return Batch.of(batch | (form.boundaries(lengths, device) if form.packed else {}), batch.joining)


def _is_counted(item: Mapping[str, Any], name: str) -> bool:
    """A stored field may have the name of another's counts, but it has a number for each token."""
    return getattr(item.get(counts_name(name)), "ndim", None) == 0


def _real(item: Mapping[str, Any], name: str, kind: Kind) -> torch.Tensor | None:
    if name not in item or kind.mask in item:
        return item.get(kind.mask or "")
    return item[name].new_ones(item[name].shape[: kind.goes == TOKEN], dtype=torch.bool)


def _concatenated(name: str, parts: Sequence[torch.Tensor]) -> torch.Tensor:
    if len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
        raise InputError(f"cannot put {name!r} in one batch: its rows have the shapes {sorted(shapes)}")
    return torch.cat(list(parts))


def _as_batch(item: Mapping[str, Any]) -> dict[str, Any]:
    """A padded batch of one, to tell the kinds of an item's entries."""

    def batched(name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return [value]
        if _is_counted(item, name):
            return value
        return value[:, None] if name == "position_ids" and value.ndim == 2 else value[None]

    return {name: batched(name, value) for name, value in item.items()} | {
        LENGTHS: torch.tensor([len(item["input_ids"])])
    }


def minibatches(batch: Mapping[str, Any], size: int, trim: bool) -> list[dict[str, Any]]:
    """The entries of each. Those of a padded batch keep its own padding."""
    form, kinds, lengths = form_of(batch), kinds_of(batch), lengths_of(batch)
    starts = range(0, len(lengths), size)
    if BOUNDARIES[0] in batch:
        items = split(batch, form)
        return [assemble(items[start : start + size], form._replace(packed=True), kinds) for start in starts]
    parts = []
    for start in starts:
        rows, part = slice(start, start + size), dict[str, Any]()
        columns = slice(form.rounded(int(lengths[rows].max())) if trim else None)
        for name, (goes, *_) in kinds.items():
            values = batch[name]
            if goes == COUNTED:
                counts = batch[counts_name(name)].tolist()
                part |= {name: values[sum(counts[:start]) : sum(counts[: rows.stop])]} if sum(counts[rows]) else {}
            elif goes in (TOKEN, POSITION):
                part[name] = (values[rows, columns] if goes == TOKEN else values[:, rows, columns]).contiguous()
            else:
                part[name] = values[rows] if goes == ROW else values
        parts.append(part)
    return parts
