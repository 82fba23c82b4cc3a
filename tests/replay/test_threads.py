import inspect
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rollstore as rs
from rollstore.replay.actors import MOST_ENDED_THREADS


def step(add, at, ends=False, **more):
    add(np.array(at), at, 1.0, np.array(at + 1), ends, **more)


def in_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result(60)


def stored(store, name="action"):
    return sorted(store.episode(id)[name].tolist() for id in store.select().ids)


@pytest.fixture
def restless_threads():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(before)


def test_actors_and_learners_share_a_buffer(store, restless_threads):
    def act(number):
        for at in range(200):  # All actors see the same observations, so only the thread tells them apart.
            replay.add(at % 10, number, float(at % 10), at % 10 + 1, at % 10 == 9, policy_version=number)

    def learn(chores):
        while not all(actor.done() for actor in actors):
            batch = replay.sample(16)
            assert (batch["reward"] == batch["observation"]).all()
            assert (batch["next_observation"] == batch["observation"] + 1).all()
            assert (batch["policy_version"] == batch["action"]).all()
            replay.update(batch["key"], batch["reward"])
            replay.write(batch["key"], {"reward": batch["observation"].double()})
            if chores:
                chores.pop()()

    fields = ["observation", "action", "reward", "policy_version"]
    with rs.ReplayBuffer(store, 1000, alpha=0.5, fields=fields) as replay, ThreadPoolExecutor(5) as pool:
        act(0)
        actors = [pool.submit(act, number) for number in (1, 2, 3)]
        learners = [pool.submit(learn, []), pool.submit(learn, [replay.flush, replay.evict, replay.refresh])]
        for each in actors + learners:
            each.result(100)
        assert len(replay) == 800
    assert stored(store) == [[number] * 10 for number in range(4) for _ in range(20)]


def test_every_public_method_takes_the_lock(store):
    class Taken(Exception):
        pass

    class Lock:
        def __enter__(self):
            raise Taken

        __exit__ = None

    replay = rs.ReplayBuffer(store, 10)
    actor = replay.actor()
    replay._lock.held = Lock()
    names = [name for name in dir(replay) if not name.startswith("_")] + ["__len__", "__repr__", "__exit__"]
    methods = [getattr(replay, name) for name in names if inspect.ismethod(getattr(replay, name))]
    assert len(methods) >= 12
    for method in methods:
        parameters = inspect.signature(method).parameters.values()
        with pytest.raises(Taken):
            method(*[None for each in parameters if each.default is each.empty and each.kind != each.VAR_KEYWORD])
    with pytest.raises(Taken):
        step(actor.add, 0)


def test_closing_beside_an_actor_keeps_each_step_that_was_taken(store):
    replay, has_begun = rs.ReplayBuffer(store, 100), threading.Event()

    def act():
        for at in range(10**9):
            try:
                step(replay.add, at, at % 50 == 49)
            except rs.InputError as error:
                return at, str(error)
            has_begun.set()

    with ThreadPoolExecutor(1) as pool:
        actor = pool.submit(act)
        assert has_begun.wait(60)
        replay.close()
        count, message = actor.result(60)
    assert "closed" in message
    assert len(rs.Transitions(store.select())) == count


def test_a_new_thread_goes_on_where_an_ended_one_stopped(store):
    with rs.ReplayBuffer(store, 100) as replay:
        for at in 0, 10, 1, 11, 2:
            in_thread(lambda at=at: step(replay.add, at))
            replay.flush()
        step(replay.add, 20)
        in_thread(lambda: step(replay.add, 21))  # The main thread lives, so its episode is its own.
    assert stored(store) == [[0, 1, 2], [10, 11], [20], [21]]


def test_a_new_thread_knows_that_a_vector_environment_is_about_to_reset(store):
    with rs.ReplayBuffer(store, 100) as replay:
        for at, following, reward, ends in (0, 1, 1.0, True), (1, 5, 0.0, False), (5, 6, 1.0, True):
            arrays = [np.array([each]) for each in (at, at, reward, following, ends)]
            in_thread(lambda arrays=arrays: replay.add(*arrays))
    assert stored(store) == [[0], [5]]


