import numpy as np
import pytest

import rollstore as rs
from tests.train.test_clocks import FIELDS, added, robot, shown


def play(buffer, steps, start):
    """As `robot`, a step at a time."""
    for step in steps:
        readings = np.arange(10 * step, 10 * step + 10)
        imu = {"time": start + readings / 100, "accel": readings}
        buffer.add(step, step, 0.0, step + 1, step == 7, timestamp=start + step / 10, imu=imu)


def assert_readings(batch, ids):
    assert set(batch["key"][:, 0].tolist()) == ids
    expected = [[10 * step - 2 if step else None, 10 * step] for step in batch["key"][:, 1].tolist()]
    assert shown(batch, "imu/accel") == expected
    assert batch.keys() == {"key", "imu/accel", "imu/accel_mask"}


def test_windows_across_clocks_come_from_stored_and_unfinished_episodes(store):
    added(store, robot(), fields={"imu": rs.Field(axis="imu")})
    offsets = {"imu/accel": [-0.02, 0]}
    with rs.ReplayBuffer(store, 16, offsets=offsets, unit="seconds", match="before", fields=FIELDS) as buffer:
        for step in range(8):
            play(buffer, [step], 1.7e9)
            assert_readings(buffer.sample(256), {0, 1})
        for start in (5.0, 900.0, 3.0):  # The rows of the first episodes are used again.
            play(buffer, range(8), start)
            buffer.flush()
            buffer.sample(64)
        assert_readings(buffer.sample(256), set(store.select().ids[-2:].tolist()))


def test_transitions_have_the_entry_at_their_steps_time(store):
    with rs.ReplayBuffer(store, fields=FIELDS | {"imu/accel": "imu/accel"}) as buffer:
        play(buffer, range(3), 2.0)
        batch = buffer.sample(32)
    assert shown(batch, "imu/accel") == (10 * batch["key"][:, 1]).tolist()


def test_each_episode_goes_by_its_own_rate_and_the_buffers_by_the_stores(store):
    for fps in (10, 30):
        added(store, {"action": np.arange(9)}, fps=fps)
    with rs.ReplayBuffer(store, offsets={"action": [0.1]}, unit="seconds") as buffer:
        for step in range(9):
            buffer.add(step, step, 0.0, step + 1, False)
        batch = buffer.sample(256)
    ahead = [step + (3 if id == 1 else 1) for id, step in batch["key"].tolist()]
    assert shown(batch, "action") == [[step if step < 9 else None] for step in ahead]
    with pytest.raises(rs.InputError, match="they need offsets"):
        rs.ReplayBuffer(store, unit="seconds")
