"""Ragged entries, missing entries and other axes in the replay buffer."""

import numpy as np
import pytest

import rollstore as rs
from tests.reference import without_full_masks
from tests.replay.test_buffer import like_dataset
from tests.support import SPARSE_FIELDS, assert_same, sparse_store

RAGGED = rs.Field(ragged=True)
FIELDS = {"observation/points": RAGGED, "observation/words": RAGGED}
FIELDS["observation/packed"] = rs.Field(ragged=True, codec="lossless")
IMU = {"imu": rs.Field(axis="imu"), "imu/time": rs.Field(axis="imu", clock=True)}


def observe(rng, dropped):
    observation = {
        "points": rng.random((rng.integers(5), 3)),
        "packed": rng.integers(9, size=(rng.integers(5), 2)),
        "words": [str(rng.random())] * rng.integers(1, 3),
        "wrist": rng.integers(256, size=(8, 8, 3), dtype=np.uint8),
        "state": rng.random(2),
        "text": str(rng.random()),
    }
    return {name: None if rng.random() < dropped else value for name, value in observation.items()}


def assert_like(batch, data):
    assert_same(without_full_masks(batch), without_full_masks(like_dataset(batch, data)))


@pytest.mark.parametrize("shape", [{"n_step": 3, "gamma": 0.5, "frame_stack": 2}, {"offsets": [-1, 0, 2]}])
def test_batches_equal_the_datasets_wherever_the_steps_lie(store, shape):
    rng, replay, batches = np.random.default_rng(0), rs.ReplayBuffer(store, 60, **shape, fields=FIELDS), []
    for number in range(30):
        dropped = rng.choice([0, 0.3]) if number > 2 else 0
        observation, length = observe(rng, dropped), rng.choice([1, 2, 5, 12])
        for step in range(1, length + 1):
            following = observe(rng, dropped)
            replay.add(observation, None if rng.random() < dropped else step, rng.random(), following, step == length)
            observation = following
            replay.sample(1)
        batches.append(replay.sample(8))
        rng.choice([replay.flush, store.compact, replay.refresh, replay.refresh])()
    replay.flush()
    data = (rs.Windows if "offsets" in shape else rs.Transitions)(store.select(), **shape)
    for batch in batches:
        assert_like(batch, data)
    assert replay.evict() > 0
    for buffer in replay, rs.ReplayBuffer(store, 60, **shape):
        assert_like(buffer.sample(64), data)
    replay.close()


def test_an_unfinished_episode_gains_its_fields_and_their_gaps(store):
    replay = rs.ReplayBuffer(store, fields={"observation/points": RAGGED})
    seen = [
        {"points": [], "wrist": None, "state": 0.0},
        {"points": None, "wrist": None, "state": 1.0},
        {"points": [[1.0, 2]] * 2, "wrist": {"depth": 5}, "state": 2.0},
        {"points": [[3.0, 4]], "wrist": None, "state": None},
    ]

    def by_step():
        replay.refresh()
        batch = replay.sample(100)
        rows = [batch["key"][:, 1].tolist().index(step) for step in range(len(replay))]
        return {name.removeprefix("next_observation/"): values[rows].tolist() for name, values in batch.items()}

    replay.add(seen[0], 0, 0.0, seen[1], False)
    assert by_step().keys() & {"points", "wrist/depth", "state", "state_mask"} == {"state"}
    replay.add(seen[1], 0, 0.0, seen[2], False)
    assert by_step()["wrist/depth_mask"] == [False, True]
    replay.add(seen[2], 0, 0.0, seen[3], False)
    batch = by_step()
    assert batch["points"] == [[[0, 0], [0, 0]], [[1, 2], [1, 2]], [[3, 4], [0, 0]]]
    assert batch["points_mask"] == [[False, False], [True, True], [True, False]]
    assert (batch["wrist/depth"], batch["wrist/depth_mask"]) == ([0, 5, 0], [False, True, False])
    assert (batch["state"], batch["state_mask"]) == ([1, 2, 0], [True, True, False])
    replay.add(seen[2], 0, 0.0, seen[3], True)  # It does not follow, so it begins an episode.
    replay.add(seen[1], 0, 0.0, seen[2], True)
    replay.close()
    assert store.select().lengths.tolist() == [3, 1, 1]


