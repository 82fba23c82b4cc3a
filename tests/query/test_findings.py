"""Idle ends, gaps and duplicates are found, and the printed commands make them go."""

import json
import shlex
from time import sleep

import numpy as np
import pytest

import rollstore as rs
from rollstore.analysis import idle
from rollstore.query import sql
from rollstore.read.selection import Selection
from rollstore.store import database_of
from tests.support import SPARSE_FIELDS, cli, ramp_frames, sample

IMU = {"imu": rs.Field(axis="imu"), "imu/time": rs.Field(axis="imu", clock=True)}


def rows(store, query):
    return [tuple(row.values()) for row in store.sql(query).to_pylist()]


def found(snapshot):
    return {each["kind"]: each["episodes"] for each in snapshot.info(stats=True)["findings"]}


def path(seed, head, tail, moving=100):
    """Six joints, of which the last is not used, and a gripper in other units."""
    rng = np.random.default_rng(seed)
    phase = np.clip(np.arange(head + moving + tail + 1) - head, 0, moving)[:, None] / moving
    joints = rng.normal(size=6) + np.sin(phase * rng.uniform(6, 12, 6)) * [1, 1, 0.5, 0.5, 0.2, 0]
    return np.hstack([joints, 100.0 * (phase > 0.5)])


def demonstration(seed, head, tail, kind="position", noise=0.002):
    wanted = path(seed, head, tail)
    state = wanted + np.random.default_rng(seed).normal(0, noise, wanted.shape)
    action = wanted[1:] if kind == "position" else np.hstack([np.diff(wanted[:, :6], axis=0), wanted[1:, 6:]])
    return {"observation/state": state.round(3), "action": action}


@pytest.mark.parametrize("noise", [0, 0.0003, 0.01])
@pytest.mark.parametrize("kind", ["position", "velocity"])
def test_idle_ends_are_found_to_within_a_few_steps(store, kind, noise):
    ends = [(0, 0), (30, 0), (0, 45), (25, 300), (6, 6)] * 6
    with store.writer() as writer:
        for seed, (head, tail) in enumerate(ends):
            writer.add(demonstration(seed, head, tail, kind, noise))
    wanted = [(id, head, head + 100) for id, (head, tail) in enumerate(ends) if max(head, tail) > 10]
    np.testing.assert_allclose(rows(store, "from idle_ends order by id"), wanted, atol=3)


def test_what_is_not_idle(tmp_path):
    rng, sweep = np.random.default_rng(0), np.linspace(0, 1, 2000)[:, None] * [1, -2, 3, 1, 2, 1]
    gentle, waiting = (1 - np.cos(sweep / sweep[-1] * np.pi)) * sweep[-1], demonstration(0, 40, 40)
    velocities = np.repeat([[1.0, 0.5], [-1, 0], [0, 1]], 50, 0)
    cases = {
        "a slow sweep": {"observation": sweep, "action": sweep},
        "a gentle start": {"observation": gentle, "action": gentle},
        "constant velocities": {"observation": velocities.cumsum(0), "action": velocities},
        "constant velocities and no state": {"action": velocities},
        "random actions": {"observation": np.zeros((99, 3)), "action": rng.random((99, 3))},
        "no motion at all": {"observation": np.ones((99, 3)), "action": np.ones((99, 3))},
        "a game": waiting | {"action": np.repeat([0, 2, 0], 60)},
        "a world that moves": waiting | {"observation/ball": np.sin(np.arange(181) / 5)},
        "nothing but NaN": {"observation": np.full((99, 3), np.nan), "action": np.full((99, 3), np.inf)},
    }
    for name, fields in cases.items():
        with (store := rs.open(tmp_path / name, create=True)).writer() as writer:
            writer.add(fields)
        assert not rows(store, "from idle_ends"), name


