"""Frames that are not uint8: in batches, on a screen, and between stores."""

import warnings

import numpy as np
import pytest
import torch
from PIL import Image

import rollstore as rs
from rollstore.codecs import pixels
from rollstore.display import film
from tests.support import cli, depth_frames, ramp_frames

DEPTH = depth_frames(7)
CLOUD = np.random.default_rng(0).random((6, 64, 3), np.float32)
FIELDS = {"observation": DEPTH, "mask": DEPTH[:6, ..., None] > 1600, "cloud": CLOUD, "vector": CLOUD[:, 0]}
FIELDS |= {"points": [CLOUD[at, :at] for at in range(6)], "action": np.arange(6), "reward": np.ones(6)}
DECLARED = dict.fromkeys(["observation", "mask", "cloud", "vector"], rs.Field(codec="lossless"))
DECLARED["points"] = rs.Field(codec="lossless", ragged=True)
SMALL = {"resize": (10, 12), "channels_first": True}


def nearest(frames, size=(10, 12)):
    """`[N, 1, *size]`"""
    planes = torch.tensor(frames.astype(np.float32)).reshape(len(frames), 1, *frames.shape[1:3])
    return torch.nn.functional.interpolate(planes, size, mode="nearest-exact").numpy().astype(frames.dtype)


@pytest.fixture
def snapshot(store):
    with store.writer(DECLARED) as writer:
        writer.add(FIELDS | {"raw": DEPTH[:6]})
    return store.select()


@pytest.mark.parametrize("size", [(1, 1), (12, 16), (7, 13), (48, 64), (56, 96)])
def test_resizing_picks_the_pixels_that_pillow_does(size):
    expected = np.asarray(Image.fromarray(DEPTH[0].astype(np.int32)).resize(size[::-1], Image.Resampling.NEAREST))
    assert np.array_equal(pixels.resize(DEPTH[0], size, False), expected)
    assert np.array_equal(pixels.resize(DEPTH[:1], size, False)[0], expected)
    assert np.array_equal(pixels.resize(DEPTH[0, ..., None], size, True)[..., 0], expected)


def test_depth_and_masks_are_resized_and_points_are_not(snapshot):
    batch = rs.Transitions(snapshot, fields=[*FIELDS, "raw"], **SMALL).batch(range(6))
    assert (batch["observation"].dtype, batch["mask"].dtype) == (torch.uint16, torch.bool)
    expected = {"observation": nearest(DEPTH[:6]), "next_observation": nearest(DEPTH[1:]), "raw": DEPTH[:6]}
    expected |= {"mask": nearest(FIELDS["mask"]), "cloud": CLOUD, "vector": CLOUD[:, 0]}
    expected["points"] = CLOUD[:, :5] * (np.arange(5) < np.arange(6)[:, None])[..., None]
    for name, values in expected.items():
        assert np.array_equal(batch[name].numpy(), values), name
    window = rs.Windows(snapshot, {"observation": [-1, 0]}, **SMALL).batch([2])["observation"]
    whole = rs.Episodes(snapshot, fields=["observation"], **SMALL).batch([0])["observation"]
    assert np.array_equal(window[0].numpy(), nearest(DEPTH[1:3])) and np.array_equal(whole[0].numpy(), nearest(DEPTH))


def test_only_frames_can_be_named_in_resize(snapshot):
    reasons = dict.fromkeys(["cloud", "vector", "points"], "no height and width") | {"raw": "codec='lossless'"}
    for name, reason in reasons.items():
        with pytest.raises(rs.InputError, match=f"cannot resize '{name}'.*{reason}"):
            rs.Episodes(snapshot, resize={name: (4, 4)})


def test_uint16_passes_through_workers_and_collation(snapshot):
    data = rs.Windows(snapshot, {"observation": [0]}, fields=["observation"])
    (loaded,) = torch.utils.data.DataLoader(data, 6, num_workers=1)
    for batch in (loaded, torch.utils.data.default_collate([data[at] for at in range(6)])):
        assert batch["observation"].dtype == torch.uint16
        assert np.array_equal(batch["observation"][:, 0].numpy(), DEPTH[:6])


