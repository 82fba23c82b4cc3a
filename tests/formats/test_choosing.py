"""`map`, `without`, attributes, codecs and dry runs, for the formats whose readers name their own fields."""

import json
import shutil

import numpy as np
import pytest

import rollstore as rs
from tests.formats.test_lerobot import CAMERA, dataset
from tests.support import sample


def timed(store):
    return {each["name"]: each["codec"] for each in store.info()["fields"] if each["axis"] != "episode"}


def origins(summary):
    return {each["name"]: each["columns"] for each in summary.fields if each["axis"] != "episode"}


@pytest.mark.parametrize(
    "options",
    [
        {"without": CAMERA},
        {"without": "observation/images/cam"},
        {"without": "observation.images"},
        {"without": "*cam,tasks"},
        {"without": "eye", "map": {"eye": CAMERA}},
    ],
)
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot_imports_without_videos_that_are_not_there(store, tmp_path, version, options):
    shutil.rmtree((root := dataset(tmp_path / "source", [4, 5], version)) / "videos")
    with pytest.raises(rs.InputError, match=rf"without=\['{CAMERA}'\] takes all"):
        rs.ingest(store, root)
    assert rs.ingest(store, root, **options).steps == 9 and timed(store).keys() == {"action", "reward"}
    assert rs.ingest(store, root, **options).episodes == 0


def test_only_frames_that_are_left_out_change_what_an_episode_is_known_by(store, tmp_path):
    root = dataset(tmp_path / "source", [4, 5])
    rs.ingest(store, root, without="next.reward", map={"command": "action"})
    assert timed(store).keys() == {"command", "observation/images/cam"} and rs.ingest(store, root).episodes == 0
    (root / f"videos/{CAMERA}/0-0.mp4").write_text("no video")
    assert rs.ingest(store, root, without=CAMERA).episodes == 2


def test_the_real_datasets_without_their_frames(tmp_path):
    for name in ("generated/lerobot-v3-image", "public/lerobot-g1-v2.1"):
        features = json.loads((sample(name) / "meta/info.json").read_text())["features"]
        cameras = [key for key, each in features.items() if each["dtype"] in ("image", "video")]
        assert rs.ingest(tmp_path / name, sample(name), without=cameras, skip_bad=True).episodes
        assert set(timed(rs.open(tmp_path / name)).values()) == {None}


def test_lerobot_takes_the_other_flags(store, tmp_path):
    root = dataset(tmp_path / "source", [1, 1])
    planned = rs.ingest(store, root, dry_run=True)
    assert (planned.layouts, planned.steps, len(store)) == (["LeRobot v3.0"], 2, 0)
    assert origins(planned) == {"action": ["action"], "reward": ["next.reward"], "observation/images/cam": [CAMERA]}
    rules = {"observation/eye": "observation.images", "both": "action,next.reward", "terminated": "next.reward"}
    fields = {"observation/eye/cam": rs.Field(codec="jpeg")}
    rs.ingest(store, root, map=rules, fields=fields, attributes={"task": "place"})
    assert timed(store) == {"observation/eye/cam": "jpeg", "both": None}
    episode = store.episode(1)
    assert (episode["both"].tolist(), episode["terminated"], episode["task"]) == ([[1, -1, 1]], True, "place")


def test_minari_goes_by_its_own_names_too(store, tmp_path):
    with (source := rs.open(tmp_path / "source", create=True)).writer() as writer:
        fields = {"observation": {"x": [0, 1, 2], "y": [3, 4, 5]}, "action": [0, 1], "reward": [1.0, 1.0]}
        writer.add(fields | {"info": {"speed": [6, 7], "noise": [9, 9]}})
    rs.export(source.select(), path := tmp_path / "count-v0", "minari")
    planned = rs.ingest(store, path, dry_run=True)
    assert planned.layouts[0].startswith("Minari") and origins(planned)["info/speed"] == ["infos/speed"]
    rs.ingest(store, path, map={"speed": "infos/speed"}, without=["observations/y", "info/noise", "rewards"])
    assert timed(store).keys() == {"observation/x", "speed", "action"}
    assert (store.episode(0)["speed"].tolist(), store.episode(0)["metadata"]) == ([6, 7], None)


def test_atropos_rollouts_without_some_keys_still_export(store, tmp_path):
    group = {"tokens": [[1, 2]], "masks": [[-100, 2]], "scores": [1], "messages": ["hi"], "ref_logprobs": [[0.5, 0.25]]}
    (path := tmp_path / "groups.jsonl").write_text(json.dumps(group))
    rs.ingest(store, path, without=["messages", "masks"], map={"reference": "ref_logprobs"}, attributes={"run": 3})
    episode = store.episode(0)
    assert np.array_equal(episode["reference"], [0.5, 0.25]) and episode["run"] == 3 and not episode.get("messages")
    rs.export(store.select(), tmp_path / "out.jsonl", "atropos")
    assert json.loads((tmp_path / "out.jsonl").read_text()) == {
        key: group[key] for key in ("tokens", "masks", "scores")
    }


def test_a_log_of_text_comes_without_some_columns(store, tmp_path):
    (path := tmp_path / "1.jsonl").write_text(
        json.dumps({"input": "a", "output": "b", "score": 1, "step": 1, "gts": "c"})
    )
    rs.ingest(store, path, without=["input", "gts", "trainer_step"])
    episode = store.episode(0)
    assert [episode.get(name) for name in ("input", "gts", "trainer_step", "output")] == [None, None, None, "b"]
    assert episode["metadata"] is None
