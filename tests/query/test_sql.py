import numpy as np
import pytest

import rollstore as rs
from rollstore.query import entries, scan
from rollstore.read.frames import FrameColumn
from rollstore.storage.rows import Rows
from rollstore.viewer.table import page_of
from tests.support import cli, fill, picture, ramp_frames, random_store


@pytest.mark.parametrize("seed", range(3))
def test_the_steps_view_equals_a_loop_over_the_episodes(store, read_path, seed, monkeypatch):
    if seed == 2:  # The longer episodes are then read in parts.
        monkeypatch.setattr(scan, "_BATCH_BYTES", 1000)
    given = random_store(store, seed)
    names = ["observation/state", "action", "reward", "extra", "late", "note"]

    def cell(episode, name, step):
        value = episode[name][step] if name in episode else None
        return value.ravel().tolist() if isinstance(value, np.ndarray) else getattr(value, "tolist", lambda: value)()

    expected = [
        {"episode_id": episode["id"], "step": step} | {name: cell(episode, name, step) for name in names}
        for episode in given
        for step in range(episode["length"])
    ]
    store = read_path(store)
    assert store.sql("from steps order by all").to_pylist() == expected
    for where, keep in {
        "episode_id = 3": lambda row: row["episode_id"] == 3,
        "reward > 50 and step < 2": lambda row: row["reward"] > 50 and row["step"] < 2,
        "extra is null": lambda row: row["extra"] is None,
    }.items():
        notes = store.sql(f"select note from steps where {where} order by episode_id, step")["note"].to_pylist()
        assert notes == [row["note"] for row in expected if keep(row)]


def test_start_and_stop_count_in_id_order_over_all_episodes(store):
    with store.writer() as writer:
        slow = writer.begin()
        slow.step({"action": 0})
        writer.add({"action": [0, 0, 0]})
        writer.flush()
    assert store.sql("select id, start, stop from episodes").to_pydict() == {
        "id": [0, 1],
        "start": [0, 1],
        "stop": [1, 4],
    }
    assert store.sql("select start from episodes where id = 1")["start"].to_pylist() == [1]


def test_a_query_reads_only_the_columns_and_episodes_it_names(store, monkeypatch):
    random_store(store, 0)
    reads, take = {}, Rows.take
    monkeypatch.setattr(
        Rows, "take", lambda rows, at, names: reads.update(dict.fromkeys(names, len(at))) or take(rows, at, names)
    )
    store.sql("select id, start, total_reward from episodes where task = 'task 1' order by level")
    assert set(reads) == {"length", "total_reward", "task", "level"}
    store.sql("select action from episodes where id = 2")
    store.sql("select avg(reward) from steps where episode_id < 3")
    assert (reads["action"], reads["reward"], len(reads)) == (1, 3, 6)


def test_users_text_stays_text(store):
    name, text = 'odd "name"; --', "'); drop table episodes; --"
    fill(store, [1], **{name: text})
    assert store.select('"odd ""name""; --" = ?', [text])[0][name] == text


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("selec 1", "syntax error"),
        ("select lenght from episodes", "length"),
        ("delete from episodes", "only reads"),
        ("select 1; select 2", "one SELECT"),
        ("copy episodes to '{folder}/out.csv'", "only reads"),
        ("from read_text('{folder}/store/rollstore.json')", "disabled"),
    ],
)
def test_bad_sql_is_a_query_error(store, tmp_path, query, message):
    fill(store, [1])
    with pytest.raises(rs.QueryError, match=message):
        store.sql(query.format(folder=tmp_path))


def test_select_takes_any_condition(store):
    fill(store, [1, 5, 3])
    assert store.select("length > 2 -- long ones").ids.tolist() == [1, 2]
    assert store.select("id in (select episode_id from steps where action = 22)").ids.tolist() == [2]
    assert len(store.select("group_id = 1")) == 0


def test_pivot_and_explain_run(store):
    fill(store, [1, 2], task="a")
    fill(store, [4], task="b")
    pivot = "pivot (select task, length from episodes) on task using sum(length)"
    for query in (pivot, f"/* é */ {pivot}; -- wide", f"with wide as ({pivot}) from wide"):
        assert store.sql(query).to_pylist() == [{"a": 3, "b": 4}]
    for start in ("explain", "EXPLAIN ANALYZE", "explain (format json)"):
        assert "length" in store.sql(f"{start} select length from episodes where id = ?;", [1])[1][0].as_py()
    assert len(store.sql(f"explain {pivot}")) == 1


