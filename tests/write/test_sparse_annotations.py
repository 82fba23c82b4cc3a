"""Annotations with missing entries, over ragged fields, and on named axes."""

import numpy as np
import pytest

import rollstore as rs
from rollstore.storage.marker import format_of
from tests.support import fill

FIELDS = {
    "points": rs.Field(ragged=True),
    "words": rs.Field(ragged=True),
    "imu/time": rs.Field(axis="imu", clock=True),
    "imu/hits": rs.Field(axis="imu", ragged=True),
}
POINTS = [[[1.0, 2.0]], None, [[3.0, 4.0], [5.0, 6.0]]]


@pytest.fixture
def uneven(store):
    with store.writer(fields=FIELDS) as writer:
        points = [None if entry is None else np.float32(entry) for entry in POINTS]
        imu = {"time": [0.0, 0.1, 0.1, 0.3], "hits": [[1], None, [], [2, 3, 4, 5, 6]]}
        for force in ([1, None, 3], [4, 5, 6]):
            writer.add({"force": force, "points": points, "words": [["a"], [], None], "imu": imu})
        writer.add({"action": [0, 0]})
    return store


def column(store, name, view="episodes"):
    order = "id" if view == "episodes" else "episode_id, " + ("step" if view == "steps" else "entry")
    return store.sql(f'select "{name}" from {view} order by {order}')[0].to_pylist()


def test_missing_entries_need_format_2_and_null_numbers_do_not(store):
    fill(store, [3, 2])
    store.annotate("score", "select episode_id, step, nullif(action, 1) from steps where step < 2")
    store.annotate("said", "select 0, 1, 'hello'")
    store.annotate("rank", {0: np.ma.array([1, 2, 3], mask=False)})
    assert (format_of(store._database.folder), store.episode(0)["said"]) == (1, ["", "hello", ""])
    np.testing.assert_equal(store.episode(0)["score"], [0, np.nan, np.nan])
    store.tag("plain")
    store.annotate("rank", {1: [None, 8]})
    store.annotate("said", {1: ["bye", None]})
    store.annotate("pose", {0: np.ma.array(np.ones((3, 2)), mask=[[0, 0], [1, 1], [0, 0]]), 1: [None, None]})
    store.annotate("seen", "select 0, 2, true")
    assert format_of(store._database.folder) == 2
    for _ in range(2):
        assert column(store, "rank", "steps") == [1, 2, 3, None, 8]
        assert column(store, "said", "steps") == ["", "hello", "", "bye", None]
        assert column(store, "pose") == [[[1, 1], None, [1, 1]], [None, None]]
        assert column(store, "seen", "steps") == [None, None, True, None, None]
        assert (column(store, "rank"), store.episode(1)["rank"].tolist()) == ([2, 8], [None, 8])
        assert store.verify() == []
        store.compact()
    assert column(rs.open(store.path, version="plain"), "rank") == [2, None]
    store.annotate("rank", {0: [0.5, None, None]})  # This widens it.
    assert (column(store, "rank", "steps"), store.verify()) == ([0.5, None, None, None, 8], [])
    store.annotate("rank", {0: None, 1: None})
    store.annotate("rank", {0: "free again"})
    assert (column(store, "rank"), store.verify()) == (["free again", None], [])


def test_an_overlay_brings_its_own_gaps_and_hides_the_recorded_ones(uneven):
    uneven.annotate("force", {0: [7, 8, 9], 1: [None, None, 6]})
    assert column(uneven, "force") == [[7, 8, 9], [None, None, 6], None]
    assert [uneven.episode(id)["force"].tolist() for id in (0, 1)] == [[7, 8, 9], [None, None, 6]]
    uneven.annotate("force", {0: None, 1: None})
    uneven.annotate("force", "from (values (0, 0, 10), (1, 1, null), (2, 1, 2))")
    assert column(uneven, "force") == [[10, None, 3], [4, None, 6], [None, 2]]
    assert (uneven.episode(2)["force"].dtype, uneven.verify()) == (np.int64, [])


def test_a_ragged_field_is_overlaid_wholly_or_at_some_steps(uneven):
    uneven.annotate("points", {0: [[], np.ones((3, 2), np.float32), None]})
    uneven.annotate("points", "select episode_id, 1, points from steps where episode_id = 1 and step = 2")
    uneven.annotate("points", "select 2, 1, [[7, 8]]")
    uneven.annotate("words", "select episode_id, step, list_append(words, 'z') from steps where step = 1")
    expected = [[[], [[1, 1]] * 3, None], [POINTS[0], POINTS[2], POINTS[2]], [None, [[7, 8]]]]
    assert column(uneven, "points") == expected
    assert column(uneven, "words") == [[["a"], ["z"], None]] * 2 + [[None, ["z"]]]
    assert uneven.episode(2)["points"][1].dtype == np.float32
    uneven.annotate("points", "select id, points from episodes")
    assert (column(uneven, "points"), uneven.verify()) == (expected, [])


