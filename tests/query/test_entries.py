"""SQL over ragged and missing entries, other axes, and episodes that were interrupted."""

import json

import numpy as np
import pytest

import rollstore as rs
from rollstore.query import entries, scan
from rollstore.storage.rows import Rows
from rollstore.viewer.table import page_of
from tests.support import cli, fill, picture

FIELDS = {
    "observation/points": rs.Field(ragged=True),
    "words": rs.Field(ragged=True),
    "imu": rs.Field(axis="imu"),
    "imu/time": rs.Field(axis="imu", clock=True),
    "imu/hits": rs.Field(axis="imu", ragged=True),
}
AXES = {
    "step": ["action", "grip", "note", "words"],
    "observation": ["observation/points"],
    "imu": ["imu/time", "imu/accel", "imu/hits"],
}


def uneven_store(store, seed):
    """Returns each episode's fields as SQL should give them. The first has no gaps, and some lack fields."""
    rng, given = np.random.default_rng(seed), []
    for commit in range(2):
        with store.writer(fields=FIELDS) as writer:
            for length in (3, 1, 40, 6):
                samples = int(rng.integers(1, 3 * length + 1))
                episode = {
                    "action": rng.integers(9, size=length).tolist(),
                    "grip": (rng.random(length) < 0.5).tolist(),
                    "note": [f"note {rng.integers(9)}" for _ in range(length)],
                    "words": [["a", "é", ""][: rng.integers(bool(step) ^ 1, 4)] for step in range(length)],
                    "observation/points": [rng.random((1 + step % 3, 2)).tolist() for step in range(length + commit)],
                    "imu/accel": rng.random((samples, 3)).tolist(),
                    "imu/hits": [list(range((at + 1) % 4)) for at in range(samples)],
                }
                if given:
                    episode = {name: [None if rng.random() < 0.3 else x for x in xs] for name, xs in episode.items()}
                episode["imu/time"] = np.sort(rng.random(samples)).tolist()
                if length == 6:
                    episode = {name: xs for name, xs in episode.items() if name[:3] != ("imu", "wor")[commit]}
                writer.add(episode)
                given.append(episode)
    return given


def expected_rows(given, names, counter, counts):
    return [
        {"episode_id": id, counter: at} | {name: episode[name][at] if name in episode else None for name in names}
        for id, (episode, count) in enumerate(zip(given, counts, strict=True))
        for at in range(count)
    ]


@pytest.mark.parametrize("batch_bytes", [1 << 24, 900])
def test_every_view_equals_a_loop_over_what_was_given(store, read_path, batch_bytes, monkeypatch):
    monkeypatch.setattr(scan, "_BATCH_BYTES", batch_bytes)
    given = uneven_store(store, batch_bytes)
    store = read_path(store)
    rows = store.sql("from episodes order by id").to_pylist()
    assert not [name for name in rows[0] if "spans" in name]
    for names in AXES.values():
        assert [[row[name] for name in names] for row in rows] == [list(map(each.get, names)) for each in given]
    steps = expected_rows(given, AXES["step"] + AXES["observation"], "step", [len(each["action"]) for each in given])
    assert store.sql("from steps order by 1, 2").to_pylist() == steps
    for axis, names in AXES.items():
        expected = expected_rows(given, names, "entry", [len(each.get(names[0], ())) for each in given])
        assert store.sql("from entries(?) order by 1, 2", [axis]).to_pylist() == expected
        assert store.sql(f"select count(*) from entries('{axis}')")[0][0].as_py() == len(expected)
    gaps = store.sql("select episode_id, step from steps where note is null order by all").to_pylist()
    assert gaps == [{"episode_id": row["episode_id"], "step": row["step"]} for row in steps if row["note"] is None]


