import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rollstore as rs
from tests.support import environment

pytestmark = pytest.mark.filterwarnings("error:samples_per_insert")


def step(replay, at, envs=None):
    if envs is None:
        return replay.add(at, at, 1.0, at + 1, at % 20 == 19)
    return replay.add(np.full(envs, at), np.full(envs, at), np.ones(envs), np.full(envs, at + 1), np.zeros(envs, bool))


def until(is_true):
    limit = time.monotonic() + 60
    while not is_true():
        assert time.monotonic() < limit
        time.sleep(0.002)


def is_held(replay, call):
    until(lambda: call.done() or replay._limiter._waiting)
    return not call.done()


@pytest.fixture
def other():
    """One more thread, which lives through the test."""
    with ThreadPoolExecutor(1) as pool:
        yield pool


@pytest.mark.parametrize("seed", range(3))
def test_a_call_waits_just_while_its_side_is_ahead(store, seed):
    rng = np.random.default_rng(seed)
    ratio, slack, envs = [(4, 5, None), (0.5, 0, 3), (2, 2, 16)][seed]
    with ThreadPoolExecutor(1) as actor, ThreadPoolExecutor(1) as learner:  # noqa: SIM117
        with rs.ReplayBuffer(store, 100, samples_per_insert=ratio, slack=slack) as replay:
            steps = iter(range(10**6))
            for _ in range(50):  # The warm-up is neither held back nor owed.
                actor.submit(step, replay, next(steps), envs).result(60)
            learner.submit(replay.sample, 4).result(60)
            balance, held, holds = -4 / ratio, None, 0
            for _ in range(80):
                size = int(rng.choice([1, 4, 64]))
                acts = rng.random() < 0.5 if held is None else held[1] < 0
                call = actor.submit(step, replay, next(steps), envs) if acts else learner.submit(replay.sample, size)
                change = (envs or 1) if acts else -size / ratio
                if np.sign(change) * balance > slack:
                    assert is_held(replay, call)
                    held, holds = (call, change), holds + 1
                    continue
                call.result(60)
                balance += change
                if held and np.sign(held[1]) * balance <= slack:
                    held[0].result(60)
                    balance, held = balance + held[1], None
                assert not held or not held[0].done()
            assert holds


def test_threads_keep_the_ratio(store):
    replay, drawn, is_over = rs.ReplayBuffer(store, 5000, samples_per_insert=8, slack=10), [], threading.Event()

    def act():
        for at in range(200):
            step(replay, at)

    def learn():
        replay.sample(32)
        has_begun.wait(60)
        while not is_over.is_set():
            drawn.append(len(replay.sample(32)["key"]))

    has_begun = threading.Barrier(3)
    with ThreadPoolExecutor(2) as learners, ThreadPoolExecutor(3) as actors, replay:
        step(replay, 0)
        learning = [learners.submit(learn) for _ in range(2)]
        has_begun.wait(60)
        for each in [actors.submit(act) for _ in range(3)]:
            each.result(100)
        until(lambda: replay._limiter._waiting == 2)
        assert sum(drawn) / 8 == pytest.approx(600, abs=30)
        is_over.set()
    assert [each.result() for each in learning] == [None, None]


@pytest.mark.parametrize("adds, size", [(5, 1), (1, 50)])
def test_a_thread_that_does_both_is_not_held_back(store, adds, size):
    for opened in 1, 2:
        with rs.ReplayBuffer(store, 1000, samples_per_insert=1, slack=2) as replay:
            for at in range(20 * adds):
                step(replay, at)
                if at % adds == 0:
                    replay.sample(size)
            assert len(replay) == opened * 20 * adds


def test_two_threads_that_do_both_never_wait_for_each_other(store):
    def both():
        for call in (lambda: step(replay, 0), lambda: replay.sample(1), lambda: step(replay, 1)):
            call()
            meeting.wait(60)
        for at in range(100):
            step(replay, at)

    meeting = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool, rs.ReplayBuffer(store, 1000, samples_per_insert=1, slack=8) as replay:
        calls = [pool.submit(both) for _ in range(2)]
        until(lambda: any(call.done() for call in calls))
        assert len(replay) > 104


def test_a_reopened_store_is_not_owed(store, other):
    with rs.ReplayBuffer(store, 1000, samples_per_insert=1, slack=5) as replay:
        for at in range(200):
            step(replay, at)
    with rs.ReplayBuffer(store, 1000, samples_per_insert=1, slack=5) as replay:
        other.submit(replay.sample, 1).result(60)
        step(replay, 0)
        other.submit(replay.sample, 10).result(60)
        assert is_held(replay, other.submit(replay.sample, 1))


def test_a_learner_waits_for_the_first_step(store, other):
    with rs.ReplayBuffer(store, 10, samples_per_insert=1) as replay:
        call = other.submit(replay.sample, 1)
        assert is_held(replay, call)
        step(replay, 7)
        assert call.result(60)["action"].tolist() == [7]


def test_an_empty_buffer_says_so_after_the_time_out(store):
    with pytest.raises(rs.InputError, match="empty"):
        rs.ReplayBuffer(store, 10, samples_per_insert=1, timeout=0.01).sample(1)


def test_nobody_waits_for_a_thread_that_has_ended(store, other):
    with rs.ReplayBuffer(store, 10, samples_per_insert=1, slack=0, timeout=1000) as replay:
        with ThreadPoolExecutor(1) as actor:
            actor.submit(step, replay, 0).result(60)
            other.submit(replay.sample, 5).result(60)
            call = other.submit(replay.sample, 5)
            assert is_held(replay, call)
        call.result(60)


