"""Repairs where two things meet: a program that keeps no second copies, a backup of a live store, a second failure."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import rollstore as rs
from rollstore.storage.rows import Rows
from rollstore.storage.table import Table
from tests.storage.test_integrity import as_released, film, levels, newest_manifest
from tests.storage.test_verify import newest, spoil
from tests.support import fill


@contextmanager
def keeping_no_copies(store):
    """What is done inside looks like the work of the first release."""
    shutil.copytree(copies := f"{store.path}/_rollstore/copies", before := f"{store.path}.copies")
    yield
    shutil.rmtree(copies)
    shutil.move(before, copies)


def test_the_loss_of_a_commit_without_a_copy_is_noticed(store):
    fill(store, [2] * 3)
    with keeping_no_copies(store):
        fill(store, [3] * 100)
    Path(store.path, "_rollstore/copies/episodes/versions/.DS_Store").touch()
    newest_manifest(store).unlink()
    with pytest.raises(rs.StorageError, match="is missing"):
        (store := rs.open(store.path)).compact()
    assert store.verify(repair=True) and (len(store), store.verify()) == (103, [])


def test_the_first_writer_copies_the_deletes_and_tags_of_a_released_store(store):
    fill(store, [2] * 8)
    store.delete("id = 5")
    store.tag("kept")
    (store := as_released(store)).select()
    store.writer().close()
    assert store.verify() == []
    (deletions,) = Path(store.path).glob("episodes.lance/_deletions/*")
    deletions.write_bytes(deletions.read_bytes().replace(b"\5\0\0\0", b"\7\0\0\0"))
    assert "has changed" in store.verify()[0].problem
    Path(store.path, "_rollstore/tags.json").unlink()
    assert store.verify(repair=True) and not store.verify()
    assert (store.select().ids.tolist(), store.tags) == ([0, 1, 2, 3, 4, 6, 7], ["kept"])


def test_a_tag_that_was_made_again_without_a_copy_stays_so(store):
    fill(store, [2])
    store.tag("best")
    with keeping_no_copies(store):
        store.untag("best")
        fill(store, [3])
        store.tag("best")
    assert store.verify(repair=True) == [] and len(rs.open(store.path, version="best")) == 2


def test_a_backup_whose_copies_are_newer_than_its_tables_keeps_its_episodes(store, tmp_path):
    for length in (1, 2, 3):
        fill(store, [length])
    shutil.copytree(store.path, tmp_path / "backup", ignore=lambda *_: ["_rollstore"])
    held = store.select()  # It keeps the older copies, without which the table would look written anew.
    store.compact()
    shutil.copytree(f"{store.path}/_rollstore", tmp_path / "backup/_rollstore")
    backup = rs.open(tmp_path / "backup")
    with pytest.warns(UserWarning, match="lacks data files"):
        assert backup.verify(repair=True)
    assert (backup.select().lengths.tolist(), backup.verify()) == (held.lengths.tolist(), [])


def test_a_repair_that_is_interrupted_leaves_the_loss_known(store, monkeypatch):
    fill(store, [2])
    fill(store, [3])
    store = as_released(store)
    newest_manifest(store).unlink()

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Table, "commit_recovered", interrupted)
        store.verify(repair=True)
    assert store.verify() and store.verify(repair=True)
    assert (store.select().lengths.tolist(), store.verify()) == ([2, 3], [])


def test_annotations_that_are_rebuilt_have_their_later_values(store):
    fill(store, [1] * 3)
    store.annotate("q", {0: 1, 1: 1})
    store.annotate("q", {0: 9, 2: 9})
    store = as_released(store)
    newest_manifest(store, "annotation_q").unlink()
    assert store.verify(repair=True) and [episode["q"] for episode in store.select()] == [9, 1, 9]


def test_accepting_a_dropped_column_accepts_no_damage_beside_it(store):
    fill(store, [2, 3], task="pick")
    spoil(newest(store, "episodes"), np.array([11, 12]).tobytes())
    store.table().drop_columns(["task"])
    with pytest.warns(UserWarning, match="ids 0 in episodes.lance"):
        assert [damage.episodes for damage in store.verify(accept=True)] == [[1]]
    assert store.verify(repair=True) and (store.select().ids.tolist(), store.verify()) == ([0], [])


def test_an_annotation_that_was_dropped_by_hand_can_be_accepted(store):
    fill(store, [2])
    store.annotate("mark", {0: 1})
    shutil.rmtree(f"{store.path}/annotation_mark.lance")
    store = rs.open(store.path)
    assert store.verify()
    assert store.verify(accept=True) == [] and "mark" not in store.episode(0)
    assert store.annotate("mark", {0: "anew"}) == 1


@pytest.mark.parametrize(
    "failure", [pa.ArrowMemoryError("no room"), rs.StorageError("HTTP error: request or response body error")]
)
def test_a_passing_failure_is_no_damage(store, monkeypatch, failure):
    fill(store, [2, 3])

    def failing(*_):
        raise failure

    with monkeypatch.context() as patch, pytest.raises(rs.StorageError):
        patch.setattr(Rows, "take", failing)
        store.verify(repair=True)
    assert (len(store), store.verify()) == (2, [])


def test_a_lost_data_file_does_not_stop_recording(store):
    fill(store, [2])
    newest(store, "episodes").unlink()
    with rs.open(store.path).writer() as writer:
        assert writer.add({"action": [1]}) == 1


def test_a_repair_can_be_undone_after_a_widening(store):
    fill(store, [2, 3], score=1)
    spoil(newest(store, "episodes"), np.array([11, 12]).tobytes())
    store.verify(repair=True)
    fill(store, [1], score=0.5)
    assert [damage.episodes for damage in store.verify(undo=True)] == [[1]]
    assert [episode["score"] for episode in store.select()] == [1.0, 1.0, 0.5]


def test_an_undo_waits_for_lost_frames_and_finds_them_in_their_own_place(store):
    film(store, 1)
    film(store, 2)
    content = (path := newest(store, "media")).read_bytes()
    path.unlink()
    (store := rs.open(store.path)).verify(repair=True)
    assert store.verify(undo=True) and levels(store) == [1]
    path.write_bytes(content)
    assert (store.verify(undo=True), levels(store)) == ([], [1, 2])


def test_a_lost_manifest_that_only_a_tag_needs_is_restored(store):
    fill(store, [2])
    store.tag("first")
    path = newest_manifest(store)
    fill(store, [3])
    path.unlink()
    assert store.verify(repair=True) and not store.verify()
    assert len(rs.open(store.path, version="first")) == 1
