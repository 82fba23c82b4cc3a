"""Windows that only fit, and windows that run across episodes."""

import itertools
import threading
from collections import Counter

import numpy as np
import pytest
import torch

import rollstore as rs
from tests.replay.test_buffer import like_dataset, play
from tests.support import assert_same
from tests.train.test_clocks import FIELDS


def keys_of(batch):
    return list(map(tuple, batch["key"].tolist()))


@pytest.mark.parametrize("offsets", [[-1, 0, 2], {"observation": [0, 3], "action": [-2], "is_last": [2]}])
def test_windows_that_fit_are_the_datasets_but_for_evicted_keys(store, offsets):
    with rs.ReplayBuffer(store, 21, offsets=offsets, pad=False) as replay:
        for number, length in enumerate([12, 1, 3, 6]):
            play(replay, 100 * number, length)
            replay.flush()
        play(replay, 900, 5, terminated=False)
        batch, many = replay.sample(2000), [key for _ in range(150) for key in keys_of(replay.sample(2))]
    data = rs.Windows(store.select(), offsets, pad=False)
    expected = like_dataset(batch, data)
    if "is_last" in batch:  # The open episode had no last step yet.
        expected["is_last"][batch["key"][:, 0] == store.select().ids[-1]] = False
    assert_same(batch, expected)
    held = {key for key in keys_of(data.batch(range(len(data)))) if key[0] or key[1] >= 6}
    assert set(keys_of(batch)) == set(many) == held
    assert max((counts := Counter(keys_of(batch))).values()) < 1.5 * min(counts.values())


@pytest.mark.parametrize("size", [10, 3000])
@pytest.mark.parametrize("options", [{"pad": False}, {"across_episodes": True}])
def test_priorities_hold_among_the_windows_that_fit(store, options, size):
    with rs.ReplayBuffer(store, offsets=range(98), alpha=1, beta=1, eps=0, **options) as replay:
        play(replay, 0, 100)
        replay.sample(1)
        replay.update([[0, step] for step in range(100)], [10, 30, 60] + [1] * 97)
        batches = [replay.sample(size) for _ in range(3000 // size)]
        steps = torch.cat([batch["key"][:, 1] for batch in batches])
        assert np.allclose(np.bincount(steps) / 3000, [0.1, 0.3, 0.6], atol=0.04)
        priorities = torch.tensor([10, 30, 60])[batches[0]["key"][:, 1]]
        assert torch.allclose(batches[0]["weight"], priorities.min() / priorities)
        replay.update([[0, step] for step in range(3)], [0, 0, 0])
        with pytest.raises(rs.InputError, match="every window that fits has priority 0"):
            replay.sample(size)


@pytest.mark.parametrize("options", [{"pad": False}, {"across_episodes": True}])
def test_an_error_says_that_no_window_fits_yet(store, options):
    with rs.ReplayBuffer(store, offsets=range(4), **options) as replay:
        play(replay, 0, 3, terminated=False)
        with pytest.raises(rs.InputError, match="no window fits yet"):
            replay.sample(1)
        play(replay, 3, 1, terminated=False)
        assert replay.sample(2)["action"].tolist() == [[0, 1, 2, 3]] * 2


def test_a_learner_that_is_held_back_waits_for_the_first_window(store):
    with rs.ReplayBuffer(store, offsets=range(4), pad=False, samples_per_insert=1) as replay:
        play(replay, 0, 1)
        actor = threading.Timer(0.2, play, (replay, 10, 4))
        actor.start()
        assert replay.sample(1)["action"].tolist() == [[10, 11, 12, 13]]
        actor.join()


def test_windows_in_seconds_fit_by_the_clock(store):
    options = {"offsets": {"action": [-0.2, 0.1]}, "unit": "seconds", "pad": False}
    with rs.ReplayBuffer(store, fields=FIELDS, **options) as replay:
        for step in range(6):
            replay.add(step, step, 0.0, step + 1, False, timestamp=step / 10)
        assert replay.sample(200)["action"].unique(dim=0).tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad": False}, "need offsets"),
        ({"across_episodes": True}, "need offsets"),
        ({"offsets": [0], "pad": 0.0}, "True or False"),
        ({"offsets": {"action": [0]}, "across_episodes": True}, "one list of offsets"),
        ({"offsets": [0.1], "unit": "seconds", "across_episodes": True}, "in steps"),
    ],
)
def test_options_that_cannot_hold_are_refused(store, options, message):
    with pytest.raises(rs.InputError, match=message):
        rs.ReplayBuffer(store, **options)


