import itertools
import pickle

import numpy as np
import pytest
import torch

import rollstore as rs
from tests import reference
from tests.support import assert_same

FIELDS = {"imu": rs.Field(axis="imu"), "imu/time": rs.Field(axis="imu", clock=True)}


def added(store, *episodes, fields=FIELDS, fps=None):
    with store.writer(fields, facts={"fps": fps} if fps else None) as writer:
        for episode in episodes:
            writer.add(episode)
    return store.select()


def robot(steps=6, start=0.0):
    """Ten steps a second and a hundred readings, whose values are their numbers."""
    imu = {"time": start + np.arange(10 * steps) / 100, "accel": np.arange(10 * steps)}
    return {"timestamp": start + np.arange(steps) / 10, "action": np.arange(steps), "imu": imu}


def everything(data):
    return data.batch(np.arange(len(data)))


def shown(batch, name):
    """None where it is masked."""
    return np.where(batch[f"{name}_mask"], batch[name].numpy(), None).tolist()


def uneven_times(rng, count, period):
    """Multiples of 1/256 s, so that ties are exact: with jitter, doubles and holes."""
    return np.cumsum(rng.choice([period, period, period, period - 1, period + 1, 0, 3 * period], count)) / 256


def test_windows_in_seconds_agree_with_the_reference(store, read_path):
    rng, episodes = np.random.default_rng(len(read_path.name)), []
    with store.writer(FIELDS, facts={"fps": 32}) as writer:
        for at in range(16):
            steps, readings, fps = int(rng.integers(1, 20)), int(rng.choice([1, 2, 30, 70])), [32, 16][at % 5 == 4]
            start = 2.0**30 * (at % 3 == 1)
            fields = {"action": rng.random((steps, 3), np.float32), "observation": rng.random(steps + at % 2)}
            fields["said"] = [f"{at}.{step}" for step in range(steps)]
            if at % 3:
                fields["timestamp"] = start + uneven_times(rng, steps, 8)
            if at % 4 != 3:
                fields["imu/time"] = start + uneven_times(rng, readings, 2) + rng.integers(-8, 9) / 256
                fields["imu/accel"] = rng.random((readings, 2))
                fields["imu/frame"] = rng.integers(0, 255, (readings, 32, 32, 3), np.uint8)
            id = writer.add(fields, **({"fps": fps} if fps != 32 else {}))
            episodes.append(fields | {"id": id, "length": steps, "fps": fps})
    snapshot = read_path(store).select()
    for match, tolerance, pad in itertools.product(("nearest", "before"), (None, 0, 5 / 256), (True, False)):
        near, far = (np.append(rng.integers(-most, most, 3), 0) / 256 for most in (12, 150))
        offsets = {"action": near, "observation": far if pad else near, "said": near}
        offsets |= {"imu/accel": far if pad else near, "imu/time": near, "imu/frame": near[:2]}
        items = reference.timed_windows(episodes, offsets, pad, match, tolerance)
        options = {"unit": "seconds", "match": match, "tolerance": tolerance}
        if not items:
            with pytest.raises(rs.InputError, match="no episode is long enough"):
                rs.Windows(snapshot, offsets, pad, **options)
            continue
        got, expected = (
            everything(rs.Windows(snapshot, offsets, pad, **options)),
            reference.batch(items, range(len(items))),
        )
        assert_same(reference.without_full_masks(got), reference.without_full_masks(expected), f"{options} {pad}")


def test_a_frame_across_a_hole_is_masked(store):
    snapshot = added(store, {"timestamp": [0, 0.1, 0.7, 0.8], "action": np.arange(4)}, fps=10)
    batch = everything(rs.Windows(snapshot, {"action": [0.1, 0.2, 0.7]}, unit="seconds"))
    assert shown(batch, "action")[0] == [1, None, 2]
    assert batch["action"][0].tolist() == [1, 1, 2]


@pytest.mark.parametrize(("dtype", "start"), [(np.float32, 0), (np.float64, 0), (np.float64, 1.7e9)])
def test_a_regular_clock_gives_the_windows_that_steps_give(store, dtype, start):
    episodes = [
        {"timestamp": (start + np.arange(steps) / 30).astype(dtype), "action": np.arange(steps)}
        | {"observation": np.arange(steps + final)}
        for steps, final in ((18000, 1), (18000, 0), (1, 1), (7, 0))
    ]
    snapshot, steps = added(store, *episodes, fps=30), np.array([-7, -1, 0, 1, 2, 5])
    for match, pad in itertools.product(("nearest", "before"), (True, False)):
        expected = everything(rs.Windows(snapshot, steps, pad))
        assert_same(everything(rs.Windows(snapshot, steps / 30, pad, unit="seconds", match=match)), dict(expected))


