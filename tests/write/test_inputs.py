"""Unusual names and values work, or get an `InputError`."""

import copy
import pickle

import lancedb
import numpy as np
import pandas as pd
import pytest

import rollstore as rs
from tests.format import reader
from tests.support import assert_holds, fill

NAMES = [
    "it's",
    'a "b"',
    "a b",
    "50%",
    "%s",
    "_x",
    "1st",
    "😀",
    "a\\b",
    "a,b",
    "a[0]",
    "a*",
    "a?",
    "$a",
    "a;--",
    "select",
]
LONG = ["字" * 100, "字" * 99 + "母", "x" * 200, "%" * 200]


def quoted(name):
    return '"' + name.replace('"', '""') + '"'


def test_a_name_that_can_be_written_can_be_read(store):
    kinds = {kind: [f"{name[:199]}{kind}" for name in NAMES + LONG] for kind in "fan"}
    kinds["f"][: len(NAMES)] = NAMES
    with store.writer() as writer:
        for value in (1, 2):
            writer.add({name: [value] for name in kinds["f"]}, **dict.fromkeys(kinds["a"], value))
            writer.flush()
    for name in kinds["n"]:
        store.annotate(name, {0: 1, 1: 2})
    for name in (kinds["f"][1], kinds["f"][-4], kinds["a"][1]):
        store.annotate(name, {0: 1.5})
        store.annotate(name, {0: None})
    store.tag("all")
    store.compact()
    names = [name for each in kinds.values() for name in each]
    for view, listed in (("steps", kinds["f"]), ("episodes", kinds["a"] + kinds["n"])):
        rows = store.sql(f"select {', '.join(map(quoted, listed))} from {view}").to_pydict()
        assert rows == {name: [1, 2] for name in listed}
    chosen = store.select(" and ".join(f"{quoted(name)} = 2" for name in kinds["a"] + kinds["n"]))
    batch = rs.Episodes(chosen, fields=names).batch([0])
    for episode in (chosen[0], reader.read(store.path, "all")[0][1], batch):
        assert [np.asarray(episode[name]).item() for name in names] == [2] * len(names)
    assert store.verify() == []


def test_an_annotations_table_has_its_full_name_wherever_that_fits(store):
    fill(store, [1])
    for name in ("é" * 39 + "abcd", "é" * 39 + "abcde"):
        store.annotate(name, {0: 1})
    shortened, full = sorted(set(lancedb.connect(store.path).list_tables().tables) - {"episodes", "media"}, key=len)
    assert full == "annotation_" + "-c3-a9" * 39 + "abcd"
    assert shortened == reader.table_name("é" * 39 + "abcde")


def test_pandas_values_are_fields(store):
    index = [5, 3]
    frame = pd.DataFrame({"x": [1, 2], "y": [0.5, 1.5]}, index)
    fields = {"action": frame, "reward": pd.Series([1.0, 2.0], index), "note": pd.Series(["a", "b"], index)}
    with store.writer() as writer:
        writer.add(fields, goal=frame.iloc[0])
        writer.add({"action": frame[["y", "x"]]})
        with pytest.raises(rs.InputError, match="no dtype holds"):
            writer.add({"action": frame.assign(x=2**53 + 1)})
    store.annotate("value", {0: pd.Series([3, 4], index)})
    action = np.array([[1, 0.5], [2, 1.5]])
    given = {"action": action, "reward": np.array([1.0, 2]), "note": ["a", "b"], "goal": action[0]}
    assert_holds(store.episode(0), given | {"value": np.array([3, 4])})
    assert_holds(store.episode(1), {"action": action})
    assert {field["name"]: field.get("names") for field in store.info()["fields"]}["action"] == ["x", "y"]


def test_a_masked_step_is_refused_unless_nothing_is_masked(store):
    with store.writer() as writer:
        episode = writer.begin()
        episode.step({"action": np.ma.array([1.0, 2.0])})
        with pytest.raises(rs.InputError, match=r"masked entries.*at step 1"):
            episode.step({"action": np.ma.array([3.0, 4.0], mask=[0, 1])})
    assert store.episode(0)["action"].tolist() == [[1, 2]]


@pytest.mark.parametrize("copier", [pickle.dumps, copy.deepcopy])
def test_what_holds_unwritten_steps_cannot_be_pickled(store, copier):
    with store.writer() as writer, rs.ReplayBuffer(store, 10) as buffer:
        for holder in (writer, writer.begin(), buffer):
            with pytest.raises(rs.InputError, match="cannot be pickled"):
                copier(holder)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda store, _: store.writer(flush_seconds="5"), "flush_seconds must be"),
        (lambda store, _: store.writer(facts=["fps"]), "facts must be a dict"),
        (lambda *_: rs.Field(names="xyz"), "a name for each dimension"),
        (lambda *_: rs.Field(dtype="float,,"), "not a dtype"),
        (lambda _, buffer: buffer.add(0, 0, {"speed": 1.0}, 1, False), "'reward'.*got a dict"),
        (lambda _, buffer: buffer.add(0, 0, None, 1, False), "'reward'.*got None"),
        (lambda _, buffer: buffer.add(0, 0, "1", 1, False), "'reward'.*got text"),
        (lambda _, buffer: buffer.add(0, 0, 2**53 + 1, 1, False), "'reward'.*cannot hold"),
        (lambda _, buffer: buffer.add(0, 0, 0, 1, False, [False, True]), "terminated is one value"),
        (lambda _, buffer: buffer.add([0, 0], [0, 0], [0, 0], [1, 1], [0, 0], [0, 0, 0]), "for each environment"),
        (lambda _, buffer: buffer.add([0, 0], [0, 0], {"a": [0, 0]}, [1, 1], [0, 0]), "each of 2 environments"),
    ],
)
def test_wrong_input_is_explained(store, mistake, message):
    with rs.ReplayBuffer(store, 10) as buffer, pytest.raises(rs.InputError, match=message):
        mistake(store, buffer)
    assert len(store) == 0
