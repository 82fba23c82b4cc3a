"""The order of values never decides whether they are accepted."""

import json
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch

import rollstore as rs
from tests.format import reader
from tests.support import assert_holds, assert_same

# Two values, and the dtype that holds both.
PAIRS = {
    "int_float": (1, 0.5, "float64"),
    "bool_int": (True, 3, "int64"),
    "bool_float32": (np.True_, np.float32(0.1), "float32"),
    "int32_larger": (np.int32(-7), 2**40, "int64"),
    "uint8_int8": (np.uint8(200), np.int8(-3), "int16"),
    "int_uint64": (5, 2**64 - 1, "uint64"),
    "half_float32": (np.float16(0.5), np.float32(0.1), "float32"),
    "bfloat16_half": (ml_dtypes.bfloat16(2**20), np.float16(0.1), "float32"),
    "float32_overflow": (np.float32(0.1), 1e300, "float64"),
    "float32_int": (np.float32(0.1), 2**24 + 1, "float64"),
}
ORDERS = [(0, 1), (1, 0)]


def values(which):
    return {name: pair[which] for name, pair in PAIRS.items()}


def exact(value):
    return float(value) if isinstance(value, ml_dtypes.bfloat16) else np.asarray(value).item()


def add(writer, which):
    given = values(which)
    fields = {name: [value] for name, value in given.items()}
    fields |= {f"vector/{name}": [[value, value]] for name, value in given.items()}
    return writer.add(fields, one=given)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("between", ["nothing", "flush", "another writer"])
def test_episodes_in_either_order(store, order, between):
    with store.writer(flush_seconds=3600) as writer, rs.open(store.path).writer() as other:
        ids = [add(writer, order[0])]
        if between == "flush":
            writer.flush()
        ids.append(add(other if between == "another writer" else writer, order[1]))
    plainly_read, _ = reader.read(store.path)
    for id, which in zip(ids, order, strict=True):
        episode = store.episode(id)
        for name, value in values(which).items():
            assert episode[name].tolist() == [exact(value)], name
            assert episode[f"vector/{name}"].tolist() == [[exact(value)] * 2], name
            assert episode[f"one/{name}"] == plainly_read[id][f"one/{name}"] == exact(value), name
    assert store.verify() == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("order", ORDERS)
def test_steps_in_either_order(store, order):
    with store.writer() as writer:
        episode = writer.begin()
        for which in order:
            episode.step(values(which))
        episode.end()
    for name, pair in PAIRS.items():
        assert store.episode(0)[name].tolist() == [exact(pair[which]) for which in order], name
        assert order != (0, 1) or store.episode(0)[name].dtype == pair[2], name


def test_open_episodes_that_began_in_different_types(store):
    with store.writer() as writer:
        episodes = [writer.begin() for _ in range(3)]
        for episode, reward in zip(episodes, ([1, 2], [0.5, 1], [True, False]), strict=True):
            episode.step({"reward": np.array(reward)})
        episodes[0].end()
        episodes[2].step({"reward": [0.25, 3]})
    assert [each["reward"].tolist() for each in store.select()] == [[[1, 2]], [[0.5, 1]], [[1, 0], [0.25, 3]]]
    assert [each["total_reward"] for each in store.select()] == [3, 1.5, 4.25]


def test_float64_is_rounded_into_a_float32_column_with_one_warning(store):
    with pytest.warns(UserWarning, match=r"'action' is stored as float32") as caught, store.writer() as writer:
        writer.add({"action": np.float32([0.5])})
        writer.add({"action": np.float64([0.1, 0.2])})
        writer.begin().step({"action": 0.3})
    assert len(caught) == 1
    assert_same([each["action"] for each in store.select()], [np.float32(each) for each in ([0.5], [0.1, 0.2], [0.3])])


def test_a_python_float_is_not_rounded_in_silence(store):
    with store.writer() as writer:
        writer.add({"action": np.float32([0.5])})
        with pytest.warns(UserWarning, match="rounded"):
            writer.begin().step({"action": 0.1})


def test_float64_is_kept_while_no_column_says_float32(store):
    with warnings.catch_warnings(action="error"), store.writer() as writer:
        episode = writer.begin()
        episode.step({"action": np.float32(0.5)})
        episode.step({"action": np.float64(0.1)})
    assert_same(store.episode(0)["action"], np.float64([0.5, 0.1]))


def test_a_declared_dtype_binds_later_writers_too(store):
    with store.writer({"action": rs.Field(dtype="int8"), "speed": rs.Field(dtype="float32")}) as writer:
        writer.add({"action": [1], "speed": [0.1]})
    with rs.open(store.path).writer() as writer:
        for fields in ({"action": [0.5]}, {"action": [300]}, {"speed": np.float64([0.1])}):
            with pytest.raises(rs.InputError, match="cannot hold"):
                writer.add(fields)
    assert len(store) == 1


@pytest.mark.parametrize(("first", "second"), [(2**53 + 1, 0.5), (0.5, 2**53 + 1)])
def test_values_that_no_dtype_holds_are_refused_and_nothing_is_rounded(store, first, second):
    with store.writer(flush_seconds=3600) as writer:
        writer.add({"action": [1]}, score=first)
        with pytest.raises(rs.InputError, match="no other dtype holds"):
            writer.add({"action": [1]}, score=second)
        writer.add({"action": [1]}, score=2)
    assert [each["score"] for each in store.select()] == [first, 2]


