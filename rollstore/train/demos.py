"""Mixing demonstrations into a batch."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from rollstore.read.snapshot import Snapshot
from rollstore.schema.errors import InputError
from rollstore.train.dataset import Dataset
from rollstore.train.padding import Joining, join


def shared_fields(demos: Snapshot, names: Iterable[str]) -> list[str] | None:
    """Those of the buffer's fields that the demonstrations have. None while the buffer has no fields."""
    names = list(names)
    shared = [name for name in names if name in demos._columns]
    if names and not shared:
        raise InputError(f"the demonstrations have none of the buffer's fields: {', '.join(names)}")
    return shared or None


def mixed(own: dict[str, Any] | None, demos: Dataset, indices: np.ndarray, weighted: bool) -> dict[str, Any]:
    """The buffer's rows, then the demonstrations'. Their ids become -1 - id, which `update` passes over."""
    parts = [] if own is None else [own | {"is_demo": torch.zeros(len(own["key"]), dtype=torch.bool)}]
    if len(indices):
        shown = demos.batch(indices) | {"is_demo": torch.ones(len(indices), dtype=torch.bool)}
        shown["key"][:, 0] = -1 - shown["key"][:, 0]
        parts.append(shown | ({"weight": torch.ones(len(indices))} if weighted else {}))
    for name in parts[0].keys() & parts[-1].keys():
        if all(isinstance(part[name], torch.Tensor) and part[name].is_floating_point() for part in parts):
            wider = torch.promote_types(parts[0][name].dtype, parts[-1][name].dtype)
            parts = [part | {name: part[name].to(wider)} for part in parts]
        shapes = {tuple(part[name].shape[1:]) for part in parts if isinstance(part[name], torch.Tensor)}
        if len(shapes) > 1:
            raise InputError(f"{name!r} has different shapes in the buffer and the demonstrations: {sorted(shapes)}")
    return join(parts, [len(part["key"]) for part in parts], Joining())
