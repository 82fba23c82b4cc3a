"""Where a frame's channels are."""

import numpy as np
import pytest

import rollstore as rs

pytestmark = pytest.mark.filterwarnings("error:.*where its channels are")


def with_channels(store, shape, axis, **declared):
    """Channel c has the level 10c everywhere."""
    levels = 10 * np.arange(shape[axis], dtype=np.uint8)
    frame = np.moveaxis(np.broadcast_to(levels, np.moveaxis(np.empty(shape), axis, -1).shape), -1, axis)
    with store.writer(fields={"observation": rs.Field(**declared)}) as writer:
        writer.add({"observation": np.stack([frame] * 2), "action": [0]})
    return store.select(), levels


def assert_channels_first(frames, levels, size, atol=0.01):
    np.testing.assert_allclose(frames, np.broadcast_to(levels[:, None, None], (len(levels), *size)), atol=atol)


@pytest.mark.parametrize(
    ("shape", "axis"), [((84, 84, 12), -1), ((12, 84, 84), 0), ((7, 7, 20), -1), ((48, 64, 6), -1)]
)
def test_many_channels_are_found_at_either_end(store, shape, axis):
    snapshot, levels = with_channels(store, shape, axis)
    assert snapshot.stats("observation").mean.tolist() == levels.tolist()
    for size in ((42, 42), (3, 2), (len(levels), len(levels))):
        resized = rs.Transitions(snapshot, resize=size)[0]["observation"]
        assert_channels_first(resized.movedim(axis, 0), levels, size)
        for first in (False, True):
            item = rs.Transitions(snapshot, resize=size, channels_first=first, transform=rs.to_lerobot)[0]
            assert_channels_first(item["observation.image"] * 255, levels, size)
            assert_channels_first(item["next_observation"] * 255, levels, size)


def test_a_guess_is_stated_and_can_be_overruled(store):
    snapshot, levels = with_channels(store, (10, 12, 16), -1)
    for read in (lambda: rs.Transitions(snapshot, resize=(5, 5)), lambda: snapshot.stats("observation")):
        with pytest.warns(UserWarning, match=r"\(10, 12, 16\) of field 'observation'.*taken to be first"):
            read()
    assert rs.Transitions(snapshot)[0]["observation"].shape == (10, 12, 16)
    item = rs.Transitions(snapshot, resize=(10, 12, -1), channels_first=True)[0]
    assert_channels_first(item["observation"], levels, (10, 12))
    assert rs.Transitions(snapshot, resize=(-1, 5, 6))[0]["observation"].shape == (10, 5, 6)


def test_named_channels_are_last(store):
    snapshot, levels = with_channels(store, (6, 7, 8), -1, names=list("abcdefgh"))
    assert snapshot.stats("observation").mean.tolist() == levels.tolist()
    assert_channels_first(rs.Transitions(snapshot, channels_first=True)[0]["observation"], levels, (6, 7))


@pytest.mark.parametrize("codec", ["lossless", "jpeg", "video"])
def test_a_picture_with_channels_first_stays_so_however_narrow(store, codec):
    snapshot, levels = with_channels(store, (3, 32, 48), 0, codec=codec)
    assert_channels_first(rs.Transitions(snapshot, resize=(4, 4))[0]["observation"], levels, (4, 4), atol=4)
    with pytest.raises(rs.InputError, match="does not fit field 'observation'"):
        rs.Transitions(snapshot, resize=(4, 4, -1))
