"""Merging and exporting clocks, ragged and missing entries, and depth."""

import io
import shutil

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import rollstore as rs
from rollstore.formats import parquet
from rollstore.viewer.table import page_of
from tests import streams
from tests.format import contents_2
from tests.support import cli


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    return streams.write(rs.open(tmp_path_factory.mktemp("robot") / "store", create=True))


def chunks(store):
    return sorted(rs.store.database_of(store).version().media.dataset.to_table()["data"].to_pylist())


@pytest.mark.parametrize("where, held", [("true", 1 << 20), ("true", 30), ("id = 3", 1 << 20)])
def test_an_exported_store_has_everything_as_it_was(robot, tmp_path, monkeypatch, where, held):
    monkeypatch.setattr("rollstore.formats.store._HELD_BYTES", held)
    rs.export(robot.select(where), tmp_path / "out", "rollstore")
    copy = rs.open(tmp_path / "out")
    streams.assert_copied(copy.select(), robot.select(where))
    assert copy.verify() == [] and (where != "true" or chunks(copy) == chunks(robot))


def test_a_merge_goes_through_a_bucket_with_its_annotations(store, bucket, tmp_path):
    streams.annotate(streams.write(store))
    back = rs.open(tmp_path / "back", create=True)
    assert [rs.ingest(*pair).episodes for pair in ((bucket, store), (back, bucket), (back, store))] == [4, 4, 0]
    for copy in (bucket, back):
        streams.assert_copied(copy.select(), store.select())
    rs.export(store.select("id = 2"), tmp_path / "one", "rollstore")  # Its only words are an annotation.
    streams.assert_copied(rs.open(tmp_path / "one").select(), store.select("id = 2"))


def test_a_codec_for_frames_leaves_depth_and_points_exact(robot, store):
    rs.ingest(store, robot, codec="jpeg")
    codecs = {field["name"]: field["codec"] for field in store.info()["fields"]}
    assert [codecs[name] for name in ("observation/wrist", "observation/depth", "cloud")] == ["jpeg", *["lossless"] * 2]
    exact = ["observation/depth", "heat", "cloud"]
    streams.assert_alike(*({name: each.episode(0)[name] for name in exact} for each in (store, robot)))


def test_ragged_and_plain_fields_are_not_merged(store, tmp_path):
    ragged = rs.open(tmp_path / "ragged", create=True)
    with store.writer() as plain, ragged.writer({"points": rs.Field(ragged=True)}) as writer:
        plain.add({"points": np.ones((2, 3))})
        writer.add({"points": [np.ones((0, 3)), np.ones((2, 3))]})
    for target, source in ((store, ragged), (ragged, store)):
        with pytest.raises(rs.InputError, match=r"episode 0: 'points' is stored as .*, not"):
            rs.ingest(target, source)
    assert (len(store), store.info()["format_version"]) == (1, 1)


def test_a_merge_says_when_a_users_interrupted_meets_the_stores_own(store, tmp_path):
    recovered = rs.open(shutil.copytree(contents_2.STORE, tmp_path / "recovered"))
    with store.writer() as writer:
        writer.add({}, interrupted=True)
    assert store.info()["interrupted"] == 0
    assert "from a user and the other from recovery" in str(rs.ingest(recovered, store).notes)


def listed(entries):
    """An episode's entries as Parquet should hold them."""
    if isinstance(entries, list):
        return [entry.tolist() if hasattr(entry, "tolist") else entry for entry in entries]
    return [None if np.ma.is_masked(entry) else entry.tolist() for entry in entries]


@pytest.mark.parametrize("size", [parquet._GROUP_BYTES, 3000])
def test_parquet_holds_it_all(robot, tmp_path, monkeypatch, size):
    monkeypatch.setattr(parquet, "_GROUP_BYTES", size)
    assert not rs.export(robot.select(), tmp_path / "steps.parquet", "parquet").notes
    rows = pq.read_table(tmp_path / "steps.parquet").to_pylist()
    for episode in robot.select():
        own = [row for row in rows if row["episode_id"] == episode["id"]]
        assert [row["step"] for row in own] == list(range(episode["length"]))
        for name in streams.EPISODES[0]:
            got = [row[name] for row in own] + ([own[-1][f"final_{name}"]] if "observation" in name else [])
            got = [np.asarray(Image.open(io.BytesIO(each))).tolist() if type(each) is bytes else each for each in got]
            if name not in episode:
                assert got == [None] * len(got)
            elif name.startswith("imu"):
                assert got == [listed(episode[name]), *[None] * (len(own) - 1)]
            else:
                assert got == listed(episode[name]), name


