"""Hindsight goals against a slow reference, offline and in the replay buffer."""

import dataclasses
import pickle
import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader

import rollstore as rs
from rollstore.read import frames
from tests import reference
from tests.support import as_numpy, assert_same, fill, picture

ACHIEVED, DESIRED, GAMMA = "observation/achieved", "observation/desired", 0.5
NAMES = [ACHIEVED, DESIRED, "observation/state", "action", "reward"]


def mark(values):
    """The number that fills each row of vectors or pictures."""
    return np.asarray(values).reshape(len(values), -1)[:, 0].astype(np.int64)


def closeness(achieved, goal, info):
    return -np.abs(mark(achieved) - mark(goal))


def has_reached(achieved, goal, info):
    return mark(achieved) % 4 == mark(goal) % 4


def make_episodes(seed, shape=(2,), dtype=np.float32, always_final=False):
    """Every achieved value is a number of its own, which tells where a goal came from."""
    rng, episodes, first = np.random.default_rng(seed), [], 0
    for number, length in enumerate([9, *rng.choice([1, 2, 3, 12], 7).tolist()]):
        count = length + (always_final or rng.random() < 0.7)
        achieved = np.multiply.outer(first + np.arange(count), np.ones(shape)).astype(dtype)
        fields = {ACHIEVED: achieved, DESIRED: np.full_like(achieved, 200 + number)}
        fields |= {"observation/state": rng.random(count), "action": rng.integers(9, size=length)}
        fields |= {"reward": rng.integers(9, size=length).astype(np.float64 if always_final else np.float32)}
        episodes.append({"id": number, "length": length, "terminated": bool(rng.random() < 0.5), **fields})
        first += count
    return episodes


def stored(store, episodes):
    with store.writer() as writer:
        for episode in episodes:
            writer.add({name: episode[name] for name in NAMES}, terminated=episode["terminated"])
    return store.select()


def steps_of(episode):
    for step in range(episode["length"]):
        now, then = ({name[12:]: episode[name][at] for name in NAMES[:3]} for at in (step, step + 1))
        is_last = step == episode["length"] - 1
        ends = is_last and episode["terminated"], is_last and not episode["terminated"]
        yield now, episode["action"][step], episode["reward"][step], then, *ends


def assert_relabelled(batch, episodes, goals, n_step=1, stack=1):
    """Each item is the plain one, with the goal that it names put in by hand."""
    by_id = {episode["id"]: episode for episode in episodes}
    plain = {
        (*item["key"].tolist(), ahead): item
        for ahead in range(1, n_step + 1)
        for item in reference.transitions(episodes, NAMES, ahead, GAMMA, stack)
    }
    anywhere = {mark(each[None])[0]: each for episode in episodes for each in episode[ACHIEVED]}
    for row, ((id, step), offset) in enumerate(zip(batch["key"].tolist(), batch["goal_offset"].tolist(), strict=True)):
        episode, item = by_id[id], dict(plain[id, step, n_step])
        shown = batch[DESIRED if goals.desired else "goal"][row].numpy()
        goal = anywhere[mark(shown[None])[0]] if offset < 0 else episode[ACHIEVED][step + offset]
        outcomes = episode[ACHIEVED][step + 1 :][:n_step]
        is_known = item[f"next_{ACHIEVED}_mask"] or not (goals.reward or goals.terminated)
        assert is_known or not (goals.desired and offset)
        if is_known and (offset or not goals.desired):
            if goals.terminated:
                ends = [bool(goals.terminated(each[None], goal[None], {})[0]) for each in outcomes]
                outcomes = outcomes[: ends.index(True) + 1] if any(ends) else outcomes
                item = dict(plain[id, step, len(outcomes)], terminated=np.bool_(any(ends)))
                item["discount"] = np.float32(0 if any(ends) else GAMMA ** len(outcomes))
            if goals.reward:
                terms = (GAMMA**at * goals.reward(each[None], goal[None], {})[0] for at, each in enumerate(outcomes))
                item["reward"] = episode["reward"].dtype.type(sum(terms))
            for name in (DESIRED, f"next_{DESIRED}") if goals.desired else ():
                item[name], item[f"{name}_mask"] = np.stack([goal] * stack) if stack > 1 else goal, np.True_
        if not goals.desired:
            item |= {"goal": goal, "reward_mask": np.bool_(is_known)}
            item["reward"] *= is_known
        assert {name for name in item if not name.endswith("_mask")} <= batch.keys()
        for name in batch.keys() - {"goal_offset", "weight"}:
            got = batch[name][row].numpy()
            assert got.dtype == item[name].dtype and np.array_equal(got, item[name]), (name, id, step, offset)