def test_a_named_axis_is_annotated_by_entry(uneven):
    uneven.annotate("hit", """select episode_id, entry, len("imu/hits") from entries('imu')""", axis="imu")
    uneven.annotate("hit", "select 1, 3, 9")
    assert column(uneven, "hit", "entries('imu')") == [1, None, 0, 5, 1, None, 0, 9]
    uneven.annotate("calm", {0: True, 1: [False, None, None, True]}, axis="imu")
    assert column(uneven, "calm") == [[True] * 4, [False, None, None, True], None]
    uneven.annotate("imu/time", """select episode_id, entry, "imu/time" + 1 from entries('imu') where entry = 3""")
    assert (uneven.episode(0)["imu/time"].tolist(), uneven.verify()) == ([0, 0.1, 0.1, 1.3], [])


def test_the_final_observation_has_an_entry_number(store):
    fill(store, [2])
    store.annotate("observation/twice", "select episode_id, step, 2 * observation from steps")
    assert store.episode(0)["observation/twice"].tolist() == [0, 2]
    store.annotate("observation/twice", "select 0, 2, 4")
    store.annotate("observation/same", "select episode_id, entry, observation from entries('observation')")
    assert [store.episode(0)[f"observation/{name}"].tolist() for name in ("twice", "same")] == [[0, 2, 4], [0, 1, 2]]


@pytest.mark.parametrize(
    ("name", "values", "axis", "message"),
    [
        ("x", {0: [1] * 6}, "imu", "expected 4 entries on the imu axis, got 6 .* in episode 0"),
        ("x", "select 0, 4, 1", "imu", "entry numbers of the imu axis"),
        ("x", "select 0, 3, 1", None, "name it with axis="),
        ("x", {0: [np.ones(1), np.ones(2), None]}, None, "ragged only if it overlays a ragged field"),
        ("x", {0: np.ma.array(np.ones((3, 2)), mask=[[0, 1]] * 3)}, None, "must be masked whole"),
        ("x", {0: [None] * 3}, None, "no type"),
        ("points", {1: [None, np.ones((2, 3)), None]}, None, r"expected shape \(n, 2\), .* entry 1 .*in episode 1"),
        ("points", {0: 1.0}, None, "a ragged entry is an array"),
        ("points", {0: [None]}, None, "expected 3 entries"),
        ("imu/time", {1: [0, 2, 1, 3]}, None, "backwards, from 2.0 to 1.0 .*in episode 1"),
        ("imu/time", "select 0, 0, 0.2", None, "backwards, from 0.2 to 0.1 .*in episode 0"),
        ("imu/time", "select 0, 0, null::double", None, "a time for every entry, got nan"),
        ("imu/time", {0: [0, None, 1, 2]}, None, "a time for every entry, got a missing one"),
    ],
)
def test_bad_entries_change_nothing(uneven, name, values, axis, message):
    with pytest.raises(rs.InputError, match=message):
        uneven.annotate(name, values, axis=axis)
    assert not uneven._database.version().annotations


def test_saved_priorities_keep_their_steps_beside_missing_ones(store):
    fill(store, [3])
    store.annotate("priority", {0: [None, 5.0, None]})
    sampler = rs.PrioritizedSampler(rs.Transitions(store.select(), fields=["reward"]), 1)
    sampler.update([[0, 2]], [7])
    sampler.save()
    assert column(store, "priority", "steps") == [None, 5, 7]


def test_another_annotation_does_not_fix_the_length_of_an_axis(store):
    with store.writer() as writer:
        writer.add({"action": [1, 2, 3]})
    store.annotate("short", {0: [1, 2]}, axis="notes")
    store.annotate("long", "select episode_id, step, step from steps", axis="notes")
    assert (store.episode(0)["long"].tolist(), store.verify()) == ([0, 1, 2], [])
    assert store.sql("select short from entries('notes') order by entry")["short"].to_pylist() == [1, 2, None]
    with pytest.raises(rs.InputError, match="entries are all missing"):
        store.annotate("none", {0: [None] * 3})
