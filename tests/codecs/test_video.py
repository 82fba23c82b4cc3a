import io
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from torch.utils.data import DataLoader

import rollstore as rs
from rollstore.codecs import mp4, video
from tests.support import assert_ramp, assert_same, ramp_frames


def moving(count):
    noise = np.random.default_rng(0).integers(256, size=(16, 40, 3), dtype=np.uint8).repeat(4, 0).repeat(4, 1)
    return np.stack([np.roll(noise, 3 * at, 1)[:, :96] for at in range(count)])


@pytest.mark.parametrize(
    ("encoder", "options"),
    [
        ("libx264", {"g": "12", "bf": "3"}),
        ("libx264", {"g": "10", "bf": "3", "x264-params": "open-gop=1:scenecut=0:b-adapt=0"}),
        ("libx265", {"x265-params": "keyint=10:log-level=none"}),
        ("libsvtav1", {"g": "8"}),
        ("libvpx-vp9", {"g": "8"}),
        ("mpeg4", {"g": "9", "bf": "2"}),
    ],
)
def test_any_frame_of_an_excerpt_equals_decoding_the_file_from_its_start(monkeypatch, encoder, options):
    monkeypatch.setattr(video, "CHUNK_BYTES", 6000)
    file, rng = io.BytesIO(), np.random.default_rng(0)

    def encode():
        with av.open(file, "w", format="mp4") as target:
            stream = target.add_stream(encoder, 30, options, width=96, height=64)
            for frame in [*(av.VideoFrame.from_ndarray(each) for each in moving(60)), None]:
                target.mux(stream.encode(frame))

    # As root, SVT-AV1 gives the calling thread real-time priority for good, which would starve the other tests.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(encode).result()
    file.seek(0)
    with av.open(file) as source:
        expected = np.stack([frame.to_ndarray(format="rgb24") for frame in source.decode(video=0)])
    for first, count in ((0, 60), (13, 30), (59, 1)):
        at = first
        for chunk, _, start, some in video.excerpt(file, mp4.listing(file).packets, first, count):
            for wanted in (np.arange(some), *(np.unique(rng.integers(some, size=size)) for size in (1, 1, 2, 5))):
                out = np.empty((len(wanted), 64, 96, 3), np.uint8)
                video.decode(memoryview(chunk), (start + wanted).tolist(), out)
                assert np.array_equal(out, expected[at + wanted])
            at += some
        assert at == first + count


@pytest.mark.parametrize("shape", [(48, 64, 3), (33, 35, 3), (3, 32, 32), (32, 48)])
def test_recorded_video_is_frame_exact_in_forked_workers_too(store, shape):
    with store.writer(fields={"observation": rs.Field(codec="video")}) as writer:
        episode = writer.begin()
        for frame in ramp_frames(130, shape):
            episode.step({"observation": frame})
    data = rs.Windows(store.select(), [0])
    sampler = list(rs.EpisodeAwareSampler(data, 16, shuffle=True))
    alone = list(DataLoader(data, batch_sampler=sampler))
    for batch in alone:
        assert batch["observation"].shape[2:] == shape
        assert_ramp(batch["observation"], batch["key"][:, 1])
    assert_same(list(DataLoader(data, batch_sampler=sampler, num_workers=2, multiprocessing_context="fork")), alone)
    assert_ramp(rs.Windows(store.select(), [0], resize=(8, 8)).batch([7, 129])["observation"], [7, 129])


def test_the_decoders_kept_are_few():
    for size in range(16, 60, 2):
        chunk, out = video.encode(ramp_frames(1, (size, 16, 3))), np.empty((1, size, 16, 3), np.uint8)
        video.decode(memoryview(chunk), [0], out)
        assert_ramp(out, [0])
    assert len(video._threads.decoders) == video.DECODERS_KEPT
