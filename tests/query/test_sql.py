import numpy as np
import pytest

import rollstore as rs
from rollstore.storage.rows import Rows
from tests.support import fill, random_store


@pytest.mark.parametrize("seed", range(3))
def test_the_steps_view_equals_a_loop_over_the_episodes(store, read_path, seed):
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
