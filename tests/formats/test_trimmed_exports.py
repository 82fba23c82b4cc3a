"""A trimmed store is exported and merged like one that was recorded with only the kept steps."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import rollstore as rs
from tests.formats.test_lerobot import dataset
from tests.formats.test_lerobot_meaning import FIELD, change_info, change_rows, with_language
from tests.support import assert_ramp, assert_same, fill
from tests.write.test_trim_reference import record, trimmed_at_random

OWN = ("created_at", "source_key", "source")


def episodes(store):
    return [{name: value for name, value in each.items() if name not in OWN} for each in store.select()]


def ingested(source, path):
    rs.ingest(store := rs.open(path, create=True), source)
    return store


@pytest.mark.parametrize("to", ["rollstore", "parquet"])
def test_it_comes_back_as_the_reference_does(store, tmp_path, to):
    reference = record(rs.open(tmp_path / "reference", create=True), trimmed_at_random(store, 0))
    found = []
    for number, each in enumerate((store, reference)):
        each.annotate("value", "select episode_id, step, step + 0.5 from steps")
        each.annotate("phase", "select id, 'begin' from episodes", steps=(0, 1))
        out = tmp_path / f"out-{number}"
        rs.export(each.select(), out, to)
        found.append(episodes(ingested(out, tmp_path / f"back-{number}")))
    assert_same(*found)


@pytest.mark.parametrize("to", ["rollstore", "parquet"])
def test_labels_that_are_all_trimmed_off(store, tmp_path, to):
    fill(store, [4])
    for name, value in {"phase": "idle", "still": True, "speed": 0.5, "note": {"by": "me"}}.items():
        store.annotate(name, {0: value}, steps=(0, 1))
    store.trim({0: (1, None)})
    rs.export(store.select(), tmp_path / "out", to)
    assert_same(episodes(ingested(tmp_path / "out", tmp_path / "back")), episodes(store))


def test_minari_has_the_final_observation_and_the_truncation(store, tmp_path):
    fill(store, [5, 4], final=False, terminated=True)
    store.trim({0: (1, 3), 1: (2, None)})
    rs.export(store.select(), tmp_path / "kept-v0", "minari")
    back = ingested(tmp_path / "kept-v0", tmp_path / "back").select()
    found = [(each["observation"].tolist(), each["terminated"], each["truncated"]) for each in back]
    assert found == [([1, 2, 3], False, True), ([12, 13], True, False)]


def test_lerobot_video_language_and_ends(store, tmp_path):
    source = with_language(dataset(tmp_path / "source", [12, 14]), 26)
    change_rows(source, **{"next.done": np.isin(range(26), [11, 25])})
    rs.ingest(store, change_info(source, {"next.done": {"dtype": "bool", "shape": [1], "names": None}}))
    store.trim({0: (7, None), 1: (3, 9)})
    rs.export(store.select(), tmp_path / "out", "lerobot")
    first, second = ingested(tmp_path / "out", tmp_path / "back").select()
    for episode, frames in ((first, range(7, 12)), (second, range(15, 21))):
        assert_ramp(episode[FIELD], frames)
        assert episode["action"][:, 0].tolist() == list(frames)
        assert episode["next/done"].tolist() == [False] * (len(frames) - 1) + [True]
        np.testing.assert_allclose(episode["timestamp"], np.arange(len(frames)) / 30, atol=1e-6)
    assert [(each["terminated"], each["truncated"]) for each in (first, second)] == [(True, False), (False, True)]
    said = pq.read_table(next(tmp_path.glob("out/data/*/*.parquet")))["language_persistent"][0].as_py()
    assert said[0]["timestamp"] == pytest.approx(-7 / 30)


def test_chat_and_datasets(store, tmp_path):
    turns = [[{"role": "assistant", "content": f"turn {at}"}] for at in range(3)]
    with store.writer() as writer:
        writer.add({"messages": turns, "reward": [1, 2, 4]})
    store.trim({0: (None, 2)})
    rs.export(store.select(), tmp_path / "chat.jsonl", "chat")
    line = json.loads((tmp_path / "chat.jsonl").read_text())
    assert (line["messages"], line["step_reward"], line["reward"]) == (turns[0] + turns[1], [1, 2], 3)
    (row,) = store.select().to_datasets()
    assert (row["reward"], row["length"], row["truncated"]) == ([1, 2], 2, True)


@pytest.mark.parametrize("through", [None, "parquet"])
@pytest.mark.parametrize("kept", [(0, 3), (1, 4), (0, 4)])
def test_annotations_reach_an_earlier_copy_only_if_it_has_the_same_steps(store, tmp_path, through, kept):
    def merge(name):
        if through:
            rs.export(store.select(), tmp_path / name, through)
        return rs.ingest(target, tmp_path / name if through else store.path)

    target = rs.open(tmp_path / "target", create=True)
    fill(store, [5])
    store.trim({0: (0, 3)})
    merge("first.parquet")
    store.trim({0: None})
    store.trim({0: kept})
    store.annotate("echo", "select episode_id, step, action from steps")
    store.annotate("good", {0: True})
    notes, (copy,) = merge("second.parquet").notes, target.select()
    assert (copy["good"], copy["action"].tolist(), "echo" in copy) == (True, [0, 1, 2], kept == (0, 3))
    assert any("'echo' was left out" in note for note in notes) == (kept != (0, 3))
