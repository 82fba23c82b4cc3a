"""What is written to a trimmed episode goes by the steps that are seen, and is in its place after an undo."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import rollstore as rs
from rollstore.storage import trims
from rollstore.store import database_of
from rollstore.write.annotations import annotate
from tests.support import fill
from tests.write.test_sparse_annotations import POINTS, column, uneven  # noqa: F401


def listed(store, name, id=0):
    value = store.episode(id)[name]
    return value if isinstance(value, list) else [None if each != each else each for each in value.tolist()]


def test_every_form_keeps_what_is_hidden(store):
    fill(store, [6, 2])
    store.annotate("old", {0: np.arange(6)})
    store.trim({0: (2, 5)})
    store.annotate("old", {0: [0.5, 1.5, 2.5], 1: [7, 8]})  # This widens it.
    store.annotate("new", {0: True}, axis="step")
    store.annotate("said", "select 0, 1, 'hello'")
    store.annotate("reward", "select episode_id, step, 9 from steps where step = 2")
    store.annotate("phase", {0: "lift"}, steps=(1, None))
    store.annotate("action", {0: -1}, steps=(0, 2))
    store.annotate("action", {0: None}, steps=(1, 2))
    expected = {
        "old": [0, 1, 0.5, 1.5, 2.5, 5],
        "new": [None, None, True, True, True, None],
        "said": [None, None, "", "hello", "", None],
        "reward": [1, 1, 1, 1, 9, 1],
        "phase": [None, None, None, "lift", "lift", None],
        "action": [0, 1, -1, 3, 4, 5],
    }
    assert {name: listed(store, name) for name in expected} == {name: each[2:5] for name, each in expected.items()}
    assert type(store.episode(0)["new"]) is np.ndarray and listed(store, "old", 1) == [7, 8]
    for values, steps in (({0: np.arange(6)}, None), ({0: 1}, (0, 4)), ("select 0, 3, 1", None)):
        with pytest.raises(rs.InputError, match=r"3 entries|which has 3|step numbers"):
            store.annotate("old", values, steps=steps)
    store.trim({0: None})
    assert ({name: listed(store, name) for name in expected}, store.verify()) == (expected, [])


@pytest.mark.parametrize("final", [True, False])
@pytest.mark.parametrize("kept", [(1, 3), (1, 4), (0, 3)])
def test_observations_with_and_without_the_final_one(store, final, kept):
    fill(store, [4], final=final)
    store.trim({0: kept})
    start, seen, length = kept[0], len(store.episode(0)["observation"]), kept[1] - kept[0]
    store.annotate("observation", {0: [-1] * seen})
    store.annotate("observation/all", "select episode_id, entry, 5 from entries('observation')")
    store.annotate("observation/short", {0: [6] * seen})
    store.annotate("observation/short", {0: [7] * length})
    store.annotate("observation/last", {0: 8}, steps=(seen - 1, None))
    assert listed(store, "observation/short") == [7] * length + [None] * (kept[1] < 4)
    store.trim({0: None})
    after = 4 + final - start - seen
    assert listed(store, "observation") == [*range(start), *[-1] * seen, *range(start + seen, 4 + final)]
    assert listed(store, "observation/all") == [None] * start + [5] * seen + [None] * after
    assert listed(store, "observation/short")[: start + length] == [None] * start + [7] * length
    assert (listed(store, "observation/last").index(8), store.verify()) == (start + seen - 1, [])


def test_ragged_fields_and_other_axes(uneven):  # noqa: F811
    store = uneven
    store.annotate("fps", {0: 10.0, 1: 10.0})
    store.trim({0: (1, 2), 1: (None, 1)})
    assert column(store, "imu/hits")[:2] == [[[]], [[1], None, []]]
    store.annotate("points", {0: [[[7, 8]]], 1: [None]})
    store.annotate("hit", {0: [4], 1: [1, 2, 3]}, axis="imu")
    store.annotate("hit", "select 1, 0, 9")
    store.annotate("imu/time", {1: [0, 0.05, 0.1]})
    for values, message in (({1: [0, 0.1, 0.4]}, "backwards"), ({0: [0.0]}, "has moved")):
        with pytest.raises(rs.InputError, match=f"{message}.*undo its trim"):
            store.annotate("imu/time", values)
    store.trim({0: None, 1: None})
    assert column(store, "points")[:2] == [[POINTS[0], [[7, 8]], POINTS[2]], [None, *POINTS[1:]]]
    assert column(store, "hit")[:2] == [[None, None, 4, None], [9, 2, 3, None]]
    assert (listed(store, "imu/time", 1), store.verify()) == ([0, 0.05, 0.1, 0.3], [])


def test_a_select_that_a_trim_has_overtaken_is_refused(store):
    fill(store, [4])
    seen, rows = database_of(store).version(), store.sql("select 0, 1, 5")
    store.trim({0: (1, 4)})
    with pytest.raises(rs.InputError, match="trimmed by another"):
        annotate(database_of(store), "x", rows, None, None, seen)


def sampler_of(snapshot, make=rs.Transitions):
    return rs.PrioritizedSampler(make(snapshot, fields=["reward"]), 1)


def save(sampler, step, priority):
    sampler.update([[0, step]], [priority])
    sampler.save()


def test_priorities_land_on_the_steps_that_their_snapshot_had(store):
    whole = sampler_of(fill(store, [6]))
    store.trim({0: (2, 5)})
    cut, episodes = sampler_of(store.select()), sampler_of(store.select(), rs.Episodes)
    save(whole, 0, 1)
    save(episodes, 0, 2)
    store.trim({0: (1, 2)})
    save(cut, 1, 3)
    assert listed(store, "priority") == [3]
    store.trim({0: None})
    save(cut, 2, 4)
    assert listed(store, "priority") == [1, None, 2, 3, 4, None]


def test_priorities_on_a_tag_go_by_its_trims(store):
    fill(store, [6])
    store.tag("whole")
    store.trim({0: (2, 5)})
    store.tag("cut")
    store.trim({0: (2, 3)})
    for tag, length in (("whole", 6), ("cut", 3)):
        snapshot = rs.open(store.path, version=tag).select()
        save(sampler_of(snapshot), 1, 7)
        saved = sampler_of(snapshot).state_dict()["priorities"].numpy()
        np.testing.assert_equal(saved, [np.nan, 7, *[np.nan] * (length - 2)])


def test_a_samplers_state_is_refused_for_other_steps(store):
    fill(store, [6])
    store.trim({0: (0, 3)})
    state = sampler_of(store.select()).state_dict()
    store.trim({0: None})
    store.trim({0: (1, 4)})
    with pytest.raises(rs.InputError, match="fingerprint"):
        sampler_of(store.select()).load_state_dict(state)


def test_search_finds_only_the_steps_that_are_seen(store):
    with store.writer() as writer:
        writer.add({"note": ["idle", "grasp", "drop"]})
    found = []
    for kept in (None, (0, 2), None, (1, 3), None):
        store.trim({0: kept})
        found.append([word for word in ("idle", "grasp", "drop") if len(store.search(word))])
    assert found[1::2] == [["idle", "grasp"], ["grasp", "drop"]] and found[::2] == [["idle", "grasp", "drop"]] * 3


def test_widening_a_trimmed_field(store):
    fill(store, [5])
    store.trim({0: (1, 3)})
    with store.writer() as writer:
        writer.add({"action": [0.5]})
    assert listed(store, "action") == [1, 2]
    store.trim({0: None})
    assert (listed(store, "action"), store.verify()) == ([0, 1, 2, 3, 4], [])


def test_a_damaged_trim_is_found_and_set_aside(store):
    fill(store, [0x567, 3])
    store.trim({0: (0x123, 0x345)})
    (path,) = Path(store.path).glob(f"{trims.TRIMS}.lance/data/*")
    path.write_bytes(path.read_bytes().replace(np.int64(0x123).tobytes(), np.int64(0x124).tobytes()))
    store.trim({1: (1, 2)})
    checked = rs.open(store.path, check=True)
    for use in (
        checked.select,
        lambda: checked.sql("select length from episodes"),
        lambda: store.annotate("x", {0: 1}, steps=(0, 1)),
    ):
        with pytest.raises(rs.StorageError, match="verify"):
            use()
    (damage,) = store.verify(repair=True)
    assert damage.episodes == [0] and damage.problem.startswith("the trims: a checksum fails")
    assert (column(store, "length"), store.verify()) == ([0x567, 1], [])


def test_a_range_outside_its_episode_is_damage(store):
    fill(store, [3])
    store.trim({0: (1, 2)})
    database, numbers = database_of(store), {trims.RECORDED: 3, trims.START: 1, trims.STOP: 9}
    with database.folder.lock():
        trims.put(database.table(trims.TRIMS), np.array([0]), {spec: pa.array([n]) for spec, n in numbers.items()})
    assert [each.problem for each in store.verify(repair=True)] == [
        "the trims: the range does not fit the episode's length"
    ]
    assert column(store, "length") == [3]
