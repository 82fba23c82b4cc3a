"""Missing entries, ragged entries and clocks, as they are recorded."""

import contextlib
import threading

import numpy as np
import pytest

import rollstore as rs
from rollstore.write import spiller, tracks
from rollstore.write.catalog import Catalog
from tests.support import picture

FIELDS = {
    "imu": rs.Field(axis="imu"),
    "imu/time": rs.Field(clock=True),
    "time": rs.Field(clock=True),
    "points": rs.Field(ragged=True),
    "labels": rs.Field(ragged=True),
}


def listed(entries):
    """A field as plain lists, with None for a missing entry."""
    is_missing = lambda entry: entry is None or (np.ma.getmaskarray(entry).all() and np.size(entry))  # noqa: E731
    return [None if is_missing(entry) else np.asarray(entry).tolist() for entry in entries]


def random_step(rng, step):
    values = {
        "action": step if step < 25 else step + 0.5,  # It widens once earlier entries have left memory.
        "observation/camera": rng.integers(255, size=(64, 64, 3), dtype=np.uint8),
        "observation/hand/grip": rng.random(40, np.float32),
        "points": rng.random((rng.integers(30), 3), np.float32),
        "labels": ["cup", "é"][: rng.integers(3)],
        "said": "word " * int(rng.integers(30)),
        "reward": 1.0,
    }
    return {name: None if rng.random() < 0.2 else value for name, value in values.items()} | {"time": step / 30}


@pytest.fixture
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(tracks, "BLOCK_BYTES", 160)
    monkeypatch.setattr(spiller, "READY_BYTES", 2000)


@pytest.mark.parametrize("seed", range(4))
def test_what_is_given_comes_back_wherever_it_has_waited(store, tiny_blocks, seed):
    rng, steps, runs = np.random.default_rng(seed), [], []
    with store.writer(FIELDS, flush_seconds=[5, 0][seed % 2]) as writer:
        episode = writer.begin()
        for step in range(80):
            with pytest.raises(rs.InputError):
                episode.step(random_step(rng, step) | {"time": "late"})
            steps.append(random_step(rng, step))
            episode.step(steps[-1])
            count = int(rng.integers(9))
            accel = [None if rng.random() < 0.1 else rng.random(3) for _ in range(count)]
            runs.append({"time": np.full(count, step / 30), "accel": accel})
            episode.extend({"imu": runs[-1]})
            if rng.random() < 0.2:
                writer.flush()
        episode.end()
    stored = store.episode(0)
    for name in steps[0]:
        assert listed(stored[name]) == listed(step[name] for step in steps), name
    for name in runs[0]:
        assert listed(stored[f"imu/{name}"]) == listed(entry for run in runs for entry in run[name])
    assert stored["total_reward"] == sum(step["reward"] is not None for step in steps)


def test_an_episode_that_was_read_can_be_added_again(store):
    frame = np.full((8, 8, 3), 7, np.uint8)
    given = {"action": [1, None, 3], "points": [[], None, [[1.0, 2.0]]], "camera": [None, frame, frame]}
    given |= {"said": ["a", None, ""], "shot": [picture(), None, None]}
    with store.writer(FIELDS) as writer:
        writer.add(given)
        writer.flush()
        writer.add({name: store.episode(0)[name] for name in given if name != "shot"})
    assert store.episode(1)["action"].mask.tolist() == [False, True, False]
    assert [entry is None for entry in store.episode(0)["shot"]] == [False, True, True]
    for name in ("action", "points", "camera", "said"):
        assert listed(store.episode(1)[name]) == listed(given[name])


def test_none_for_a_dict_stands_for_all_of_its_fields(store):
    with store.writer() as writer:
        episode = writer.begin()
        for wrist in (None, {"x": 1, "y": 2}, None):
            episode.step({"observation": {"wrist": wrist, "arm": 0}, "never": None})
        episode.end({"wrist": None, "arm": 1})
    stored = store.episode(0)
    assert listed(stored["observation/wrist/y"]) == [None, 2, None, None]
    assert "never" not in stored and "observation/wrist" not in stored


