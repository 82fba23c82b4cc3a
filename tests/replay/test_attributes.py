import numpy as np
import pytest
import torch

import rollstore as rs


def step(replay, at, ends=False, **more):
    replay.add(np.array(at), at, 1.0, np.array(at + 1), ends, **more)


def drawn(replay, name):
    batch = replay.sample(500)
    return dict(zip(batch["action"].tolist(), np.asarray(batch[name]).tolist(), strict=True))


def test_attributes_are_drawn_at_once_and_stored_as_a_writers_are(store):
    fields = {name: name for name in ("action", "policy_version", "group_id")}
    fields |= {"robot": rs.Field(axis="episode"), "goal": rs.Field(axis="episode")}
    fields |= {"metadata": rs.Field(axis="episode")}
    with rs.ReplayBuffer(store, 100, fields=fields) as replay:
        goal = np.array([1.0, 2.0])
        step(replay, 0, policy_version=3, group_id=7, robot="a", goal=goal, metadata={"seed": 1})
        goal[:] = 0
        assert drawn(replay, "policy_version") == {0: 3}
        step(replay, 1, policy_version=2, robot="b")
        step(replay, 2, True, policy_version=np.int64(4), robot=None)
        step(replay, 10, policy_version=torch.tensor(5), group_id=8, robot="c", goal=goal, metadata={})
        for _ in range(2):
            assert drawn(replay, "policy_version") == {0: 2, 1: 2, 2: 2, 10: 5}
            assert drawn(replay, "robot") == {0: "b", 1: "b", 2: "b", 10: "c"}
            assert drawn(replay, "goal") == {0: [1, 2], 1: [1, 2], 2: [1, 2], 10: [0, 0]}
            assert not [name for name in replay.sample(1) if "mask" in name]
            replay.flush()
    assert store.select("policy_version = 2 and group_id = 7 and robot = 'b' and metadata like '%seed%'").ids == [0]
    assert len(store.select("policy_version = 5")) == 1


def test_other_keywords_stay_fields_of_the_step(store):
    with rs.ReplayBuffer(store, 100) as replay:
        step(replay, 0, task=1, actor=2, policy_version=0)
        step(replay, 1, True, task=3, actor=4, policy_version=0)
        assert "policy_version" not in replay.sample(1)
    assert (store.episode(0)["task"].tolist(), store.episode(0)["actor"].tolist()) == ([1, 3], [2, 4])


def test_a_vector_takes_one_value_or_one_for_each_environment(store):
    with rs.ReplayBuffer(store, 100, fields=["action", "policy_version", "group_id"]) as replay:
        arrays = np.zeros(2), np.arange(2), np.ones(2), np.ones(2), np.zeros(2, bool)
        with pytest.raises(rs.InputError, match="one for each of 2 environments"):
            replay.add(*arrays, group_id=[1, 2, 3])
        replay.add(*arrays, policy_version=4, group_id=torch.tensor([5, 6]), source="sim")
        assert (drawn(replay, "policy_version"), drawn(replay, "group_id")) == ({0: 4, 1: 4}, {0: 5, 1: 6})
    assert len(store.select("source = 'sim'")) == 2


def test_a_step_and_its_attributes_are_taken_or_refused_together(store):
    with rs.ReplayBuffer(store, 100, fields=["action", "policy_version"]) as replay:
        with pytest.raises(rs.InputError, match="policy_version"):
            step(replay, 0, policy_version="new")
        step(replay, 0, policy_version=5)
        with pytest.raises(rs.InputError, match="policy_version"):
            step(replay, 1, policy_version=1.5)
        with pytest.raises(rs.InputError, match="log_prob"):
            step(replay, 1, policy_version=1, log_prob=0.0)
        assert drawn(replay, "policy_version") == {0: 5}
    assert len(store.select()) == 1


def test_attributes_outlast_a_cut_but_not_an_end(store):
    with rs.ReplayBuffer(store, 100, max_length=2, fields={"metadata": rs.Field(axis="episode")}) as replay:
        step(replay, 0, group_id=1, policy_version=0, metadata=(metadata := {"seed": 1}))
        metadata["seed"] = 2
        step(replay, 1, policy_version=1)
        step(replay, 2, True, policy_version=2)
        step(replay, 3, True)
    rows = store.sql("select group_id, policy_version from episodes order by id").to_pylist()
    assert [list(row.values()) for row in rows] == [[1, 0], [1, 2], [None, None]]
    assert len(store.select("metadata like '%1%'")) == 2


def test_an_attribute_may_outgrow_its_type(store):
    fields = {"action": "action", "group_id": "group_id", "level": rs.Field(axis="episode")}
    with rs.ReplayBuffer(store, 100, fields=fields) as replay:
        first, second = replay.actor(), replay.actor()
        step(first, 0, level=1, group_id=1)
        assert drawn(replay, "level") == {0: 1}
        with pytest.warns(UserWarning, match="both as integers and as text"):
            step(second, 10, level=0.5, group_id="b")
        assert drawn(replay, "level") == {0: 1, 10: 0.5}
        assert drawn(replay, "group_id") == {0: "1", 10: "b"}


def test_priorities_that_actors_give_are_those_of_a_learner(store):
    learner = rs.ReplayBuffer(store, 100, alpha=1, eps=0)
    with rs.ReplayBuffer(store, 100) as actor:
        for at, priority in enumerate([0.0, 3.0, 0.0]):
            step(actor, at, at == 2, priority=priority)
    learner.refresh()
    assert set(learner.sample(100)["action"].tolist()) == {1}


@pytest.mark.parametrize("name", ["metadata", "source", "length"])
def test_a_dict_under_an_attributes_name_is_fields_of_the_step(store, name):
    with rs.ReplayBuffer(store, 100) as replay:
        for at in range(3):
            step(replay, at, at == 2, **{name: {"phase": at * 10}})
        assert drawn(replay, f"{name}/phase") == {0: 0, 1: 10, 2: 20}
    assert store.select()[0][f"{name}/phase"].tolist() == [0, 10, 20]
