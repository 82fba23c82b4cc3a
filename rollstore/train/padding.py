"""Padding, and putting a batch together from items or smaller batches that were read one by one."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import default_collate

from rollstore.schema.errors import InputError, one_of
from rollstore.schema.field import STEP


@dataclass(frozen=True)
class Pad:
    """What to pad a field with, and on which side."""

    value: float = 0
    side: str = "right"

    def __post_init__(self) -> None:
        one_of("side", self.side, ("left", "right"))


def packing_keys(axis: str) -> tuple[str, str]:
    """The names of an axis's cumulative lengths and positions in a packed batch."""
    prefix = "" if axis == STEP else f"{axis}_"
    return f"{prefix}cu_seqlens", f"{prefix}position_ids"


class Packed(dict[str, Any]):
    """A packed batch. `cuts` names, for each entry that is concatenated, the entry with its cumulative lengths."""

    cuts: dict[str, str]

    @staticmethod
    def cut_by(cuts: Mapping[str, str]) -> "Packed":
        batch = Packed()
        batch.cuts = dict(cuts)
        return batch


@dataclass(frozen=True)
class Joining:
    """How items become a batch: `pads` for the entries of varying length, `cuts` if they are packed."""

    pads: Mapping[str, Pad] = field(default_factory=dict)
    cuts: Mapping[str, str] = field(default_factory=dict)

    def is_packed(self, key: str) -> bool:
        return key in self.cuts or key in self.cuts.values()


class Item(dict[str, Any]):
    """One item, which knows how to be joined with others."""

    joining = Joining()

    def copy(self) -> "Item":
        item = Item(self)
        item.joining = self.joining
        return item


def first_item(batch: Any, joining: Joining) -> Any:
    """The item in a batch of one. A transform may have given the batch any form."""
    if isinstance(batch, Mapping):
        item = Item()
        for key, value in batch.items():
            item[key] = value if joining.is_packed(key) else first_item(value, Joining())
        item.joining = joining
        return item
    if isinstance(batch, tuple):
        return tuple(first_item(part, joining) for part in batch)
    return batch[0] if isinstance(batch, list) or getattr(batch, "ndim", 0) > 0 else batch


def join_items(items: Sequence[Mapping[str, Any]], joining: Joining) -> dict[str, Any]:
    def batched(key: str, value: Any) -> Any:
        if joining.is_packed(key):
            return value
        if value is None or isinstance(value, str | list | Mapping | tuple):
            return [value]
        return torch.as_tensor(value, dtype=torch.float64 if type(value) is float else None)[None]

    batches = [{key: batched(key, value) for key, value in item.items()} for item in items]
    batch = join(batches, [1] * len(items), joining)
    for key, value in items[0].items():
        if isinstance(value, Mapping | tuple):
            batch[key] = default_collate(batch[key])
    return batch


def join(batches: Sequence[Mapping[str, Any]], sizes: Sequence[int], joining: Joining) -> dict[str, Any]:
    """Concatenate batches. What one of them lacks, or has less of, is padded and masked."""
    joined: dict[str, Any] = Packed.cut_by(joining.cuts) if joining.cuts else {}
    keys = dict.fromkeys(key for batch in batches for key in batch)
    for key in keys:
        if key in joined or (key.endswith("_mask") and key.removesuffix("_mask") in keys):
            continue
        parts = [batch.get(key) for batch in batches]
        if key in joining.cuts.values():
            lengths = [torch.zeros(sizes[at]) if part is None else part.diff() for at, part in enumerate(parts)]
            joined[key] = torch.cat([torch.zeros(1), *lengths]).long().cumsum(0).int()
            continue
        cut = joining.cuts.get(key)
        rows = [int(batch[cut][-1]) if cut in batch else 0 for batch in batches] if cut else sizes
        masks = [batch.get(f"{key}_mask") for batch in batches]
        pad = joining.pads.get(key, Pad())
        tensors = [part for part in parts if isinstance(part, torch.Tensor)]
        ragged = len({part.shape[1:2] for part in tensors}) > 1
        joined[key] = _concatenate(key, parts, rows, pad)
        known = next((mask for mask in masks if mask is not None), None)
        if known is not None or ragged or any(part is None for part in parts):
            rank = known.ndim if known is not None else 1 + ragged
            masks = [
                _all_real(part, rank, known) if mask is None and part is not None else mask
                for part, mask in zip(parts, masks, strict=True)
            ]
            joined[f"{key}_mask"] = _concatenate(f"{key}_mask", masks, rows, Pad(0, pad.side))
    return joined


def _all_real(part: Any, rank: int, like: Any) -> torch.Tensor:
    shape = part.shape[:rank] if isinstance(part, torch.Tensor) else (len(part), *(like.shape[1:] if rank > 1 else ()))
    return torch.ones(shape, dtype=torch.bool)


def _concatenate(key: str, parts: Sequence[Any], rows: Sequence[int], pad: Pad) -> Any:
    present = [part for part in parts if part is not None]
    if not all(isinstance(part, torch.Tensor) for part in present):
        return [value for at, part in enumerate(parts) for value in ([None] * rows[at] if part is None else part)]
    if all(part.is_floating_point() for part in present):
        dtype = functools.reduce(torch.promote_types, (part.dtype for part in present))
        present = [part.to(dtype) for part in present]
    first = present[0]
    if len({(part.ndim, part.shape[2:], part.dtype) for part in present}) > 1:
        kinds = sorted({f"{part.dtype} {tuple(part.shape[1:])}" for part in present})
        raise InputError(f"cannot put {key!r} in one batch: it comes as {' and as '.join(kinds)}")
    width = max(part.shape[1:2] for part in present)
    if len(present) == len(parts) and all(part.shape[1:2] == width for part in present):
        return torch.cat(present)
    out = first.new_full((sum(rows), *width, *first.shape[2:]), pad.value)
    for part, target in zip(parts, out.split(list(rows)), strict=True):
        if part is not None and part.ndim > 1:
            target = target.narrow(1, 0 if pad.side == "right" else width[0] - part.shape[1], part.shape[1])
        if part is not None:
            target.copy_(part)
    return out