def test_jitter_masks_nothing_within_an_episode(store):
    times = (np.arange(3000) + np.random.default_rng(0).uniform(-0.2, 0.2, 3000)) / 30
    snapshot = added(store, {"timestamp": times, "action": np.arange(3000)})
    for match in ("nearest", "before"):
        batch = everything(rs.Windows(snapshot, [-0.05, 1 / 30], unit="seconds", match=match))
        assert batch["action_mask"][3:-3].all()


def test_before_never_gives_a_later_entry(store):
    imu = {"time": 1.7e9 + np.array([1e-6, 0.1, 0.2 + 1e-6]), "accel": [1, 2, 3]}
    snapshot = added(store, {"timestamp": 1.7e9 + np.array([0, 0.1, 0.2]), "imu": imu})
    batch = everything(rs.Windows(snapshot, {"imu/accel": [0]}, unit="seconds", match="before"))
    assert (batch["imu/accel"].tolist(), shown(batch, "imu/accel")) == ([[0], [2], [2]], [[None], [2], [2]])


def test_each_episode_goes_by_its_own_rate(store):
    added(store, {"action": np.arange(9)}, fps=30)
    assert rs.Windows(store.select(), [0.06], unit="seconds", tolerance=0.02)[0]["action"].tolist() == [2]
    data = rs.Windows(added(store, {"action": np.arange(9)}, fps=10), [0.1, 0.2], unit="seconds")
    assert data.batch([0, 9])["action"].tolist() == [[3, 6], [1, 2]]


def test_a_declared_clock_comes_first_and_observations_can_have_their_own(store):
    fields = {"t": rs.Field(clock=True), "observation/t": rs.Field(clock=True)}
    episode = {"t": [0, 1, 2], "timestamp": [9.0, 8, 7], "action": [0, 1, 2]}
    episode["observation"] = {"t": [-1, 0, 1, 2], "x": [0, 1, 2, 3]}
    data = rs.Windows(added(store, episode, fields=fields), {"action": [1], "observation/x": [0]}, unit="seconds")
    batch = everything(data)
    assert (shown(batch, "action"), shown(batch, "observation/x")) == ([[1], [2], [None]], [[1], [2], [3]])


def test_every_dataset_reads_another_axis_at_its_steps_times(store):
    snapshot = added(store, robot(3), {"action": [7]})
    for data in (rs.Transitions(snapshot, fields=["imu/accel"]), rs.Windows(snapshot, {}, fields=["imu/accel"])):
        assert shown(everything(data), "imu/accel") == [0, 10, 20, None]
    assert shown(everything(rs.Windows(snapshot, {"imu/accel": [-1, 1]})), "imu/accel")[:3] == [
        [None, 10],
        [0, 20],
        [10, None],
    ]
    clips = torch.utils.data.DataLoader(rs.ClipStream(snapshot, 2, 2, fields=["imu/accel"]), batch_size=2)
    assert shown(next(iter(clips)), "imu/accel") == [[0, 20]] * 2
    assert "imu/accel" not in everything(rs.Transitions(snapshot))


def test_missing_and_ragged_entries_are_found_by_time(store):
    imu = {"time": [0, 0.05, 0.1], "accel": [1, None, 3], "points": [[[1]], [[2], [3]], None]}
    fields = FIELDS | {"imu/points": rs.Field(axis="imu", ragged=True)}
    snapshot = added(store, {"timestamp": [0.0], "imu": imu}, fields=fields)
    item = rs.Windows(snapshot, [0, 0.05, 0.1, 0.5], unit="seconds", fields=["imu"])[0]
    assert shown(item, "imu/accel") == [1, None, 3, None]
    assert item["imu/points_mask"].tolist() == [[True, False], [True, True], [False, False], [False, False]]
    assert item["imu/points"][:2, :, 0].tolist() == [[1, 0], [2, 3]]


def test_samplers_know_where_each_episodes_windows_begin(store):
    late = robot() | {"timestamp": np.arange(6) / 10 - 0.2}
    data = rs.Windows(added(store, robot(), late), {"imu/accel": [-0.05, 0]}, pad=False, unit="seconds")
    keys = everything(data)["key"]
    assert keys.tolist() == [[0, step] for step in range(1, 6)] + [[1, step] for step in range(3, 6)]
    (drawn,) = rs.EpisodeAwareSampler(data, 16, drop_n_first_frames=2, drop_n_last_frames=1)
    assert sorted(data.batch(drawn)["key"].tolist()) == [[0, 2], [0, 3], [0, 4], [1, 3], [1, 4]]
    sampler = rs.PrioritizedSampler(data, 8, alpha=1)
    sampler.update(keys, [0, 0, 0, 0, 0, 0, 1e9, 0])
    assert data.batch(next(iter(sampler)))["key"].tolist() == [[1, 4]] * 8