def test_a_reward_is_never_idle_at_the_end_and_a_long_episode_is_read_at_its_ends(store, monkeypatch):
    with store.writer() as writer:
        for step in (179, 159, 100):
            writer.add(demonstration(0, 40, 40) | {"reward": np.arange(180) == step}, terminated=True)
    whole = rows(store, "from idle_ends order by id")
    np.testing.assert_allclose([stop for _, _, stop in whole], [180, 160, 140], atol=3)
    assert "makes 2 of them truncated" in store.select().info(stats=True)["findings"][0]["warning"]
    monkeypatch.setattr(idle, "_MOST_STEPS", 80)
    np.testing.assert_allclose(rows(store, "from idle_ends order by id"), whole, atol=3)


@pytest.mark.parametrize(
    ("name", "starts"),
    [
        ("lerobot-g1-v2.1", [(20, 50), (15, 28)]),
        ("hdf5-robosuite-lift", [(65, 80)]),
        ("minari-door-human-v2", []),
        ("npz-imitation-cartpole", []),
        ("verifiers-wordle", []),
    ],
)
def test_real_recordings(store, name, starts):
    """The ranges were read off plots of the joints. Before it sets off, the lifting arm twitches once."""
    rs.ingest(store, sample(f"public/{name}"), skip_bad=True)
    ends = rows(store, "select start from idle_ends order by id")
    assert len(ends) == len(starts) and all(low <= at <= high for (at,), (low, high) in zip(ends, starts, strict=True))
    assert not rows(store, "from gaps") and not rows(store, "from duplicates")


