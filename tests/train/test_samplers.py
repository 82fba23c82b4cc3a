import itertools
import json

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import rollstore as rs
from tests.support import assert_same, fill, run_script


def keys(data, sampler):
    return [tuple(key) for batch in sampler for key in data.batch(batch)["key"].tolist()]


def rollouts(store, lengths, groups=None, **options):
    with store.writer(fields={"prompt": rs.Field(axis="prompt")}) as writer:
        for at, length in enumerate(lengths):
            prompt = {"prompt": np.arange(at % 5)} if groups else {}
            writer.add({"tokens": np.arange(length), **prompt}, group_id=groups and groups[at])
    return rs.Episodes(store.select(), **options)


def test_the_last_batch_is_kept_dropped_or_filled(store):
    data = rs.Windows(fill(store, [2, 3]), [0])
    assert list(rs.EpisodeAwareSampler(data, 4)) == [[0, 1, 2, 3], [4]]
    assert list(rs.EpisodeAwareSampler(data, 4, last="drop")) == [[0, 1, 2, 3]]
    assert list(rs.EpisodeAwareSampler(data, 4, last="wrap")) == [[0, 1, 2, 3], [4, 0, 1, 2]]
    assert list(rs.EpisodeAwareSampler(data, 5, episodes=[0], last="wrap")) == [[0, 1, 0, 1, 0]]


def test_dropped_frames_are_counted_in_steps_of_the_episode(store):
    snapshot = fill(store, [6, 2, 5, 4], final=False)
    for data in rs.Windows(snapshot, [0]), rs.Windows(snapshot, [-1, 0], pad=False), rs.Transitions(snapshot):
        sampler = rs.EpisodeAwareSampler(data, 2, {0, 1, 2}, drop_n_first_frames=2, drop_n_last_frames=2)
        assert keys(data, sampler) == [(0, 2), (0, 3), (2, 2)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drop_n_first_frames": -1}, "at least 0"),
        ({"episodes": [0, 9]}, "no episode 9"),
        ({"drop_n_last_frames": 3}, "no item is left"),
        ({"last": "pad"}, "last must be"),
        ({"last": "drop"}, "leaves no batch"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"by": "lenght"}, "did you mean 'length'"),
    ],
)
def test_bad_arguments(store, options, message):
    with pytest.raises(rs.InputError, match=message):
        rs.EpisodeAwareSampler(rs.Transitions(fill(store, [3])), 4, **options)


def test_ranks_get_disjoint_complete_shards_in_equally_many_batches(store):
    snapshot = fill(store, [1] * 30)
    data = rs.Transitions(snapshot)
    for count, size, world, last in itertools.product(
        [1, 2, 7, 8, 9, 30], [1, 2, 4], [1, 2, 3], ["keep", "drop", "wrap"]
    ):
        if last == "drop" and count < size * world:
            continue
        samplers = [
            rs.EpisodeAwareSampler(data, size, range(count), shuffle=True, last=last, rank=rank, world_size=world)
            for rank in range(world)
        ]
        shards = [list(sampler) for sampler in samplers]
        assert {len(each) for each in shards + samplers} == {len(shards[0])}
        batches = [batch for shard in shards for batch in shard]
        drawn = [item for batch in batches for item in batch]
        assert all(0 < len(batch) <= size if last == "keep" else len(batch) == size for batch in batches)
        if last == "drop":
            assert len(set(drawn)) == len(drawn) > count - size * world
        else:
            assert set(drawn) == set(range(count))
            assert last == "wrap" or len(drawn) == max(count, len(batches))