def everything(data, times=1):
    return data.batch(np.tile(np.arange(len(data)), times))


def all_goals():
    for desired in (DESIRED, None):
        for reward, terminated in ((None, None), (closeness, None), (closeness, has_reached), (None, has_reached)):
            yield rs.Goals(ACHIEVED, desired, reward, future=0.5, random=0.25, terminated=terminated)
        yield rs.Goals(ACHIEVED, desired, closeness, discount=0.7)


@pytest.mark.parametrize(("seed", "kind"), [(0, ((2,), np.float32)), (1, ((), np.float16)), (2, ((5, 7, 3), np.uint8))])
def test_transitions_are_those_of_the_reference(store, seed, kind):
    snapshot = stored(store, episodes := make_episodes(seed, *kind, always_final=seed == 1))
    for goals in all_goals():
        for n_step, stack in ((1, 1), (3, 1), (4, 2)):
            data = rs.Transitions(snapshot, n_step, GAMMA, stack, goals=goals, seed=seed)
            batch = everything(pickle.loads(pickle.dumps(data)))
            assert {0, 1, 2} <= set(batch["goal_offset"].tolist())
            assert_relabelled(batch, episodes, goals, n_step, stack)


@pytest.mark.parametrize("kind", [((2,), np.float32), ((5, 7, 3), np.uint8)])
def test_the_buffer_relabels_stored_open_and_partly_evicted_episodes(store, kind):
    episodes = make_episodes(3, *kind, always_final=True)
    goals = rs.Goals(ACHIEVED, DESIRED, closeness, future=0.5, random=0.25, terminated=has_reached)
    with rs.ReplayBuffer(store, 7, 3, GAMMA, 2, goals=goals, alpha=0.5) as replay:
        added = []
        for number, episode in enumerate(episodes):
            for step, values in enumerate(steps_of(episode), 1):
                replay.add(*values)
                added.append(mark(episode[ACHIEVED])[step])
                so_far = {name: episode[name][: step + ("/" in name)] for name in NAMES}
                so_far |= {"id": number, "length": step, "terminated": values[4]}
                batch = replay.sample(24)
                assert_relabelled(batch, [*episodes[:number], so_far], goals, 3, 2)
                assert set(mark(batch[DESIRED])[batch["goal_offset"] != 0]) <= set(added[-7:])
                replay.update(batch["key"], batch["reward"].abs())
            if number % 3 == 0:
                replay.flush()


def test_demonstrations_get_goals_of_their_own(store, tmp_path):
    episodes, goals = make_episodes(4, always_final=True), rs.Goals(ACHIEVED, DESIRED, closeness, 0.5, 0.5)
    demos = stored(rs.open(tmp_path / "demos", create=True), episodes[:-1])
    with rs.ReplayBuffer(store, gamma=GAMMA, goals=goals) as replay:
        for values in steps_of(episodes[-1]):
            replay.add(*values)
        batch = replay.sample(200, demos=demos)
    is_demo = batch.pop("is_demo")
    batch["key"][:, 0] = torch.where(is_demo, -1 - batch["key"][:, 0], episodes[-1]["id"])
    for rows, own in ((is_demo, episodes[:-1]), (~is_demo, episodes[-1:])):
        assert_relabelled({name: values[rows] for name, values in batch.items()}, own, goals)


@pytest.mark.parametrize("discount", [None, 1, 0.6, 0])
def test_goals_are_drawn_as_often_as_asked(store, discount):
    goals = rs.Goals("observation", future=0.5, random=0.3, discount=discount)
    batch = rs.Transitions(fill(store, [6, 2]), goals=goals).batch([2] * 40_000)
    weights = (1 if discount is None else discount) ** np.arange(4.0)
    expected = {(0, 2): 0.2} | {(-1, goal): 0.03 for goal in (*range(7), 10, 11, 12)}
    expected |= {(at, 2 + at): 0.5 * weight / weights.sum() for at, weight in enumerate(weights, 1) if weight}
    counts = Counter(zip(batch["goal_offset"].tolist(), batch["goal"].tolist(), strict=True))
    assert {pair: count / 40_000 for pair, count in counts.items()} == pytest.approx(expected, abs=0.008)


def offsets_of(batches):
    return [batch["goal_offset"].tolist() for batch in batches]