def test_what_nobody_goes_on_with_is_stored(store):
    with rs.ReplayBuffer(store, 100) as replay:
        step(replay.actor().add, -10)
        for number in range(MOST_ENDED_THREADS + 2):
            in_thread(lambda number=number: step(replay.add, 10 * number))
        replay.flush()
        assert stored(store) == [[-10], [0], [10]]
        assert len(store.select("terminated or truncated")) == 0
        assert len(replay) == MOST_ENDED_THREADS + 3


@pytest.mark.parametrize("by_thread", [True, False])
def test_windows_run_on_through_actors_that_last_one_episode(store, by_thread):
    with rs.ReplayBuffer(store, 100, offsets=[0, 1, 2], across_episodes=True) as replay:
        for at in 0, 10, 20:
            if by_thread:
                in_thread(lambda at=at: step(replay.add, at, True))
            else:
                step(replay.actor().add, at, True)
        assert replay.sample(20)["action"].unique(dim=0).tolist() == [[0, 10, 20]]


def test_an_actor_keeps_its_episodes_on_any_thread(store):
    with rs.ReplayBuffer(store, 100) as replay, ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as two:
        actors = [replay.actor(), replay.actor()]
        for at in range(4):
            step(replay.add, at, who=2)
            for who, actor in enumerate(actors):
                (one, two)[(at + who) % 2].submit(step, actor.add, at, who=who).result()
    assert stored(store, "who") == [[0] * 4, [1] * 4, [2] * 4]


def test_an_environment_that_moves_between_threads_is_pointed_to_actor(store):
    with rs.ReplayBuffer(store, 100) as replay, ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as two:
        with pytest.warns(UserWarning, match=r"move between threads.*actor\(\)"):
            for at in range(30):
                (one, two)[at % 2].submit(step, replay.add, at).result()
        assert len(replay) == 30


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_does_not_wait_for_a_thread_that_it_lacks(store):
    replay = rs.ReplayBuffer(store, 10)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(replay._lock.held.acquire).result()
        if not (child := os.fork()):
            try:
                len(replay)
            except rs.InputError as error:
                os._exit(7 if "forked" in str(error) else 1)
            finally:
                os._exit(1)
        pool.submit(replay._lock.held.release).result()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_cannot_add_to_its_parents_episodes(store):
    with rs.ReplayBuffer(store, 10, samples_per_insert=1) as replay:
        step(replay.add, 0)
        if not (child := os.fork()):
            try:
                step(replay.add, 1)
            except rs.InputError as error:
                os._exit(7 if "forked" in str(error) else 1)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        step(replay.add, 1)
    assert stored(store) == [[0, 1]]


def test_observations_that_are_normalised_anew_need_not_cut_episodes(store, tmp_path):
    def play(replay):
        for at in range(120):
            replay.add(np.array(at / (at + 1)), at, 1.0, np.array((at + 1) / (at + 1.5)), at % 60 == 59)

    with rs.ReplayBuffer(store, 200, detect_resets=False) as replay:
        play(replay)
    assert stored(store) == [list(range(60)), list(range(60, 120))]
    assert store.episode(1)["observation"].tolist() == [60 / 61] + [at / (at + 0.5) for at in range(61, 121)]
    with rs.ReplayBuffer(rs.open(tmp_path / "other", create=True), 200) as replay:
        with pytest.warns(UserWarning, match="detect_resets=False") as caught:
            play(replay)
        assert caught[0].filename == __file__


def test_without_detection_a_step_that_only_resets_is_still_left_out(store):
    with rs.ReplayBuffer(store, 200, detect_resets=False) as replay:
        for at in range(5):
            replay.add(np.full(2, at + 0.5), [at, at + 10], np.zeros(2), np.full(2, at + 1.0), [at == 1, False])
    assert stored(store) == [[0, 1], [3, 4], [10, 11, 12, 13, 14]]
