"""`lossless` for depth, masks and point clouds."""

import io
import struct
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import zstandard
from PIL import Image

import rollstore as rs
from rollstore.codecs import changes, container, lossless, planes
from rollstore.schema.field import numpy_dtype
from tests.format import reader
from tests.support import depth_frames, environment

DTYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
DTYPES += ["float16", "bfloat16", "float32", "float64"]
LOSSLESS, RAGGED = rs.Field(codec="lossless"), rs.Field(codec="lossless", ragged=True)


def any_bits(dtype, *shape):
    """Random bit patterns, so floats have NaNs with payloads. The first value is the sign bit alone: -0.0."""
    dtype = numpy_dtype(dtype)
    words = np.random.default_rng(0).integers(256, size=(*shape, dtype.itemsize), dtype=np.uint8)
    words.reshape(-1, dtype.itemsize)[:1] = [0] * (dtype.itemsize - 1) + [128]
    words.reshape(-1, dtype.itemsize)[1:2] = 255
    return (words & 1 if dtype.kind == "b" else words).view(dtype)[..., 0]


def same(got, given):
    return (got.dtype, got.shape, got.tobytes()) == (given.dtype, given.shape, given.tobytes())


def test_every_dtype_and_shape_comes_back_bit_for_bit(store):
    shapes = [(1,), (7,), (9, 3), (4, 6, 2)]
    given = {f"{dtype}/{at}": any_bits(dtype, 5, *shape) for dtype in DTYPES for at, shape in enumerate(shapes)}
    with store.writer(dict.fromkeys(DTYPES, LOSSLESS)) as writer:
        writer.add(given)
        episode = writer.begin()
        for step in range(5):
            episode.step({name: values[step] for name, values in given.items()})
        episode.end()
    for episode in map(store.episode, (0, 1)):
        assert all(same(episode[name], values) for name, values in given.items())


@pytest.mark.parametrize("word", ["u1", "u2", "u4", "u8"])
@pytest.mark.parametrize("lag", [0, 1, 3, 200])
def test_the_compiled_loop_and_the_plain_one_undo_every_lag(word, lag):
    words = any_bits(word, 100)
    split = np.frombuffer(planes._split(words[None], lag).tobytes(), np.uint8)[1:].reshape(-1, 100)
    for join in (planes._join_planes, changes.join_planes):
        join(split, lag, out := np.empty_like(words))
        assert np.array_equal(out, words)


