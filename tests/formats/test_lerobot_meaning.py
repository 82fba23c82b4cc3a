"""What LeRobot's columns and files mean, on the way in and on the way out."""

import json
import re

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

import rollstore as rs
from tests.formats.test_lerobot import CAMERA, dataset, write_table, write_video
from tests.support import assert_ramp, ramp_frames

FIELD = "observation/images/cam"
SAID = {
    "role": "assistant",
    "content": "reach",
    "style": "subtask",
    "timestamp": 0.0,
    "camera": None,
    "tool_calls": None,
}
EVENT = {"role": "assistant", "content": None, "style": None, "camera": None, "tool_calls": ['{"name":"say"}']}


def change_rows(root, **columns):
    """A column that is given as None is dropped."""
    (path,) = root.glob("data/*/*.parquet")
    changed = pq.read_table(path).to_pydict() | columns
    write_table(path, {name: values for name, values in changed.items() if values is not None})
    return root


def change_info(root, features=(), **keys):
    info = json.loads((root / "meta/info.json").read_text()) | keys
    info["features"].update(features)
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def video_of(root):
    return next(root.glob("videos/*/*.mp4"))


def with_language(root, count):
    events = [[EVENT] if at == 1 else [] for at in range(count)]
    change_rows(root, language_persistent=[[SAID]] * count, language_events=events)
    described = {"dtype": "language", "shape": [1], "names": None}
    return change_info(root, dict.fromkeys(["language_persistent", "language_events"], described), tools=[{"a": 1}])


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize(
    ("times", "stored", "frames", "note"),
    [
        (range(3, 9), 12, range(3, 9), "skip frames"),
        ([0, 1, 2, 6, 7, 11], 12, [0, 1, 2, 6, 7, 11], "skip frames"),
        (range(3, 9), 6, range(6), "taken in order"),
        ([0, 1.3, 2.4, 3.7, 5.1, 6.6], 12, range(6), "taken in order"),
    ],
)
def test_frames_are_those_at_the_timestamps(store, tmp_path, version, times, stored, frames, note):
    root = change_rows(dataset(tmp_path / "source", [6], version), timestamp=np.float32(times) / 30)
    write_video(video_of(root), stored)
    assert note in "".join(rs.ingest(store, root).notes)
    assert_ramp(store.episode(0)[FIELD], frames)
    rs.export(store.select(), tmp_path / "out", "lerobot")
    rs.ingest(tmp_path / "back", tmp_path / "out")
    assert_ramp(rs.open(tmp_path / "back").episode(0)[FIELD], frames)


def test_timestamps_beyond_the_video_are_refused(store, tmp_path):
    root = change_rows(dataset(tmp_path / "source", [6]), timestamp=np.arange(3, 9) / 30)
    write_video(video_of(root), 7)
    with pytest.raises(rs.InputError, match="needs frames 3 to 8"):
        rs.ingest(store, root)


def test_subtasks_are_kept_as_text(store, tmp_path):
    root = change_rows(dataset(tmp_path / "source", [3]), subtask_index=[1, 0, -1])
    write_table(root / "meta/subtasks.parquet", {"subtask_index": [0, 1], "__index_level_0__": ["lift", "reach"]})
    (root / "meta/modality.json").write_text("{}")
    notes = "".join(rs.ingest(store, root).notes)
    assert "meta/modality.json was left out" in notes and "'subtask' is empty there" in notes
    rs.export(store.select(), tmp_path / "out", "lerobot")
    rs.ingest(tmp_path / "back", tmp_path / "out")
    assert store.episode(0)["subtask"] == rs.open(tmp_path / "back").episode(0)["subtask"] == ["reach", "lift", ""]


def test_audio_is_noted(store, tmp_path):
    root = change_info(dataset(tmp_path / "source", [3]), {"observation.audio.mic": {"dtype": "audio"}})
    with av.open(str(video_of(root)), "w") as target:
        video, audio = target.add_stream("libx264", 30, width=64, height=48), target.add_stream("aac", 8000)
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), "fltp", "mono")
        sound.sample_rate = 8000
        for stream, frames in ((video, map(av.VideoFrame.from_ndarray, ramp_frames(3))), (audio, [sound])):
            for frame in (*frames, None):
                target.mux(stream.encode(frame))
    assert set(rs.ingest(store, root).notes) == {
        f"episode's audio track in {CAMERA!r} was left out",
        "episode's audio 'observation.audio.mic' was left out",
    }
    assert_ramp(store.episode(0)[FIELD], range(3))


