"""Decoded frames that are kept for a block: the same bytes as a direct read, decoded once, shared and let go of."""

from collections import Counter

import numpy as np
import pytest

import rollstore as rs
from rollstore.read import frames
from rollstore.read.columns import ImageOptions
from rollstore.read.decoded import FrameFiles
from rollstore.snapshot import selection_of

LENGTHS = np.array([70, 5, 40])
CODECS = ["lossless", "depth", "jpeg", "video", "encoded"]


def noise(codec, count, seed):
    values = np.random.default_rng(seed).integers(256, size=(count, 32, 48, 3), dtype=np.uint8)
    if codec == "encoded":
        return [frames.encoded.to_bytes(each) for each in values]
    return values[..., 0].astype(np.float32) if codec == "depth" else values


def column_of(store, codec):
    with store.writer(fields={"camera": rs.Field(codec="lossless" if codec == "depth" else codec)}) as writer:
        for seed, length in enumerate(LENGTHS):
            writer.add({"camera": noise(codec, length, seed), "action": np.arange(length)})
    return selection_of(store.select()).column("camera")


def needs(column, *runs):
    return [(column, *np.array(runs).T)]


def entries_of(*runs):
    return np.array([(episode, entry) for episode, start, stop in runs for entry in range(start, stop)]).T


@pytest.fixture
def decodes(monkeypatch):
    """How often each frame of each chunk has been decoded."""
    counts, decode = Counter(), frames._decode

    def counting(spec, chunk, slots, *rest):
        counts.update([(hash(bytes(chunk)), frame) for frame in slots])
        decode(spec, chunk, slots, *rest)

    monkeypatch.setattr(frames, "_decode", counting)
    return counts


@pytest.mark.parametrize("codec", CODECS)
def test_kept_frames_equal_direct_reads_in_every_view(store, codec):
    stored, rng, files = column_of(store, codec), np.random.default_rng(0), FrameFiles()
    views = [stored.viewed(ImageOptions(*each)) for each in ((), ((16, 20),), ((20, 16), True), (None, True))]
    for cohort, runs in enumerate([[(0, 3, 20), (0, 15, 41), (2, 7, 7)], [(0, 38, 70), (1, 0, 5)], [(0, 9, 12)]]):
        files.add(cohort, [need for view in views for need in needs(view, *runs)])
    for size in (0, 1, 3, 10, 40, 200):
        episodes = np.repeat(rng.integers(3, size=size), 3)
        entries = np.minimum(
            np.repeat(rng.integers(-1, LENGTHS[episodes[::3]]), 3) + np.tile([0, 1, 2], size), LENGTHS[episodes] - 1
        )
        for view in views:
            with files.window([0, 1, 2]).in_use():
                kept = view.at(episodes, entries)
            direct = view.at(episodes, entries)
            assert (kept.dtype, kept.shape, kept.strides) == (direct.dtype, direct.shape, direct.strides)
            assert all(map(np.array_equal, kept, direct))


@pytest.mark.parametrize("codec", CODECS)
def test_each_frame_of_a_range_is_decoded_once_and_no_other(store, codec, decodes):
    column = column_of(store, codec).viewed(ImageOptions((8, 8)))
    files, runs = FrameFiles(), [(0, 3, 50), (2, 8, 31)]
    files.add(0, needs(column, *runs))
    episodes, entries = entries_of(*runs, *runs)
    with files.window([0]).in_use():
        for batch in np.array_split(np.random.default_rng(0).permutation(len(entries)), 20):
            column.at(episodes[batch], entries[batch])
    assert list(decodes.values()) == [1] * 70