def test_a_refused_step_with_a_missing_entry_leaves_the_store_in_format_1(store):
    with store.writer() as writer:
        episode = writer.begin()
        episode.step({"action": 1, "reward": 1})
        with pytest.raises(rs.InputError):
            episode.step({"action": None, "reward": "much"})
        episode.step({"action": 2, "reward": 1})
    assert type(store.episode(0)["action"]) is np.ndarray and store.info()["format_version"] == 1


GOOD = {"time": 1.0, "points": np.zeros((2, 3))}
IMU = {"time": [2.0, 2.0], "accel": np.zeros((2, 3))}


@pytest.mark.parametrize(
    ("call", "given", "message"),
    [
        ("step", GOOD | {"time": 0.5}, "'time': the clock runs backwards, from 1.0 to 0.5 at step 1 of episode 0"),
        ("step", GOOD | {"time": np.nan}, "'time': a clock needs a time for every entry, got nan at step 1"),
        ("step", GOOD | {"time": None}, "'time': a clock needs a time for every entry"),
        ("step", GOOD | {"points": np.zeros((5, 4))}, r"'points': expected shape \(n, 3\), got \(5, 4\) at step 1"),
        ("step", GOOD | {"points": np.zeros(3)}, r"'points': expected shape \(n, 3\), got \(3,\) at step 1"),
        ("step", GOOD | {"points": 3.0}, "'points': a ragged entry is an array or a list"),
        ("step", {"time": 2.0}, "'points' is missing at step 1 of episode 0. A missing entry is given as None"),
        ("extend", {"imu": IMU | {"time": [1.5, 3]}}, "'imu/time': the clock runs backwards, from 2.0 to 1.5.*entry 2"),
        ("extend", {"imu": IMU | {"time": [3, 2.5]}}, "'imu/time': the clock runs backwards, from 3.0 to 2.5.*entry 3"),
        ("extend", {"imu": IMU | {"time": [3]}}, "'imu/accel': got 2 entries, but 1 of 'imu/time'.*entry 2.*episode 0"),
        ("extend", {"imu": {"time": [3]}}, "'imu/accel' is missing at entry 2 of the imu axis in episode 0"),
        ("extend", {"imu": IMU | {"gyro": [1, 2]}}, "'imu/gyro' was not in the earlier entries"),
        ("extend", {"imu": IMU | {"accel": np.zeros((2, 4))}}, r"'imu/accel': expected shape \(3,\), got \(4,\)"),
        ("extend", {"imu": IMU | {"time": 3.0}}, "'imu/time': expected a sequence.*give it as .3.0."),
        ("extend", {"imu": IMU, "force": [1.0]}, r"'force': it is on the step axis.*Field\(axis="),
    ],
)
def test_bad_input_names_the_field_and_the_place_and_the_episode_goes_on(store, call, given, message):
    with store.writer(FIELDS) as writer:
        episode = writer.begin()
        episode.step(GOOD)
        episode.extend({"imu": IMU})
        with pytest.raises(rs.InputError, match=message):
            getattr(episode, call)(given)
        episode.step(GOOD)
        episode.extend({"imu": IMU})
    stored = store.episode(0)
    assert (stored["time"].tolist(), stored["imu/time"].tolist()) == ([1, 1], [2] * 4)
    assert listed(stored["points"]) == [GOOD["points"].tolist()] * 2 and len(stored["imu/accel"]) == 4


def test_a_whole_clock_is_checked_too(store):
    with store.writer(FIELDS) as writer, pytest.raises(rs.InputError, match=r"'imu/time'.*backwards.*at entry 2"):
        writer.add({"imu": {"time": [0, 2, 1]}})


