"""Merging stores, and exporting to a store or to Parquet."""

import io

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import rollstore as rs
from rollstore.formats.interface import Shard
from rollstore.formats.progress import Progress
from rollstore.jobs.tasks import Import
from tests.support import assert_holds, cli, fill, picture, ramp_frames, random_store


@pytest.mark.parametrize("seed", range(3))
def test_an_exported_store_stands_alone_with_everything(store, tmp_path, seed):
    random_store(store, seed)
    fields = {"film": rs.Field(codec="video"), "photo": rs.Field(codec="jpeg"), "grid": rs.Field(codec="raw")}
    with store.writer(fields | {"shown": rs.Field(axis="image")}, facts={"fps": 5}) as writer:
        frames = dict.fromkeys(fields, ramp_frames(130))
        writer.add(frames | {"shown": [picture()]}, cover=picture(), vector=np.ones(3, np.float16), metadata={"a": [1]})
    store.annotate("task", {3: "relabelled"})
    store.annotate("value", {5: np.ones(store.episode(5)["length"], np.float32)})
    store.annotate("embedding", {0: [1.0], 14: [2.0]}, axis="episode")
    chosen = list(store.select("id > 2"))
    cli("export", store.path, tmp_path / "out", "--to", "rollstore", "--where", "id > 2")
    store.delete("true")
    store.compact()
    copied = rs.open(tmp_path / "out")
    for copy, episode in zip(copied.select(), chosen, strict=True):
        assert copy.keys() == episode.keys()
        assert_holds(copy, {name: value for name, value in episode.items() if name not in ("id", "source_key")})
    assert (copied.facts, copied.verify()) == ({"fps": 5}, [])
    assert copied.table().to_arrow()["task"][0].as_py() == "task 0"


def test_a_merge_keeps_groups_apart_and_doubles_nothing(store, tmp_path):
    other = rs.open(tmp_path / "other", create=True)
    fill(store, [1], group_id=0)
    fill(other, [2, 3], group_id=0)
    fill(other, [4], group_id=1)
    other.annotate("good", {1: True})
    assert "new group_id" in str(rs.ingest(store, other.path, only=[0]).notes)
    assert [rs.ingest(store, other.path).episodes for _ in range(2)] == [2, 0]
    groups = [episode["group_id"] for episode in store.select()]
    assert groups[0] == 0 != groups[1] == groups[2] and groups[3] == 1
    assert store.select("good").lengths.tolist() == [3]
    with pytest.raises(rs.InputError, match="into itself"):
        rs.ingest(store, store.path)


def test_parquet_has_a_row_for_each_step(store, tmp_path):
    given = random_store(store, 1)
    with store.writer() as writer:
        writer.add({}, task="text only")
    rs.export(store.select(), tmp_path / "steps.parquet", "parquet")
    *rows, last = pq.read_table(tmp_path / "steps.parquet").to_pylist()
    assert (last["step"], last["task"], len(rows)) == (None, "text only", sum(each["length"] for each in given))
    for row in rows:
        episode, step = given[row["episode_id"]], row["step"]
        for name in ("action", "observation/state", "extra"):
            assert row[name] == (episode[name][step].tolist() if name in episode else None)
        assert (row["note"], row["task"]) == (episode["note"][step], episode["task"])
        assert row["prompt"] == (None if step else episode["prompt"].tolist())
        assert np.array_equal(Image.open(io.BytesIO(row["observation/camera"])), episode["observation/camera"][step])
        finals = episode["observation/state"][episode["length"] :].tolist() if step == episode["length"] - 1 else []
        assert row["final_observation/state"] == (finals[0] if finals else None)


def test_shares_of_a_merge_add_up_to_the_whole_even_if_keys_repeat(store, tmp_path):
    writers = [store.writer() for _ in range(2)]
    for writer in writers:
        for key in range(10):
            writer.add({"action": [key]}, source_key=str(key))
    for writer in writers:
        writer.close()
    targets = [rs.open(tmp_path / str(part), create=True) for part in range(3)]
    for part, target in enumerate(targets):
        Import(store).run(target, Progress(), Shard(part, 3))
    assert len(store) == 20 and sorted(each["action"][0] for t in targets for each in t.select()) == list(range(10))


def test_an_export_copies_the_version_of_its_snapshot(store, tmp_path):
    fill(store, [1, 2], task="recorded")
    store.annotate("task", {0: "before"})
    snapshot = store.select()
    store.annotate("task", {0: "after", 1: "after"})
    store.annotate("later", {0: 1})
    store.delete("id = 1")
    store.compact()
    rs.export(snapshot, tmp_path / "out", "rollstore")
    copied = rs.open(tmp_path / "out")
    assert [(each["task"], "later" in each) for each in copied.select()] == [("before", False), ("recorded", False)]
    assert copied.table().to_arrow()["task"].to_pylist() == ["recorded", "recorded"]


@pytest.mark.filterwarnings("ignore:.*group_id")
def test_numbered_groups_keep_their_side_and_stay_apart_once_a_named_one_has_come(store, tmp_path):
    other = rs.open(tmp_path / "other", create=True)
    with other.writer() as writer:
        for group in range(-3, 17):
            writer.add({"action": [0]}, group_id=group)
    before = other.select().split(0.5)[0].ids.tolist()
    fill(other, [1], group_id="named")
    assert other.select("id < 20").split(0.5)[0].ids.tolist() == before

    fill(store, [1], group_id=0)
    fill(store, [1], group_id="named")
    assert "joined one of the same name" in str(rs.ingest(store, other.path).notes)
    sizes = store.sql("select group_id from episodes group by 1 having count(*) > 1")
    assert sizes.column(0).to_pylist() == ["named"]
