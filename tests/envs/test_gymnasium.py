import contextlib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import rollstore as rs
from rollstore.write import tracks
from tests.environments import Counting, EverySpace, fresh_buffers
from tests.support import assert_holds


def observed(store):
    return sorted((episode["observation"][:, 0].tolist(), episode["reward"].tolist()) for episode in store.select())


BOTH = [([0, 1, 2], [1, 2]), ([10, 11, 12], [11, 12])]


def test_an_env_records_its_episodes_and_keeps_the_unfinished_one(store):
    with rs.record(Counting(), store, task="count") as env:
        for steps in (2, 2, 0, 1):
            env.reset()
            for _ in range(steps):
                env.step(1)
            env.attributes["policy_version"] = steps
    assert observed(store) == [*BOTH, ([30, 31], [31])]
    rows = store.sql("select id, terminated, truncated, policy_version from episodes where task = 'count'").to_pydict()
    assert list(rows.values()) == [[0, 1, 2], [True, True, False], [False] * 3, [None, 2, 0]]
    assert store.facts["action_space"]["n"] == 100


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("processes", [False, True])
def test_every_autoreset_mode_records_the_same_episodes(store, processes, mode):
    if processes:
        inner = AsyncVectorEnv([fresh_buffers] * 2, context="forkserver", autoreset_mode=mode)
    else:
        inner = SyncVectorEnv([Counting] * 2, autoreset_mode=mode)
    SyncVectorEnv([Counting], autoreset_mode=AutoresetMode.NEXT_STEP)  # must not change how `inner` is read
    env = rs.record(inner, store, infos=True)
    env.reset()
    for step in range(5 if mode == AutoresetMode.NEXT_STEP else 4):
        _, _, done, _, _ = env.step(np.array([step, step]))
        if mode == AutoresetMode.DISABLED and done.any():
            env.reset(options={"reset_mask": done})
    env.close()
    assert observed(store) == sorted(BOTH * 2)
    for episode in store.select():
        assert episode["info/seen"].tolist() == episode["observation"][:, 0].tolist()
        assert episode["info/cost"].tolist() == [0.5, 0.5]
        assert episode["metadata"] == {"info/verdict": {"2": "good"}}
    assert store.episode(3)["action"].tolist() == ([3, 4] if mode == AutoresetMode.NEXT_STEP else [2, 3])


def test_final_observations_that_are_overwritten_in_another_process_get_a_warning(store):
    env = rs.record(AsyncVectorEnv([Counting], context="forkserver", autoreset_mode=AutoresetMode.SAME_STEP), store)
    env.reset()
    env.step(np.zeros(1, int))
    with pytest.warns(UserWarning, match="reuses its observation buffer"):
        env.step(np.zeros(1, int))
    env.close()


def test_a_partial_reset_leaves_the_other_environments_running(store):
    env = rs.record(SyncVectorEnv([Counting, Counting], autoreset_mode=AutoresetMode.DISABLED), store)
    env.reset()
    env.step(np.zeros(2, int))
    env.reset(options={"reset_mask": np.array([True, False])})
    env.step(np.zeros(2, int))
    env.close()
    assert observed(store) == [([0, 1], [1]), BOTH[0], ([10, 11], [11])]


@pytest.mark.parametrize("vector", [False, True])
def test_every_kind_of_space(store, vector):
    inner = EverySpace()
    env = rs.record(SyncVectorEnv([lambda: inner]) if vector else inner, store)
    env.reset()
    for _ in range(3):
        env.step(env.action_space.sample())
    env.close()
    seen, acted = zip(*inner.log, strict=True)
    expected = {f"observation/parts/{at}": np.array([each["parts"][at] for each in seen]) for at in range(3)}
    expected["observation/camera"] = np.array([each["camera"] for each in seen])
    expected["observation/mission"] = [each["mission"] for each in seen]
    expected["action/move"] = np.array([each["move"] for each in acted[1:]])
    assert_holds(store.episode(0), expected | {"action/say": [each["say"] for each in acted[1:]], "truncated": True})


def test_a_native_vector_env_keeps_every_real_step(store):
    env = rs.record(gym.make_vec("CartPole-v1", 3), store)
    env.reset(seed=0)
    total = sum(env.step(env.action_space.sample())[1].sum() for _ in range(200))
    env.close()
    assert store.select().lengths.sum() == total


def test_a_value_that_cannot_be_stored_is_refused(store):
    env = gym.wrappers.TransformObservation(Counting(), lambda _: object(), gym.Space())
    with rs.record(env, store) as env, pytest.raises(rs.InputError, match=r"field 'observation': .* got object"):
        env.reset()


class Telling(gym.Wrapper):
    """An endless environment with given infos, the first being that of the reset."""

    def __init__(self, infos):
        super().__init__(gym.make("tests.environments:Ticking-v0").unwrapped)
        self.infos = iter(infos)

    def reset(self, **options):
        return self.env.reset(**options)[0], next(self.infos)

    def step(self, action):
        return *self.env.step(action)[:4], next(self.infos)


def told(store, infos, last_action=0):
    with rs.record(Telling(infos), store, infos=True) as env, contextlib.suppress(rs.InputError):
        env.reset()
        for action in [0] * (len(infos) - 2) + [last_action]:
            env.step(action)
    return store.episode(0)


def test_infos_that_fit_no_column_go_to_metadata_and_a_refused_step_leaves_none(store):
    infos = [{"a": 0, "A": 5, "b": None}, {"a": 1, "A": 6, "b": 1}, {"c": 2}]
    episode = told(store, infos, last_action="bad")
    assert episode["info/a"].tolist() == [0, 1]
    assert episode["metadata"] == {"info/A": {"0": 5, "1": 6}, "info/b": {"0": None, "1": 1}}


def test_an_info_with_a_long_history_gets_a_missing_entry(store, monkeypatch):
    monkeypatch.setattr(tracks, "BLOCK_BYTES", 64)
    episode = told(store, [{"a": at} if at != 30 else {} for at in range(40)])
    assert episode["info/a"].tolist() == [*range(30), None, *range(31, 40)] and episode["metadata"] is None
