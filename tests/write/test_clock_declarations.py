import json

import numpy as np
import pytest

import rollstore as rs
from rollstore.store import database_of

IMU = {"imu": rs.Field(axis="imu")}
CLOCK = rs.Field(axis="imu", clock=True)


def clocks(store):
    return [name for name, spec in database_of(rs.open(store.path)).version().specs.items() if spec.is_clock]


def by_hand(store, **imu):
    with store.writer(IMU) as writer:
        writer.add({"action": [1.0], "imu": imu})


def test_a_column_that_exists_becomes_the_clock(store):
    by_hand(store, time=np.arange(3.0), other=np.arange(3.0), count=np.arange(3), column=np.ones((3, 1)))
    store.annotate("imu/time", {0: np.arange(3.0) + 1}, axis="imu")
    with pytest.raises(rs.InputError, match="one float an entry, and field 'imu/count' is stored as int64"):
        store.writer({"imu/count": CLOCK})
    with pytest.raises(rs.InputError, match=r"'imu/column' is stored as float64 \(1,\)"):
        store.writer({"imu/column": CLOCK})
    with pytest.raises(rs.InputError, match="the imu axis has the clock 'imu/time'"):
        store.writer({"imu/time": CLOCK, "imu/other": CLOCK})
    assert clocks(store) == []
    store.writer({"imu/time": CLOCK}).close()
    by_hand(store, time=np.arange(2.0))
    store.compact()
    assert (clocks(store), store.verify()) == (["imu/time"], [])
    assert [episode["imu/time"].tolist() for episode in store.select()] == [[1, 2, 3], [0, 1]]
    with open(f"{store.path}/rollstore.json") as marker:
        assert json.load(marker)["format_version"] == 1


def test_two_writers_cannot_give_an_axis_two_clocks(store):
    with store.writer({"a": rs.Field(clock=True)}) as first, store.writer({"b": rs.Field(clock=True)}) as second:
        first.add({"a": [0.0]})
        with pytest.raises(rs.InputError, match="the step axis has the clock 'a', so 'b' cannot"):
            second.add({"b": [0.0]})
    assert (clocks(store), len(store.select())) == (["a"], 1)


@pytest.mark.parametrize("is_stepped", [False, True])
def test_a_float32_clock_is_widened_and_not_rounded(store, is_stepped):
    with store.writer() as writer:
        writer.add({"time": np.float32([0, 0.5])})
    times = [1.7e9 + 0.01, 1.7e9 + 0.02]
    with store.writer({"time": rs.Field(clock=True)}) as writer:
        if is_stepped:
            episode = writer.begin()
            for time in times:
                episode.step({"time": time})
        else:
            writer.add({"time": times})
    assert ([episode["time"].tolist() for episode in store.select()], clocks(store)) == ([[0, 0.5], times], ["time"])


def test_a_clock_declared_as_float32_refuses_times_that_it_would_blur(store):
    with store.writer({"time": rs.Field(clock=True, dtype="float32")}) as writer:
        writer.add({"time": [0.1, 0.2]})
        with pytest.raises(rs.InputError, match=r"'time'.*would round 1700000000\.5"):
            writer.add({"time": [1.7e9 + 0.5]})
        episode = writer.begin()
        episode.step({"time": 0.1})
        with pytest.raises(rs.InputError, match=r"'time'.*would round 1700000000\.5"):
            episode.step({"time": 1.7e9 + 0.5})


def test_a_clock_is_one_field_of_numbers(store):
    with store.writer({"imu": CLOCK, "time": rs.Field(clock=True)}) as writer:
        with pytest.raises(rs.InputError, match=r"fields\['imu'\] has clock=True, but covers .* 'imu/accel'"):
            writer.add({"imu": {"accel": [1.0], "time": [0.0]}})
        with pytest.raises(rs.InputError, match="seconds as numbers, got '12:00'"):
            writer.add({"time": ["12:00"]})
    by_hand(store, time=[0.0])
    with pytest.raises(rs.InputError, match="covers nested fields such as 'imu/time'"):
        store.writer({"imu": CLOCK})