def test_missing_frames_leave_the_others_at_their_steps(store):
    frame, photos = np.ones((8, 8, 3), np.uint8), [picture((60 * at, 0, 0)) for at in range(2)]
    with store.writer(fields={"camera": rs.Field(codec="lossless")}) as writer:
        writer.add({"camera": [frame] * 2, "photo": photos})
        writer.add(
            {"camera": [None, frame, frame, None, None, frame], "photo": [None, photos[1], *[None] * 3, photos[0]]}
        )
        writer.add({"camera": [None], "photo": [None]})
        writer.add({"action": [0]})
    rows = store.sql("select camera, photo from episodes order by id").to_pydict()
    assert rows["photo"] == [photos, [None, photos[1], None, None, None, photos[0]], [None], None]
    runs = [[(clip["first_frame"], clip["frames"]) for clip in clips] for clips in rows["camera"][:3]]
    assert runs == [[(0, 2)], [(None, 1), (0, 2), (None, 2), (2, 1)], [(None, 1)]] and rows["camera"][3] is None
    assert [clip["chunk"] is None for clip in rows["camera"][1]] == [True, False, True, False]


def test_large_point_clouds_are_read_a_few_at_a_time(store, monkeypatch):
    monkeypatch.setattr(scan, "_BATCH_BYTES", 1 << 16)
    clouds = [np.ones((4000 if 500 <= step < 700 else 0, 3), np.float32) for step in range(1000)]
    with store.writer(fields={"points": rs.Field(ragged=True), "scans": rs.Field(axis="scan", ragged=True)}) as writer:
        writer.add({"points": clouds, "scans": clouds})
    sizes, rows = [], entries.EntriesView._rows
    monkeypatch.setattr(entries.EntriesView, "_rows", lambda *given: sizes.append(rows(*given)) or sizes[-1])
    for query in ("select sum(len(points)) from steps", "select sum(len(scans)) from entries('scan')"):
        assert store.sql(query)[0][0].as_py() == 800_000
    assert max(table.nbytes for table in sizes) < 200_000


def test_an_axis_is_read_only_where_a_query_needs_it(store, monkeypatch):
    uneven_store(store, 0)
    taken, take = [], Rows.take
    monkeypatch.setattr(Rows, "take", lambda rows, at, names: taken.append((len(at), names)) or take(rows, at, names))
    for where in ("episode_id = 2", "episode_id between 2 and 2", "episode_id = 2 and entry < 1000"):
        taken.clear()
        assert len(store.sql(f"""select "imu/time" from entries('imu') where {where}"""))
        assert [each for each in taken if each[1] != ["length"]] == [(1, ["imu/time"])]


def test_axes_join_and_choose_episodes(store):
    fields = {"imu": rs.Field(axis="imu"), "gps": rs.Field(axis="gps")}
    with store.writer(fields=fields) as writer:
        for shift in (0, 10):
            imu = {"time": [0.0, 0.4, 0.8, 1.2], "accel": np.arange(4) + shift}
            writer.add({"timestamp": [0.5, 1.0], "imu": imu, "gps": {"time": [0.9]}})
    latest = """select "imu/accel" as accel from {} s asof join entries('imu') i
        on s.episode_id = i.episode_id and s.{} >= i."imu/time" order by all"""
    assert store.sql(latest.format("steps", "timestamp"))["accel"].to_pylist() == [1, 2, 11, 12]
    assert store.sql(latest.format("ENTRIES ('gps')", '"gps/time"'))["accel"].to_pylist() == [2, 12]
    own = "with entries as (from entries('imu') where entry = 3) select entries.entry from entries"
    assert store.sql(own)["entry"].to_pylist() == [3, 3]
    assert store.sql("with entries as (select 7) from entries")[0].to_pylist() == [7]
    where = """id in (select episode_id from entries('imu') where "imu/accel" > 5)"""
    assert store.select(where).ids.tolist() == [1]
    assert page_of(store._database.version(), where, "id", False, 0)["matching"] == 1
    assert [row["id"] for row in json.loads(cli("query", store.path, "--where", where, "--format", "json").stdout)] == [
        1
    ]
    store.annotate("peak", """select episode_id, max("imu/accel") from entries('imu') group by 1""")
    assert (store.delete(where), store.sql("select peak from episodes")[0].to_pylist()) == (1, [3])


def test_an_axis_may_have_any_name(store):
    axes = ["imu", "IMU", "it's", 'a"b.c', "力 覚", "x'); drop view steps; --", "a\0b", "\\", "3"]
    with store.writer(fields={f"f{at}": rs.Field(axis=axis) for at, axis in enumerate(axes)}) as writer:
        writer.add({f"f{at}": [at] for at in range(len(axes))})
    for at, axis in enumerate(axes):
        assert store.sql("from entries(?)", [axis]).to_pylist() == [{"episode_id": 0, "entry": 0, f"f{at}": at}]
    assert store.sql("from entries('it''s')").column_names[-1] == "f2"
    for wrong in ("'Imu'", "'episode'", "null"):
        with pytest.raises(rs.QueryError, match=r"(?i)^there is no axis '?(imu|episode|null)'?; there are: .*'imu'"):
            store.sql(f"from entries({wrong})")