def test_gaps_and_their_steps(store):
    rng, steps, imu = np.random.default_rng(0), np.arange(40) / 10, np.arange(400) / 100
    clocks = [
        (steps + rng.uniform(-0.015, 0.015, 40), imu),
        (np.delete(np.arange(41) / 10, 8), imu),  # a dropped frame
        (steps, np.delete(imu, range(125, 158))),
        (steps, np.append(imu, 9)),  # after the last step
        (rng.exponential(1, 40).cumsum(), rng.exponential(1, 400).cumsum()),
        (steps, np.sort(rng.uniform(0, 3, 400)) + (np.arange(400) > 200)),
        (steps, np.arange(400) // 20 / 5 + np.arange(400) % 20 / 10_000),  # bursts
    ]
    with store.writer(IMU) as writer:
        for timestamp, time in clocks:
            writer.add({"timestamp": timestamp, "action": rng.random(40), "imu": {"time": time}})
    assert rows(store, "select episode_id, step, clock, round(seconds, 2) from gaps where episode_id < 5") == [
        (1, 7, "timestamp", 0.2),
        *((2, step, "imu/time", 0.34) for step in range(12, 16)),
    ]
    assert found(store.select()) == {"gaps": [1, 2, 5]}
    assert found(store.select(steps="step < 10")) == {"gaps": [1]}


def test_duplicates_have_equal_content(store):
    frames, other = ramp_frames(5, (8, 8, 3)), ramp_frames(5, (8, 8, 3))
    other[4, 7, 7, 2] += 1
    boxes = [np.ones((2, 2)), None, np.ones((1, 2)), np.ones((0, 2)), None]
    fields = {"observation": frames, "action": [0, np.nan, 2, 3, 4], "note": list("abcde"), "boxes": boxes}
    changes = [
        {"observation": other},
        {"note": ["ab", "", "c", "d", "e"]},
        {"boxes": [boxes[2], None, boxes[0], *boxes[3:]]},
        {"boxes": [boxes[0], boxes[3], boxes[2], None, None]},
    ]
    with store.writer(SPARSE_FIELDS) as writer:
        for change in ({}, *changes):
            writer.add(fields | change, total_reward=np.nan)
        writer.add(fields, total_reward=np.nan, task="another")
        writer.flush()
        writer.add(fields | {"timestamp": np.arange(5.0)}, total_reward=np.nan, source="elsewhere", episode_index=3)
        writer.add(fields | changes[0], total_reward=np.nan)
    store.annotate("good", {6: True})
    assert rows(store, "from duplicates") == [(6, 0), (7, 1)]
    assert rows(store, "select original from duplicates where id = 7") == [(1,)]
    assert found(store.select("id > 0")) == {"duplicates": [7]}


def test_no_episodes_and_empty_ones_have_no_findings(store):
    assert found(store.select()) == {} and not rows(store, "from idle_ends, gaps, duplicates")
    with store.writer() as writer:
        for _ in range(2):
            writer.add({}, total_reward=1)
    assert found(store.select()) == found(store.select("false")) == {}


def test_only_a_whole_group_is_a_duplicate(store):
    with store.writer() as writer:
        for group, answers in enumerate(["aab", "aac", "baa", "ab", "dd"]):
            for answer in answers:
                writer.add({}, messages=[{"role": "assistant", "content": answer}], group_id=group, total_reward=1)
    assert rows(store, "from duplicates") == [(6, 2), (7, 0), (8, 1)]


def run(command, code=0):
    program, *arguments = shlex.split(command)
    assert program == "rollstore"
    cli(*arguments, input="y\n", code=code)


def test_the_printed_commands_deal_with_the_findings_and_change_nothing_a_second_time(tmp_path):
    store = rs.open(tmp_path / "it's a $store", create=True)
    with store.writer() as writer:
        for seed, head, gap in [(0, 30, 0), (1, 0, 2), (1, 0, 2), (2, 40, 1), (3, 0, 0)]:
            steps = np.arange(100 + 2 * head)
            writer.add(demonstration(seed, head, head) | {"timestamp": steps / 20 + gap * (steps > 70)})
    assert found(store.select()) == {"idle": [0, 3], "gaps": [1, 2, 3], "duplicates": [2]}
    printed = cli("info", store.path, "--stats").stdout.splitlines()
    commands = [line for line in printed if line.startswith("  rollstore ")]
    for command in commands:
        run(command)
    cleaned = rows(store, "select id, length from episodes"), rows(store, "select * from steps")
    np.testing.assert_allclose(cleaned[0], [(0, 100), (1, 100), (3, 100), (4, 100)], atol=2)
    assert json.loads(cli("info", store.path, "--stats", "--format", "json").stdout)[0]["findings"] == []
    intervals = np.diff(rs.Windows(store.select(steps="clock_gap is not true"), [0, 1]).batch(range(390))["timestamp"])
    assert intervals.max() < 0.06
    for command, code in zip(commands, (1, 0, 1), strict=True):
        run(command, code)
    assert (rows(store, "select id, length from episodes"), rows(store, "select * from steps")) == cleaned


def test_commands_stay_short_and_keep_to_their_snapshot(store):
    with store.writer() as writer:
        for number in range(3000):
            writer.add({"action": [number // 2]})
    (whole,) = store.select().info(stats=True)["findings"]
    assert len(whole["episodes"]) == 1500 and len(whole["command"]) < len(store.path) + 70
    (part,) = store.select("id < 6").info(stats=True)["findings"]
    run(part["command"])
    assert store.select("id < 8").ids.tolist() == [0, 2, 4, 6, 7] and len(store) == 2997


@pytest.mark.parametrize("view", ["idle_ends", "gaps", "duplicates"])
def test_a_view_stops_examining_episodes_when_its_query_runs_out_of_time(store, monkeypatch, view):
    with store.writer() as writer:
        for _ in range(50):
            writer.add({"action": np.zeros((30, 2)), "timestamp": np.arange(30.0)})
    scans, examined, make = [], [], sql.Scan

    def outlast_the_limit(selection, positions=None):
        examined.extend(np.atleast_1d(positions))
        while not scans[0].is_stopped:
            sleep(0.01)

    monkeypatch.setattr(sql, "Scan", lambda *arguments: scans.append(make(*arguments)) or scans[0])
    monkeypatch.setattr(Selection, "check", outlast_the_limit)
    with pytest.raises(rs.QueryError, match="was stopped"):
        sql.run_sql(database_of(store).version(), f"from {view}", None, seconds=0.5)
    assert len(examined) <= 1


def test_a_condition_on_the_id_spares_the_other_episodes(store, monkeypatch):
    with store.writer() as writer:
        for _ in range(6):
            writer.add({"action": np.zeros((30, 2))})
    examined = []
    monkeypatch.setattr(Selection, "check", lambda selection, position: examined.append(selection.ids[position]))
    assert rows(store, "from idle_ends where id between 2 and 3") == [] and examined == [2, 3]