def test_shuffles_are_uniform_seeded_and_leave_global_generators_alone(store):
    data = rs.Transitions(fill(store, [2, 3]))
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    sampler = rs.EpisodeAwareSampler(data, 5, shuffle=True, seed=3)
    orders = [tuple(*sampler) for _ in range(2400)]
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 120
    assert ((counts - 20) ** 2 / 20).sum() < 173  # chi-squared, 119 degrees, p = 0.001
    sampler.set_epoch(7)
    assert tuple(*sampler) == orders[7]
    assert_same([torch.get_rng_state(), np.random.get_state()[1]], list(before))


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("last", ["keep", "drop", "wrap"])
def test_groups_stay_whole(store, last, world):
    groups = np.random.default_rng(0).integers(14, size=40).tolist()
    data = rollouts(store, [2] * 40, groups)
    options = {"shuffle": True, "last": last, "by": "group_id", "world_size": world}
    shards = [list(rs.EpisodeAwareSampler(data, 8, rank=rank, **options)) for rank in range(world)]
    assert len({len(shard) for shard in shards}) == 1
    for batch in itertools.chain(*shards):
        assert len(batch) <= 8
        assert sorted(batch) == [at for at, group in enumerate(groups) if group in {groups[item] for item in batch}]
    drawn = sorted(item for shard in shards for batch in shard for item in batch)
    assert {"keep": drawn == list(range(40)), "drop": len(set(drawn)) == len(drawn), "wrap": len(set(drawn)) == 40}[
        last
    ]
    with pytest.raises(rs.InputError, match="more than a batch of 2"):
        rs.EpisodeAwareSampler(data, 2, by="group_id")


def test_a_token_budget_is_never_passed(store):
    assert sorted(rs.TokenBudgetSampler(rollouts(store, [7] * 8), 8)) == [[at] for at in range(8)]
    with pytest.raises(rs.InputError, match="episode 8 takes 9 tokens"):
        rs.TokenBudgetSampler(rollouts(store, [9]), 8)