@pytest.mark.parametrize(
    "query",
    [
        "explain analyze copy episodes to '{folder}/out.csv'",
        "explain (analyze) copy (select 1) to '{folder}/out.csv'",
        "explain analyze set enable_external_access = true",
        "create table wide as pivot episodes on length",
        "copy (pivot episodes on length) to '{folder}/out.csv'",
        "with written as (copy (select 1) to '{folder}/out.csv') select 1",
        "pivot episodes on length; attach '{folder}/out.csv'",
        "pivot (from read_text('{folder}/store/rollstore.json')) on size",
        "explain analyze from read_text('{folder}/store/rollstore.json')",
        "-- nothing",
    ],
)
def test_neither_pivot_nor_explain_changes_anything_or_reads_a_file(store, tmp_path, query):
    fill(store, [1])
    with pytest.raises(rs.QueryError, match=r"only reads|disabled"):
        store.sql(query.format(folder=tmp_path))
    assert not (tmp_path / "out.csv").exists()


def test_pictures_come_as_files_and_frames_as_nothing_like_pixels(store, monkeypatch):
    files = [picture(), picture(format="JPEG")]
    with store.writer(fields={"images": rs.Field(axis="image")}) as writer:
        writer.add({"images": files, "observation": ramp_frames(2)})
        writer.add({"action": [1]})
    assert store.sql("select images from episodes")["images"].to_pylist() == [files, None]
    assert store.select("len(IMAGES) = 2").ids.tolist() == [0]
    monkeypatch.delattr(FrameColumn, "chunks")
    row = store.sql("select * from episodes").to_pylist()[0]
    assert [[clip["frames"] for clip in row[name]] for name in ("images", "observation")] == [[1, 1], [2]]


@pytest.mark.filterwarnings("error:.*is NaN in")
def test_nan_is_flagged_where_it_counts_as_the_largest_number(store):
    with store.writer() as writer:
        for reward in (1, np.nan, -1):
            writer.add({"reward": [reward]})
    with pytest.warns(UserWarning, match=r"total_reward is NaN in episode 1\..*not isnan\(total_reward\)"):
        assert store.select("total_reward > 0").ids.tolist() == [0, 1]
    for query in (
        "select id from episodes order by total_reward desc limit 1",
        "select total_reward as r from episodes order by r",
        "select id, total_reward from episodes order by 2",
        "select max(reward) from steps",
        "pivot episodes on length using max(total_reward) group by id order by 2 desc",
        'pivot episodes on length in (1) using sum("Total_Reward"/* all */) group by id order by 2 desc',
        'with p as (pivot episodes on length using sum(total_reward) group by id) from p where p."1">0',
    ):
        with pytest.warns(UserWarning, match="reward is NaN in episode 1"):
            store.sql(query)
    assert store.select("total_reward > 0 and not isnan(total_reward)").ids.tolist() == [0]
    assert len(store.sql("select id, total_reward from episodes where length > 0 order by id")) == 3
    assert len(store.sql("pivot episodes on length using sum(total_reward) group by id")) == 3
    numbers = "(from episodes e where not isnan(e.total_reward))"
    best = store.sql(f"pivot {numbers} on length using max(total_reward) group by id order by 2 desc")
    assert best["id"].to_pylist() == [0, 2]
    (note,) = page_of(store._database.version(), "total_reward > 0", "total_reward", True, 0)["notes"]
    assert "NaN in episode 1" in note
    assert "warning: total_reward is NaN" in cli("query", store.path, "--order-by", "total_reward desc").stderr


def test_a_long_episode_is_read_in_parts_and_a_limit_stops_the_reading(store, monkeypatch):
    monkeypatch.setattr(scan, "_BATCH_BYTES", 1 << 16)
    fill(store, [200_000])
    sizes, rows = [], entries.EntriesView._rows
    monkeypatch.setattr(entries.EntriesView, "_rows", lambda *given: sizes.append(given[2].sum()) or rows(*given))
    assert store.sql("select * from steps limit 3")["action"].to_pylist() == [0, 1, 2]
    assert sum(sizes) < 20_000
    assert store.sql("select count(*) from steps where action = step")[0][0].as_py() == 200_000
    assert max(sizes) < 2048
    with store.writer() as writer:
        writer.add({"note": ["long" * 10_000] * 20})
    sizes.clear()
    assert store.sql("select sum(len(note)) from steps where episode_id = 1")[0][0].as_py() == 800_000
    assert sizes == [1] * 20


@pytest.mark.parametrize(("function", "expected"), [("avg", 1.5), ("sum", 3.0)])
def test_a_sum_of_lists_says_what_to_ask_instead(store, function, expected):
    with store.writer() as writer:
        writer.add({"reward": [1.0, 2.0]})
    with pytest.raises(rs.QueryError, match=f"select from steps.*list_{function}"):
        store.sql(f"select {function}(reward) from episodes")
    assert store.sql(f"select list_{function}(reward) from episodes")[0].to_pylist() == [expected]
