"""Widening a stored column changes nothing else, whatever goes on beside it."""

from pathlib import Path

import lance
import numpy as np
import pytest

import rollstore as rs
from rollstore.storage import widening
from rollstore.storage.appender import Appender, Stager
from rollstore.storage.table import Table
from rollstore.store import database_of
from rollstore.write.sink import Sink
from rollstore.write.writer import Writer
from tests.support import assert_same


def add(store, *actions, **attributes):
    with store.writer() as writer:
        return [writer.add({"action": [action, action]}, **attributes) for action in actions]


def actions(store):
    return [episode["action"][0].item() for episode in store.select()]


def data_files(store):
    return set(Path(store.path, "episodes.lance/data").iterdir())


def test_everything_else_stays_as_it_was(store, read_path):
    frames = np.arange(128, dtype=np.uint8).reshape(2, 8, 8)
    with store.writer(facts={"fps": 10}) as writer:
        for action in range(4):
            writer.add({"action": [action] * 2, "camera": frames, "note": ["a", "é"], "done": [False, True]}, task="t")
    store = read_path(store)
    store.delete("id = 1")
    store.annotate("action", {2: [7, 7]})
    store.tag("before")
    snapshot, before = store.select(), list(store.select())
    add(store, 0.5)
    store.compact()
    assert_same([*snapshot, *rs.open(store.path, version="before").select()], before * 2)
    assert_same(list(store.select("id < 4")), [each | {"action": each["action"].astype(float)} for each in before])
    assert (actions(store), store.facts, store.verify()) == ([0, 7, 3, 0.5], {"fps": 10}, [])
    assert store.sql("select sum(action) from steps").column(0).to_pylist() == [21]


def test_it_is_one_commit_that_keeps_the_files_without_the_column(store):
    add(store, 1)
    untouched = data_files(store)
    add(store, 2, 3)
    store.delete("id = 1")
    add(store, 4, score=1)
    with store.writer(flush_seconds=3600) as writer:
        version = store.table().version
        writer.add({"action": [5, 5]}, score=0.5)
        assert store.table().version == version + 1
    files = {file.path for part in store.table().to_lance().get_fragments() for file in part.data_files()}
    assert {file.name for file in untouched} < files
    assert (actions(store), [each.get("score") for each in store.select()]) == ([1, 3, 4, 5], [None, None, 1, 0.5])
    assert store.verify() == []


def test_a_damaged_row_gets_no_new_checksum(store):
    add(store, 1, 0x1122334455)
    (file,) = files = data_files(store)
    file.write_bytes(file.read_bytes().replace(bytes.fromhex("5544332211"), bytes.fromhex("5644332211")))
    with pytest.raises(rs.StorageError, match="fails its checksum"):
        add(store, 0.5)
    assert ([damage.episodes for damage in store.verify()], data_files(store)) == ([[1]], files)


def test_what_others_commit_meanwhile_is_kept(store, monkeypatch):
    add(store, 1, 2)
    other, stage = rs.open(store.path), Table.stage_anew

    def interrupted(table, data):
        monkeypatch.undo()
        staged = stage(table, data)
        other.delete("id = 0")
        add(other, 3, task="new")
        other.annotate("action", {1: [9, 9]})
        return staged

    monkeypatch.setattr(Table, "stage_anew", interrupted)
    add(store, 0.5)
    assert (actions(store), store.episode(2)["task"], store.verify()) == ([9, 3, 0.5], "new", [])


def test_two_writers_that_widen_differently(store):
    add(store, np.int8(1))
    with store.writer() as one, rs.open(store.path).writer() as two:
        one.add({"action": np.float32([0.5])})
        two.add({"action": [2**40 + 1]})
    assert actions(store) == [1, 0.5, 2**40 + 1]


def test_a_waiting_episode_that_no_longer_fits_is_reported_and_holds_up_no_other(store):
    with store.writer(flush_seconds=3600) as writer:
        writer.add({"action": [2**53 + 1]})
        writer.add({"action": [2]})
        add(rs.open(store.path), 0.5)
        with pytest.raises(rs.StorageError, match=r"episode 0 was not stored.*9007199254740993"):
            writer.flush()
    assert actions(store) == [2, 0.5]


