"""Cutting off the padding that every row of a minibatch has."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from rollstore.schema.errors import InputError
from rollstore.train.padding import Batch, Joining, masks_of


def trimmed(entries: Mapping[str, Any], joining: Joining) -> dict[str, Any]:
    """Each entry by its mask; or in a tokenizer's batch, all of its shape by `attention_mask`.

    Masks of one width are cut alike, so that the fields on an axis stay in step.
    """
    masks = {name: mask for name, mask in masks_of(Batch.of(entries, joining)).items() if entries[mask].ndim > 1}
    if not masks and isinstance(attention := entries.get("attention_mask"), torch.Tensor) and attention.ndim == 2:
        alike = (name for name, values in entries.items() if getattr(values, "shape", ())[:2] == attention.shape)
        masks = dict.fromkeys(alike, "attention_mask")
    if not masks:
        raise InputError("trim=True needs a padded batch of tensors, with `<field>_mask` or `attention_mask`")
    used: defaultdict[tuple[int, int], list[int]] = defaultdict(list)  # by dimension and width
    for mask in (entries[name] for name in set(masks.values())):
        for dim, width in enumerate(mask.shape[1:], 1):
            real = mask.movedim(dim, 0).flatten(1).any(1).nonzero()[:, 0].tolist()
            used[dim, width] += [*real[:1], *real[-1:]]
    out = dict(entries)
    for name, mask in (*masks.items(), *((mask, mask) for mask in masks.values())):
        if isinstance(entries[name], torch.Tensor):
            ends = [used[place] for place in enumerate(entries[mask].shape[1:], 1)]
            cuts = [slice(min(each, default=0), max(each, default=-1) + 1) for each in ends]
            out[name] = entries[name][:, *cuts].contiguous()
    return out