def test_minari_says_what_it_leaves_out_and_keeps_depth(robot, tmp_path):
    notes = str(rs.export(robot.select("id < 2"), tmp_path / "gaps-v0", "minari").notes)
    assert "'observation/wrist' has missing entries in episode 0" in notes and "'cloud' is ragged" in notes
    assert "'imu/accel', which this format cannot hold" in notes
    rs.export(robot.select("id = 1"), tmp_path / "whole-v0", "minari")
    with h5py.File(tmp_path / "gaps-v0/data/main_data.hdf5") as file:
        assert list(file["episode_0/observations"]) == ["state"] and list(file["episode_0/infos"]) == ["time"]
    with h5py.File(tmp_path / "whole-v0/data/main_data.hdf5") as file:
        for path, name in (("observations/depth", "observation/depth"), ("infos/heat", "heat")):
            streams.assert_same(file[f"episode_0/{path}"][:], streams.EPISODES[1][name])


@pytest.mark.parametrize("to, name", [("minari", "action"), ("minari", "reward"), ("atropos", "loss_mask")])
def test_an_export_refuses_to_fill_in_what_it_needs(store, tmp_path, to, name):
    whole = dict.fromkeys(["observation", "action", "reward", "tokens", "loss_mask"], np.ones(2, int))
    with store.writer() as writer:
        writer.add(whole)
        writer.add(whole | {name: [1, None]})
    with pytest.raises(rs.InputError, match=f"field '{name}' has missing entries in episode 1, which .* cannot hold"):
        rs.export(store.select(), tmp_path / "out-v0", to)
    assert rs.export(store.select("id = 0"), tmp_path / "out-v0", to).episodes == 1


def test_parquet_gives_every_episode_interrupted_and_its_rate_as_sql_does(tmp_path):
    store = rs.open(shutil.copytree(contents_2.STORE, tmp_path / "recovered"))
    for fps in (30, 10):
        with store.writer(facts={"fps": fps}) as writer:
            writer.add({"note": [1.0]})
    rs.export(store.select(), tmp_path / "steps.parquet", "parquet")
    rows = pq.read_table(tmp_path / "steps.parquet", columns=["episode_id", "interrupted", "fps"]).to_pylist()
    expected = store.sql("select id as episode_id, interrupted, fps from episodes order by id").to_pylist()
    assert list({row["episode_id"]: row for row in rows}.values()) == expected
    assert {row["interrupted"] for row in rows} == {False, True} and None not in {row["fps"] for row in rows}


def test_a_users_own_interrupted_is_shown_and_exported_as_it_is(store, tmp_path):
    with store.writer() as writer:
        writer.add({"action": [1]})
        writer.flush()
        assert "interrupted" not in cli("query", store.path).stdout
        writer.add({"action": [1]}, interrupted=False)
    assert "interrupted" in cli("query", store.path).stdout
    assert "interrupted" in page_of(rs.store.database_of(store).version(), "", "id", False, 0)["columns"]
    rs.export(store.select(), tmp_path / "steps.parquet", "parquet")
    assert pq.read_table(tmp_path / "steps.parquet")["interrupted"].to_pylist() == [None, False]


@pytest.mark.parametrize("other_clock", [False, True])
def test_a_merged_clock_stays_one_or_the_summary_says_so(store, tmp_path, other_clock):
    source = rs.open(tmp_path / "source", create=True)
    with source.writer({"time": rs.Field(clock=True)}) as writer:
        writer.add({"time": [0.0, 0.5]})
    with store.writer({"tick": rs.Field(clock=other_clock)}) as writer:
        writer.add({"time": [0.0, 0.1], "tick": [0.0, 1.0]})
    (note,) = rs.ingest(store, source).notes
    assert ("rules that out" if other_clock else "it is now one") in note
    clocks = [field["name"] for field in store.info()["fields"] if field["clock"]]
    assert (clocks, len(store), store.verify()) == (["tick" if other_clock else "time"], 2, [])