def test_other_writers_demonstrations_and_annotations(store, tmp_path):
    shown = rs.open(tmp_path / "demos", create=True)
    sparse_store(shown, 1)
    replay = rs.ReplayBuffer(store, n_step=2, frame_stack=2, fields=[*SPARSE_FIELDS.keys() - {"scan"}, "reward"])
    given = sparse_store(store, 1, count=6)
    assert replay.refresh() == 6
    fields = [*SPARSE_FIELDS.keys() - {"scan"}, "reward"]
    assert_like(replay.sample(50), rs.Transitions(store.select(), 2, frame_stack=2, fields=fields))
    store.annotate("reward", {0: [None, *given[0]["reward"][1:]]})
    store.annotate("boxes", {0: given[0]["boxes"][::-1]})
    replay.refresh()
    assert_like(replay.sample(200), rs.Transitions(store.select(), 2, frame_stack=2, fields=fields))

    batch = replay.sample(4, demos=shown.select())
    batch["key"][2:, 0] = -1 - batch["key"][2:, 0]
    for rows, source in ((slice(2), store), (slice(2, 4), shown)):
        part = {name: values[rows] for name, values in batch.items()}
        expected = like_dataset(part, rs.Transitions(source.select(), 2, frame_stack=2, fields=fields))
        for name in ("boxes", "next_observation/points", "reward"):
            assert_same(part[name][part[f"{name}_mask"]], expected[name][expected[f"{name}_mask"]], name)


def test_a_ragged_field_is_widened_while_it_is_drawn(store):
    replay = rs.ReplayBuffer(store, fields={"boxes": RAGGED})
    replay.add(0, 0, 0.0, 1, True, boxes=[1, 2])
    replay.flush()
    replay.add(0, 0, 0.0, 1, False, boxes=[0.5])
    assert sorted(set(map(tuple, replay.sample(50)["boxes"].tolist()))) == [(0.5, 0), (1, 2)]
    replay.close()


def test_a_vector_environment_gives_lists(store):
    with rs.ReplayBuffer(store, fields={"observation/points": RAGGED} | IMU) as replay:
        before = {"points": [np.ones((1, 3)), np.ones((2, 3))], "wrist": None}
        after = {"points": [None, np.ones((3, 3))], "wrist": [None, np.ones(2)]}
        replay.add(before, [0, 1], [0, 0], after, np.zeros(2, bool), imu={"time": [[0.0, 0.1], []]})
        replay.add(after, [0, 1], [0, 0], before, np.zeros(2, bool), imu=None)
        batch = replay.sample(50)
        sizes = batch["next_observation/points_mask"].sum(1).tolist()
        drawn = zip(batch["action"].tolist(), sizes, batch["next_observation/wrist_mask"].tolist(), strict=True)
        assert set(drawn) == {(0, 0, False), (1, 3, True), (0, 1, False), (1, 2, False)}
    first, second = store.select()
    assert first["imu/time"].tolist() == [0, 0.1] and "imu/time" not in second


def test_entries_on_another_axis_are_kept_or_refused_with_their_step(store):
    def imu(*times, width=3):
        return {"time": list(times), "accel": np.ones((len(times), width))}

    with rs.ReplayBuffer(store, fields=IMU | {"observation": RAGGED}) as replay:
        replay.add([0], 0, 0.0, [1], False, imu=imu(), log_prob=0.5)
        replay.add([1], 1, 0.0, [2, 2], False, imu=imu(0.0, 0.1), log_prob=0.5)
        for following, entries, problem in [
            ([3], imu(0.05), r"'imu/time': the clock runs backwards"),
            ([3], imu(0.2, width=2), r"'imu/accel': expected shape \(3,\)"),
            ([3], imu(0.2) | {"time": [0.2, 0.3]}, "got 1 entries, but 2"),
            ([[3]], imu(0.2), "'observation'.* at step 2"),
        ]:
            with pytest.raises(rs.InputError, match=problem):
                replay.add([2, 2], 2, 0.0, following, False, imu=entries, log_prob=0.5)
        replay.add([2, 2], 2, 0.0, [3], False, log_prob=0.5)
        replay.add([3], 3, 0.0, [4], False, imu=imu(0.2), log_prob=0.5)
        assert len(replay) == 4 and not any(name.startswith("imu") for name in replay.sample(1))
    with rs.ReplayBuffer(store) as replay:  # The store knows the axis by now.
        replay.add([0], 0, 0.0, [1], False, imu=imu(7.0))
        replay.add([1], 0, 0.0, [2], False, imu=None)
    first, second = store.select()
    assert (first["action"].tolist(), first["imu/time"].tolist()) == ([0, 1, 2, 3], [0, 0.1, 0.2])
    assert (second["length"], second["imu/time"].tolist()) == (2, [7])
