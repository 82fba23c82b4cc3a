"""`to_lerobot`: batches as LeRobot's policies expect them."""

from collections.abc import Mapping
from typing import Any

import torch

from rollstore.codecs import pixels
from rollstore.schema.errors import InputError
from rollstore.schema.names import lerobot_name
from rollstore.train.padding import joining_of, masks_of, tasks_of


def to_lerobot(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Give a batch LeRobot's names and forms. Use it as a dataset's `transform`.

    Names get dots, images become floats from 0 to 1 with channels first, and padding masks become `<key>_is_pad`. A
    missing entry counts as padding, and so do the rows that a ragged one is padded with. `task` is that of each item's
    own step. An entry whose new name is taken keeps its old one.

    An image is a uint8 tensor with three or more dimensions after the batch, so grey frames need `channels_first=True`.
    Other frames, such as depth, become float32 in their own units, with channels first.

    Args:
        batch: A batch as its dataset made it.
    """
    owners = {mask: name for name, mask in masks_of(batch).items()}
    joining, converted = joining_of(batch), dict[str, Any]()
    for name, values in batch.items():
        field = owners.get(name, name)
        is_picture = getattr(batch[field], "dtype", None) == torch.uint8 and batch[field].ndim >= 4
        is_image = (is_picture and field not in joining.ragged) or field in joining.channels_last
        key = lerobot_name(field, is_image) + ("_is_pad" if name in owners else "")
        if key != name and (key in batch or key in converted):
            key = name
        elif name in owners:
            values = ~values
        if key in converted:
            raise InputError(f"two entries would be called {key!r}; rename one with fields={{...}}")
        converted[key] = _as_floats(batch, name) if is_image and name not in owners else values
    if (tasks := _step_tasks(batch)) is not None:
        converted["task"] = tasks
    return converted


def _as_floats(batch: Mapping[str, Any], name: str) -> torch.Tensor:
    frames, is_last = batch[name], joining_of(batch).channels_last.get(name)
    if frames.dtype != torch.uint8:
        frames = frames.unsqueeze(-3) if is_last is None else frames.movedim(-1, -3) if is_last else frames
        return frames.contiguous().float()
    if is_last is None:
        shape = tuple(frames.shape[-3:])
        is_last = pixels.channels_last(shape)
        if pixels.is_guess(shape):
            pixels.warn_of_guess(repr(name), shape, "give to_lerobot to the dataset as transform=")
    return (frames.movedim(-1, -3) if is_last else frames).contiguous() / 255


def _step_tasks(batch: Mapping[str, Any]) -> list[Any] | None:
    """Each item's task where tasks go by steps. An episode without `step_task` keeps its `task`."""
    own = tasks_of(batch) or batch.get("step_task")
    if not isinstance(own, list):
        return None
    overall = batch.get("task")
    if not isinstance(overall, list) or len(overall) != len(own):
        return own
    is_missing = [task is None or (isinstance(task, list) and not any(task)) for task in own]
    return [overall[at] if is_missing[at] else task for at, task in enumerate(own)]