def test_draws_follow_the_seed_and_leave_global_generators_alone(store):
    snapshot, goals = fill(store, [64]), rs.Goals("observation")
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    def drawn(seed):
        data, replay = rs.Transitions(snapshot, goals=goals, seed=seed), rs.ReplayBuffer(store, goals=goals, seed=seed)
        return offsets_of([everything(data), everything(data), replay.sample(64), replay.sample(64)])

    assert drawn(0) == drawn(0)
    assert len({tuple(each) for each in drawn(0) + drawn(1)}) == 8
    assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_and_epochs_draw_other_goals(store, persistent):
    data = rs.Transitions(fill(store, [64]), goals=rs.Goals("observation"))

    def two_epochs():
        options = {"num_workers": 2, "persistent_workers": persistent, "generator": torch.Generator().manual_seed(0)}
        loader = DataLoader(data, batch_sampler=[list(range(32))] * 2, **options)
        return offsets_of([*loader, *loader])

    drawn = two_epochs()
    assert len({tuple(each) for each in drawn}) == 4 and drawn == two_epochs()


def test_a_sampler_gives_the_same_goals_in_workers_and_after_a_resume(store):
    data = rs.Transitions(fill(store, [64]), goals=rs.Goals("observation"))
    sampler, again, resumed = (rs.EpisodeAwareSampler(data, 16, shuffle=False) for _ in range(3))
    first, second = offsets_of(map(data.batch, sampler)), offsets_of(map(data.batch, sampler))
    assert first != second
    assert offsets_of(DataLoader(data, batch_sampler=again, num_workers=2)) == first
    resumed.load_state_dict(sampler.state_dict(consumed=1))
    assert offsets_of(map(data.batch, resumed)) == second[1:]


@pytest.mark.parametrize("fields", [None, NAMES[1:]])
def test_pictures_under_a_memory_limit_are_the_same(store, fields):
    snapshot = stored(store, episodes := make_episodes(5, (5, 7, 3), np.uint8))
    goals = rs.Goals(ACHIEVED, DESIRED, closeness, random=0.2)
    data, whole = (rs.Transitions(snapshot, 3, GAMMA, 2, goals=goals, fields=each) for each in (fields, None))
    for draw in rs.EpisodeAwareSampler(data, 8, shuffle=True, memory=20_000):
        batch, expected = data.batch(draw), whole.batch(draw)
        assert_relabelled(expected, episodes, goals, 3, 2)
        assert_same(dict(batch), {name: expected[name] for name in batch})


def test_a_mixture_relabels_each_part(store):
    snapshot = stored(store, episodes := make_episodes(6, always_final=True))
    goals = [rs.Goals(ACHIEVED, DESIRED, closeness), rs.Goals(ACHIEVED, DESIRED, closeness, future=0, random=1)]
    mixture = rs.Mixture([rs.Transitions(snapshot, 2, GAMMA, goals=each) for each in goals])
    batch = next(iter(DataLoader(mixture, len(mixture))))
    parts = batch.pop("dataset")
    batch["key"][:, 0] %= 10**12
    assert ((batch["goal_offset"] == -1) == (parts == 1)).all()
    assert_relabelled(batch, episodes, goals[0], 2)
    unlike = rs.Mixture([rs.Transitions(snapshot, goals=rs.Goals(ACHIEVED)), rs.Transitions(snapshot)])
    batch = rs.collate([unlike[at] for at in range(len(unlike))])
    assert (batch["goal_mask"] == (batch["dataset"] == 0)).all()


def test_an_item_decodes_its_own_frames_and_one_goal_once_each(store, monkeypatch):
    achieved = np.multiply.outer(np.arange(101), np.ones((8, 12, 3))).astype(np.uint8)
    with store.writer() as writer:
        writer.add({ACHIEVED: achieved, DESIRED: achieved * 0, "reward": np.zeros(100)})
    decoded, decode = [], frames._decode
    monkeypatch.setattr(
        frames, "_decode", lambda *given: (decoded.extend(given[0].name for _ in given[2]), decode(*given))
    )
    options = {"resize": (4, 6), "channels_first": True}
    data = rs.Transitions(store.select(), 3, 1, 2, goals=rs.Goals(ACHIEVED, DESIRED, closeness, future=1), **options)
    batch = data.batch([10, 11] * 2)
    goals = batch["key"][:, 1] + batch["goal_offset"]
    assert Counter(decoded) == {ACHIEVED: len({*range(9, 15), *goals.tolist()}), DESIRED: 4}
    assert batch[DESIRED].shape == (4, 2, 3, 4, 6) and (batch[DESIRED] == goals.view(4, 1, 1, 1, 1)).all()
    batch = rs.Transitions(store.select(), goals=rs.Goals(ACHIEVED), fields=["reward"], **options).batch([10])
    assert batch["goal"].shape == (1, 3, 4, 6) and (batch["goal"] == 10 + batch["goal_offset"]).all()
    data = rs.Transitions(store.select(), goals=rs.Goals(ACHIEVED, DESIRED), resize={DESIRED: (4, 6)})
    with pytest.raises(rs.InputError, match="Give both the same resize="):
        data.batch([0])


