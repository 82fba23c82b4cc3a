"""LeRobot's depth, in and out, and the fields that LeRobot cannot hold."""

import io
import json

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import rollstore as rs
from tests.formats.test_lerobot import CAMERA, dataset
from tests.formats.test_lerobot_meaning import FIELD, change_info, change_rows, video_of
from tests.streams import without
from tests.support import depth_frames, ramp_frames

LEVELS = (np.arange(12 * 48 * 64) * 5 % 4096).reshape(12, 48, 64).astype(np.uint16)
SCALE = {"video.depth_min": 0.01, "video.depth_max": 10.0, "video.shift": 3.5, "video.use_log": True}
METRES = 3.51 * (13.5 / 3.51) ** (LEVELS / 4095) - 3.5


def depth_video(root, **info):
    """Two episodes in one file, the second of which begins between key frames."""
    root = change_info(dataset(root, [7, 5]), {CAMERA: {"dtype": "video", "info": {"is_depth_map": True} | info}})
    with av.open(str(video_of(root)), "w") as target:
        options = {"x265-params": "log-level=none:lossless=1:keyint=4"}
        stream = target.add_stream("libx265", 30, options, width=64, height=48, pix_fmt="gray12le")
        for frame in [*(av.VideoFrame.from_ndarray(each, "gray12le") for each in LEVELS), None]:
            target.mux(stream.encode(frame))
    return root


def depth_pictures(root, frames, kind):
    files = [io.BytesIO() for _ in frames]
    for frame, file in zip(frames, files, strict=True):
        Image.fromarray(frame).save(file, kind)
    root = change_info(dataset(root, [len(frames)]), {CAMERA: {"dtype": "image"}})
    return change_rows(root, **{CAMERA: [{"bytes": file.getvalue(), "path": "frame"} for file in files]})


def joined(store, name=FIELD):
    return np.concatenate([episode[name] for episode in store.select()])


def there_and_back(store, folder):
    notes = rs.export(store.select(), folder / "out", "lerobot", fps=30).notes
    rs.ingest(folder / "back", folder / "out")
    return notes, json.loads((folder / "out/meta/info.json").read_text())["features"], rs.open(folder / "back")


@pytest.mark.parametrize(
    ("info", "dtype", "expected", "slack"),
    [
        ({"depth_unit": "mm"}, "uint16", METRES * 1000, 0.51),
        ({"depth_unit": "m"}, "float32", METRES, 1e-5),
        ({"video.use_log": False, "video.depth_max": 1.01}, "float32", 10 + LEVELS / 4.095, 1e-3),
    ],
)
def test_depth_video_keeps_every_level_in_its_units(store, tmp_path, info, dtype, expected, slack):
    assert not rs.ingest(store, depth_video(tmp_path / "source", **SCALE | info), codec="jpeg").notes
    depth = joined(store)
    assert (depth.dtype, len(np.unique(depth))) == (dtype, 4096)
    np.testing.assert_allclose(depth, expected, rtol=0, atol=slack)
    _, features, back = there_and_back(store, tmp_path)
    assert features[CAMERA]["info"] == {"is_depth_map": True, "depth_unit": info.get("depth_unit", "mm")}
    assert joined(back).dtype == dtype and np.array_equal(joined(back), depth)
    (((mean,),),) = json.loads((tmp_path / "out/meta/stats.json").read_text())[CAMERA]["mean"]
    assert mean == pytest.approx(depth[:, ::4, ::4].mean(), 1e-4)


def test_an_episodes_key_does_not_depend_on_how_its_depth_is_read(store, tmp_path):
    """Earlier releases made the key from the video's packets, so an episode that they stored is not doubled."""
    root = depth_video(tmp_path / "source", **SCALE)
    rs.ingest(store, root)
    assert rs.ingest(store, change_info(root, {CAMERA: {"dtype": "video"}})).episodes == 0


def test_a_scale_that_cannot_be_is_refused(store, tmp_path):
    with pytest.raises(rs.InputError, match=f"{CAMERA}.*cannot go from 0.01 to 10 metres with a shift of -1"):
        rs.ingest(store, depth_video(tmp_path / "source", **SCALE | {"video.shift": -1}))


@pytest.mark.parametrize(("kind", "dtype"), [("PNG", "uint16"), ("TIFF", "uint16"), ("TIFF", "float32")])
def test_deep_pictures_are_exact(store, tmp_path, kind, dtype):
    frames = (depth_frames(4) * 30).astype(dtype)
    root = depth_pictures(tmp_path / "source", frames, kind)
    assert [rs.ingest(store, root).episodes for _ in range(2)] == [1, 0]
    _, features, back = there_and_back(store, tmp_path)
    assert (features[CAMERA]["shape"], features[CAMERA]["info"]) == ([24, 32, 1], {"is_depth_map": True})
    assert all(each.dtype == dtype and np.array_equal(each, frames) for each in (joined(store), joined(back)))