def test_close_ends_a_wait(store, other):
    with rs.ReplayBuffer(store, 10, samples_per_insert=1, slack=0, timeout=1000) as replay:
        step(replay, 0)
        replay.sample(1)
        call = other.submit(lambda: [step(replay, at) for at in range(9)])
        assert is_held(replay, call)
    with pytest.raises(rs.InputError, match="replay buffer is closed"):
        call.result(60)


def test_a_silent_side_is_left_behind_until_it_is_back(store, other):
    with rs.ReplayBuffer(store, 100, samples_per_insert=1, slack=2, timeout=0.05) as replay:
        step(replay, 0)
        other.submit(replay.sample, 1).result(60)
        with pytest.warns(UserWarning, match="learners have done nothing for 0.05 seconds") as caught:
            for at in range(1, 50):
                step(replay, at)
        assert ([each.filename for each in caught], len(replay)) == ([__file__], 50)
        other.submit(replay.sample, 1).result(60)
        with pytest.warns(UserWarning, match="learners have done nothing"):
            for at in range(50, 60):
                step(replay, at)


def test_demonstrations_are_not_counted(store, other):
    with rs.ReplayBuffer(store, 100, samples_per_insert=1, slack=10) as replay:
        step(replay, 19)
        replay.flush()
        for _ in range(3):
            other.submit(replay.sample, 100, demos=store.select(), demo_ratio=0.95).result(60)
        assert is_held(replay, other.submit(replay.sample, 1))


def test_a_plain_writers_steps_count_once_they_are_stored(store, other):
    def write(steps):
        with store.writer() as writer:
            writer.add({"observation": np.arange(steps + 1), "action": np.arange(steps), "reward": np.ones(steps)})

    with rs.ReplayBuffer(store, 10, samples_per_insert=2, slack=0) as replay:
        write(500)
        other.submit(replay.sample, 60).result(60)
        call = other.submit(replay.sample, 2)
        assert is_held(replay, call)
        write(30)
        call.result(60)
        assert is_held(replay, other.submit(replay.sample, 2))


ACTOR = """
import sys, rollstore as rs
replay = rs.ReplayBuffer(rs.open(sys.argv[1]), 10, samples_per_insert=2, slack=8, timeout=1000)
replay.add(0, 0, 1.0, 1, True)
replay.flush()
input()
for at in range(10**6):
    replay.add(at, at, 1.0, at + 1, False)
    print(at + 1, flush=True)
"""


def test_an_actor_in_another_process_is_counted_and_held_back_until_it_is_killed(store, other):
    replay = rs.ReplayBuffer(store, 1000, samples_per_insert=2, slack=8, timeout=1000)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment()}
    with subprocess.Popen([sys.executable, "-c", ACTOR, str(store.path)], **pipes) as actor, replay:
        try:
            other.submit(replay.sample, 40).result(200)
            call = other.submit(replay.sample, 10)
            assert is_held(replay, call)
            print(file=actor.stdin, flush=True)
            call.result(60)
            for _ in range(35):  # None of these steps is in the store, since their episode never ends.
                other.submit(replay.sample, 10).result(60)
            while int(actor.stdout.readline()) < 200:
                pass
            other.submit(replay.sample, 10**4).result(60)
            call = other.submit(replay.sample, 1)
        finally:
            actor.kill()
        call.result(60)
        assert len(replay) == 1


def test_an_actor_is_held_back_by_another_buffers_learner(store, other):
    options = {"samples_per_insert": 2, "slack": 4, "timeout": 1000}
    with rs.ReplayBuffer(store, 100, **options) as actor, rs.ReplayBuffer(store, 100, **options) as learner:
        other.submit(step, actor, 19).result(60)
        actor.flush()
        learner.sample(20)
        call = other.submit(lambda: [step(actor, at) for at in range(40)])
        assert is_held(actor, call)
        assert len(actor) == 1 + 10 + 5
        actor.flush()
        learner.close()
        call.result(60)


@pytest.mark.parametrize("name", ["samples_per_insert", "slack", "timeout"])
def test_bad_limits_are_refused(store, name):
    for value in (-1, "1", *([0] if name == "samples_per_insert" else [])):
        with pytest.raises(rs.InputError, match=name):
            rs.ReplayBuffer(store, 10, **{"samples_per_insert": 1, name: value})


def test_a_thread_waits_only_once_for_its_own_first_window(store, other):
    with rs.ReplayBuffer(store, offsets=range(5), pad=False, samples_per_insert=1, timeout=0.01) as replay:
        other.submit(step, replay, 0).result(60)
        assert "no window fits yet" in str(other.submit(replay.sample, 1).exception(60))
        replay._limiter._timeout = 600
        other.submit(step, replay, 1).result(60)
        call = other.submit(replay.sample, 1)
        assert not is_held(replay, call)
        assert "no window fits yet" in str(call.exception())


def test_a_learner_stops_waiting_for_a_window_once_the_buffer_is_full(store, other):
    with rs.ReplayBuffer(store, 40, offsets=range(30), pad=False, samples_per_insert=1, timeout=600) as replay:
        call = other.submit(replay.sample, 1)
        for at in range(40):
            step(replay, at)
        assert "no window fits yet" in str(call.exception(60))
