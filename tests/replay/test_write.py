"""Writing values back into a replay buffer."""

import time

import numpy as np
import pytest
import torch

import rollstore as rs
from rollstore.replay import overlays, saving
from rollstore.store import database_of
from tests.replay.test_buffer import play
from tests.support import run_python


def by_key(replay, name):
    """Every step's value, and None where it is missing."""
    batch = replay.sample(1500)
    real = batch.get(f"{name}_mask", torch.ones(1500)).tolist()
    found = zip(batch["key"].tolist(), batch[name].tolist(), real, strict=True)
    return {tuple(key): value if is_real else None for key, value, is_real in found}


@pytest.mark.parametrize("seed", range(3))
def test_draws_show_what_was_last_written_whatever_happens_between(store, seed, monkeypatch):
    monkeypatch.setattr(overlays, "_SAVED_AT_ONCE", 300)
    rng, offsets = np.random.default_rng(seed), [-1, 0, 1, 2]
    options = {"offsets": offsets, **[{}, {"pad": False}, {"across_episodes": True}][seed]}
    replay, number, fields = rs.ReplayBuffer(store, 30, **options), 0, ("state", "sparse", "fresh", "observation/h")
    model = {name: {} for name in fields}  # by the step's number, which is its action

    def add(count):
        nonlocal number
        for _ in range(count):
            sparse = None if number % 3 else float(number)
            seen, following = ({"x": float(at)} for at in (number, number + 1))
            replay.add(seen, number, 0.0, following, number % 7 == 6, state=np.full(2, number, "f"), sparse=sparse)
            model["state"][number], model["sparse"][number], number = [number] * 2, sparse, number + 1

    def check(batch):
        real = batch.get("action_mask", torch.ones_like(batch["action"], dtype=bool))
        for name in filter(model.get, fields):
            shown = zip(batch[name][real].tolist(), batch.get(f"{name}_mask", real)[real].tolist(), strict=True)
            expected = [model[name].get(action) for action in batch["action"][real].tolist()]
            assert [value if exists else None for value, exists in shown] == expected
        return real

    add(10)
    for turn in range(24):
        batch = replay.sample(4)
        real, held = check(batch), batch["state"].clone()
        add(rng.integers(4))
        if turn % 3 == 2:
            [replay.flush, replay.evict, store.compact, replay.refresh][turn // 3 % 4]()
        name = fields[turn % 4]
        values = rng.random((4, 4, 2) if name == "state" else (4, 4), np.float32)
        replay.write(batch["key"], {name: torch.tensor(values, requires_grad=True)})
        real &= batch["action"][:, 1:2] >= number - 30
        model[name].update(zip(batch["action"][real].tolist(), values[real.numpy()].tolist(), strict=True))
        assert torch.equal(batch["state"], held)
        check(replay.sample(64))
    replay.close()
    check(rs.ReplayBuffer(store, 20, offsets=[0]).sample(200))
    assert store.verify() == []


def test_sums_see_new_rewards_and_the_recording_stays(store):
    with rs.ReplayBuffer(store, n_step=2, gamma=0.5) as replay:
        play(replay, 0, 3, terminated=False)
        replay.write([[0, 1], [0, 1], [-1, 0], [7, 0], [0, 3], [0, -1]], {"reward": [9, 4, 9, 9, 9, 9]})
        assert by_key(replay, "reward") == {(0, 0): 3, (0, 1): 4.5, (0, 2): 1}
        play(replay, 3, 1)
        assert by_key(replay, "reward") == {(0, 0): 3, (0, 1): 4.5, (0, 2): 1.5, (0, 3): 1}
    assert store.episode(0)["reward"].tolist() == [1, 4, 1, 1]
    store.annotate("reward", {0: None})
    assert store.episode(0)["reward"].tolist() == [1, 1, 1, 1]


def test_padding_is_passed_over_though_it_has_since_been_played(store):
    with rs.ReplayBuffer(store, offsets=range(3)) as replay:
        play(replay, 0, 1, terminated=False)
        early = replay.sample(1)
        play(replay, 1, 2, terminated=False)
        replay.write(early["key"], {"action": [[7, 7, 7]], "observation": [[7, 7, 7]]})
        replay.sample(50)  # Now the key has been drawn again, and only the mask tells.
        replay.write(early["key"], {"reward": [[7, 7, 7]]}, mask=early["reward_mask"])
    episode = store.episode(0)
    assert [episode[name].tolist() for name in ("action", "reward")] == [[7, 1, 2], [7, 1, 1]]
    assert episode["observation"].tolist() == [7, 7, 2, 3]


def test_renamed_unread_and_final_entries_can_be_written(store):
    with rs.ReplayBuffer(store, fields={"seen": "observation"}) as replay:
        play(replay, 0, 2)
        replay.flush()
        play(replay, 10, 2, terminated=False)
        replay.write([[0, 2], [1, 0]], {"seen": [-1, -2], "action": [-3, -4]})
        assert by_key(replay, "next_seen") == {(0, 0): 1, (0, 1): -1, (1, 0): 11, (1, 1): 12}
        assert "action" not in replay.sample(1)
    assert [store.episode(id)["action"].tolist() for id in (0, 1)] == [[0, 1], [-4, 11]]


def test_a_mask_tells_a_vector_from_a_window(store):
    with rs.ReplayBuffer(store, offsets=range(2)) as replay:
        play(replay, 0, 2)
        replay.write([[0, 0], [0, 1]], {"vector": np.ones((2, 2))}, mask=[True, False])
        replay.write([[0, 0]], {"number": np.ones((1, 2))})
    assert store.episode(0)["vector"].tolist() == [[1, 1], [None, None]]
    assert store.episode(0)["number"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"action": [0.5]}, "'action': expected dtype int64"),
        ({"action": [[1, 2, 3]]}, r"expected shape \(1,\), or \(1, 2\) for whole windows"),
        ({"action": [1, 2]}, "each of 1 keys"),
        ({"terminated": [True]}, "plain numbers of a step"),
        ({"is_first": [True]}, "entry that batches make"),
        ({"next_observation": [1]}, "entry that batches make"),
        ({"action_mask": [1]}, "entry that batches make"),
        ({"priority": [1.0]}, "set by update"),
        ({"key": [1]}, "reserved"),
        ({"Action": [1]}, "ignores case"),
        ({"note": ["text"]}, "got text"),
    ],
)
def test_a_refused_write_changes_nothing(store, values, message):
    with rs.ReplayBuffer(store, offsets=[0, 1]) as replay:
        play(replay, 0, 1)
        with pytest.raises(rs.InputError, match=message):
            replay.write([[0, 0]], {"reward": [5.0], "fresh": [1.0]} | values)
        batch = replay.sample(1)
        assert batch["reward"].tolist() == [[1, 1]] and "fresh" not in batch
    assert not database_of(store).version().annotations
    with pytest.raises(rs.InputError, match="closed"):
        replay.write([[0, 0]], {"reward": [5.0]})


