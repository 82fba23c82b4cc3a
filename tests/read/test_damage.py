"""Damaged tables inside data files: a short run of the fuzzer, and the faults that it must not be left to find."""

import itertools
import struct
from collections import defaultdict
from contextlib import suppress

import numpy as np
import pytest

import rollstore as rs
from rollstore.codecs import changes, container, lossless, video
from tests import fuzz
from tests.support import picture, ramp_frames


def test_every_case_gives_data_of_the_declared_shape_or_a_storage_error(tmp_path):
    fuzzer, outcomes = fuzz.Fuzzer(tmp_path), defaultdict(set)
    for number in range(8):
        for kind, case in fuzzer.cases(number):
            outcome = fuzz.run_case(kind, case)
            assert outcome in ("read", "refused"), f"round {number}, {kind}: {outcome}"
            outcomes[kind].add(outcome)
    assert all("refused" in each for each in outcomes.values())
    assert {"pages", "lossless", "video"} <= {kind for kind, each in outcomes.items() if "read" in each}


@pytest.mark.parametrize(
    ("axis", "word", "value"),
    [("step", 2, 4), ("step", 2, 2**30), ("step", 1, 2**32), ("step", 1, -1), ("view", 2, 2**30), ("view", 2, -1)],
)
def test_a_clip_with_a_wrong_first_frame_or_count_is_refused(store, tmp_path, axis, word, value):
    with store.writer(fields={"camera": rs.Field(axis=axis)}) as writer:
        writer.add({"camera": ramp_frames(5), "action": np.arange(5)})
    (file,) = fuzz.data_files(tmp_path / "store", "episodes.lance")
    (page,) = (page for column in fuzz.columns_of(file.read_bytes()) for page in column if page.encoding.width == 24)
    file.write_bytes(fuzz.spliced(file.read_bytes(), page.buffers[0][0] + 8 * word, struct.pack("<q", value)))
    with pytest.raises(rs.StorageError, match=r"field 'camera'.*rollstore verify"):
        rs.open(store.path).select()


@pytest.mark.parametrize("codec", ["jpeg", "video"])
def test_a_frame_of_another_size_is_not_scaled_to_fit(tmp_path, codec):
    chunk = fuzz.Chunk(tmp_path / "store", codec, lambda number: ramp_frames(1, fuzz.SHAPE, number))
    other = ramp_frames(1, (8, 12, 3))
    chunk.put(video.encode(other) if codec == "video" else container.pack([picture(format="JPEG")]))
    for size in (None, (8, 12)):
        with pytest.raises(rs.StorageError, match=r"a frame is 12x8, and its field's shape is \(16, 24, 3\)"):
            rs.Windows(chunk.store.select(), [0], resize=size).batch([0])


@pytest.mark.parametrize("apply", [changes.apply_changes, lossless._apply_changes])
@pytest.mark.parametrize(("mask", "values"), [(0b11000000, 1), (0b10000000, 2), (0b10000001, 1), (0b00000001, 1)])
def test_changes_that_do_not_match_their_mask_are_refused_with_and_without_numba(apply, mask, values):
    assert not apply(np.array([mask], np.uint8), np.ones(values, np.uint64), np.zeros(4, np.uint64))


def test_a_damaged_video_packet_does_not_spoil_the_next_chunk():
    def decoded(chunk, frame):
        video.decode(memoryview(chunk), [frame], out := np.empty((1, *fuzz.SHAPE), np.uint8), fuzz.SHAPE)
        return out

    damaged, sound = (video.encode(ramp_frames(8, fuzz.SHAPE, first)) for first in (0, 3))
    expected, (_, table, file) = decoded(sound, 0), video.unpack(memoryview(damaged))
    start = len(damaged) - len(file) + int(table[6, 0])
    for at, bit in itertools.product(range(start, start + int(table[6, 1])), range(8)):
        with suppress(ValueError, video.av.FFmpegError):
            decoded(fuzz.spliced(damaged, at, bytes([damaged[at] ^ 1 << bit])), 6)
        assert np.array_equal(decoded(sound, 0), expected), (at, bit)


def test_metadata_that_is_no_longer_json_is_a_storage_error(store, tmp_path):
    with store.writer() as writer:
        writer.add({"action": np.arange(5)}, metadata={"scene": "kitchen"})
    (file,) = fuzz.data_files(tmp_path / "store", "episodes.lance")
    file.write_bytes(file.read_bytes().replace(b'{"scene"', b'?"scene"'))
    with pytest.raises(rs.StorageError, match="'metadata' is not JSON"):
        rs.open(store.path).episode(0)
