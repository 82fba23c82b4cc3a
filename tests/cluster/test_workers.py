"""Local worker processes, against the same work in one process."""

import multiprocessing
import signal
import subprocess
import time
from collections import Counter

import pytest

import rollstore as rs
from rollstore.jobs.tasks import Block, SharedBudget
from tests.support import assert_same, command, environment


@pytest.fixture
def events(tmp_path, monkeypatch):
    (path := tmp_path / "events").touch()
    monkeypatch.setenv("EVENTS", str(path))
    return lambda: Counter(path.read_text().split())


def test_a_budget_of_steps_gives_the_episodes_of_one_process_with_one_cut_short_for_each_worker(store, tmp_path):
    shared = rs.open(tmp_path / "shared", create=True)
    summary = rs.ingest(shared, "CartPole-v1", steps=1234, seed=5, workers=2)
    assert (summary.episodes, summary.steps, shared.select().lengths.sum()) == (len(shared), 1234, 1234)
    rs.ingest(store, "CartPole-v1", episodes=len(shared), seed=5)
    played = sorted(shared.select(), key=lambda episode: episode["seed"])
    for episode, whole in zip(played, store.select(), strict=True):
        assert episode["seed"] == whole["seed"]
        assert_same(episode["observation"], whole["observation"][: episode["length"] + 1])
    assert sum(not episode["terminated"] for episode in played) <= 2
    assert shared.verify() == []


def test_every_step_is_kept_and_shown_as_it_is_made(store, events):
    shown = set()
    options = {"steps": 200, "seed": 0, "workers": 2, "progress": lambda summary, _: shown.add(summary.steps)}
    rs.ingest(store, "tests.environments:Endless-v0", **options)
    assert events() == {"make": 3, "reset": 2, "step": 200}  # The first is made to check the request.
    assert (len(store), store.select().lengths.sum()) == (2, 200)
    assert shown - {0, 200}


def test_a_long_episode_holds_back_no_other(store, events):
    """What is committed while the workers play is what a kill would leave."""
    deadline, committed = time.monotonic() + 60, []

    def interrupt_once_committed(*_):
        if not committed and (len(store) == 29 or time.monotonic() > deadline):
            committed.append(sorted(episode["seed"] for episode in store.select()))
            signal.raise_signal(signal.SIGINT)

    options = {"episodes": 30, "steps": 10**9, "seed": 0, "workers": 2, "progress": interrupt_once_committed}
    with pytest.raises(KeyboardInterrupt):
        rs.ingest(store, "tests.environments:FirstIsEndless-v0", **options)
    assert committed == [list(range(1, 30))]
    assert (len(store), events()["make"]) == (30, 3)


def test_a_dead_worker_is_an_error_and_the_others_episodes_are_kept(store, events):
    with pytest.raises(rs.RollstoreError, match="a worker died with exit code -9"):
        rs.ingest(store, "tests.environments:DiesInThird-v0", episodes=500, seed=0, workers=2)
    assert store.select("seed = 0").lengths.tolist() == [events()["step"] - 3]
    assert multiprocessing.active_children() == []


def test_a_worker_that_is_killed_while_it_counts_holds_up_nobody():
    budget = SharedBudget(Block(0, 1, 1), 2)
    budget._lock.acquire()
    assert budget.take(True, should_stop=lambda: True) is None


def test_an_error_after_a_first_step_is_kept_leaves_its_id_taken(store):
    with pytest.raises(rs.RollstoreError, match="a/b"):
        rs.ingest(store, "tests.environments:ClashingInfo-v0", episodes=2, workers=2, infos=True)
    kept = store.select().ids.tolist()
    with store.writer() as writer:
        writer.add({"reward": [9.0]})
    assert kept and len(set(store.select().ids.tolist())) == len(kept) + 1


def test_ctrl_c_while_workers_load_stores_nothing(store):
    sent = []

    def interrupt_once(*_):
        if not sent:
            sent.append(multiprocessing.active_children())
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        rs.ingest(store, "CartPole-v1", workers=2, progress=interrupt_once)
    assert (len(sent[0]), len(store)) == (2, 0)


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
