import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from PIL import Image

import rollstore as rs
from tests.environments import Counting, Ticking


def test_a_step_takes_the_policys_values(store):
    hidden = torch.zeros(2)
    with rs.record(Counting(), store) as env:
        env.reset()
        for step in range(2):
            hidden += 1
            value = torch.tensor(step + 0.5, requires_grad=True) * 2
            env.step(step, log_prob=-1.0 - step, value=value, state=(hidden, {"cell": hidden * 2}))
    batch = rs.collate(list(rs.Transitions(store.select())))
    assert batch["log_prob"].tolist() == [-1, -2]
    assert batch["value"].tolist() == [1, 3] and batch["value"].dtype == torch.float32
    assert batch["state/0"].tolist() == [[1, 1], [2, 2]]
    assert batch["state/1/cell"].tolist() == [[2, 2], [4, 4]]


def test_attached_values_pass_wrappers_and_steps_without_any_are_missing(store):
    with gym.wrappers.RecordEpisodeStatistics(rs.record(Ticking(), store)) as env:
        attach = env.get_wrapper_attr("attach")
        for given in ([None, 1.0, None, 3.0], [None, None], [5.0, None], [None, 6.0]):
            attach(value=9.0)  # for an action that is never taken
            env.reset()
            for value in given:
                if value:
                    attach(value=(reused := np.array(value)))
                    reused += 1
                env.step(0)
    values = [episode["value"].tolist() if "value" in episode else None for episode in store.select()]
    assert values == [[None, 1, None, 3], None, [5, None], [None, 6]]
    assert not store.verify()


def test_a_picture_in_a_document_that_begins_late_is_kept(store):
    picture = Image.new("RGB", (4, 4), "red")
    with rs.record(Ticking(), store) as env:
        env.reset()
        env.step(0)
        env.step(0, thought=[{"type": "image", "image": picture}])
    first, second = store.episode(0)["thought"]
    assert first is None and second[0]["image"].tobytes() == picture.tobytes()


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_values_stay_with_their_steps_in_every_autoreset_mode(store, mode):
    makers = [lambda limit=limit: gym.wrappers.TimeLimit(Ticking(), limit) for limit in (2, 3, 5)]
    with rs.record(SyncVectorEnv(makers, autoreset_mode=mode), store) as env:
        seen, _ = env.reset()
        for step in range(12):
            actions = (np.arange(3) + step) % 2
            seen, _, _, ended, _ = env.step(actions, value=torch.tensor(seen[:, 0] * 10 + actions), said=list("abc"))
            if mode == AutoresetMode.DISABLED and ended.any():
                seen, _ = env.reset(options={"reset_mask": ended})
    assert len(store) > 7
    for episode in store.select():
        assert episode["value"].tolist() == (episode["observation"][:-1, 0] * 10 + episode["action"]).tolist()
        assert not episode["truncated"] or set(episode["said"]) == {{2: "a", 3: "b", 5: "c"}[episode["length"]]}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"value": [1.0, 2.0]}, r"field 'value': expected shape \(\), got \(2,\) at step 1"),
        ({"other": object()}, "field 'other': expected bool, integer or float"),
        ({"reward": 1.0}, "recorded from the environment"),
        ({"observation": {"more": 1}}, "recorded from the environment"),
        ({"policy_version": 1}, "set it in env.attributes"),
        ({"task": 1}, "set it in env.attributes"),
        ({"ahead": 1}, "on the observation axis"),
        ({"step": 1}, "reserved"),
    ],
)
def test_a_bad_value_is_refused_before_the_environment_moves(store, fields, message):
    with rs.record(Ticking(), store, fields={"ahead": rs.Field(axis="observation")}, task="count") as env:
        env.reset()
        env.step(0, value=1.0)
        with pytest.raises(rs.InputError, match=message):
            env.step(0, **fields)
        env.step(0, value=2.0)
    assert store.episode(0)["observation"][:, 0].tolist() == [0, 1, 2]
    assert store.episode(0)["value"].tolist() == [1, 2]


@pytest.mark.parametrize("value", [1.0, [1.0], "ab", torch.zeros(3)])
def test_a_vector_step_needs_a_value_for_each_environment(store, value):
    with rs.record(SyncVectorEnv([Ticking] * 2), store) as env:
        env.reset()
        with pytest.raises(rs.InputError, match="'value': expected a value for each of 2 environments"):
            env.step(np.zeros(2, int), value=value)


@pytest.mark.parametrize("value", [True, False, "shared"])
def test_global_state_is_an_attribute_of_a_gymnasium_episode(store, value):
    with rs.record(gym.make("CartPole-v1"), store, global_state=value) as env:
        env.reset(seed=0)
        env.step(0)
    assert [episode["global_state"] for episode in store.select()] == [value]
