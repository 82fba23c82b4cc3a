import signal
import subprocess
import time

import ale_py
import gymnasium as gym
import numpy as np
import pytest

import rollstore as rs
from tests.support import assert_same, cli, command, environment, fill

gym.register_envs(ale_py)


def test_replaying_a_pong_episode_gives_its_stored_frames(tmp_path):
    assert "added 2 episodes" in cli("ingest", tmp_path, "ALE/Pong-v5", "--episodes", 2, "--seed", 7).stdout
    episode, env = rs.open(tmp_path).episode(1), gym.make("ALE/Pong-v5")
    assert (episode["seed"], episode["source"], episode["terminated"]) == (8, "ALE/Pong-v5", True)
    frames = [env.reset(seed=8)[0], *(env.step(action)[0] for action in episode["action"])]
    assert np.array_equal(episode["observation"], frames)


@pytest.mark.parametrize("policy", [[], ["--policy", "tests.environments:lean"]])
def test_episodes_do_not_depend_on_the_number_of_workers(tmp_path, policy):
    def recorded(workers):
        cli(
            "ingest",
            tmp_path / str(workers),
            "CartPole-v1",
            "--episodes",
            9,
            "--seed",
            3,
            "--workers",
            workers,
            *policy,
        )
        return {
            each["seed"]: [each["observation"], each["action"]] for each in rs.open(tmp_path / str(workers)).select()
        }

    alone = recorded(1)
    assert sorted(alone) == list(range(3, 12))
    assert_same(recorded(3), alone)


@pytest.mark.parametrize("workers", [1, 2])
def test_steps_is_an_exact_budget_and_pixels_are_kept(tmp_path, workers):
    cli("ingest", tmp_path, "CartPole-v1", "--steps", 45, "--pixels", "--workers", workers)
    snapshot = rs.open(tmp_path).select()
    assert snapshot.lengths.sum() == 45
    assert snapshot[0]["observation/pixels"].shape == (snapshot.lengths[0] + 1, 400, 600, 3)


@pytest.mark.parametrize("workers", [1, 2])
def test_ctrl_c_keeps_what_was_recorded(store, workers):
    arguments = command("ingest", store.path, "Pendulum-v1", "--episodes", 10**7, "--workers", workers)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env=environment()) as process:
        deadline = time.monotonic() + 60
        while not store.facts and time.monotonic() < deadline:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        message = process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert message.startswith("interrupted: ") and f"{store.select().lengths.sum():,} steps kept" in message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["CartPol-v1"], "CartPole"),
        (["CartPole-v1", "--episodes", 0], "at least 1"),
        (["CartPole-v1", "--policy", "nowhere:act"], "No module named 'nowhere'"),
    ],
)
def test_a_bad_request_makes_no_store(tmp_path, arguments, message):
    assert message in cli("ingest", tmp_path / "new", *arguments, code=1).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("workers", [1, 2])
def test_a_failing_policy_is_named(tmp_path, workers):
    result = cli(
        "ingest", tmp_path, "CartPole-v1", "--policy", "tests.environments:broken", "--workers", workers, code=1
    )
    assert "failed at step 0" in result.stderr and "no idea" in result.stderr


def test_an_environment_that_does_not_fit_the_store_changes_nothing(store):
    fill(store, [1])
    assert "field 'observation': expected shape (), got (4,)" in cli("ingest", store.path, "CartPole-v1", code=1).stderr
    assert (len(store), store.facts) == (1, {})