def test_a_field_named_entry_keeps_its_values(store):
    with store.writer() as writer:
        writer.add({"Entry": [5], "_entry": [6]})
    assert store.sql("from entries('step')").to_pylist() == [{"episode_id": 0, "entry": 0, "__Entry": 5, "_entry": 6}]
    assert store.sql("select entry from steps")[0].to_pylist() == [5]


def test_search_reads_the_texts_that_exist(store):
    with store.writer(fields={"words": rs.Field(ragged=True)}) as writer:
        writer.add({"note": [None, "apple"], "words": [["pear", "plum"], None]})
        writer.add({"note": ["cherry", "fig"], "words": [[], ["apple"]]})
    found = {words: sorted(store.search(words)["id"].to_pylist()) for words in ("apple", "plum", "fig", "none")}
    assert found == {"apple": [0, 1], "plum": [0], "fig": [1], "none": []}


def test_interrupted_is_never_null_and_tables_show_it_only_when_true(store):
    def shown():
        return "interrupted" in page_of(store._database.version(), "", "id", False, 0)["columns"]

    fill(store, [1])
    assert store.sql("from episodes").to_pylist()[0]["interrupted"] is False
    assert (len(store.select("not interrupted")), shown()) == (1, False)
    assert "interrupted" not in cli("query", store.path).stdout
    with store.writer(fields={"interrupted": rs.Field(axis="episode", dtype="bool")}) as writer:
        writer.add({"action": [0]}, interrupted=True)
    assert store.sql("select interrupted from episodes order by id")[0].to_pylist() == [False, True]
    assert (store.select("not interrupted").ids.tolist(), shown()) == ([0], True)
    store.annotate("interrupted", {1: False})
    assert len(store.select("interrupted = false")) == 2


@pytest.mark.parametrize(("name", "value"), [("interrupted", True), ("Interrupted", "by hand"), ("interrupted", 2)])
@pytest.mark.parametrize("is_annotation", [False, True])
def test_a_users_own_interrupted_keeps_its_meaning(store, name, value, is_annotation):
    with store.writer() as writer:
        writer.add({"action": [0]})
        writer.add({"action": [0]}, **{} if is_annotation else {name: value})
    if is_annotation:
        store.annotate(name, {1: value})
    table = store.sql("from episodes order by id")
    assert [each for each in table.column_names if "interrupted" in each.lower()] == [name]
    assert table[name].to_pylist() == [None, value]


def test_entries_are_queried_annotated_and_verified_in_a_bucket(bucket, monkeypatch):
    given, names = uneven_store(bucket, 1), AXES["imu"]
    expected = expected_rows(given, names, "entry", [len(each.get("imu/time", ())) for each in given])
    assert bucket.sql("from entries('imu') order by 1, 2").to_pylist() == expected
    bucket.annotate("imu/hits", {0: [None] * len(given[0]["imu/time"])})
    expected = [row | {"imu/hits": None} if row["episode_id"] == 0 else row for row in expected]
    monkeypatch.setattr(scan, "_BATCH_BYTES", 900)
    assert (bucket.sql("from entries('imu') order by 1, 2").to_pylist(), bucket.verify()) == (expected, [])


def test_a_lossless_point_cloud_is_refused_with_a_way_to_read_it(store):
    clouds = [np.ones((2, 3), np.float32), np.ones((1, 3), np.float32)]
    with store.writer({"points": rs.Field(ragged=True, codec="lossless")}) as writer:
        writer.add({"points": clouds})
    for query in (
        "select len(points) from steps",
        "select s.Points from steps s",
        "select points from entries('step')",
    ):
        with pytest.raises(rs.QueryError, match=r"'points' is stored as lossless.*store\.episode"):
            store.sql(query)
    with pytest.raises(rs.InputError, match=r"points.*stored as lossless.*store\.episode"):
        store.annotate("points", {0: clouds})
