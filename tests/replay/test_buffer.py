import gymnasium as gym
import numpy as np
import pytest
import torch

import rollstore as rs
from tests.support import assert_same, fill, picture, run_python


def play(replay, first, length, terminated=True):
    for step in range(first, first + length):
        replay.add(np.array(step), step, 1.0, np.array(step + 1), terminated and step == first + length - 1)


def drawn(replay, name="action"):
    return sorted(set(replay.sample(4000)[name].tolist()))


def like_dataset(batch, data):
    everything = data.batch(range(len(data)))["key"].tolist()
    return data.batch([everything.index(key) for key in batch["key"].tolist()])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shape", [{"n_step": 3, "gamma": 0.5, "frame_stack": 2}, {"offsets": [-1, 0, 2]}])
def test_batches_equal_the_datasets_wherever_the_steps_lie(store, shape, seed):
    rng, look = np.random.default_rng(seed), {"resize": (4, 6), "channels_first": True} if seed % 2 else {}
    replay, batches = rs.ReplayBuffer(store, 150, **shape, **look), []

    def observe():
        frame = rng.integers(256, size=(8, 8, 3), dtype=np.uint8)
        return {"state": rng.random(2), "frame": frame, "text": str(rng.random()), "file": picture(tuple(frame[0, 0]))}

    for _ in range(90):
        observation, length = observe(), rng.choice([1, 2, 5, 12])
        for step in range(1, length + 1):
            following, ends = observe(), rng.random() < 0.5
            replay.add(observation, step, rng.random(), following, step == length and ends, step == length and not ends)
            observation = following
        batches.append(replay.sample(8))
        rng.choice([replay.flush, store.compact, replay.refresh, replay.refresh, replay.refresh])()
    replay.close()
    data = (rs.Windows if "offsets" in shape else rs.Transitions)(store.select(), **shape, **look)
    for batch in batches:
        assert_same(batch, like_dataset(batch, data))
    newest = data.batch(range(len(data) - 150, len(data)))["key"].unique(dim=0)
    for buffer in replay, rs.ReplayBuffer(store, 150, **shape, fields=["action"]):
        assert len(buffer) == 150
        assert torch.equal(buffer.sample(3000)["key"].unique(dim=0), newest)


def test_steps_are_drawn_at_once_and_keys_outlast_the_commit(store):
    with rs.ReplayBuffer(store, 100, n_step=3, gamma=0.5, alpha=1, eps=0) as replay:
        with pytest.raises(rs.InputError, match="empty"):
            replay.sample(1)
        play(replay, 0, 2, terminated=False)
        batch = replay.sample(100)
        assert set(zip(batch["reward"].tolist(), batch["discount"].tolist(), strict=True)) == {(1.5, 0.25), (1, 0.5)}
        play(replay, 2, 1)
        replay.flush()
        replay.update(batch["key"], batch["action"] * 4)
        replay.update([[0, 2]], [0])
        assert drawn(replay) == [1]
        play(replay, 10, 1)
        assert (replay.sample(4000)["action"] == 10).float().mean() == pytest.approx(0.5, abs=0.05)
    assert store.episode(0)["priority"].tolist() == [0, 4, 0]


def test_an_update_never_reaches_the_step_that_took_a_slot(store):
    with rs.ReplayBuffer(store, 2, alpha=1, eps=0) as replay:
        play(replay, 0, 2)
        keys = replay.sample(50)["key"]
        play(replay, 10, 2)
        assert len(replay) == 2
        replay.update(keys, torch.zeros(50))
        assert drawn(replay) == [10, 11]


def test_an_endless_task_is_cut_and_a_jump_begins_a_new_episode(store):
    with rs.ReplayBuffer(store, max_length=4) as replay:
        play(replay, 0, 6, terminated=False)
        play(replay, 20, 1, terminated=False)
    found = [(e["observation"].tolist(), e["truncated"]) for e in store.select()]
    assert found == [([0, 1, 2, 3, 4], True), ([4, 5, 6], False), ([20, 21], False)]
    with pytest.raises(rs.InputError, match="closed"):
        play(replay, 0, 1)


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_vector_environments_give_the_episodes_that_the_recorder_does(store, tmp_path, mode):
    other = rs.open(tmp_path / "other", create=True)
    env = gym.make_vec("CartPole-v1", 3, "sync", vector_kwargs={"autoreset_mode": mode})
    env = rs.record(env, other)
    env.action_space.seed(0)
    with rs.ReplayBuffer(store, autoreset_mode=mode) as replay:
        observations, _ = env.reset(seed=0)
        for _ in range(100):
            actions = env.action_space.sample()
            following, rewards, terminated, truncated, info = env.step(actions)
            replay.add(observations, torch.tensor(actions), rewards, following, terminated, truncated, info=info)
            observations = following
            if mode == gym.vector.AutoresetMode.DISABLED and terminated.any():
                observations, _ = env.reset(options={"reset_mask": terminated})
    env.close()
    ours, theirs = (
        each.sql("select observation, action, reward, terminated from episodes order by all") for each in (store, other)
    )
    assert len(ours) > 9 and ours.to_pylist() == theirs.to_pylist()