def test_unsaved_values_outlast_annotations_widening_and_other_buffers(store):
    with store.writer() as writer:
        writer.add({"action": np.arange(3, dtype=np.int8)})
    with rs.ReplayBuffer(store) as one, rs.ReplayBuffer(store) as other:
        one.write([[0, 0]], {"action": [10], "h": [1.0]})
        other.write([[0, 1]], {"action": [11], "h": [2.0]})
        store.annotate("action", {0: np.array([5, 5, 1000])})
        other.flush()
        one.refresh()
        assert by_key(one, "action") == {(0, 0): 10, (0, 1): 11, (0, 2): 1000}
    assert by_key(rs.ReplayBuffer(store), "h") == {(0, 0): 1, (0, 1): 2, (0, 2): None}
    assert store.episode(0)["action"].tolist() == [10, 11, 1000]


def test_values_are_saved_each_minute_and_then_take_no_memory(store, monkeypatch):
    monkeypatch.setattr(saving, "SAVE_SECONDS", 0)
    with rs.ReplayBuffer(store, 4) as replay:
        play(replay, 0, 2)
        replay.flush()
        replay.write([[0, 1]], {"action": [9]})
        assert store.episode(0)["action"].tolist() == [0, 9]
        replay.refresh()
        assert not replay._contents.pool.written["action"].by_row


def test_a_buffer_on_a_tag_keeps_values_to_itself(store):
    with rs.ReplayBuffer(store) as replay:
        play(replay, 0, 2)
    store.tag("before")
    with rs.ReplayBuffer(rs.open(database_of(store).folder.uri, version="before")) as replay:
        replay.write([[0, 1]], {"h": [9]})
        replay.flush()
        assert by_key(replay, "h") == {(0, 0): None, (0, 1): 9}
    assert "h" not in store.episode(0)


