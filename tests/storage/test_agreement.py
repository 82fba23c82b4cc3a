"""`verify`, compaction and widening of ragged and missing entries, named axes and clocks."""

import json
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pytest

import rollstore as rs
from rollstore.storage import checks, verify
from rollstore.storage.checksums import with_checksums
from rollstore.storage.rows import Rows
from tests.support import cli

FIELDS = {
    "points": rs.Field(ragged=True),
    "imu": rs.Field(axis="imu"),
    "imu/time": rs.Field(axis="imu", clock=True),
    "camera": rs.Field(codec="lossless"),
}
FRAME = np.ones((8, 8, 3), np.uint8)


def episode(dtype=np.int16, scale=1):
    return {
        "force": [dtype(scale), None, dtype(3)],
        "points": [np.full((2, 2), scale, dtype), None, np.ones((1, 2), dtype)],
        "camera": [None, FRAME, FRAME],
        "imu": {"time": [0.0, 0.5, 0.5, 2.0], "accel": [1.0, None, 3.0, 4.0], "heat": [1, 2, 3, 4]},
    }


@pytest.fixture
def uneven(store):
    with store.writer(fields=FIELDS) as writer:
        for _ in range(3):
            writer.add(episode())
    store.annotate("mark", {id: [1, None, 2, 3] for id in range(3)}, axis="imu")
    return store


