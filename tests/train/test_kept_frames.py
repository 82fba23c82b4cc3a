"""Under `memory=`, frames are what a direct read gives, and each is decoded about once, by whichever worker."""

import os
import sys
from collections import Counter

import numpy as np
import pytest
from torch.utils.data import DataLoader

import rollstore as rs
from rollstore.read import frames
from tests.support import assert_same, picture

EPISODES, STEPS, SHAPE = 8, 96, (32, 32, 3)


def noise(rng, count):
    return rng.integers(256, size=(count, *SHAPE), dtype=np.uint8)


def cameras(store):
    rng = np.random.default_rng(0)
    fields = {codec: rs.Field(codec=codec) for codec in ("video", "jpeg")}
    fields |= {"depth": rs.Field(codec="lossless"), "wrist/time": rs.Field(axis="wrist", clock=True)}
    with store.writer(fields | {"wrist/frame": rs.Field(axis="wrist")}, facts={"fps": 8}) as writer:
        for steps in (60, 3, 45, 30):
            episode = {name: noise(rng, steps) for name in ("video", "jpeg")}
            episode["depth"] = rng.random((steps, 32, 32), np.float32)
            episode["sometimes"] = [frame if step % 5 != 2 else None for step, frame in enumerate(noise(rng, steps))]
            episode["screen"] = [picture((step, 0, 0), (8 + step, 8)) for step in range(steps)]
            writer.add(episode | {"wrist/time": np.arange(2 * steps) / 16, "wrist/frame": noise(rng, 2 * steps)})
    return rs.open(store.path, check=True).select()


@pytest.mark.parametrize(
    ("options", "context"),
    [({}, None), ({"resize": (16, 24), "channels_first": True}, "fork"), ({"channels_first": True}, "spawn")],
)
def test_batches_equal_direct_reads(store, options, context):
    names = ("video", "jpeg", "depth", "sometimes", "screen", "wrist/frame")
    data = rs.Windows(cameras(store), dict.fromkeys(names, (-0.25, 0, 0.125)), unit="seconds", **options)
    sampler = rs.EpisodeAwareSampler(data, 8, shuffle=True, memory=2 << 20)
    workers = {"num_workers": 1, "multiprocessing_context": context} if context else {}
    batches = list(DataLoader(data, batch_sampler=sampler, **workers))
    assert sum(len(batch["key"]) for batch in batches) == len(data)
    for batch in batches:
        assert_same(dict(batch), dict(data.at(batch["key"])))


@pytest.mark.parametrize("workers", [0, 2] if sys.platform == "linux" else [0])
def test_frames_are_decoded_about_once(store, tmp_path, monkeypatch, workers):
    rng, decode = np.random.default_rng(0), frames._decode
    with store.writer({"camera": rs.Field(codec="video")}) as writer:
        for _ in range(EPISODES):
            writer.add({"camera": noise(rng, STEPS)})

    def logging(spec, chunk, slots, *rest):
        with open(tmp_path / "decoded", "a") as log:
            log.write("".join(f"{hash(bytes(chunk))}:{frame}\n" for frame in slots))
        decode(spec, chunk, slots, *rest)

    monkeypatch.setattr(frames, "_decode", logging)
    data = rs.Windows(store.select(), range(4))
    sampler = rs.EpisodeAwareSampler(data, 4, shuffle=True, memory=3 * EPISODES * STEPS * np.prod(SHAPE).item() // 4)
    context = "fork" if workers else None
    list(DataLoader(data, batch_sampler=sampler, num_workers=workers, multiprocessing_context=context))
    counts = Counter((tmp_path / "decoded").read_text().split())
    # Each would be decoded four times without keeping. Blocks overlap, and workers can miss a frame at one moment.
    assert len(counts) == EPISODES * STEPS <= counts.total() < (1.9 if workers else 1.3) * len(counts)


@pytest.mark.skipif(sys.platform != "linux", reason="the files are measured through /proc")
def test_frames_that_are_seconds_apart_stay_within_memory(store):
    with store.writer({"camera": rs.Field(codec="jpeg")}) as writer:
        for _ in range(4):
            writer.add({"camera": np.zeros((400, *SHAPE), np.uint8), "timestamp": np.arange(400) / 30})
    data, memory = rs.Windows(store.select(), {"camera": [-3, -2, -1, 0]}, unit="seconds"), 600 * np.prod(SHAPE).item()
    most = 0
    for draw in rs.EpisodeAwareSampler(data, 16, shuffle=True, memory=memory):
        data.batch(draw)
        most = max(most, sum(os.fstat(each.descriptor).st_blocks * 512 for each in draw.frames.addresses))
    assert memory / 4 < most <= memory
