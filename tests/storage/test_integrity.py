"""Nothing that was acknowledged is lost or swapped without a word, and no repair destroys anything."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

import rollstore as rs
from rollstore.storage import verify
from rollstore.storage.backends.s3 import Client
from tests.format.contents import STORE
from tests.storage.test_verify import newest, spoil
from tests.support import Server, assert_same, cli, environment, fill, picture, random_store, run_python


def film(store, *levels):
    with store.writer() as writer:
        for level in levels:
            writer.add({"observation": np.full((3, 8, 8), level, np.uint8)})


def levels(store):
    return [int(episode["observation"].max()) for episode in store.select()]


def newest_manifest(store, table="episodes"):
    return min(Path(store.path).glob(f"{table}.lance/_versions/*.manifest"))


def as_released(store):
    """As the first release leaves a store: without an identity or second copies."""
    shutil.rmtree(f"{store.path}/_rollstore/copies")
    Path(store.path, "rollstore.json").write_text('{"format_version": 1}')
    return rs.open(store.path)


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize("away", [shutil.rmtree, lambda path: os.rename(path, f"{path}.old")])
def test_nothing_of_one_store_reaches_another_at_its_path(store, away, is_released):
    fill(store, [2])
    store = as_released(store) if is_released else store
    sampler, replay = rs.PrioritizedSampler(rs.Transitions(store.select()), 1), rs.ReplayBuffer(store)
    sampler.update([[0, 0]], [5])
    writer = store.writer()
    replay.refresh()  # The store has got an identity by now, and is still the same.
    writer.add({"camera": np.full((3, 8, 8), 1, np.uint8)})
    away(store.path)
    film(other := rs.open(store.path, create=True), 7)
    late = (writer.flush, sampler.save, replay.refresh, lambda: writer.add({"new": [1]}))
    for call in late:
        with pytest.raises(rs.StorageError, match="was replaced by another"):
            call()
    assert (levels(other), other.verify(), "priority" in other.episode(0)) == ([7], [], False)
    assert levels(store) == [7]
    shutil.rmtree(store.path)
    writer._sink.closed = True


def test_a_writer_stops_when_its_store_is_replaced_by_an_earlier_copy(store, tmp_path):
    shutil.copytree(store.path, tmp_path / "backup")
    writer = store.writer()
    shutil.rmtree(store.path)
    shutil.copytree(tmp_path / "backup", store.path)
    writer.add({"action": [1]})
    with pytest.raises(rs.StorageError, match="removed or replaced"):
        writer.flush()
    assert len(store) == 0
    writer._sink.closed = True


def test_a_released_store_gets_an_identity_from_its_first_writer_alone(tmp_path):
    store = rs.open(shutil.copytree(STORE, tmp_path / "store"))
    data = {path: path.read_bytes() for path in Path(store.path).glob("*.lance/**/*.*")}
    assert store.verify() == [] and "id" not in json.loads(Path(store.path, "rollstore.json").read_text())
    store.writer().close()
    assert json.loads(Path(store.path, "rollstore.json").read_text())["id"]
    assert {path: path.read_bytes() for path in Path(store.path).glob("*.lance/**/*.*")} == data


def test_counters_never_fall_below_what_the_tables_hold(store, tmp_path):
    film(store, 1)
    shutil.copytree(f"{store.path}/_rollstore", tmp_path / "copy/_rollstore")
    film(store, 2, 3)
    store.annotate("mark", {2: 1})
    store.delete("id = 2")
    shutil.copytree(store.path, tmp_path / "copy", ignore=lambda *_: ["_rollstore"], dirs_exist_ok=True)
    film(copy := rs.open(tmp_path / "copy"), 4)
    assert (copy.select().ids.tolist(), levels(copy), copy.verify()) == ([0, 1, 3], [1, 2, 4], [])


def test_new_frames_never_take_the_place_of_lost_ones(store, tmp_path):
    film(store, 1)
    shutil.copytree(store.path, tmp_path / "copy", ignore=lambda *_: ["episodes.lance"])
    time.sleep(1)
    film(store, 2)
    shutil.copytree(f"{store.path}/episodes.lance", tmp_path / "copy/episodes.lance")
    time.sleep(1)
    film(copy := rs.open(tmp_path / "copy"), 3)
    with pytest.raises(rs.StorageError, match="frames that are missing"):
        copy.episode(1)


@pytest.mark.parametrize("is_released", [False, True])
def test_a_lost_manifest_is_an_error_until_a_repair_brings_its_episodes_back(store, is_released):
    fill(store, [2] * 10)
    expected = list(fill(store, [3] * 100))
    store = as_released(store) if is_released else store
    newest_manifest(store).unlink()
    files = sorted(Path(store.path).glob("episodes.lance/data/*"))
    for call in (
        store.select,
        store.compact,
        store.writer,
        lambda: store.annotate("x", {0: 1}),
        lambda: store.tag("x"),
    ):
        with pytest.raises(rs.StorageError, match=r"rollstore verify.*newest version of its table, is missing"):
            call()
    assert sorted(Path(store.path).glob("episodes.lance/data/*")) == files
    assert "is missing" in store.verify()[0].problem and store.verify(repair=True)
    store.compact()
    assert store.verify() == []
    assert_same(list(store.select()), expected)


def test_a_lost_delete_annotation_table_or_tag_is_named_and_restored(store):
    fill(store, [1, 2, 3])
    store.annotate("mark", {0: 1})
    store.tag("kept")
    store.delete("id = 1")
    (deletions,) = Path(store.path).glob("episodes.lance/_deletions/*")
    for harm in (
        newest_manifest(store).unlink,
        lambda: deletions.write_bytes(deletions.read_bytes().replace(b"\1\0\0\0", b"\2\0\0\0")),
        Path(store.path, "_rollstore/tags.json").unlink,
        partial(shutil.rmtree, f"{store.path}/annotation_mark.lance/_versions"),
    ):
        harm()
        with pytest.raises(rs.StorageError, match="rollstore verify"):
            rs.open(store.path).compact()
        store = rs.open(store.path)
        assert store.verify() and store.verify(repair=True) and not store.verify()
        assert (store.select().ids.tolist(), store.episode(0)["mark"], store.tags) == ([0, 2], 1, ["kept"])


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize("wrong", [b'"axms"', b'"dtype": "int65"'])
def test_a_damaged_description_is_named_and_repaired(store, is_released, wrong):
    expected = list(fill(store, [2, 3]))
    store = as_released(store) if is_released else store
    right = {b'"axms"': b'"axis"', b'"dtype": "int65"': b'"dtype": "int64"'}[wrong]
    newest_manifest(store).write_bytes(newest_manifest(store).read_bytes().replace(right, wrong))
    with pytest.raises(rs.StorageError, match="rollstore verify"):
        rs.open(store.path).select()
    store = rs.open(store.path)
    assert store.verify() and store.verify(repair=True)
    assert_same(list(store.select()), expected)


def test_a_bucket_that_lists_in_no_order_gives_every_episode(bucket, monkeypatch):
    with bucket.writer() as writer:
        for number in range(20):
            writer.add({"action": [number]})
            writer.flush()
    listing, rng = Client.list, np.random.default_rng(0)

    def unordered(self, prefix, **options):
        keys = list(listing(self, prefix, **options))
        return (keys[at] for at in rng.permutation(len(keys)))

    monkeypatch.setattr(Client, "list", unordered)
    assert [len(rs.open(bucket.path)) for _ in range(3)] == [20] * 3


@pytest.fixture
def flipped(store):
    """Episode 1 has a damaged action."""
    fill(store, [2, 3, 4])
    spoil(newest(store, "episodes"), np.array([11, 12]).tobytes())
    return store


def test_whatever_copies_or_rewrites_a_row_checks_it_first(flipped, tmp_path):
    fill(flipped, [1])
    copying = [lambda to=to: rs.export(flipped.select(), tmp_path / "out", to) for to in ("rollstore", "parquet")]
    for call in (
        *copying,
        lambda: rs.ingest(tmp_path / "merged", flipped),
        lambda: flipped.annotate("action", "select 1, 0, 5"),
        flipped.compact,
    ):
        with pytest.raises(rs.StorageError, match="fails its checksum"):
            call()
    assert not (tmp_path / "out").exists() and [damage.episodes for damage in flipped.verify()] == [[1]]


def test_with_check_no_reader_gives_a_damaged_episode(flipped):
    store = rs.open(flipped.path, check=True)
    snapshot = store.select("length > 1")
    data = rs.Transitions(snapshot)
    assert data.batch([0, 5])["action"].tolist() == [0, 20] and store.episode(2)["length"] == 4
    for read in (
        lambda: store.episode(1),
        lambda: list(snapshot),
        lambda: list(snapshot.split(1.0)[0]),
        lambda: data.batch([0, 2]),
        lambda: rs.Episodes(snapshot)[1],
        lambda: list(DataLoader(data, 4, num_workers=1, multiprocessing_context="fork")),
        lambda: snapshot.stats("action"),
        lambda: store.sql("select sum(action) from steps"),
        lambda: rs.ReplayBuffer(store),
    ):
        with pytest.raises(rs.StorageError, match="fails its checksum"):
            read()


def test_with_check_sound_stores_read_the_same_and_frames_are_checked(store, read_path):
    random_store(store, 0)
    with store.writer() as writer:
        writer.add({"photo": [picture((1, 2, 3))]})
    store.annotate("task", {1: "relabelled"})
    store = read_path(store)
    assert_same(list(rs.open(store.path, check=True).select()), list(store.select()))
    if read_path.name == "mapped":
        spoil(newest(store, "media"), picture((1, 2, 3))[40:44])
        with pytest.raises(rs.StorageError, match=r"episode 14 .* fails its checksum"):
            list(rs.open(store.path, check=True).select())


def test_a_file_that_cannot_be_opened_is_no_damage(store):
    fill(store, [2] * 5)
    code = """
        import os, resource, sys, pytest, rollstore as rs
        store = rs.open(sys.argv[1])
        assert store.verify() == []
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        for spare in range(8):
            resource.setrlimit(resource.RLIMIT_NOFILE, (os.dup(0) + spare, limits[1]))
            try:
                assert store.verify(repair=True) == []
            except rs.StorageError as error:
                assert "Too many open files" in str(error), error
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        os.chmod(sys.argv[2], 0)
        if not os.geteuid():  # Nothing is closed to root, unless it gives up that right.
            import ctypes
            header, rights = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
            ctypes.CDLL(None).capset(header, rights)
        with pytest.raises(rs.StorageError, match="Permission denied"):
            store.verify(repair=True)
    """
    run_python(code, store.path, path := newest(store, "episodes"))
    path.chmod(0o644)
    assert (len(store), store.verify()) == (5, [])


@pytest.mark.filterwarnings("ignore:these now pass")
def test_another_tools_edit_is_refused_by_repair_and_can_be_accepted(store):
    fill(store, [2, 3], task="pick", level=1)
    store.table().drop_columns(["task"])
    assert "dropped or renamed the column 'task'" in store.verify()[0].problem
    assert "--accept" in cli("verify", store.path, "--repair", code=1).stderr
    assert store.verify(accept=True) == []
    store.table().update(values={"level": 2})
    with pytest.raises(rs.StorageError, match="every episode fails its checksum"):
        store.verify(repair=True)
    assert store.verify(accept=True) == []
    assert [(episode["length"], episode["level"], "task" in episode) for episode in store.select()] == [
        (2, 2, False),
        (3, 2, False),
    ]


def test_a_table_that_another_tool_wrote_anew_can_be_accepted(store):
    import lance

    fill(store, [2, 3])
    table = lance.dataset(path := f"{store.path}/episodes.lance").to_table()
    shutil.rmtree(path)
    lance.write_dataset(table, path, data_storage_version="2.0")
    with pytest.raises(rs.StorageError, match=r"written episodes.lance anew"):
        (store := rs.open(store.path)).verify(repair=True)
    assert store.verify(accept=True) == [] and fill(store, [1]).lengths.tolist() == [2, 3, 1]


def test_a_repair_can_be_undone_after_a_compaction(store):
    with store.writer() as writer:
        for level in (1, 2):
            writer.add({"observation": np.full((2, 8, 8), level, np.uint8), "action": [1000 + level] * 2})
    store.annotate("mark", {1: "kept"})
    spoil(newest(store, "episodes"), np.array([1002]).tobytes())
    damaged = list(store.select())
    store.verify(repair=True)
    store.compact()
    assert len(store) == 1 and [damage.episodes for damage in store.verify(undo=True)] == [[1]]
    assert_same(list(store.select()), damaged)
    with pytest.raises(rs.InputError, match="no repair"):
        store.verify(undo=True)


def test_a_lost_file_comes_back_from_a_backup_by_an_undo(store):
    film(store, 1)
    film(store, 2, 3)
    content = (path := newest(store, "episodes")).read_bytes()
    path.unlink()
    (store := rs.open(store.path)).verify(repair=True)
    store.compact()
    (damage,) = store.verify(undo=True)
    Path(store.path, damage.problem.split()[0]).write_bytes(content)
    assert (store.verify(undo=True), levels(store)) == ([], [1, 2, 3])


def test_damage_to_what_only_a_tag_has_is_named(store):
    fill(store, [2, 3])
    store.tag("old")
    store.delete("true")
    spoil(newest(store, "episodes"), np.array([11, 12]).tobytes())
    (damage,) = store.verify(repair=True)
    assert damage.episodes == [1] and damage.problem.startswith("tag 'old'")
    store.untag("old")
    assert store.verify() == []


def test_a_large_episode_is_verified_in_pieces(store, monkeypatch):
    fill(store, [2, 3000, 3])
    monkeypatch.setattr(verify, "LARGE_ROW_BYTES", 10_000)
    taken, readable = [], verify.readable
    monkeypatch.setattr(verify, "readable", lambda rows, index: taken.extend(index.ids) or readable(rows, index))
    assert (store.verify(), taken) == ([], [0, 2])
    spoil(newest(store, "episodes"), np.array([2000, 2001]).tobytes())
    assert [damage.episodes for damage in store.verify()] == [[1]]


def test_readers_never_wait_for_a_suspended_writer(store):
    fill(store, [2, 3])
    store.tag("kept")
    code = """if True:
        import os, signal, sys, rollstore as rs
        folder = rs.open(sys.argv[1])._database.folder
        with folder.lock(), folder.lock("upkeep"):
            print(flush=True)
            os.kill(os.getpid(), signal.SIGSTOP)
    """
    with subprocess.Popen(
        [sys.executable, "-c", code, store.path], stdout=subprocess.PIPE, env=environment()
    ) as holder:
        try:
            holder.stdout.readline()
            for each in (rs.open(store.path, create=True), rs.open(store.path, version="kept")):
                snapshot = each.select("length > 2")
                assert (len(each), each.verify(), each.tags, each.info()["steps"]) == (2, [], ["kept"], 5)
                assert snapshot._selection.origin.lease and len(rs.ReplayBuffer(each)) == 5
        finally:
            holder.send_signal(signal.SIGKILL)


def test_a_reader_that_is_overtaken_by_a_delete_and_a_compaction_has_whole_episodes(store, monkeypatch):
    film(store, 1, 2)
    latest, rival = store._database.media.latest.__func__, [rs.open(store.path)]

    def overtaken(table):
        if table is store._database.media and rival:
            rival[0].delete("id = 0")
            rival.pop().compact()
        return latest(table)

    monkeypatch.setattr(type(store._database.media), "latest", overtaken)
    assert levels(store) == [2]


def test_saved_priorities_take_about_three_times_their_size_at_most(store):
    data = rs.Transitions(fill(store, [50_000] * 4))
    sampler, keys = rs.PrioritizedSampler(data, 8), data.batch(range(0, len(data), 50_000))["key"]
    for turn in range(12):
        sampler.update(keys, [turn] * 4)
        sampler.save()
        taken = sum(path.stat().st_size for path in Path(store.path).glob("annotation_priority.lance/**/*"))
        assert taken < 3 * 8 * len(data)


def test_compaction_names_who_holds_old_files_and_an_idle_viewer_holds_none(store, tmp_path, caplog):
    film(store, 1)
    held = store.select()
    with Server("view", store.path, tmp_path / "log") as viewer:
        asked = {"id": 0, "stamp": viewer.client.get("/api/episode?id=0").json()["stamp"], "field": "observation"}
        viewer.client.post("/api/frames", params=asked | {"exact": True}, json={"entries": [0]}).raise_for_status()
        store.delete("true")
        with caplog.at_level(logging.INFO, "rollstore.compact"):
            store.compact()
        assert f"process {os.getpid()} " in caplog.text
        del held
        for _ in range(100):
            store.compact()
            if not list(Path(store.path).glob("*.lance/data/*")):
                return
            time.sleep(0.2)
    pytest.fail("the viewer never let go")


def test_a_file_cut_short_under_a_forked_worker_is_an_error(store):
    fill(store, [50_000])
    code = """
        import os, sys, pytest, rollstore as rs
        from torch.utils.data import DataLoader
        data = rs.Transitions(rs.open(sys.argv[1]).select())
        data.batch([0])
        os.truncate(sys.argv[2], 100)
        with pytest.raises(rs.StorageError, match="cut short"):
            list(DataLoader(data, batch_sampler=[[40_000]], num_workers=1, multiprocessing_context="fork"))
    """
    run_python(code, store.path, newest(store, "episodes"))
