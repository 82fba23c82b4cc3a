"""Exports of stores whose facts describe fields that have since been renamed or dropped."""

import json

import pytest

import rollstore as rs
from tests.formats.test_lerobot import CAMERA
from tests.formats.test_lerobot_depth import SCALE, depth_video
from tests.formats.test_lerobot_meaning import FIELD


def test_minari_gets_a_recorded_space_only_for_the_field_that_it_described(store, tmp_path):
    def exported(name):
        rs.export(store.select(), tmp_path / name, "minari")
        described = json.loads((tmp_path / name / "data/metadata.json").read_text())
        return json.loads(described["action_space"])["type"], "env_spec" in described

    rs.ingest(store, "CartPole-v1", episodes=1, seed=0)
    store.annotate("other", "select episode_id, step, 7 from steps")
    store.rename("action", "move")
    with pytest.raises(rs.InputError, match="needs the field 'action'"):
        exported("refused-v0")
    store.rename("move", "action")
    assert exported("back-v0") == ("Discrete", True)
    store.rename("action", "move")
    with pytest.warns(UserWarning, match="'action_space' was removed"):
        store.rename("other", "action")
    assert exported("other-v0") == ("Box", False)
    with pytest.warns(UserWarning, match="'observation_space' was removed"):
        store.drop("observation")
    with store.writer(facts={"robot": "cart"}) as writer:
        writer.add({"action": [0]})
    assert store.facts.keys() == {"fps", "env_spec", "robot"}


def test_the_unit_of_a_depth_goes_with_its_field_to_lerobot(store, tmp_path):
    rs.ingest(store, depth_video(tmp_path / "source", **SCALE, depth_unit="mm"), codec="jpeg")
    store.rename(FIELD, "observation/images/range")
    rs.export(store.select(), tmp_path / "out", "lerobot", fps=30)
    features = json.loads((tmp_path / "out/meta/info.json").read_text())["features"]
    assert features["observation.images.range"]["info"] == {"is_depth_map": True, "depth_unit": "mm"}
    assert CAMERA not in features and CAMERA not in store.facts["lerobot"]["features"]


@pytest.mark.parametrize("to", ["rollstore", "parquet"])
def test_a_second_merge_lays_no_annotation_over_the_column_that_has_its_name_now(store, tmp_path, to):
    with store.writer() as writer:
        writer.add({"a": [1, 2], "b": [3, 4]})
    store.annotate("a", {0: [5, 6]})
    store.annotate("good", {0: True})
    rs.export(store.select(), source := tmp_path / f"source.{to}", to=to)
    rs.ingest(target := rs.open(tmp_path / "target", create=True), source)
    for old, new in (("a", "c"), ("b", "a"), ("good", "fine")):
        target.rename(old, new)
    rs.ingest(target, source)
    episode = target.episode(0)
    assert (episode["a"].tolist(), episode["c"].tolist(), episode["fine"]) == ([3, 4], [5, 6], True)
    assert "good" not in episode and len(target.select()) == 1