def test_values_are_saved_though_only_draws_follow(store, monkeypatch):
    with rs.ReplayBuffer(store) as replay:
        play(replay, 0, 2)
        replay.flush()
        replay.write([[0, 1]], {"action": [9]})
        later = time.monotonic() + 61
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", lambda: later)
            replay.sample(1)
        assert store.episode(0)["action"].tolist() == [0, 9]


def test_a_learner_saves_its_values_at_exit_and_its_forked_child_does_not(store):
    with rs.ReplayBuffer(store) as replay:
        play(replay, 0, 2)
    code = """
        import os, sys, rollstore as rs
        store = rs.open(sys.argv[1])
        replay = rs.ReplayBuffer(store)
        replay.write([[0, 1]], {"action": [9]})
        if not os.fork():
            sys.exit()
        assert os.wait()[1] == 0 and store.episode(0)["action"].tolist() == [0, 1]
    """
    run_python(code, database_of(store).folder.uri)
    assert store.episode(0)["action"].tolist() == [0, 9]


@pytest.mark.parametrize("name", ["goal", "goal_offset", "goal_mask"])
def test_the_entries_that_goals_make_cannot_be_written(store, name):
    with rs.ReplayBuffer(store, goals=rs.Goals("observation")) as replay:
        play(replay, 0, 3)
        with pytest.raises(rs.InputError, match="an entry that batches make"):
            replay.write([[0, 0]], {name: [1]})
        assert replay.sample(4)["goal"].shape == (4,)


def test_padding_is_remembered_when_another_episode_is_deleted(store):
    with rs.ReplayBuffer(store, offsets=range(3)) as replay:
        play(replay, 0, 2)
        play(replay, 10, 1, terminated=False)
        replay.flush()
        assert [1, 0] in replay.sample(99)["key"].tolist()
        play(replay, 11, 2, terminated=False)
        store.delete("id = 0")
        replay.refresh()
        replay.write([[1, 0]], {"action": [[7, 7, 7]]})
    assert store.episode(1)["action"].tolist() == [7, 11, 12]


def test_a_window_from_before_a_deletion_is_not_written_to_other_steps_after_a_later_draw(store):
    with rs.ReplayBuffer(store, offsets=range(3), across_episodes=True, alpha=1, eps=0) as replay:
        for number in range(4):
            play(replay, 10 * number, 2)
        replay.flush()
        assert [0, 1, 10] in replay.sample(200)["action"].tolist()
        replay.update([[0, 0]], [0])
        store.delete("id = 1")
        replay.refresh()
        assert [2, 0] in replay.sample(200)["key"].tolist()
        replay.write([[0, 0], [2, 0]], {"action": [[7, 7, 7], [8, 8, 8]]})
        replay.write([[0, 0]], {"action": [[7, 7, 7]]})
    assert [store.episode(id)["action"].tolist() for id in (0, 2, 3)] == [[7, 7], [8, 8], [8, 31]]


def test_a_repeated_write_is_checked_and_follows_a_wider_column(store):
    with store.writer() as writer:
        writer.add({"action": np.arange(3, dtype=np.int8)})
    with rs.ReplayBuffer(store) as replay:
        replay.write([[0, 0]], {"action": torch.tensor([5])})
        for values, message in (([1000], "cannot hold"), ([1, 2], "each of 1 keys"), ([[1]], "expected shape")):
            with pytest.raises(rs.InputError, match=message):
                replay.write([[0, 0]], {"action": torch.tensor(values)})
        store.annotate("action", {0: np.array([5, 5, 1000])})
        replay.refresh()
        replay.write([[0, 0]], {"action": torch.tensor([2000])})
    assert store.episode(0)["action"].tolist() == [2000, 5, 1000]


def test_evicting_other_episodes_loses_no_part_of_a_window(store):
    with rs.ReplayBuffer(store, 4, offsets=range(3), across_episodes=True) as replay:
        play(replay, 0, 2)
        play(replay, 10, 2)
        replay.flush()
        play(replay, 20, 2, terminated=False)
        assert [1, 0] in replay.sample(99)["key"].tolist()
        assert replay.evict() == 1
        replay.write([[1, 0]], {"action": [[7, 7, 7]]})
    assert [store.episode(id)["action"].tolist() for id in (1, 2)] == [[7, 7], [7, 21]]