@pytest.mark.parametrize(
    ("layout", "is_depth", "note", "is_kept"),
    [
        ("gray12le", True, "depth video .* LeRobot's was used", True),
        ("gray12le", False, "its 12-bit levels were kept", True),
        ("yuv420p10le", False, "has 10 bits a channel, and is read with 8", True),
        ("yuv420p", True, "marked as depth", True),
    ],
)
def test_depth_never_passes_for_colour(store, tmp_path, layout, is_depth, note, is_kept):
    root = change_info(
        dataset(tmp_path / "source", [3]), {CAMERA: {"dtype": "video", "info": {"is_depth_map": is_depth}}}
    )
    with av.open(str(video_of(root)), "w") as target:
        stream = target.add_stream(
            "libx265", 30, {"x265-params": "log-level=none"}, width=64, height=48, pix_fmt=layout
        )
        for frame in [*map(av.VideoFrame.from_ndarray, ramp_frames(3)), None]:
            target.mux(stream.encode(frame))
    (said,) = rs.ingest(store, root).notes
    assert re.search(note, said) and (FIELD in store.episode(0)) == is_kept
    assert store.episode(0)[FIELD].shape[1:] == ((48, 64) if layout == "gray12le" else (48, 64, 3))


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_counters_that_are_missing_are_derived(store, tmp_path, version):
    root = change_rows(dataset(tmp_path / "source", [3], version), task_index=None, frame_index=None)
    next(root.glob("meta/tasks.*")).unlink()
    assert len(rs.ingest(store, root).notes) == 2
    assert store.episode(0)["task"] == "pick"
    with pytest.raises(rs.InputError, match="has no column 'episode_index'"):
        rs.ingest(store, change_rows(root, episode_index=None))
    unclear = change_rows(dataset(tmp_path / "unclear", [3], version, tasks=[["a", "b"]]), task_index=None)
    with pytest.raises(rs.InputError, match="no column 'task_index' to tell which of 2 tasks"):
        rs.ingest(store, unclear)


def test_a_template_of_another_version_is_filled_in_or_named(store, tmp_path):
    root = dataset(tmp_path / "source", [3, 4], "v2.1")
    assert (
        rs.ingest(store, change_info(root, data_path="data/{chunk_index:03d}/{episode_index:06d}.parquet")).steps == 7
    )
    for template in ("data/{chunk_index:03d}/{file_index:06d}.parquet", None):
        with pytest.raises(rs.InputError, match=r"info.json: data_path is .* in v2.1 .* among chunk_index"):
            rs.ingest(store, change_info(root, data_path=template))


@pytest.mark.parametrize("name", ["task", "step_task"])
def test_each_step_keeps_its_task(store, tmp_path, name):
    with store.writer(facts={"fps": 10}) as writer:
        writer.add({"action": [1, 2, 3], name: ["pick", "pick", "place"]})
    assert not rs.export(store.select(), tmp_path / "out", "lerobot").notes
    assert pq.read_table(tmp_path / "out/meta/tasks.parquet")["task"].to_pylist() == ["pick", "place"]
    rs.ingest(tmp_path / "back", tmp_path / "out")
    assert rs.open(tmp_path / "back").episode(0)["step_task"] == ["pick", "pick", "place"]


def test_language_columns_go_out_as_they_came(store, tmp_path):
    rs.ingest(store, with_language(dataset(tmp_path / "source", [3]), 3))
    rs.export(store.select(), tmp_path / "out", "lerobot")
    rows = pq.read_table(tmp_path / "out/data/chunk-000/file-000.parquet").to_pydict()
    assert (rows["language_persistent"], rows["language_events"]) == ([[SAID]] * 3, [[], [EVENT], []])
    info = json.loads((tmp_path / "out/meta/info.json").read_text())
    assert (info["features"]["language_events"]["dtype"], info["tools"]) == ("language", [{"a": 1}])
    store.annotate("language_events", {0: ["hello"] * 3})
    with pytest.raises(rs.InputError, match="'language_events': LeRobot needs each step's text to be a JSON list"):
        rs.export(store.select(), tmp_path / "other", "lerobot")


def test_each_episode_has_its_statistics(store, tmp_path):
    rs.ingest(store, dataset(tmp_path / "source", [7, 12]))
    rs.export(store.select(), tmp_path / "out", "lerobot")
    row = pq.read_table(tmp_path / "out/meta/episodes/chunk-000/file-000.parquet").to_pylist()[1]
    assert [row[f"stats/action/{name}"] for name in ("min", "mean", "q50", "count")] == [
        [7, -18],
        [12.5, -12.5],
        [12.5, -12.5],
        [12],
    ]
    frames = store.episode(1)[FIELD] / 255
    np.testing.assert_allclose(row[f"stats/{CAMERA}/mean"], frames.mean((0, 1, 2))[:, None, None], atol=0.01)
    overall = json.loads((tmp_path / "out/meta/stats.json").read_text())
    assert (overall["index"]["mean"], overall[CAMERA]["count"]) == ([9], [19])
    np.testing.assert_allclose(overall["index"]["std"], np.arange(19).std())
    features = json.loads((tmp_path / "out/meta/info.json").read_text())["features"]
    assert features[CAMERA]["info"]["video.pix_fmt"] == "yuv420p" and overall.keys() == features.keys()
