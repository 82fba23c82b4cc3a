"""Putting a batch together from items or smaller batches that were read one by one."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import default_collate

from rollstore.schema.errors import InputError
from rollstore.train.padding import Batch, Item, Joining, Pad, joining_of, mask_name, masks_of, tasks_of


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
    joining = joining_of(batches[0])
    # One batch's `action_mask` may be a padding mask and another's a stored field, so masks are set apart first.
    values, padding = zip(*map(_values_and_masks, batches), strict=True)
    keys = dict.fromkeys(key for each in values for key in each)
    joined: dict[str, Any] = {}
    cuts, ragged = dict(joining.cuts), frozenset[str]().union(*(joining_of(batch).ragged for batch in batches))
    for key in keys:
        parts = [each.get(key) for each in values]
        if key in joining.cuts.values():
            lengths = [torch.zeros(sizes[at]) if part is None else part.diff() for at, part in enumerate(parts)]
            joined[key] = torch.cat([torch.zeros(1), *lengths]).long().cumsum(0).int()
            continue
        cut = joining.cuts.get(key)
        rows = [int(batch[cut][-1]) if cut in batch else 0 for batch in batches] if cut else sizes
        masks = [each.get(key) for each in padding]
        pad = joining.pads.get(key, Pad())
        if cut and key in ragged:  # Its second dimension is not that of the steps.
            pad = Pad(pad.value)
        tensors = [part for part in parts if isinstance(part, torch.Tensor)]
        is_uneven = len({part.shape[1:2] for part in tensors}) > 1
        known = max((mask for mask in masks if mask is not None), key=lambda mask: mask.ndim, default=None)
        rank = known.ndim if known is not None else 1 + is_uneven
        joined[key] = _concatenate(key, parts, rows, pad, rank)
        if known is not None or is_uneven or any(part is None for part in parts):
            masks = [
                None if part is None else _mask_of(part, mask, rank, known)
                for part, mask in zip(parts, masks, strict=True)
            ]
            if (name := mask_name(key, keys)) in keys:
                raise InputError(f"{name!r} clashes with the mask of {key!r}; give it another name with fields={{...}}")
            joined[name] = _concatenate(name, masks, rows, Pad(0, pad.side), rank)
            cuts |= {name: cut} if cut else {}
    joining = replace(joining, entries=frozenset(keys) - set(cuts.values()), cuts=cuts, ragged=ragged)
    tasks = [task for batch, size in zip(batches, sizes, strict=True) for task in tasks_of(batch) or [None] * size]
    return joined if joining.is_evident and not any(tasks) else Batch.of(joined, joining, tasks if any(tasks) else None)


def _values_and_masks(batch: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Both by the name of the values."""
    masks = masks_of(batch)
    values = {name: each for name, each in batch.items() if name not in masks.values()}
    return values, {name: batch[mask] for name, mask in masks.items()}


def _mask_of(part: Any, mask: torch.Tensor | None, rank: int, like: Any) -> torch.Tensor:
    """A part's mask with `rank` dimensions. Without one, all of the part is real."""
    if mask is not None and mask.ndim == rank:
        return mask
    shape = part.shape[:rank] if isinstance(part, torch.Tensor) else (len(part), *(like.shape[1:] if rank > 1 else ()))
    real = torch.ones(shape, dtype=torch.bool)
    return real if mask is None else real & mask.reshape(*mask.shape, *[1] * (real.ndim - mask.ndim))


def _concatenate(key: str, parts: Sequence[Any], rows: Sequence[int], pad: Pad, rank: int) -> Any:
    """The second dimension may differ, and so may any other among the first `rank`, which a mask covers."""
    present = [part for part in parts if part is not None]
    if not all(isinstance(part, torch.Tensor) for part in present):
        return [value for at, part in enumerate(parts) for value in ([None] * rows[at] if part is None else part)]
    if all(part.is_floating_point() for part in present):
        dtype = functools.reduce(torch.promote_types, (part.dtype for part in present))
        present = [part.to(dtype) for part in present]
    first, rank = present[0], max(rank, 2)
    if len({(part.ndim, part.shape[rank:], part.dtype) for part in present}) > 1:
        kinds = sorted({f"{part.dtype} {tuple(part.shape[1:])}" for part in present})
        raise InputError(f"cannot put {key!r} in one batch: it comes as {' and as '.join(kinds)}")
    shape = tuple(map(max, zip(*(part.shape[1:] for part in present), strict=True)))
    if len(present) == len(parts) and all(part.shape[1:] == shape for part in present):
        return torch.cat(present)
    out = first.new_full((sum(rows), *shape), pad.value)
    for part, target in zip(parts, out.split(list(rows)), strict=True):
        if part is not None:
            for dim, size in enumerate(part.shape[1:], 1):
                target = target.narrow(dim, shape[0] - size if dim == 1 and pad.side == "left" else 0, size)
            target.copy_(part)
    return out