def test_the_described_format_is_the_written_one():
    cloud = np.cumsum(any_bits("int8", 2, 300, 3) // 64, 1) + np.array([0, 1 << 40, -5000])
    for frames in (depth_frames(2), cloud, any_bits("float32", 2, 9), [cloud[0], cloud[0, :0]]):
        decoded = reader.planes(lossless.encode(frames), frames[0].dtype, frames[0].shape[1:])
        assert all(same(*pair) for pair in zip(decoded, frames, strict=True))


def test_depth_is_smaller_than_its_png():
    frames = depth_frames(3, 240, 320)
    files = [io.BytesIO() for _ in frames]
    for frame, file in zip(frames, files, strict=True):
        Image.fromarray(frame).save(file, "PNG")
    assert len(lossless.encode(frames)) < sum(file.tell() for file in files)


def test_a_scanned_cloud_is_predicted_from_the_point_before():
    angles = np.linspace(0, 1, 4000)
    cloud = (np.stack([np.cos(angles), np.sin(angles), -angles], 1) * 20_000).astype(np.int16)
    assert len(lossless.encode(cloud[None])) < cloud.nbytes / 4


@pytest.mark.parametrize(("dtype", "shape"), [("float32", (3,)), ("uint8", (8, 8)), ("uint8", (3,)), ("int64", ())])
def test_ragged_entries_come_back(store, dtype, shape):
    entries = [any_bits(dtype, rows % 7, *shape) for rows in range(70)]
    entries[3] = None
    with store.writer({"points": RAGGED}) as writer:
        writer.add({"points": entries})
        writer.add({"points": [entries[0], None]})
    for number, given in enumerate([entries, [entries[0], None]]):
        pairs = zip(store.episode(number)["points"], given, strict=True)
        assert all(got is None if entry is None else same(got, entry) for got, entry in pairs)


def test_ragged_chunks_are_bounded_by_bytes_and_by_count():
    assert list(map(len, lossless.ragged_chunks([np.zeros(2)] * 70))) == [32, 32, 6]
    assert list(map(len, lossless.ragged_chunks([np.zeros(1 << 18)] * 5))) == [2, 2, 1]


def test_another_dtype_is_taken_only_if_it_is_exact(store):
    with store.writer({"depth": LOSSLESS, "metres": LOSSLESS, "points": RAGGED, "number": LOSSLESS}) as writer:
        writer.add({"depth": np.ones((1, 2), np.uint16), "metres": np.ones((1, 2), np.float32)})
        writer.add({"depth": np.array([[3.0, 65535.0]]), "metres": [[0.1, 2]], "points": [np.ones((2, 3), np.int8)]})
        for wrong in ({"depth": [[1, 65536]]}, {"metres": np.array([[0.1, 2]])}, {"points": [[[0.5, 1, 1]]]}):
            with pytest.raises(rs.InputError, match=rf"field '{next(iter(wrong))}': expected dtype .* cannot hold"):
                writer.add(wrong)
        with pytest.raises(rs.InputError, match=r"'points': expected shape \(n, 3\), got \(1, 2\) in entry 1"):
            writer.add({"points": [[], [[1, 2]]]})
        with pytest.raises(rs.InputError, match="at least one dimension"):
            writer.add({"number": [1.0, 2.0]})
    assert same(store.episode(1)["depth"], np.array([[3, 65535]], np.uint16))
    assert same(store.episode(1)["metres"], np.array([[0.1, 2]], np.float32))


def test_a_damaged_frame_raises_or_is_right():
    frame = depth_frames(1, 8, 12)[0]
    part = bytes(container.part(memoryview(lossless.encode([frame])), 0))
    damaged = [part[:at] for at in range(len(part))]
    damaged += [part[:at] + bytes([part[at] ^ bit]) + part[at + 1 :] for at in range(len(part)) for bit in (1, 128)]
    harmless = 0
    for each in damaged:
        try:
            assert same(planes.decode_ragged(memoryview(each), frame.dtype, (12,)), frame)
            harmless += 1
        except (ValueError, zstandard.ZstdError):
            pass
    assert harmless < 5
    with pytest.raises(ValueError, match="has 8 rows"):
        planes.decode(memoryview(part), np.empty((9, 12), np.uint16))


@pytest.mark.parametrize("rows", [1 << 24, 1 << 31])
def test_a_frame_that_claims_to_be_huge_takes_no_memory(rows):
    header = b"\x28\xb5\x2f\xfd\xe0" + struct.pack("<Q", 1 + 4 * rows)
    tracemalloc.start()
    with pytest.raises(ValueError, match="claims to have"):
        planes.decode_ragged(memoryview(struct.pack("<I", rows) + header + bytes(20)), np.dtype("f4"), ())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_numba_is_loaded_once_enough_has_been_decoded_by_either_loop():
    program = """if True:
        import sys, numpy as np
        from rollstore.codecs import loops, lossless
        loops.WORTH_BYTES = 4200
        depth = np.arange(1000, dtype=np.uint16).reshape(1, 20, 50)
        camera = np.random.default_rng(0).integers(256, size=(9, 20, 25), dtype=np.uint8)  # It needs neither loop.
        for frames in (depth, np.ones((2, 20, 25), np.uint8), camera, depth):
            lossless.decode(memoryview(lossless.encode(frames)), range(len(frames)), out := np.empty_like(frames))
            print(np.array_equal(out, frames) and "numba" in sys.modules)
    """
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment(), text=True)
    assert printed.split() == ["False", "False", "False", "True"]