def test_nested_and_renamed_goals_with_infos(store):
    count, calls = np.arange(6), []
    goal = {"arm": {"place": count * 1.0}, "word": [f"w{at}" for at in count]}
    wish = {"arm": {"place": np.full(6, -1, np.float32)}, "word": ["wish"] * 6}
    with store.writer({"info/seen": rs.Field(axis="observation")}) as writer:
        infos = {"cost": count[:5] * 10, "seen": count, "rare": [1, None, 1, 1, 1]}
        writer.add({"observation": {"achieved": goal, "desired": wish}, "reward": np.zeros(5, int), "info": infos})

    def reward(achieved, goal, info):
        calls.append((achieved, goal, info))
        return torch.tensor(info["cost"][:, None] + 0.5)

    options = {"goals": rs.Goals(ACHIEVED, "wish", reward, future=1), "fields": {"wish": DESIRED, "r": "reward"}}
    batch = rs.Transitions(store.select(), 2, 1, **options).batch([0, 4])
    [(achieved, goal, info)], ahead = calls, (batch["key"][:, 1] + batch["goal_offset"]).tolist()
    assert (achieved["arm"]["place"].tolist(), list(achieved["word"])) == ([1, 2, 5], ["w1", "w2", "w5"])
    assert goal["arm"]["place"].tolist() == [ahead[0], *ahead]
    assert batch["wish/word"] == batch["next_wish/word"] == [f"w{at}" for at in ahead]
    assert_same(batch["next_wish/arm/place"], np.array(ahead, np.float64))
    assert batch["r"].tolist() == [11, 40.5]
    assert list(info)[:2] == [{"cost": 0, "seen": 1, "rare": 1}, {"cost": 10, "seen": 2}]
    assert "cost" in info and info.get("other", 3) == 3
    with pytest.raises(rs.InputError, match="'info/rare' is missing at step 1 of episode 0"):
        info["rare"]
    batch = rs.ReplayBuffer(store, **options).sample(8)
    assert (batch["r"] == batch["key"][:, 1] * 10 + 0.5).all()


def test_missing_entries_make_no_goal_and_no_reward(store):
    with store.writer() as writer:
        writer.add({ACHIEVED: [0, 1, None, 3, 4], DESIRED: [9, None, 9, 9, 9], "reward": np.full(4, 7.0)})
        writer.add({DESIRED: [9, 9], "reward": [7.0]})
    batch = everything(rs.Transitions(store.select(), goals=rs.Goals(ACHIEVED, DESIRED, closeness, future=1)), 99)
    columns = (*batch["key"].T, batch["goal_offset"], batch[DESIRED], batch[f"next_{DESIRED}_mask"], batch["reward"])
    assert set(zip(*(each.tolist() for each in columns), strict=True)) == {
        *((0, 0, 1, 1, True, 0), (0, 0, 0, 9, False, 7), (0, 0, 3, 3, True, -2), (0, 0, 4, 4, True, -3)),
        *((0, 1, 0, 0, True, 7), (0, 2, 1, 3, True, 0), (0, 2, 2, 4, True, -1), (0, 3, 1, 4, True, 0)),
        (1, 0, 0, 9, True, 7),
    }
    goals = rs.Goals(ACHIEVED, reward=closeness, future=0)
    batch = everything(rs.Transitions(store.select(), goals=goals, fields=[]))
    assert batch["goal_mask"].tolist() == [True, True, False, True, False]
    assert batch["reward_mask"].tolist() == [True, False, False, True, False]
    assert_same(batch["reward"], np.float32([-1, 0, 0, -1, 0]))


def test_the_buffer_gives_its_own_infos_and_an_unread_achieved(store):
    goals = rs.Goals("observation", reward=lambda achieved, goal, info: info["cost"] + achieved, future=1)
    with rs.ReplayBuffer(store, goals=goals, fields=["action"]) as replay:
        for step in range(5):
            replay.add(step, 0, 0.0, step + 1, False, **{"info/cost": 10 * step})
        batch = replay.sample(32)
    steps = batch["key"][:, 1]
    assert "observation" not in batch and (batch["goal"] == steps + batch["goal_offset"]).all()
    assert (batch["reward"] == 11 * steps + 1).all()


