"""Labelling a span of steps."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rollstore as rs
from tests.support import cli, fill, run_python
from tests.write.test_sparse_annotations import POINTS, column, uneven  # noqa: F401


@pytest.mark.parametrize(
    "kinds", [[True, False], [1, 2, 0.5, -3], ["grasp", "", "é's"], [[1.0, 2.0], [3.0, 4.0]]], ids=str
)
def test_spans_agree_with_lists(store, kinds):
    lengths, rng = [6, 4, 5], random.Random(0)
    fill(store, lengths)
    expected = [[None] * length for length in lengths]
    for turn in range(10):
        start = rng.randrange(4)
        stop, values = rng.randint(start + 1, 4), {}
        for id in rng.sample(range(3), 2):
            run = [rng.choice(kinds) for _ in range(start, stop)] if turn else [kinds[0]] * (stop - start)
            one = rng.choice([None, run[0]]) if turn else run[0]
            is_run = isinstance(one, list) or (turn and rng.random() < 0.4)
            values[id], expected[id][start:stop] = (run, run) if is_run else (one, [one] * len(run))
        assert store.annotate("label", values, steps=(start, stop)) == 2
        assert column(store, "label", "steps") == [entry for entries in expected for entry in entries]
    assert store.verify() == []


def test_a_span_lies_over_a_recorded_field_until_it_is_cleared(store):
    fill(store, [4, 3])
    store.annotate("reward", {0: 5, 1: 6}, steps=(1, None))
    store.annotate("reward", {0: None, 1: [None]}, steps=(2, 3))
    store.annotate("observation", {1: -1}, steps=(3, 4))
    assert column(store, "reward", "steps") == [1, 5, 1, 5, 1, 6, None]
    assert store.episode(1)["observation"].tolist() == [10, 11, 12, -1]
    assert store.table().to_arrow()["reward"].to_pylist() == [[1] * 4, [1] * 3]


def test_clearing_every_label_frees_the_name(store):
    fill(store, [4])
    assert store.annotate("phase", {0: None}, steps=(0, 2)) == 1
    store.annotate("phase", {0: 1}, steps=(None, 2))
    store.annotate("phase", {0: None}, steps=(0, 3))
    assert "phase" not in store.episode(0)
    store.annotate("phase", "select id, 'reach' from episodes", steps=(1, 2))
    store.annotate("phase", "select 0, 3, 'lift'")
    assert store.episode(0)["phase"] == [None, "reach", None, "lift"]


def test_spans_of_ragged_fields_and_of_other_axes(uneven):  # noqa: F811
    uneven.annotate("points", {0: [[[7, 8]] * 3], 2: [[]]}, steps=(1, 2))
    uneven.annotate("words", {1: [["x", "y"], None]}, steps=(0, 2))
    uneven.annotate("calm", {0: True}, steps=(2, 4), axis="imu")
    assert column(uneven, "points") == [[POINTS[0], [[7, 8]] * 3, POINTS[2]], POINTS, [None, []]]
    assert column(uneven, "words")[1] == [["x", "y"], None, None]
    assert column(uneven, "calm") == [[None, None, True, True], None, None]
    with pytest.raises(rs.InputError, match="pass axis='imu'"):
        uneven.annotate("calm", {0: True}, steps=(0, 1))
    with pytest.raises(rs.InputError, match=r"backwards, from 0\.2 to 0\.1 .*in episode 0"):
        uneven.annotate("imu/time", {0: 0.2}, steps=(0, 1), axis="imu")
    uneven.annotate("points", {0: None, 2: None}, steps=(0, 2))
    assert (column(uneven, "points"), uneven.verify()) == ([POINTS, POINTS, None], [])


@pytest.mark.parametrize(
    ("name", "values", "steps", "message"),
    [
        ("x", {0: 1, 1: 1}, (1, 4), "1:4 do not lie within episode 1, which has 3"),
        ("x", {0: 1}, (4, None), "do not lie within episode 0"),
        ("x", {0: 1}, (2, 2), "are none"),
        ("x", {0: 1}, (-1, 2), "start of steps"),
        ("x", {0: 1}, (0, 1.5), "stop of steps"),
        ("x", {0: 1}, 3, "a pair"),
        ("x", {0: np.ones(4)}, (0, 2), "each of the span's 2 steps, got 4 in episode 0"),
        ("x", "select 0, 0, 1", (0, 2), "names its own steps"),
        ("total_reward", {0: 1}, (0, 2), "one value an episode"),
        ("reward", {0: "good"}, (0, 2), "got text"),
    ],
)
def test_bad_spans_change_nothing(store, name, values, steps, message):
    fill(store, [4, 3])
    with pytest.raises(rs.InputError, match=message):
        store.annotate(name, values, steps=steps)
    assert not store._database.version().annotations


def test_processes_that_label_one_episode_lose_nothing(store):
    fill(store, [16])
    code = """
        import sys, rollstore as rs
        store, first = rs.open(sys.argv[1]), int(sys.argv[2])
        for step in range(first, 16, 2):
            store.annotate("phase", {0: step + 0.5 if step == 9 else step}, steps=(step, step + 1))
    """
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda first: run_python(code, store.path, first), "01"))
    assert store.episode(0)["phase"].tolist() == [*range(9), 9.5, *range(10, 16)]


def test_the_command_labels_a_span(store):
    fill(store, [3, 2])
    said = cli("annotate", store.path, "phase", "reach", "--where", "true", "--steps", ":1").stdout
    cli("annotate", store.path, "phase", "2", "--where", "id = 0", "--steps", "2:")
    assert said == "annotated 2 episodes with phase at steps :1\n"
    assert column(store, "phase", "steps") == ["reach", None, "2", "reach", None]
