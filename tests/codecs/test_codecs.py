import numpy as np
import pytest

import rollstore as rs
from rollstore.codecs import changes, container, encoded, lossless
from tests.support import picture


@pytest.mark.parametrize("shape", [(8, 8), (9, 7, 3), (5, 6, 1), (4, 10, 10), (210, 160, 3)])
@pytest.mark.parametrize("changing", [0, 0.01, 0.2, 1])
def test_lossless_is_exact_for_any_subset_of_frames(shape, changing):
    rng = np.random.default_rng(0)
    noise = rng.integers(256, size=(9, *shape), dtype=np.uint8)
    frames = np.where(rng.random(noise.shape) < changing, noise, noise[0])
    chunk = memoryview(lossless.encode(frames))
    for wanted in ([0], [8], [0, 3, 4], list(range(9))):
        out = np.empty((len(wanted), *shape), np.uint8)
        lossless.decode(chunk, wanted, out)
        assert np.array_equal(out, frames[wanted])


def test_a_chunk_cannot_expand_beyond_its_frame():
    chunk = lossless.encode(np.zeros((1, 1000, 1000), np.uint8))
    with pytest.raises(ValueError, match="larger"):
        lossless.decode(memoryview(chunk), [0], np.empty((1, 8, 8), np.uint8))
    with pytest.raises(ValueError, match="has 1 frames"):
        container.part(memoryview(chunk), 1)


def test_jpeg_is_close_and_follows_its_quality(store):
    ramp = np.linspace(0, 255, 64 * 48 * 3).reshape(1, 48, 64, 3).astype(np.uint8).repeat(70, 0)
    with store.writer({"fine": rs.Field(codec="jpeg"), "coarse": rs.Field(codec="jpeg", quality=5)}) as writer:
        writer.add({"fine": ramp, "coarse": ramp})
    fine, coarse = (np.abs(store.episode(0)[name].astype(int) - ramp).mean() for name in ("fine", "coarse"))
    assert fine < 1.5 < coarse


def test_a_huge_picture_is_refused_from_its_header(monkeypatch):
    monkeypatch.setattr(encoded, "MAX_PIXELS", 50)
    with pytest.raises(rs.InputError, match="12x8, over the limit"):
        encoded.check(picture())


@pytest.mark.parametrize("word", ["u1", "u2", "u4", "u8"])
def test_the_compiled_inner_loop_equals_the_plain_one(word):
    rng = np.random.default_rng(0)
    changed = rng.random(1001) < 0.1
    mask, values = np.packbits(changed), rng.integers(1, 255, changed.sum()).astype(word)
    fast, plain = np.zeros((2, 1001), word)
    assert changes.apply_changes(mask, values, fast) and lossless._apply_changes(mask, values, plain)
    assert np.array_equal(fast, plain)
    assert not changes.apply_changes(mask, values[1:], fast) and not changes.apply_changes(mask, values, fast[:500])
