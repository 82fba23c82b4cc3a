"""Decoding many `lossless` pictures at once, beside the plain way."""

import numpy as np
import pytest
import zstandard

import rollstore as rs
from rollstore.codecs import container, loops, lossless
from rollstore.read import pictures
from tests.support import assert_same


def extents(*chunks):
    return np.array([(chunk.ctypes.data, len(chunk)) for chunk in chunks])


def drifting(rng, count, shape):
    """Frames of which some equal the first, some differ a little, and some are all new."""
    noise = rng.integers(256, size=(count, *shape), dtype=np.uint8)
    shares = rng.choice([0, 0.01, 0.1, 1], count).reshape(-1, *[1] * len(shape))
    return np.where(rng.random(noise.shape) < shares, noise, noise[0])


@pytest.mark.parametrize("shape", [(1, 1), (8, 8), (9, 7, 3), (5, 6, 1), (6, 10), (84, 84), (210, 160, 3)])
def test_any_frames_in_any_order_go_to_their_slots(shape, monkeypatch):
    rng = np.random.default_rng(0)
    frames = [drifting(rng, 7, shape) for _ in range(4)]
    chunks = [np.frombuffer(lossless.encode(each), np.uint8) for each in frames]
    for turn in range(20):
        monkeypatch.setattr(pictures, "_TASK_BYTES", int(rng.integers(1, 30)) * frames[0][0].nbytes)
        count = rng.integers(1, 40)
        wanted = np.column_stack([rng.integers(4, size=count), rng.integers(7, size=count), rng.permutation(count)])
        if turn % 2:
            wanted = wanted[np.lexsort(wanted.T[::-1])]
        out = np.zeros((count + 1, *shape), np.uint8)
        assert pictures.decode(extents(*chunks), wanted, out)
        assert np.array_equal(out[wanted[:, 2]], [frames[chunk][frame] for chunk, frame, _ in wanted])
        assert not out[-1].any()


def test_of_a_damaged_chunk_it_reads_only_what_the_plain_way_reads():
    rng, outcomes = np.random.default_rng(0), set()
    sound = np.frombuffer(lossless.encode(drifting(rng, 6, (8, 12))), np.uint8)
    for turn in range(3000):
        chunk, frame = sound[: rng.integers(len(sound))].copy() if turn % 10 == 0 else sound.copy(), rng.integers(7)
        if turn % 10:
            chunk[rng.integers(len(chunk))] = rng.integers(256)
        out, expected = np.zeros((3, 8, 12), np.uint8), np.zeros((3, 8, 12), np.uint8)
        outcomes.add(is_read := pictures.decode(extents(chunk), np.array([[0, frame, 1]]), out))
        assert not out[::2].any()
        if is_read:
            lossless.decode(chunk.data, [frame], expected[1:2])
            assert np.array_equal(out, expected)
    assert outcomes == {True, False}


@pytest.mark.parametrize("size", [0, 1, 255, 256, 65791, 65792, 3 << 20])
def test_the_size_in_a_header_is_the_one_that_zstd_reads(size):
    part = np.frombuffer(zstandard.compress(bytes(size), 1), np.uint8)
    assert pictures._expanded_size(part.ctypes.data, len(part)) == size


def test_a_chunk_cannot_expand_beyond_its_frame():
    chunk = np.frombuffer(container.pack([zstandard.compress(bytes(1 << 20))]), np.uint8)
    assert not pictures.decode(extents(chunk), np.zeros((1, 3), np.int64), np.empty((1, 8, 8), np.uint8))


@pytest.mark.parametrize("options", [{}, {"frame_stack": 4, "n_step": 3}, {"channels_first": True}])
def test_a_dataset_gives_the_same_either_way(store, monkeypatch, options):
    rng = np.random.default_rng(0)
    with store.writer() as writer:
        for length in (1, 40, 600, 7):
            writer.add({"observation": drifting(rng, length + 1, (30, 28, 3)), "reward": np.ones(length)})
            writer.flush()
    store.trim({2: (45, 570)})
    data = rs.Transitions(store.select(), **options)
    chosen = [rng.integers(len(data), size=size) for size in (1, 5, 300)]
    with monkeypatch.context() as patch:
        patch.delattr(lossless, "decode")
        batches = [data.batch(each) for each in chosen]
    monkeypatch.setattr(loops, "are_compiled", lambda: False)
    assert_same(batches, [data.batch(each) for each in chosen])