def staged_by_a_worker(store, action):
    stager = Stager(database_of(store))
    with Writer(Sink(database_of(store), appender=stager)) as writer:
        writer.add({"action": [action], "done": [True], "note": ["a"]}, group_id=3)
    return stager.staged


@pytest.mark.parametrize("place", ["store", "bucket"])
def test_files_that_were_staged_in_the_old_type(request, place):
    store = request.getfixturevalue(place)
    driver = Appender(database_of(store), for_others=True)
    fitting, too_large = staged_by_a_worker(store, 1), staged_by_a_worker(store, 2**53 + 1)
    with pytest.warns(UserWarning, match="group_id"):
        add(store, 0.5, group_id="a")
    driver.commit(fitting)
    with pytest.raises(rs.StorageError, match="widened meanwhile"):
        driver.commit(too_large)
    driver.close()
    assert (actions(store), [each["group_id"] for each in store.select()]) == ([1, 0.5], ["3", "a"])
    assert store.verify() == []


def test_fields_are_numbered_afresh_after_another_tool_has_dropped_one(store):
    add(store, 1)
    dataset = lance.dataset(f"{store.path}/episodes.lance")
    dataset.add_columns({"extra": "id"})
    add(store, 2, score=1)
    lance.dataset(f"{store.path}/episodes.lance").drop_columns(["extra"])
    driver, staged = Appender(database_of(store), for_others=True), staged_by_a_worker(store, 3)
    add(store, 4, score=0.5)
    driver.commit(staged)
    driver.close()
    assert (actions(store), store.episode(2)["note"], store.verify()) == ([1, 2, 3, 4], ["a"], [])


def test_a_stop_between_the_annotations_commit_and_the_episodes(store, monkeypatch):
    add(store, 1, 2)
    store.annotate("action", {0: [7, 7]})
    overwrite = Table.overwrite

    def fail_for_episodes(table, *arguments):
        if table.name == "episodes":
            raise OSError("stopped")
        overwrite(table, *arguments)

    with monkeypatch.context() as patch, pytest.raises(rs.StorageError, match="stopped"):
        patch.setattr(Table, "overwrite", fail_for_episodes)
        add(store, 0.5)
    assert (actions(store), store.sql("select sum(action) from steps").column(0).to_pylist()) == ([7, 2], [18])
    assert actions(rs.open(store.path, check=True)) == [7, 2]
    add(store, 3)
    assert store.table().to_arrow()["action"].type.value_type == "double"
    assert (actions(store), store.verify()) == ([7, 2, 3], [])


def test_rows_are_converted_a_few_at_a_time(store, monkeypatch):
    with store.writer() as writer:
        for action in range(20):
            writer.add({"action": np.full(1000, action)})
    sizes, retyped = [], widening.retyped
    monkeypatch.setattr("rollstore.storage.rows.BATCH_BYTES", 30_000)
    monkeypatch.setattr(widening, "retyped", lambda array, *specs: sizes.append(len(array)) or retyped(array, *specs))
    add(store, 0.5)
    assert max(sizes) <= 4
    assert actions(store) == [*range(20), 0.5]


def test_a_widening_that_is_overtaken_erases_nothing(store, monkeypatch):
    """As when a bucket's lock lapses while its holder is suspended."""
    add(store, 1)
    commit = lance.LanceDataset.commit

    def overtaken(dataset, operation, **options):
        monkeypatch.undo()
        lance.dataset(dataset.uri).update_metadata({"rollstore.facts": '{"late": 1}'})
        return commit(dataset, operation, **options)

    monkeypatch.setattr(lance.LanceDataset, "commit", overtaken)
    with pytest.raises(rs.StorageError, match="conflict"):
        add(store, 0.5)
    assert (actions(store), store.facts) == ([1], {"late": 1})