def test_a_bad_step_changes_nothing(store):
    with rs.ReplayBuffer(store) as replay:
        play(replay, 0, 1, terminated=False)
        for observation in (1, 7):
            with pytest.raises(rs.InputError, match="field 'action': expected shape"):
                replay.add(np.array(observation), [1, 2], 0.0, np.array(2), False)
        with pytest.raises(rs.InputError, match="alpha above 0"):
            replay.update([[0, 0]], [1])
        play(replay, 1, 1)
    assert [episode["observation"].tolist() for episode in store.select()] == [[0, 1, 2]]


def test_a_refresh_brings_others_episodes_and_reads_only_what_is_new(store, monkeypatch):
    from rollstore.storage.rows import Rows

    fill(store, [1] * 500)
    replay, counts, take, read_index = rs.ReplayBuffer(store), [], Rows.take, Rows.read_index
    run_python(
        "import sys, rollstore as rs; from tests.support import fill; fill(rs.open(sys.argv[1]), [2, 3])", store.path
    )
    monkeypatch.setattr(Rows, "take", lambda rows, at, names: counts.append(len(at)) or take(rows, at, names))
    monkeypatch.setattr(
        Rows, "read_index", lambda rows, at: counts.append(len((index := read_index(rows, at)).ids)) or index
    )
    assert (replay.refresh(), replay.refresh(), len(replay), max(counts)) == (2, 0, 505, 2)


def test_deleted_episodes_leave_the_buffer(store):
    with rs.ReplayBuffer(store, 5, alpha=1, eps=0) as replay:
        for first in (0, 10, 20):
            play(replay, first, 2)
        replay.flush()
        replay.update([[2, 0], [2, 1]], [0, 3])
        store.delete("id = 1")
        store.compact()
        replay.refresh()
        play(replay, 30, 1)
        replay.update([[1, 0], [1, 1]], [0, 0])
        assert (len(replay), drawn(replay)) == (4, [1, 21, 30])


def test_disk_is_freed_only_on_eviction(store):
    demos, rng = fill(store, [3]), np.random.default_rng(0)
    with rs.ReplayBuffer(store, 25) as replay:
        for step in range(100):
            frame = rng.integers(256, size=(64, 64), dtype=np.uint8)
            replay.add(np.array(step), step, 0.0, np.array(step + 1), step % 10 == 9, frame=frame)
        replay.sample(4, demos=demos)
        replay.flush()
        assert len(store) == 11
        assert replay.evict() == 7
        assert drawn(replay) == list(range(75, 100))
        del demos
    del replay
    store.compact()
    assert store.select().ids.tolist() == [0, 8, 9, 10]
    assert store.info()["bytes"] < 40 * 64 * 64


def test_after_a_kill_the_buffer_is_back_with_its_priorities(store):
    code = """
        import os, sys, rollstore as rs
        from tests.replay.test_buffer import play
        replay = rs.ReplayBuffer(rs.open(sys.argv[1]), alpha=1)
        play(replay, 0, 3)
        replay.sample(1)
        replay.update([[0, 0], [0, 1], [0, 2]], [1, 0, -3])
        replay.flush()
        play(replay, 10, 3, terminated=False)
        os.kill(os.getpid(), 9)
    """
    run_python(code, store.path, check=False)
    batch = rs.ReplayBuffer(store, alpha=1, beta=1, eps=0).sample(8000)
    assert np.bincount(batch["action"]) / 8000 == pytest.approx([0.25, 0, 0.75], abs=0.02)
    assert batch["weight"].tolist() == pytest.approx((1 / (1 + batch["action"])).tolist())


def test_demonstrations_are_mixed_in_at_a_ratio(store, tmp_path):
    shown = rs.open(tmp_path / "demos", create=True)
    with shown.writer() as writer:
        writer.add({"observation": [50, 51], "action": [50], "reward": np.ones(1, np.float32)}, task="shown")
    with rs.ReplayBuffer(store, alpha=1, eps=0) as replay:
        assert replay.sample(2, demos=shown.select(), demo_ratio=1)["action"].tolist() == [50, 50]
        play(replay, 0, 1)
        batch = replay.sample(8, demos=shown.select(), demo_ratio=0.25)
        assert batch["action"].tolist() == [0] * 6 + [50] * 2
        assert batch["is_demo"].tolist() == [False] * 6 + [True] * 2
        assert batch["weight"].tolist() == batch["reward"].tolist() == [1] * 8
        replay.update(batch["key"], [2] * 6 + [0] * 2)
    assert store.episode(0)["priority"].tolist() == [2]


def test_a_wrong_autoreset_mode_does_not_pass_silently(store):
    def play(replay):
        env = gym.make_vec("CartPole-v1", 2, "sync", {"autoreset_mode": "SameStep"}, max_episode_steps=3)
        observations, actions = env.reset(seed=0)[0], np.zeros(2, int)
        for _ in range(4):
            following, rewards, terminated, truncated, _ = env.step(actions)
            replay.add(observations, actions, rewards, following, terminated, truncated)
            observations = following

    with rs.ReplayBuffer(store, autoreset_mode="SameStep") as replay, pytest.raises(rs.InputError, match="info="):
        play(replay)
    with rs.ReplayBuffer(store) as replay, pytest.warns(UserWarning, match="autoreset_mode='SameStep'"):
        play(replay)


def test_batches_keep_their_keys_through_an_eviction(store):
    with rs.ReplayBuffer(store, capacity=2) as replay:
        for step in range(4):
            replay.add(np.array([step]), 0, 1.0, np.array([step + 1]), True)
            replay.flush()
        keys = replay.sample(2).keys()
        assert replay.evict() == 2 and replay.sample(2).keys() == keys
