"""The Parquet export comes back equal."""

import shutil

import ml_dtypes
import numpy as np
import pyarrow.parquet as pq
import pytest

import rollstore as rs
from rollstore.formats import parquet
from tests import streams
from tests.format import contents_2
from tests.support import assert_holds, assert_same, depth_frames, picture, ramp_frames, random_store, sparse_store


def round_trip(store, folder):
    rs.export(store.select(), folder / "steps.parquet", "parquet")
    assert [rs.ingest(folder / "copy", folder / "steps.parquet").episodes for _ in range(2)] == [len(store), 0]
    return rs.open(folder / "copy")


def described(store):
    version = rs.store.database_of(store).version()
    specs = {name: (spec, spec.is_clock, spec.is_declared) for name, spec in version.specs.items()}
    return specs, version.facts, version.default_rates


def assert_equal(copy, store):
    streams.assert_copied(copy.select(), store.select())
    assert described(copy) == described(store) and copy.verify() == []


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("make", [random_store, sparse_store])
def test_random_stores(store, tmp_path, monkeypatch, make, seed):
    monkeypatch.setattr(parquet, "_GROUP_BYTES", 2000 if seed == 0 else 1 << 20)
    make(store, seed)
    assert_equal(round_trip(store, tmp_path), store)


def test_streams_with_clocks_depth_and_annotations(store, tmp_path):
    streams.annotate(streams.write(store))
    assert_equal(round_trip(store, tmp_path), store)


def test_every_other_kind_of_column(store, tmp_path):
    fields = {
        "jpeg": rs.Field(codec="jpeg"),
        "depth": rs.Field(codec="lossless"),
        "grid": rs.Field(codec="raw"),
        "images": rs.Field(axis="image"),
        "action": rs.Field(names=["x", "y"], dtype="bfloat16"),
    }
    frames = ramp_frames(3, (8, 8, 3))
    with store.writer(fields, facts={"fps": 30, "robot": "arm"}) as writer:
        steps = {"jpeg": frames, "grid": frames, "depth": depth_frames(3), "first": frames.transpose(0, 3, 1, 2)}
        steps |= {"stack": ramp_frames(3, (4, 8, 8, 3)), "action": np.ones((3, 2), ml_dtypes.bfloat16) / 3}
        steps |= {
            "observation": np.arange(4),
            "final_observation": [7, 8, 9],
            "images": [picture(), picture(size=(3, 4))],
        }
        writer.add(steps, group_id=4, goal=np.float32([1, 2]), cover=picture(), metadata={"a": [1]}, truncated=True)
        writer.add({}, prompt="text only", completion="", total_reward=0.5, group_id=4)
        writer.add({"observation": [5], "action": []})
    with store.writer(facts={"fps": 10}) as writer:
        writer.add({"observation": [1, 2], "reward": [-np.inf]})
    store.annotate("value", {0: [0.5, None, 2.0]}, axis="observation")
    store.annotate("good", {1: True})
    copy = round_trip(store, tmp_path)
    assert set(rs.store.database_of(copy).version().annotations) == {"value", "good"}
    assert copy.sql("select fps from episodes order by id")["fps"].to_pylist() == [30, 30, 30, 10]
    streams.assert_copied(copy.select(), store.select())
    assert described(copy) == described(store)
    assert rs.ingest(copy, store).episodes == 0  # A merge knows the same episodes.
    assert rs.ingest(tmp_path / "part", tmp_path / "steps.parquet", only=[0], without="jpeg").steps == 3
    assert "jpeg" not in rs.open(tmp_path / "part").episode(0)


def test_video_comes_back_as_the_frames_that_it_decodes_to(store, tmp_path):
    with store.writer({"camera": rs.Field(codec="video")}) as writer:
        writer.add({"camera": ramp_frames(5)})
    assert_same(round_trip(store, tmp_path).episode(0)["camera"], store.episode(0)["camera"])


def test_recovered_episodes_stay_marked(tmp_path):
    store = rs.open(shutil.copytree(contents_2.STORE, tmp_path / "recovered"))
    assert round_trip(store, tmp_path).info()["interrupted"] == store.info()["interrupted"] > 0


def test_an_export_without_its_description_is_guessed(store, tmp_path):
    given = random_store(store, 1)
    rs.export(store.select(), tmp_path / "new.parquet", "parquet")
    table = pq.read_table(tmp_path / "new.parquet").replace_schema_metadata()
    pq.write_table(table, tmp_path / "old.parquet")
    assert "guessed" in str(rs.ingest(tmp_path / "copy", tmp_path / "old.parquet").notes)
    for episode, expected in zip(rs.open(tmp_path / "copy").select(), given, strict=True):
        assert_holds(episode, expected)
    pq.write_table(table[:-1] if given[-1]["length"] > 1 else table[1:], tmp_path / "cut.parquet")
    with pytest.raises(rs.InputError, match=r"episode \d+: it needs a row for each of its"):
        rs.ingest(tmp_path / "cut", tmp_path / "cut.parquet")