@pytest.mark.parametrize("groups", [(7, "a", 8), ("a", 7, 8)])
def test_groups_by_number_and_by_text(store, groups):
    with pytest.warns(UserWarning, match="so all are text") as caught, store.writer() as writer:
        for group in groups:
            writer.add({"action": [1]}, group_id=group)
    assert len(caught) == 1
    assert store.sql("select group_id from episodes")["group_id"].to_pylist() == list(map(str, groups))
    assert store.verify() == []


def test_an_empty_list_means_the_same_before_and_after_its_column_exists(store):
    with store.writer() as writer:
        for _ in range(2):
            writer.add({"observation": [[1.0]], "action": []})
            writer.add({"reward": [1], "logprobs": []}, tags=[])
            writer.add({"action": [[1, 2]], "logprobs": [-0.5]}, tags=[1, 2])
    assert store.select().lengths.tolist() == [0, 1, 1] * 2
    assert ["logprobs" in each or "tags" in each for each in store.select()] == [False, False, True] * 2


def test_a_list_may_begin_with_a_number_and_go_on_with_tensors(store):
    with store.writer() as writer:
        writer.add({"value": [0, torch.tensor(0.5, requires_grad=True)], "big": [np.int64(1), np.uint64(2**64 - 1)]})
    assert_holds(store.episode(0), {"value": np.float64([0, 0.5]), "big": np.uint64([1, 2**64 - 1])})


@pytest.mark.parametrize("order", ORDERS)
def test_annotations_in_either_order(store, order):
    with store.writer() as writer:
        for _ in range(3):
            writer.add({"action": [1]}, level=True)
    for which in order:
        value = (1, 0.5)[which]
        store.annotate("score", {which: value})
        store.annotate("values", {which: [value]})
        store.annotate("level", f"select {which}, {value}")
        store.annotate("action", {which: [value * 3]})
    store.annotate("mixed", {which: np.array([(1, 0.5)[which]]) for which in order})
    rows = store.sql('select score, "values", level, mixed from episodes').to_pydict()
    assert rows == {"score": [1, 0.5, None], "values": [1, 0.5, None], "level": [1, 0.5, 1], "mixed": [1, 0.5, None]}
    assert [each["action"].tolist() for each in store.select()] == [[3], [1.5], [1]]
    assert store.verify() == []


@pytest.mark.parametrize("order", ORDERS)
def test_an_import_in_either_order(store, tmp_path, order):
    lines = [{"input": "q", "output": str(which), "score": 1.0, "format": (1, 0.5)[which]} for which in order]
    (tmp_path / "1.jsonl").write_text("\n".join(map(json.dumps, lines)))
    rs.ingest(store, tmp_path / "1.jsonl")
    assert [each["format"] for each in store.select()] == [line["format"] for line in lines]


def drawn(buffer, name):
    return sorted(set(buffer.sample(200)[name].tolist()))


def test_a_replay_buffer_widens_in_mid_episode(store):
    with rs.ReplayBuffer(store, 100) as buffer:
        buffer.add(0, 1, 0, 1, True)
        buffer.flush()
        buffer.add(10, 2, 0, 11, True)
        buffer.add(20, 3, 0, 21, False)
        assert drawn(buffer, "action") == [1, 2, 3]
        buffer.add(21, 0.5, 0, 21.5, False)
        assert (drawn(buffer, "action"), drawn(buffer, "next_observation")) == ([0.5, 1, 2, 3], [1, 11, 21, 21.5])
        buffer.add(21.5, 4, 0, 22, True)
        assert (len(buffer), drawn(buffer, "action")) == (5, [0.5, 1, 2, 3, 4])
    assert [each["action"].tolist() for each in store.select()] == [[1], [2], [3, 0.5, 4]]


def test_a_replay_buffer_follows_a_column_that_another_writer_widens(store):
    with rs.ReplayBuffer(store, 100) as buffer:
        buffer.add(0, np.int8(1), 0, 1, True)
        buffer.flush()
        buffer.add(10, np.int8(2), 0, 11, False)
        assert drawn(buffer, "action") == [1, 2]
        with rs.open(store.path).writer() as writer:
            writer.add({"observation": [5, 6], "action": [0.5], "reward": [0]})
        assert buffer.refresh() == 1
        assert drawn(buffer, "action") == [0.5, 1, 2]
        buffer.add(11, np.int8(3), 0, 12, True)
        buffer.add(20, np.int8(4), 0, 21, False)
        assert drawn(buffer, "action") == [0.5, 1, 2, 3, 4]
    assert sorted(each["action"].tolist() for each in store.select()) == [[0.5], [1], [2, 3], [4]]


def test_demonstrations_from_before_a_widening_are_drawn_with_the_rest(store):
    with rs.ReplayBuffer(store, 100) as buffer:
        buffer.add(0, 1, np.array([1, 2]), 1, True)
        buffer.flush()
        demos = store.select()
        buffer.add(0, 0.1, np.array([0.5, 2]), 1, False)
        batch = buffer.sample(100, demos=demos)
    assert set(batch["action"].tolist()) == {1, 0.1}
    assert set(batch["reward"][:, 0].tolist()) == {1, 0.5}