@pytest.fixture(params=["whole", "in pieces"])
def any_size(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(verify, "LARGE_ROW_BYTES", 1)
        monkeypatch.setattr(checks, "_READ_BYTES", 16)


def miswrite(store, table, name, value):
    """Give episode 1 a value with a checksum that holds, as a faulty writer would."""
    dataset = lance.dataset(f"{store.path}/{table}.lance")
    (row,) = dataset.to_table(filter="id = 1").to_pylist()
    changed = pa.Table.from_pylist([row | {name: value}], dataset.schema).drop_columns("checksum")
    dataset.delete("id = 1")
    dataset.insert(with_checksums(changed).select(dataset.schema.names))


def test_a_sound_store_is_clean_beside_an_open_episodes_journal(uneven, any_size):
    journal = Path(uneven.path, "_rollstore/open/7/episode")
    journal.parent.mkdir(parents=True)
    journal.write_bytes(b"half written")
    assert uneven.verify() == uneven.verify(repair=True) == [] and journal.exists()


@pytest.mark.parametrize(
    ("table", "name", "value", "problem"),
    [
        ("episodes", "/spans/points", [[0, 2], [2, -1], [2, 2]], "'points' has spans that do not fit"),
        ("episodes", "/spans/points", [[0, 2], [2, -1], [1, 1]], "'points' has spans that do not fit"),
        ("episodes", "/spans/points", [[0, 2], [2, 1]], "'points' does not fit the episode's length"),
        ("episodes", "/spans/points", None, "'points' has spans that do not fit"),
        ("episodes", "/spans/force", [[0, 1], [1, 0], [1, 1]], "'force' has spans that do not fit"),
        ("episodes", "/spans/camera", [[0, 1], [1, 1], [2, 1]], "'camera' has spans that do not fit"),
        ("episodes", "imu/heat", [1, 2, 3], "another field on the imu axis differ in length"),
        ("annotation_mark", "/spans/mark", [[0, 1], [1, 1], [2, 1]], "'mark' does not fit the imu axis"),
        ("annotation_mark", "mark", [1], "'mark' has spans that do not fit"),
    ],
)
def test_columns_that_disagree_are_named_set_aside_and_put_back(uneven, any_size, table, name, value, problem):
    miswrite(uneven, table, name, value)
    damage = uneven.verify(repair=True)
    assert {id for each in damage for id in each.episodes} == {1} and problem in damage[0].problem
    assert (uneven.verify(), len(uneven)) == ([], 2 if table == "episodes" else 3)
    assert uneven.verify(undo=True) == damage


@pytest.mark.parametrize("times", [[0, 1, 0.5, 2], [1, 0, 2, 3]])
def test_a_clock_that_runs_backwards_is_named_until_it_is_annotated(uneven, any_size, times):
    miswrite(uneven, "episodes", "imu/time", times)
    (damage,) = uneven.verify(repair=True)
    assert damage.episodes == [1] and "'imu/time' is a clock, and runs backwards" in damage.problem
    assert (len(uneven), uneven.verify()) == (3, [damage])
    if times[0]:
        assert "still runs backwards" in cli("verify", uneven.path, "--repair", code=1).stderr
    uneven.annotate("imu/time", {1: sorted(times)})
    assert uneven.verify() == []


def test_no_check_takes_a_long_episode_whole(store, monkeypatch):
    with store.writer(fields=FIELDS) as writer:
        for count in (1, 1, 1, 9000, 1, 1):
            writer.add({"points": [np.arange(2 * count).reshape(-1, 2), None]})
    for name in ("rows.LARGE_ROW_BYTES", "verify.LARGE_ROW_BYTES", "rows._SCANNED_ROW_BYTES"):
        monkeypatch.setattr(f"rollstore.storage.{name}", 10_000)
    monkeypatch.setattr("rollstore.query.scan._BATCH_BYTES", 10_000)
    read, take, scan = [], Rows.take, Rows._scan
    monkeypatch.setattr(Rows, "take", lambda *given: read.append(take(*given)) or read[-1])
    monkeypatch.setattr(Rows, "_scan", lambda *given, **named: read.append(scan(*given, **named)) or read[-1])
    query = "select sum(len(points)) from steps"
    assert (store.verify(), rs.open(store.path, check=True).sql(query)[0][0].as_py()) == ([], 9005)
    assert max(table.nbytes for table in read) < 10_000
    (file,) = Path(store.path).glob("episodes.lance/data/*")
    file.write_bytes(file.read_bytes().replace(np.array([5000, 5001]).tobytes(), bytes(16)))
    with pytest.raises(rs.StorageError, match="id 3 fails its checksum"):
        rs.open(store.path, check=True).sql(query + " where episode_id = 0")


def test_depth_and_compressed_point_clouds_are_verified_and_queried(store):
    depth = np.random.default_rng(0).integers(9000, size=(2, 8, 8), dtype=np.uint16)
    fields = {"depth": rs.Field(codec="lossless"), "cloud": rs.Field(codec="lossless", ragged=True)}
    with store.writer(fields=fields) as writer:
        writer.add({"depth": [depth[0], None, depth[1]], "cloud": [np.ones((5, 3)), np.ones((0, 3)), None]})
    (row,) = store.sql("select depth, cloud from episodes").to_pylist()
    runs = [[(clip["chunk"] is None, clip["frames"]) for clip in clips] for clips in row.values()]
    assert runs == [[(False, 1), (True, 1), (False, 1)], [(False, 2), (True, 1)]]
    assert (store.sql("from steps").column_names, store.verify()) == (["episode_id", "step"], [])
    (file,) = Path(store.path).glob("media.lance/data/*")
    chunk = lance.dataset(file.parents[1]).to_table()["data"][0].as_py()
    file.write_bytes(file.read_bytes().replace(chunk, chunk[:-1] + bytes([chunk[-1] ^ 1])))
    assert [(each.episodes, "refers to frames" in each.problem) for each in store.verify()][-1] == ([0], True)


def test_reads_refuse_columns_that_disagree(uneven):
    miswrite(uneven, "episodes", "/spans/points", [[0, 2], [2, -1], [2, 2]])
    for query in ("select points from steps", "select points from episodes"):
        with pytest.raises(rs.StorageError, match=r"'points' .* run `rollstore verify`"):
            uneven.sql(query)
    miswrite(uneven, "episodes", "imu/heat", [1, 2, 3])
    with pytest.raises(rs.StorageError, match="does not fit the imu axis of episode 1"):
        uneven.select()


def test_damaged_spans_fail_a_checked_read_until_they_are_accepted(uneven):
    lance.dataset(f"{uneven.path}/episodes.lance").delete("id = 0")
    (file,) = Path(uneven.path).glob("episodes.lance/data/*")
    old, new = np.array([0, 2, 2, -1, 2, 1]).tobytes(), np.array([0, 1, 1, -1, 1, 2]).tobytes()
    file.write_bytes(new.join(file.read_bytes().rsplit(old, 1)))
    checked = rs.open(uneven.path, check=True)
    for read in (lambda: checked.episode(2), lambda: checked.sql("select points from steps")):
        with pytest.raises(rs.StorageError, match="checksum"):
            read()
    assert [each.episodes for each in checked.verify()] == [[2]]
    with pytest.warns(UserWarning, match="now pass"):
        assert checked.verify(accept=True) == []
    assert [len(checked.episode(2)["points"][step]) for step in (0, 2)] == [1, 2]


def test_a_marker_that_would_let_older_releases_in_is_named_and_mended(uneven):
    file = Path(uneven.path, "rollstore.json")
    marker = json.loads(file.read_text())
    file.write_text(json.dumps(marker | {"format_version": 1}))
    (damage,) = uneven.verify(repair=True)
    assert damage.problem == "rollstore.json says format 1, and some columns need format 2"
    assert (json.loads(file.read_text()), uneven.verify(), len(uneven)) == (marker, [], 3)


def test_widening_and_compaction_keep_every_entry_in_its_place(uneven):
    def contents():
        table = uneven.sql('select force, points, "imu/accel", mark from episodes order by id')
        return table.to_pylist(), [each["camera"].tolist() for each in uneven.select()]

    uneven.annotate("points", {2: [None, [[5, 6]], []]})
    rows, frames = contents()
    with uneven.writer() as writer:
        writer.add(episode(np.float32, 0.5))
    rows.append(rows[0] | {"force": [0.5, None, 3], "points": [[[0.5] * 2] * 2, None, [[1, 1]]], "mark": None})
    assert contents() == (rows, [*frames, frames[0]])
    assert uneven.episode(0)["force"].dtype == uneven.episode(2)["points"][1].dtype == np.float32
    uneven.delete("id = 0")
    uneven.compact()
    assert (contents(), uneven.verify()) == ((rows[1:], frames), [])