def test_a_replay_buffer_resizes_depth_that_is_still_in_memory(store):
    with store.writer(DECLARED) as writer:
        writer.add({"observation": DEPTH[:2], "action": [0], "reward": [1.0]})
    with rs.ReplayBuffer(store, **SMALL) as replay:
        for at in range(6):
            replay.add(DEPTH[at], at, 1.0, DEPTH[at + 1], False, False)
        batch = replay.sample(16)
    assert np.array_equal(batch["observation"].numpy(), nearest(DEPTH)[batch["action"].numpy()])


def test_to_lerobot_gives_depth_in_its_units_and_missing_entries_as_padding(store):
    colours = [np.full((size, 3), 200, np.uint8) for size in (1, 2, 0)]
    with store.writer({"depth": DECLARED["observation"], "colours": DECLARED["points"]}) as writer:
        writer.add({"depth": [DEPTH[0], None, DEPTH[2]], "colours": colours})
    batch = rs.Windows(store.select(), {"depth": [0, 1], "colours": [0, 1]}, transform=rs.to_lerobot).batch([0])
    assert (batch["depth"].dtype, batch["depth"].shape) == (torch.float32, (1, 2, 1, 24, 32))
    assert np.array_equal(batch["depth"][0, 0, 0], DEPTH[0]) and batch["depth_is_pad"].tolist() == [[False, True]]
    assert (batch["colours"].dtype, batch["colours"].shape) == (torch.uint8, (1, 2, 2, 3))
    assert batch["colours_is_pad"].tolist() == [[[False, True], [False, False]]]


def test_depth_is_shown_in_shades_and_a_missing_frame_as_black(store, tmp_path):
    metres = np.where(DEPTH[0] == 0, np.nan, DEPTH[0] / 1000)
    for frame in (DEPTH[0], metres):
        shown = np.asarray(film.viewable(frame))
        assert np.array_equal(shown == 0, DEPTH[0] == 0) and shown.max() == 255 and len(np.unique(shown)) > 50
    assert np.array_equal(film.viewable(DEPTH[0] > 1600), (DEPTH[0] > 1600) * 255)
    with store.writer(DECLARED) as writer:
        writer.add({"observation": [DEPTH[0], None], "cloud": CLOUD[:2], "wrist": [ramp_frames(1)[0], None]})
    cli("show", store.path, 0, "--out", tmp_path / "film.gif")
    with Image.open(tmp_path / "film.gif") as gif:
        assert gif.size == (256, 96) and np.asarray(gif.convert("L")).any()
        gif.seek(1)
        assert not np.asarray(gif.convert("L")).any()


def test_a_merge_keeps_the_dtype_and_refuses_another(store, snapshot, tmp_path):
    rs.ingest(tmp_path / "copy", store.path, codec="jpeg")
    copy = rs.open(tmp_path / "copy").episode(0)
    for name, given in FIELDS.items():
        assert all(np.array_equal(*pair) for pair in zip(copy[name], given, strict=True)), name
    with rs.open(tmp_path / "other", create=True).writer(DECLARED) as writer:
        writer.add({"observation": DEPTH.astype(np.float16)})
    with pytest.raises(rs.InputError, match=r"expected float16 .* got uint16"):
        rs.ingest(tmp_path / "other", store.path)


def test_one_hint_comes_for_a_large_field_that_would_shrink(store):
    large, noise = depth_frames(2, 240, 320), np.random.default_rng(0).random((2, 240, 320), np.float32)
    fields = {"depth": large, "noise": noise, "small": DEPTH[:2], "blank": large * 0, "chosen": large}
    with warnings.catch_warnings(record=True, action="always") as caught:
        with store.writer({"chosen": rs.Field(codec="raw")}) as writer:
            writer.add(fields)
            writer.add(fields)
        store.annotate("later", {0: large})
    (hint,) = [str(each.message) for each in caught]
    assert "fields={'depth': Field(codec='lossless')}" in hint
    assert not any(field["codec"] for field in store.info()["fields"])