def test_a_picture_unlike_the_others_is_refused(store, tmp_path):
    with pytest.raises(rs.InputError, match="frame 1 is not a picture of uint16"):
        rs.ingest(store, depth_pictures(tmp_path / "source", [depth_frames(1)[0], ramp_frames(1)[0]], "PNG"))


def test_what_lerobot_cannot_hold_is_named_and_never_filled_in(store, tmp_path):
    depth, cloud = depth_frames(4), np.arange(3 * 40 * 3, dtype=np.float32).reshape(3, 40, 3)
    declared = dict.fromkeys(["observation/depth", "cloud", "mask"], rs.Field(codec="lossless"))
    declared |= {"points": rs.Field(ragged=True), "imu": rs.Field(axis="imu")}
    fields = {"observation/depth": [*depth[:3], None], "cloud": cloud, "mask": depth[:3] > 1600, "imu": [1.0] * 9}
    fields |= {"points": [cloud[0, :size] for size in range(3)], "wrist": [ramp_frames(1)[0], None, None]}
    with store.writer(declared) as writer:
        writer.add(fields)
    notes, features, back = there_and_back(store, tmp_path)
    assert set(notes) == {
        "field was left out of every episode, since field 'points' is ragged",
        "field was left out of every episode, since field 'wrist' has missing entries in episode 0; to keep it, export "
        """the others, by store.select('list_count([clip.chunk for clip in "wrist"]) = len("wrist")')""",
        "episode has 'imu', which this format cannot hold",
        "depth 'observation/depth' is uint16, so its depth_unit was set to 'mm', as LeRobot would",
    }
    columns = pq.read_schema(next((tmp_path / "out").glob("data/*/*"))).names
    assert {"points", "wrist", "imu"}.isdisjoint([*features, *columns])
    for name, given in {"observation/depth": depth[:3], "cloud": cloud, "mask": fields["mask"]}.items():
        assert np.array_equal(joined(back, name), given)


def test_the_note_on_dropped_frames_says_how_to_export_the_rest(store, tmp_path):
    whole = {"wrist": list(ramp_frames(3)), "force": [1.0, 2.0, 3.0]}
    with store.writer(facts={"fps": 30}) as writer:
        for dropped in (3, 0, 2, 3):
            writer.add({name: without(entries, dropped) for name, entries in whole.items()})
    notes = rs.export(store.select(), tmp_path / "all", "lerobot").notes
    assert len(notes) == 2
    for note in notes:
        assert "has missing entries in episodes 1-2;" in note
        assert store.select(where := note.split("store.select('")[1].removesuffix("')")).ids.tolist() == [0, 3]
    assert not rs.export(store.select(where), tmp_path / "rest", "lerobot").notes


def test_metres_and_millimetres_do_not_meet_in_one_field(store, tmp_path):
    fine = SCALE | {"video.use_log": False, "video.depth_max": 1.01}  # Its millimetres are float32, as metres are.
    rs.ingest(store, depth_video(tmp_path / "mm", **fine))
    with pytest.raises(rs.InputError, match=f"the depth '{CAMERA}' is in 'm', and the store has it in 'mm'"):
        rs.ingest(store, depth_video(tmp_path / "m", **SCALE, depth_unit="m"))
    assert len(store) == 2


def test_the_unit_of_a_later_import_is_exported(store, tmp_path):
    with store.writer(facts={"lerobot": {"features": {}}}) as writer:
        writer.add({"action": np.ones((1, 2), np.float32)})
    rs.ingest(store, depth_video(tmp_path / "mm", **SCALE | {"video.use_log": False, "video.depth_max": 1.01}))
    store.delete("id = 0")
    assert there_and_back(store, tmp_path)[1][CAMERA]["info"]["depth_unit"] == "mm"


def test_a_long_episodes_pictures_are_written_in_parts(store, tmp_path, monkeypatch):
    monkeypatch.setattr("rollstore.formats.lerobot.writer._PART_BYTES", 2000)
    monkeypatch.setattr("rollstore.formats.lerobot.writer.FILE_MB", 0)
    with store.writer({"observation/depth": rs.Field(codec="lossless")}) as writer:
        for _ in range(2):
            writer.add({"observation/depth": depth_frames(10), "wrist": ramp_frames(9), "action": np.arange(9.0)})
    back = there_and_back(store, tmp_path)[2]
    assert [pq.read_metadata(file).num_row_groups > 1 for file in (tmp_path / "out").glob("data/*/*")] == [True] * 2
    assert np.array_equal(back.episode(1)["observation/depth"], depth_frames(10)[:9])
    assert np.array_equal(joined(back, "action"), joined(store, "action"))
