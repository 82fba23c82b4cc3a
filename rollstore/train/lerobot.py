"""`to_lerobot`: batches as LeRobot's policies expect them."""

from collections.abc import Mapping
from typing import Any

import torch

from rollstore.schema.names import lerobot_name


def to_lerobot(batch: Mapping[str, Any]) -> dict[str, Any]:
    """A `transform=`: dotted names, images as floats in 0..1 with channels first, and `<key>_is_pad` for masks.

    An image is a uint8 tensor with three or more dimensions after the batch. Grey frames need `channels_first=True`.
    """
    converted = {}
    for name, values in batch.items():
        field = name.removesuffix("_mask") if name.removesuffix("_mask") in batch else name
        is_image = getattr(batch[field], "dtype", None) == torch.uint8 and batch[field].ndim >= 4
        key = lerobot_name(field, is_image)
        if field != name:
            converted[f"{key}_is_pad"] = ~values
        elif is_image:
            converted[key] = (values.movedim(-1, -3) if values.shape[-1] <= 4 else values).contiguous() / 255
        else:
            converted[key] = values
    return converted
