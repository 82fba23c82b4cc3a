"""How a `DataLoader`'s worker sends small tensors: inside the batch's own message.

PyTorch gives each tensor a file in shared memory, and passes its descriptor over a new socket connection. That spares
a large tensor some copies, and costs a small one many times what reading it did.

It is the tensors' way of being pickled that changes, and not the batch's type. So collate functions see the same batch
with workers as without, and what they or a transform make of it crosses as quickly.
"""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor

_SMALL = 256 << 10  # bytes; at about four times as many, the pipe is as slow as shared memory


def send_small_tensors_by_value() -> None:
    """For the rest of this process, which is a worker."""
    ForkingPickler.register(torch.Tensor, _reduce)


def _reduce(tensor: torch.Tensor) -> tuple[Any, ...]:
    is_plain = tensor.is_cpu and tensor.layout is torch.strided and not tensor.requires_grad
    if not is_plain or tensor.nbytes > _SMALL or not tensor.is_contiguous() or tensor.is_shared():
        return reduce_tensor(tensor)
    # A tensor that shares memory with numpy can never be resized again, so one that can be is copied at both ends.
    is_resizable = tensor.untyped_storage().resizable()
    try:
        array = (tensor.clone() if is_resizable else tensor).numpy()
    except (TypeError, RuntimeError):  # It is nested, or of a dtype that numpy lacks.
        return reduce_tensor(tensor)
    return _rebuild, (array.shape, array.dtype.str, array.tobytes(), is_resizable)


def _rebuild(shape: tuple[int, ...], dtype: str, content: bytes, is_resizable: bool) -> torch.Tensor:
    tensor = torch.from_numpy(np.frombuffer(content, dtype).reshape(shape).copy())
    return tensor.clone() if is_resizable else tensor