def test_each_sensor_may_have_a_thread(store, tiny_blocks):
    with store.writer({name: rs.Field(axis=name) for name in "ab"}, flush_seconds=0) as writer:
        episode = writer.begin()
        sensors = [
            threading.Thread(target=lambda name=name: [episode.extend({name: [at, at]}) for at in range(500)])
            for name in "ab"
        ]
        for sensor in sensors:
            sensor.start()
        for step in range(2000):
            episode.step({"action": step})
        for sensor in sensors:
            sensor.join()
    stored = store.episode(0)
    assert stored["a"].tolist() == stored["b"].tolist() == np.arange(500).repeat(2).tolist()
    assert stored["action"].tolist() == list(range(2000))


@pytest.mark.parametrize("finish", ["discard", "end"])
def test_an_episode_can_be_finished_while_a_sensor_extends_it_and_the_writer_closes(store, finish):
    def follow(episode):
        with contextlib.suppress(rs.InputError):
            while True:
                episode.extend({"imu": {"time": [0.0]}})

    def run(episodes):
        for episode in episodes:
            with contextlib.suppress(rs.InputError):
                getattr(episode, finish)()

    with store.writer(FIELDS) as writer:
        episodes = [writer.begin() for _ in range(8)]
        threads = [threading.Thread(target=follow, args=(each,), daemon=True) for each in episodes]
        for episode, thread in zip(episodes, threads, strict=True):
            episode.step({"action": 1})
            thread.start()
        threads.append(threading.Thread(target=run, args=(episodes,), daemon=True))
        threads[-1].start()
        if finish == "discard":
            threads[-1].join()
    for thread in threads:
        thread.join()
    assert len(store) == (8 if finish == "end" else 0)


def test_nested_fields_lie_on_the_axis_of_their_dict(store):
    with store.writer(FIELDS | {"imu/accel": rs.Field(dtype="float32")}) as writer:
        writer.add({"imu": {"time": [0, 1], "accel": [1, 2]}})
    with store.writer() as writer:
        writer.begin().extend({"imu": {"time": [0], "gyro": [3]}})
    assert {field["axis"] for field in store.info()["fields"]} == {"imu"} and not store.select().lengths.any()


def test_a_refused_step_does_not_settle_the_type_of_a_field_that_was_none(store):
    with store.writer() as writer:
        episode = writer.begin()
        episode.step({"wrist": None, "action": 0})
        with pytest.raises(rs.InputError):
            episode.step({"wrist": [1, 2], "action": "bad"})
        episode.step({"wrist": [1, 2, 3], "action": 0})
    assert listed(store.episode(0)["wrist"]) == [None, [1, 2, 3]]


def test_a_field_that_is_always_none_does_not_look_at_the_store(store, monkeypatch):
    with store.writer() as writer, monkeypatch.context() as patch:
        episode = writer.begin()
        episode.step({"wrist": None, "action": 0})
        patch.setattr(Catalog, "refresh", lambda _: pytest.fail("a step waited for the disk"))
        episode.step({"wrist": None, "action": 0})


def test_seconds_since_1970_widen_a_float32_timestamp(store):
    times = 1.79e9 + np.arange(3) / 30
    with store.writer() as writer:
        writer.add({"timestamp": np.float32([0, 1])})
        with pytest.warns(UserWarning, match="rounded"):
            writer.add({"timestamp": [0.1]})
        episode = writer.begin()
        for time in times.tolist():
            episode.step({"timestamp": time})
    assert store.episode(2)["timestamp"].tolist() == times.tolist()


def test_a_take_whose_source_key_is_stored_is_warned_of(store):
    with store.writer() as writer:
        writer.add({"action": [0]}, source_key="take")
        with pytest.warns(UserWarning, match="episode 0 has the source_key 'take', so this one will not be stored"):
            episode = writer.begin(source_key="take")
        episode.step({"action": 1})
        with pytest.warns(UserWarning, match="episode 1 is not stored"):
            assert episode.end() == 0
