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
    try:
        array = tensor.numpy()
    except (TypeError, RuntimeError):  # It is sparse, on a GPU, in need of gradients, or of a dtype that numpy lacks.
        return reduce_tensor(tensor)
    if array.nbytes > _SMALL or not array.flags.c_contiguous or tensor.is_shared():
        return reduce_tensor(tensor)
    return _rebuild, (array.shape, array.dtype.str, array.tobytes())


def _rebuild(shape: tuple[int, ...], dtype: str, content: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(content, dtype).reshape(shape).copy())