@pytest.mark.parametrize("by", [None, "group_id"])
@pytest.mark.parametrize("packed", [False, True])
def test_token_batches_are_full_complete_and_even(store, packed, by):
    lengths = np.random.default_rng(0).integers(1, 40, 200)
    data = rollouts(store, lengths, [at // 2 for at in range(200)], packed=packed)
    samplers = [rs.TokenBudgetSampler(data, 200, by, rank=rank, world_size=3) for rank in range(3)]
    first, second = ([list(sampler) for sampler in samplers] for _ in range(2))
    assert first != second
    assert {len(each) for each in first + second + samplers} == {len(first[0])}
    batches = list(itertools.chain(*first))
    assert sorted(itertools.chain(*batches)) == list(range(200))
    assert len(batches) * 200 < (2 if by else 1.4) * (lengths.sum() + 400)  # a pair of unequal lengths needs padding
    for indices in batches:
        batch = data.batch(indices)
        assert batch["tokens"].numel() + batch["prompt"].numel() <= 200
        assert by is None or all(item ^ 1 in indices for item in indices)


SAMPLERS = {
    "aware": lambda data: rs.EpisodeAwareSampler(data, 3, shuffle=True, seed=1),
    "groups": lambda data: rs.EpisodeAwareSampler(data, 4, shuffle=True, by="group_id"),
    "budget": lambda data: rs.TokenBudgetSampler(data, 30),
    "prioritized": lambda data: rs.PrioritizedSampler(data, 3),
}


@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_run_stopped_under_prefetch_resumes_in_order(store, kind, tmp_path):
    data = rollouts(store, [1, 2, 3, 4, 5] * 8, [at // 2 for at in range(40)])

    def train(sampler, stop=None):
        seen = []
        for batch in DataLoader(data, batch_sampler=sampler, num_workers=2, multiprocessing_context="fork"):
            seen.append(batch["key"].tolist())
            if kind == "prioritized":
                sampler.update(batch["key"], batch["key"][:, 0] ** 2 / 1000)
                seen.append(batch["weight"].tolist())
            if len(seen) == stop:
                with pytest.warns(UserWarning, match="workers draw ahead"):
                    sampler.state_dict()
                torch.save(sampler.state_dict(consumed=stop // (1 + (kind == "prioritized"))), tmp_path / "state")
                break
        return seen

    unbroken, pieces = SAMPLERS[kind](data), []
    unbroken.set_epoch(3)
    for stop in (2, 2, None):
        sampler = SAMPLERS[kind](data)
        if pieces:
            sampler.load_state_dict(torch.load(tmp_path / "state"))
        sampler.set_epoch(3)
        pieces += train(sampler, stop)
    assert pieces == train(unbroken)
    assert train(sampler) == train(unbroken)


def test_a_state_fits_only_the_same_episodes_and_settings(store):
    data = rs.Transitions(fill(store, [9]))
    state = json.loads(json.dumps(rs.EpisodeAwareSampler(data, 3).state_dict()))
    with pytest.raises(rs.InputError, match="batch_size=3, not 4"):
        rs.EpisodeAwareSampler(data, 4).load_state_dict(state)
    with pytest.raises(rs.InputError, match="other episodes"):
        rs.EpisodeAwareSampler(rs.Transitions(fill(store, [1])), 3).load_state_dict(state)


def test_clips_come_only_from_episodes_that_are_long_enough(store):
    snapshot = fill(store, [10, 2])
    batch = next(iter(DataLoader(rs.ClipStream(snapshot, 3, stride=2), batch_size=200)))
    assert sorted(set(map(tuple, batch["action"].tolist()))) == [(s, s + 2, s + 4) for s in range(6)]
    last = next(iter(rs.ClipStream(snapshot, 3, 2, only_last=True, fields=["observation"])))
    assert last["observation"].tolist() == [5, 7, 9]
    with pytest.raises(rs.InputError, match="the longest has 10"):
        rs.ClipStream(snapshot, 6, 2)


def clips(stream, count, workers=2):
    loader = DataLoader(stream, batch_size=20, num_workers=workers, multiprocessing_context="fork" if workers else None)
    return [batch["key"].tolist() for batch in itertools.islice(loader, count)]


@pytest.mark.parametrize("episodes", [1, 8])
def test_workers_and_ranks_draw_clips_apart(store, episodes):
    snapshot = fill(store, [50] * episodes)
    lanes = [batch for rank in (0, 1) for batch in clips(rs.ClipStream(snapshot, 2, rank=rank, world_size=2), 2)]
    assert len({str(lane) for lane in lanes}) == 4
    if episodes == 8:
        assert sorted(each for lane in lanes for each in {key[0] for key in lane}) == list(range(8))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_clip_stream_resumes(store, workers):
    snapshot, pieces, state = fill(store, [50] * 4), [], None
    for count in (3, 104, 2):
        stream = rs.ClipStream(snapshot, 2)
        if state:
            stream.load_state_dict(state)
        pieces += clips(stream, count, workers)
        state = stream.state_dict(count, 20) if workers else stream.state_dict()
    assert pieces == clips(rs.ClipStream(snapshot, 2), 109, workers)


def test_two_gloo_ranks_train_on_their_shards_resume_and_save_priorities(store, tmp_path):
    fill(store, [10, 11, 12])
    (tmp_path / "job.py").write_text("""
import json, os, sys, torch, rollstore as rs
from torch.utils.data import DataLoader

def main(rank, path, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    data = rs.Transitions(rs.open(path).select())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimiser, priorities = torch.optim.SGD(model.parameters(), 0.001), rs.PrioritizedSampler(data, 4)
    seen, state = [], None
    for stop in (2, None):
        sampler = rs.EpisodeAwareSampler(data, 4, shuffle=True)
        if state:
            sampler.load_state_dict(state)
        for count, batch in enumerate(DataLoader(data, batch_sampler=sampler, num_workers=1, multiprocessing_context="fork"), 1):
            optimiser.zero_grad()
            (model(batch["observation"][:, None].float()) - 1).square().mean().backward()
            optimiser.step()
            seen.append(batch["key"].tolist())
            priorities.update(batch["key"], batch["action"] + 0.5)
            if count == stop:
                state = sampler.state_dict(consumed=count)
                break
    priorities.save()
    unbroken = [data.batch(each)["key"].tolist() for each in rs.EpisodeAwareSampler(data, 4, shuffle=True)]
    with open(f"{folder}/{rank}.json", "w") as file:
        json.dump([seen, unbroken, model.module.weight.item()], file)
    torch.distributed.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, tuple(sys.argv[1:]), 2)
""")  # noqa: E501
    run_script(tmp_path / "job.py", store.path, tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    assert all(seen == unbroken and len(seen) == 5 for seen, unbroken, _ in ranks)
    assert ranks[0][2] == ranks[1][2]
    drawn = sorted(key for seen, _, _ in ranks for batch in seen for key in batch)
    assert drawn == [[episode, step] for episode in range(3) for step in range(10 + episode)]
    assert store.sql("select count(*) from steps where priority = action + 0.5").column(0).to_pylist() == [33]
