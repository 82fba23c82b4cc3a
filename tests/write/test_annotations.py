import numpy as np
import pytest

import rollstore as rs
from tests.support import fill


def column(store, query):
    return store.sql(query).column(0).to_pylist()


def test_an_annotation_reads_like_an_attribute(store):
    before = fill(store, [2, 3, 1])
    assert store.annotate("success", {0: True, 1: False}) == 2
    assert column(store, "select success from episodes") == [True, False, None]
    assert store.select("success").ids.tolist() == [0]
    batch = rs.Episodes(store.select()).batch([0, 1, 2])
    assert batch["success"].tolist() == [True, False, False]
    assert batch["success_mask"].tolist() == [True, True, False]
    assert "success" not in before[0]


def test_a_later_value_replaces_and_none_removes(store):
    fill(store, [1, 1, 1])
    store.annotate("label.v2 é", {0: "a", 1: "b"})
    store.annotate("label.v2 é", {0: None, 1: "it's c", 2: "d"})
    assert column(store, 'select "label/v2 é" from episodes') == [None, "it's c", "d"]
    assert [episode.get("label/v2 é") for episode in store.select()] == [None, "it's c", "d"]


def test_a_name_is_free_for_another_type_once_its_values_are_removed(store):
    fill(store, [2])
    store.annotate("score", {0: 1})
    store.annotate("score", {0: 0.5})
    assert store.episode(0)["score"] == 0.5
    with pytest.raises(rs.InputError, match="expected shape"):
        store.annotate("score", {0: [0.5, 1.5]})
    store.annotate("score", {0: None})
    store.annotate("score", {0: [0.5, 1.5]})
    assert store.episode(0)["score"].tolist() == [0.5, 1.5]


def test_per_step_values_show_in_steps_and_as_their_mean(store, read_path):
    fill(store, [2, 3, 1])
    store.annotate("value", {0: [1, 2], 1: [0.5, np.nan, 1.5]})
    store = read_path(store)
    assert column(store, "select value from episodes") == [1.5, 1.0, None]
    assert column(store, "select value from steps") == [1, 2, 0.5, None, 1.5, None]
    batch = rs.Transitions(store.select()).batch([1, 5])
    assert (batch["value"].tolist(), batch["value_mask"].tolist()) == ([2, 0], [True, False])


def test_an_annotation_overlays_what_was_recorded(store):
    fill(store, [2, 2], task="a")
    store.annotate("reward", {1: [5, 6]})
    store.annotate("total_reward", {1: 11})
    store.annotate("task", {0: "b"})
    store.annotate("observation", {0: [7, 8, 9]})
    assert column(store, "select reward from steps") == [1, 1, 5, 6]
    assert column(store, "select task || total_reward from episodes") == ["b2.0", "a11.0"]
    batch = rs.Transitions(store.select(), n_step=2, gamma=1).batch([0, 2])
    assert (batch["reward"].tolist(), batch["next_observation"].tolist()) == ([2, 11], [9, 12])
    assert store.table().to_arrow()["reward"].to_pylist() == [[1, 1], [1, 1]]


def test_a_vector_for_each_episode(store):
    fill(store, [2, 3])
    store.annotate("embedding", {0: np.ones(4, np.float32), 1: np.zeros(4, np.float32)}, axis="episode")
    assert rs.Episodes(store.select()).batch([1, 0])["embedding"].tolist() == [[0] * 4, [1] * 4]


def test_values_from_sql(store):
    fill(store, [2, 3])
    store.annotate("half", "select id, length * 0.5 from episodes")
    store.annotate("double", "select episode_id, step, action * 2 from steps order by step desc")
    store.annotate("some", "select episode_id, step, 1.5 from steps where step = 1")
    store.annotate("word", "select episode_id, step, 'w' || step from steps")
    assert store.annotate("none", "select id, 1 from episodes where false") == 0
    episode = store.episode(1)
    assert (episode["half"], episode["double"].tolist(), episode["word"]) == (1.5, [20, 22, 24], ["w0", "w1", "w2"])
    assert np.array_equal(episode["some"], [np.nan, 1.5, np.nan], equal_nan=True)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("x", {0: 1, 7: 1}, "no episode 7"),
        ("x", {"0": 1}, "ids must be integers"),
        ("x", {0: [1, 2], 1: [1]}, "expected 3 entries on the step axis, got 1 .* in episode 1"),
        ("x", {0: 1, 1: "a"}, "annotation 'x'"),
        ("x", [1, 2], "expected a dict"),
        ("x", "select 0, 1 union all select 0, 2", "more than once"),
        ("x", "select 0, 5, 1", "step numbers"),
        ("x", "select id from episodes", "expected the columns"),
        ("length", {0: 1}, "reserved"),
        ("metadata", {0: "{}"}, "cannot be annotated"),
        ("Reward", {0: 1}, "clashes"),
        ("action", {0: [0.5, 1]}, "cannot hold"),
        ("observation", {0: [1, 2]}, "expected 3 entries"),
        ("group_id", {0: 0.5}, "expected int64"),
        ("group_id", {0: [1, 2]}, "expected int64"),
        ("x", {(0, 1): 1, 1: 1}, "got a tuple"),
        ("x", {0: {1, 2}}, "got one set"),
    ],
)
def test_bad_annotations_change_nothing(store, name, values, message):
    with store.writer({"action": rs.Field(dtype="int64")}) as writer:
        for steps in (2, 3):
            writer.add({"observation": np.zeros(steps + 1), "action": [0] * steps, "reward": [1] * steps})
    with pytest.raises(rs.InputError, match=message):
        store.annotate(name, values)
    assert not any(field["annotation"] for field in store.info()["fields"])


@pytest.mark.parametrize("count", [1, 2, 3])
def test_numbers_for_some_steps_never_spread_over_vectors(store, count):
    with store.writer() as writer:
        writer.add({"action": np.zeros((4, 2))})
    with pytest.raises(rs.InputError, match="action"):
        store.annotate("action", f"select episode_id, step, 5.5::double from steps where step < {count}")
    assert not store.episode(0)["action"].any()


def test_a_live_buffer_gains_the_one_step_that_an_annotation_makes_terminal(store):
    with store.writer() as writer:
        writer.add({"observation": [0], "action": [1], "reward": [2]})
    with rs.ReplayBuffer(store, 10) as buffer:
        sizes = [len(buffer)]
        for terminated in (True, False, True):
            store.annotate("terminated", {0: terminated})
            buffer.refresh()
            sizes.append(len(buffer))
    assert sizes == [0, 1, 0, 1]