@pytest.mark.parametrize("seed", range(3))
def test_a_window_follows_its_environment_across_episodes(store, seed):
    rng, offsets, streams = np.random.default_rng(seed), [[0, 1, 2, 3, 4], [-2, 0, 3], [4, -1]][seed], ([], [], [])
    seen, starts = np.arange(3) * 1000.0, np.ones(3, bool)
    with rs.ReplayBuffer(store, 60, offsets=offsets, across_episodes=True, autoreset_mode="Disabled") as replay:
        for time in range(45):
            ends, dies = rng.random(3) < 0.35, rng.random(3) < 0.5
            actions = np.arange(3) * 1000 + time
            replay.add(seen, actions, np.ones(3), seen + 1, ends & dies, ends & ~dies)
            for env, stream in enumerate(streams):
                stream.append((seen[env], seen[env] + 1, actions[env], starts[env], ends[env], (ends & dies)[env]))
            seen, starts = seen + 1 + 0.5 * ends, ends
            if len(replay) < 20:
                continue
            if time % 9 == 0:
                rng.choice([replay.flush, replay.evict])()
            batch = replay.sample(600 if time == 44 else 16)
            shown = ("observation", "next_observation", "action", "is_first", "is_last", "is_terminal")
            assert batch.keys() == {*shown, "reward", "terminated", "discount", "key"}
            windows = np.stack([batch[name].numpy() for name in shown], -1)
            envs, times = np.divmod(batch["action"][:, 0].numpy() - offsets[0] + 100, 1000)
            assert np.array_equal(windows, np.array(streams)[envs[:, None], times[:, None] - 100 + offsets])
    newest = {1000 * env + time for env in range(3) for time in range(30, 45)}
    assert seed or newest <= set(batch["action"].flatten().tolist())


def test_stored_episodes_form_one_stream_that_closes_over_deleted_ones(store):
    with rs.ReplayBuffer(store) as replay:
        for number in range(4):
            play(replay, 10 * number, 2)
    with rs.ReplayBuffer(store, offsets=range(3), across_episodes=True, fields=["action"]) as replay:

        def stream():
            windows = replay.sample(400)["action"].unique(dim=0).tolist()
            assert all(one[1:] == other[:2] for one, other in itertools.pairwise(windows))
            return [*windows[0], *(window[-1] for window in windows[1:])]

        assert stream() == [0, 1, 10, 11, 20, 21, 30, 31]
        store.delete("id = 1 or id = 3")
        replay.refresh()
        replay.write([[0, 0]], {"action": [[0, 1, -5]]})  # Its last place was in a deleted episode.
        play(replay, 40, 1, terminated=False)
        assert stream() == [0, 1, 20, 21, 40]


def test_threads_that_play_one_short_episode_each_make_one_stream(store):
    with rs.ReplayBuffer(store, offsets=range(5), across_episodes=True) as replay:
        for number in range(3):
            thread = threading.Thread(target=play, args=(replay, 10 * number, 2))
            thread.start()
            thread.join()
        assert replay.sample(99)["action"].unique(dim=0).tolist() == [[0, 1, 10, 11, 20], [1, 10, 11, 20, 21]]


def test_pictures_text_ragged_entries_and_demos_run_across_episodes(store):
    def observe(number):
        return {"frame": np.full((8, 8, 3), number, np.uint8), "text": str(number), "points": np.ones(number % 3)}

    options = {"fields": {"observation/points": rs.Field(ragged=True)}, "channels_first": True, "alpha": 0.5}
    with rs.ReplayBuffer(store, offsets=range(3), across_episodes=True, **options) as replay:
        for number in range(0, 12, 2):
            replay.add(observe(number), number, 0.0, observe(number + 1), True)
            if number == 6:
                replay.flush()
        batch = replay.sample(64, demos=store.select("id < 4"))
    actions = batch["action"]
    assert (actions.diff() == 2).all() and batch["is_first"].all() and batch["is_terminal"].all()
    assert batch["weight"].shape == batch["is_demo"].shape == (64,)
    assert set(batch["key"][32:, 0].tolist()) == {-1, -2}
    assert torch.equal(batch["next_observation/frame"][:, :, 2, 7, 7].long(), actions + 1)
    assert batch["observation/text"] == [list(map(str, window)) for window in actions.tolist()]
    assert torch.equal(batch["observation/points_mask"].sum(-1), actions % 3)


@pytest.mark.parametrize("options", [{"across_episodes": True}, {"pad": False}, {}])
def test_what_demonstrations_lack_is_masked_at_each_place(store, tmp_path, options):
    shown = rs.open(tmp_path / "demos", create=True)
    with shown.writer() as writer:
        writer.add({"observation": [0, 1, 2], "action": [0, 0], "reward": [0.0, 0.0]})
    with rs.ReplayBuffer(store, offsets=[-1, 0], **options) as replay:
        for step in range(4):
            replay.add(step, 0, 0.0, step + 1, False, state=np.ones(3), note="own")
        batch = replay.sample(8, demos=shown.select())
    real = batch.get("action_mask", torch.ones(8, 2, dtype=torch.bool)) & ~batch["is_demo"][:, None]
    assert torch.equal(batch["state_mask"], real) and torch.equal(batch["note_mask"], real)
    assert batch["state"][real].eq(1).all() and batch["state"][4:].eq(0).all()


def test_is_last_comes_before_every_join_though_an_episode_lacks_its_final_observation(store):
    with store.writer() as writer:
        for number in range(4):
            steps = np.arange(3) + 10 * number
            writer.add({"observation": steps, "action": steps}, terminated=number == 1)
    batch = rs.ReplayBuffer(store, offsets=range(4), across_episodes=True).sample(400, demos=store.select())
    assert torch.equal(batch["is_last"][:, :-1], batch["is_first"][:, 1:])
    assert set(batch["action"][batch["is_last"]].tolist()) == {1, 12, 21, 31}
    assert set(batch["action"][batch["is_terminal"]].tolist()) == {12}
