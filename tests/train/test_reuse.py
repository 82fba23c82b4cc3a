"""Large batches reuse memory and are filled by several threads. Neither may show."""

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import rollstore as rs
from rollstore.read.memory import Buffers


def test_what_is_held_or_changed_of_a_wide_batch_never_touches_another(store):
    rng = np.random.default_rng(0)
    lengths = [*rng.integers(1, 3000, 40), *rng.integers(5000, 12_000, 8)]
    rollouts = [{name: rng.integers(1, 100, length) for name in "abc"} for length in lengths]
    with store.writer() as writer:
        for rollout in rollouts:
            writer.add(rollout)
    data, held = rs.Episodes(store.select(), fields=["a", "b", "c"]), []
    for turn in range(30):
        chosen = rng.integers(len(rollouts), size=32)
        batch = data.batch(chosen)
        assert list(batch) == ["a", "a_mask", "b", "b_mask", "c", "c_mask", "key"]
        for name in "abc":
            expected = pad_sequence([torch.tensor(rollouts[at][name]) for at in chosen], batch_first=True)
            assert torch.equal(batch[name], expected) and torch.equal(batch[f"{name}_mask"], expected > 0)
            batch[f"{name}_mask"].fill_(True)
        part = (batch["a"], batch["a"][3:, ::2], batch["a"].numpy()[5], torch.from_dlpack(batch["a"]))[turn % 4]
        held.append((part, np.array(part.tolist()) if part.ndim == 1 else part.clone()))
        batch["b"].fill_(-1)
    assert all(np.array_equal(part, copy) for part, copy in held)


def test_a_buffer_serves_a_somewhat_smaller_array_once_its_views_are_gone():
    buffers = Buffers(4)
    view = buffers.empty_bytes(3 << 20)[::2]
    address = view.ctypes.data
    other = buffers.empty_bytes(3 << 20)
    assert other.ctypes.data != address
    del view
    assert buffers.empty_bytes(1 << 20).ctypes.data != address
    assert buffers.empty_bytes(4 << 20).ctypes.data != address
    smaller = buffers.empty_bytes(2 << 20)
    assert (smaller.ctypes.data, len(smaller)) == (address, 2 << 20)