@pytest.mark.parametrize("place", ["store", "bucket"])
def test_windows_across_clocks_are_checked_fetched_and_pickled(place, request):
    store = request.getfixturevalue(place)
    added(store, robot(), robot(start=1.7e9))
    data = rs.Windows(rs.open(store.path, check=True).select(), {"imu/accel": [-0.01, 0]}, unit="seconds")
    assert data[1]["imu/accel"].tolist() == [9, 10]
    for each in (pickle.loads(pickle.dumps(data)), data):
        assert shown(each.batch([6, 11]), "imu/accel") == [[None, 0], [49, 50]]


@pytest.mark.parametrize(
    ("times", "problem"),
    [
        ([0, 0.2, 0.1], "runs backwards, from 0.2 to 0.1 at entry 2"),
        ([0, np.nan, 0.2], "is nan at entry 1"),
        ([0, None, 0.2], "has missing entries"),
    ],
)
def test_a_bad_timestamp_is_an_error_once_it_is_used_as_a_clock(store, times, problem):
    snapshot = added(store, robot(3), {"timestamp": times, "action": np.arange(3)})
    assert len(everything(rs.Windows(snapshot, [0, 1]))["action"]) == 6
    data = rs.Windows(snapshot, {"action": [0.1]}, unit="seconds")
    assert data[0]["action"].tolist() == [1]
    with pytest.raises(rs.InputError, match=f"field 'timestamp' is the clock .* in episode 1 it {problem}"):
        everything(data)
    store.annotate("timestamp", {1: [0, 0.1, 0.2]})
    assert rs.Windows(store.select(), {"action": [0.1]}, unit="seconds")[3]["action"].tolist() == [1]


def test_errors_point_to_a_way_that_works(store):
    episode = {name: value for name, value in robot().items() if name != "timestamp"}
    snapshot = added(store, episode, fields={"imu": rs.Field(axis="imu")})
    with pytest.raises(rs.InputError, match=r"no steps.*Field\(clock=True\)"):
        rs.Windows(snapshot, {"imu/accel": [0]}, unit="seconds")
    store.writer(fields={"imu/time": rs.Field(clock=True)}).close()
    with pytest.raises(rs.InputError, match=r"frame rate of episode 0.*annotate fps"):
        rs.Windows(store.select(), {"imu/accel": [0]}, unit="seconds")
    store.annotate("fps", {0: 10})
    assert rs.Windows(store.select(), {"imu/accel": [0]}, unit="seconds")[2]["imu/accel"].tolist() == [20]
    for options, message in (({"match": "after"}, "match must be one of"), ({"tolerance": -1}, "tolerance must be")):
        with pytest.raises(rs.InputError, match=message):
            rs.Windows(snapshot, [0], **options)


def test_bursts_mask_nothing_but_a_lost_burst_is_masked(store):
    times = np.repeat(np.arange(50) * 0.02, 4) + np.tile(np.arange(4) * 2e-5, 50)
    lost = times[(times < 0.39) | (times > 0.41)]
    episodes = [{"timestamp": np.arange(28) / 30, "imu": {"time": each, "accel": each}} for each in (times, lost)]
    batch = everything(rs.Windows(added(store, *episodes), {"imu/accel": [0]}, unit="seconds"))
    assert np.flatnonzero(~batch["imu/accel_mask"].numpy()).tolist() == [28 + 12]


def test_long_pauses_in_a_short_episode_are_masked(store):
    times = np.array([0, 0.1, 0.2, 0.3, 60, 60.1, 60.2, 120, 120.1])
    data = rs.Windows(added(store, {"timestamp": times, "action": np.arange(9)}), {"action": [0.1]}, unit="seconds")
    assert [row[0] for row in shown(everything(data), "action")] == [1, 2, 3, None, 5, 6, None, 8, None]


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_infinite_tolerance_gives_the_latest_event_however_old(store):
    events = ({"time": [-5.0], "said": [7]}, {"time": [0.5, 0.6], "said": [8, 9]})
    snapshot = added(store, *({"timestamp": [0.0, 1.0, 900.0], "imu": each} for each in events))
    for match, expected in (("before", [7, 7, 7, None, 9, 9]), ("nearest", [7, 7, 7, 8, 9, 9])):
        data = rs.Windows(snapshot, {"imu/said": [0]}, unit="seconds", match=match, tolerance=float("inf"))
        assert [row[0] for row in shown(everything(data), "imu/said")] == expected


@pytest.mark.parametrize(
    ("times", "message"),
    [(1.79e9 + np.arange(6) / 10, r"episode 1.*imu/time.*same zero"), (np.arange(6) * 100.0, r"episode 1.*seconds")],
)
def test_a_clock_with_another_zero_or_unit_is_warned_of_once(store, times, message):
    snapshot = added(store, robot(), *[robot() | {"timestamp": times}] * 2, fps=10)
    data = rs.Windows(snapshot, {"imu/accel": [0], "action": [0.1]}, unit="seconds")
    with pytest.warns(UserWarning, match=message) as caught:
        for item in range(len(data)):
            data.batch([item])
    assert len(caught) == 1
