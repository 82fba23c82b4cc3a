"""Commits that are overtaken, fail or come late. Only in a bucket can one really be overtaken."""

import os
import time
from pathlib import Path

import numpy as np
import pytest

import rollstore as rs
from rollstore.storage import upkeep
from rollstore.storage.appender import Appender, Stager
from rollstore.storage.cleanup import clean
from rollstore.write import pipeline
from rollstore.write.builder import EpisodeBuilder
from rollstore.write.sink import Sink
from tests.support import fill, run_python


def overtaken(store, monkeypatch, rival):
    """The store's next write is overtaken just after it has made sure of its lock."""
    rivals = [rival]
    monkeypatch.setattr(store._database.folder, "confirm_lock", lambda: rivals and rivals.pop()(rs.open(store.path)))


def test_an_annotation_that_is_overtaken_leaves_one_value(store, monkeypatch):
    fill(store, [1, 1])
    store.annotate("mark", {1: 0.0})
    overtaken(store, monkeypatch, lambda other: other.annotate("mark", {0: 2.0}))
    for value in (1.0, 3.0, None):
        store.annotate("mark", {0: value})
        assert store.episode(0).get("mark") == value


def test_a_retry_that_its_first_try_overtakes_doubles_nothing(store, monkeypatch):
    stager = Stager(store._database)
    sink = Sink(store._database, appender=stager, ids=range(1))
    (draft := EpisodeBuilder(sink)).set({"action": [5]}, {})
    sink.submit([draft])
    sink.close()
    overtaken(store, monkeypatch, lambda other: other._database.episodes.commit(stager.staged["episodes"]))
    with store.writer() as writer:
        writer.add({"action": [5]})
    assert store.select().ids.tolist() == [0] and store.verify() == []


def test_a_tag_that_is_overtaken_erases_no_other(bucket, monkeypatch):
    overtaken(bucket, monkeypatch, lambda other: other.tag("b"))
    bucket.tag("a")
    assert bucket.tags == ["b", "a"]


def test_files_wait_for_their_driver_however_long(store, monkeypatch):
    database, now = store._database, time.time()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now - 9000)
        driver = Appender(database, for_others=True)
    sink = Sink(database, appender=(stager := Stager(database)))
    (draft := EpisodeBuilder(sink)).set({"action": [5]}, {})
    sink.submit([draft])
    sink.close()
    for path in Path(store.path).glob("episodes.lance/data/*"):
        os.utime(path, (now - 8000, now - 8000))
    clean(database, database.episodes, upkeep.VERSIONS_KEPT)
    driver.commit(stager.staged)
    assert store.episode(0)["action"].tolist() == [5]


def test_flush_tries_again_with_a_full_backlog_and_leaves_no_files(store, monkeypatch):
    def refuse():
        raise OSError("not now")

    monkeypatch.setattr(pipeline, "COMMIT_BYTES", 1000)
    with store.writer(flush_seconds=60) as writer:
        with monkeypatch.context() as patch:
            patch.setattr(store._database.folder, "confirm_lock", refuse)
            writer.add({"action": np.zeros(1000)})
            for _ in range(3):
                with pytest.raises(rs.StorageError, match="not now"):
                    writer.flush()
        writer.flush()
        assert len(store) == len(list(Path(store.path).glob("episodes.lance/data/*"))) == 1


def test_a_snapshot_is_never_left_without_its_lease_silently(store, monkeypatch):
    def refuse(content):
        raise ConnectionError("no answer")

    monkeypatch.setattr(store._database.folder, "lease", refuse)
    with pytest.raises(rs.StorageError, match="no answer"):
        store.select()


def test_a_buffer_in_a_bucket_saves_its_priorities_at_exit(bucket):
    code = """
        import sys, numpy as np, rollstore as rs
        replay = rs.ReplayBuffer(rs.open(sys.argv[1]), alpha=0.6)
        for step in range(3):
            replay.add(np.array([step]), 0, 1.0, np.array([step + 1]), True)
            replay.flush()
        replay.add(np.array([0]), 0, 1.0, np.array([1]), False)
        replay.update(replay.sample(200)["key"], np.full(200, 7.0))
    """
    assert "Traceback" not in run_python(code, bucket.path).stderr
    assert len(bucket.select("priority = 7")) == 4