def test_pictures_of_varying_size_with_gaps(store):
    shots = [None if at == 2 else picture((at, 0, 0), (4 + at, 4)) for at in range(5)]
    with store.writer() as writer:
        writer.add({ACHIEVED: shots, DESIRED: [picture((9, 0, 0), (13, 4))] * 5, "action": np.arange(4)})
    options = {"frame_stack": 2, "goals": rs.Goals(ACHIEVED, DESIRED)}
    batch, plain = (everything(rs.Transitions(store.select(), **each), 6) for each in (options, {"frame_stack": 2}))
    for (_, step), offset, (first, second) in zip(batch["key"], batch["goal_offset"], batch[DESIRED], strict=True):
        at = int(step + offset) if offset else 9
        assert at != 2 and first.shape == (4, 4 + at, 3) and first[0, 0, 0] == at
        assert torch.equal(first, second) and first.data_ptr() != second.data_ptr()
    for name in (name for name in plain if DESIRED not in name):
        assert_same(batch[name], pytree.tree_map(as_numpy, plain[name]), name)


def test_goals_from_a_bucket(bucket):
    snapshot, goals = stored(bucket, episodes := make_episodes(7)), rs.Goals(ACHIEVED, DESIRED, closeness)
    for each in (goals, dataclasses.replace(goals, random=0.2)):
        assert_relabelled(everything(rs.Transitions(snapshot, 3, GAMMA, goals=each)), episodes, each, 3)


def test_a_desired_goal_may_be_an_attribute_and_reads_are_checked(store):
    fill(store, [5, 5], target=-1)
    snapshot = rs.open(store.path, check=True).select()
    batch = everything(rs.Transitions(snapshot, goals=rs.Goals("observation", "target", future=0.5, random=0.2)), 9)
    offsets = batch["goal_offset"]
    expected = torch.where(offsets > 0, batch["observation"] + offsets, -1)
    assert (batch["target"] == expected)[offsets >= 0].all() and (batch["target"][offsets < 0] >= 0).all()


def test_stable_baselines_own_environment_judges_the_goals(store):
    env = pytest.importorskip("stable_baselines3.common.envs").BitFlippingEnv(4)
    with rs.record(env, store, infos=True) as recorder:
        for seed in range(8):
            recorder.reset(seed=seed)
            any(any(recorder.step(step * seed % 4)[2:4]) for step in range(4))
    goals = rs.Goals("observation/achieved_goal", "observation/desired_goal", env.compute_reward)
    batch = everything(rs.Transitions(store.select(), goals=goals))
    has_missed = (batch["next_observation/achieved_goal"] != batch["observation/desired_goal"]).any(1)
    assert (batch["reward"] == -has_missed.double()).all() and 0 < has_missed.sum() < len(has_missed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"achieved": 3}, "achieved must be the name"),
        ({"reward": "sparse"}, "reward must be a function"),
        ({"random": 0.3}, "add up to 1 at most"),
        ({"discount": 2}, "discount must be a number from 0 to 1"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(rs.InputError, match=message):
        rs.Goals(**{"achieved": ACHIEVED} | arguments)


def test_goals_that_do_not_fit_the_data(store):
    with store.writer({"observation/points": rs.Field(ragged=True)}) as writer:
        fields = {name: make_episodes(0, always_final=True)[0][name] for name in NAMES}
        writer.add(fields | {"observation/points": [np.zeros(2)] * 10}, goal=1)
    for goals, fields, message in (
        (ACHIEVED, None, "goals must be a rollstore.Goals"),
        (rs.Goals("observation/achieve"), None, "achieved of the goals: no field .*observation/achieved"),
        (rs.Goals("action"), None, "achieved must be an observation"),
        (rs.Goals("observation/points"), None, "it is ragged"),
        (rs.Goals(ACHIEVED), None, "'goal' clashes"),
        (rs.Goals(ACHIEVED, ACHIEVED), None, "leave desired out"),
        (rs.Goals(ACHIEVED, "observation"), None, "nested alike"),
        (rs.Goals(ACHIEVED, "observation/state"), None, "cannot replace field 'observation/state'"),
        (rs.Goals(ACHIEVED, DESIRED), ["action"], "name it in fields="),
        (rs.Goals(ACHIEVED, DESIRED, closeness), [DESIRED], "needs the field 'reward'"),
        (rs.Goals(ACHIEVED, DESIRED, lambda *_: 0.0, 1), None, r"expected shape \(3,\), got \(\)"),
    ):
        with pytest.raises(rs.InputError, match=message):
            rs.Transitions(store.select(), goals=goals, fields=fields).batch([0, 1, 2])
    with pytest.raises(rs.InputError, match="cannot go with offsets"):
        rs.ReplayBuffer(store, offsets=[0], goals=rs.Goals(ACHIEVED))
