"""Local worker processes, against the same work in one process."""

import multiprocessing
import signal
import subprocess
import time

import pytest

import rollstore as rs
from tests.support import assert_same, command, environment


def episodes(store):
    return [{key: value for key, value in each.items() if key != "created_at"} for each in store.select()]


def test_a_budget_of_steps_gives_the_episodes_and_ids_of_one_process(store, tmp_path):
    shared = rs.open(tmp_path / "shared", create=True)
    for target, workers in ((store, 1), (shared, 2)):
        assert rs.ingest(target, "CartPole-v1", steps=1234, seed=5, workers=workers).steps == 1234
        rs.ingest(target, "CartPole-v1", episodes=1, seed=0)
    assert_same(episodes(shared), episodes(store))
    assert shared.verify() == []


def test_a_dead_worker_is_an_error_and_the_episodes_before_it_are_kept(store, tmp_path, monkeypatch):
    monkeypatch.setenv("KILLED_MARK", str(tmp_path / "killed"))
    with pytest.raises(rs.RollstoreError, match="a worker died with exit code -9"):
        rs.ingest(store, "CartPole-v1", episodes=500, seed=4, policy="tests.environments:lean_and_die_once", workers=2)
    seeds = [episode["seed"] for episode in store.select()]
    assert seeds and seeds == list(range(4, 4 + len(seeds)))
    assert multiprocessing.active_children() == []


def test_workers_end_when_their_parent_is_killed(store):
    arguments = command("ingest", store.path, "Pendulum-v1", "--episodes", 10**7, "--workers", 2)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env=environment()) as process:
        deadline = time.monotonic() + 60
        while not store.facts and time.monotonic() < deadline:
            time.sleep(0.05)
        process.send_signal(signal.SIGKILL)
        # The workers hold the pipe too, so it ends only when all of them have.
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert store.facts and store.verify() == []
