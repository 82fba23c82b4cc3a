"""Episodes with everything that a robot records: several clocks, ragged and missing entries, and depth."""

import numpy as np

import rollstore as rs
from tests.support import assert_same, picture, ramp_frames

FIELDS = {
    "time": rs.Field(clock=True),
    "imu": rs.Field(axis="imu"),
    "imu/time": rs.Field(axis="imu", clock=True),
    "observation/points": rs.Field(ragged=True),
    "cloud": rs.Field(ragged=True, codec="lossless"),
    "words": rs.Field(ragged=True),
    "observation/depth": rs.Field(codec="lossless"),
    "heat": rs.Field(codec="lossless"),
    "photo": rs.Field(codec="jpeg"),
}


def without(entries, *missing):
    """As `store.episode` gives them."""
    if isinstance(entries, list):
        return [None if at in missing else entry for at, entry in enumerate(entries)]
    mask = np.zeros(entries.shape, bool)
    mask[list(missing)] = True
    return np.ma.array(np.where(mask, 0, entries).astype(entries.dtype), mask=mask) if missing else entries


def numbers(dtype, *shape, first=1):
    return (first + np.arange(np.prod(shape)) * 37 % 251).astype(dtype).reshape(shape)


def episode(steps, *missing):
    """It has no random numbers, since a committed store holds it."""
    fields = {
        "observation/state": numbers(np.float32, steps + 1, 2),
        "observation/points": [numbers(np.float32, at % 3 * 2, 3, first=at) for at in range(steps + 1)],
        "observation/wrist": numbers(np.uint8, steps + 1, 8, 8, 3),
        "observation/depth": numbers(np.uint16, steps + 1, 12, 20, first=40_000),
        "heat": numbers(np.float32, steps, 9, 18) / 7,
        "cloud": [numbers(np.int16, (at + 1) % 4, 2, first=-at) for at in range(steps)],
        "words": [["é", "", "b"][: at % 4] for at in range(1, steps + 1)],
        "said": [f"step {at}" for at in range(steps)],
        "force": numbers(np.int32, steps),
        "photo": ramp_frames(steps, (8, 8, 3)),
        "shown": [picture(size=(3 + at, 2)) for at in range(steps)],
        "imu/accel": numbers(np.float64, 4 * steps, 3),
    }
    whole = {
        "time": np.arange(steps) / 10,
        "imu/time": np.arange(4 * steps) / 40,
        "action": numbers(np.float32, steps, 2),
    }
    whole["observation/state"] = fields.pop("observation/state")
    return whole | {name: without(entries, *missing) for name, entries in fields.items()}


EPISODES = [episode(5, 1, 4), episode(3), {"action": numbers(np.float32, 2, 2)}, episode(2, 0, 1)]


def write(store):
    with store.writer(FIELDS) as writer:
        for fields in EPISODES:
            writer.add(fields)
    return store


def existing(entries):
    if isinstance(entries, list):
        return [entry for entry in entries if entry is not None]
    return np.asarray(entries)[~np.ma.getmaskarray(entries).reshape(len(entries), -1).all(1)]


def assert_alike(got, expected):
    """As `assert_same` for two episodes, and with the same entries masked."""
    assert_same(got, expected)
    for name, value in expected.items():
        if isinstance(value, np.ndarray):
            assert np.array_equal(np.ma.getmaskarray(got[name]), np.ma.getmaskarray(value)), name


# By name, values by id. Two of them overlay recorded fields.
ANNOTATIONS = {
    "value": {0: without(numbers(np.float32, 5), 2), 1: numbers(np.float32, 3)},
    "force": {0: numbers(np.int32, 5, first=9), 1: without(numbers(np.int32, 3), 0)},
    "words": {2: [["x", "y"], None]},
}


def annotate(store):
    for name, values in ANNOTATIONS.items():
        store.annotate(name, values)
    return store


def assert_copied(copy, snapshot):
    in_order = sorted(copy, key=lambda episode: episode["created_at"])  # Workers take episodes in any order.
    for got, expected in zip(in_order, snapshot, strict=True):
        assert_alike(got | {"id": 0, "source_key": None}, expected | {"id": 0, "source_key": None})
    keys = ("name", "axis", "dtype", "shape", "codec", "entries", "missing", "ragged", "clock", "rate")
    ours, theirs = (
        {field["name"]: [field[key] for key in keys] for field in each.info()["fields"] if field["episodes"]}
        for each in (copy, snapshot)
    )
    assert ours == theirs
