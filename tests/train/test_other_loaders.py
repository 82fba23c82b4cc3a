"""Samplers and streams under torchdata, Accelerate and persistent workers."""

import io
import itertools
import json

import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import rollstore as rs
from tests.support import fill, run_python

pytestmark = pytest.mark.filterwarnings("error:workers draw ahead")
SAMPLERS = {
    "shuffled": lambda data: rs.EpisodeAwareSampler(data, 2, shuffle=True),
    "budget": lambda data: rs.TokenBudgetSampler(data, 4),
    "prioritized": lambda data: rs.PrioritizedSampler(data, 2),
}


def with_workers(count, **options):
    return {"num_workers": count, "multiprocessing_context": "fork" if count else None} | options


def saved(loader):
    file = io.BytesIO()
    torch.save(loader.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()))


def keys(batches, count):
    return [batch["key"].tolist() for batch in itertools.islice(batches, count)]


@pytest.mark.parametrize(("kind", "workers"), [*((kind, 2) for kind in SAMPLERS), ("shuffled", 0)])
def test_a_stateful_loader_resumes_a_sampler_within_and_between_epochs(store, kind, workers):
    data = rs.Episodes(fill(store, [2] * 16))

    def train(state, epochs):
        """What was seen, and states with how much had been seen by then and how many passes were left."""
        sampler, seen, states = SAMPLERS[kind](data), [], []
        loader = StatefulDataLoader(data, batch_sampler=sampler, **with_workers(workers))
        loader.load_state_dict(state)
        for left in range(epochs, 0, -1):
            for batch in loader:
                seen.append([batch["key"].tolist(), batch.get("weight", batch["key"]).tolist()])
                if kind == "prioritized":
                    sampler.update(batch["key"], batch["key"][:, 0] * len(set(map(str, batch["key"]))) + 0.1)
                    sampler.beta += 0.01
                states.append((saved(loader), len(seen), left))
            states.append((saved(loader), len(seen), left - 1))
        return seen, states

    unbroken, states = train({}, 2)
    assert unbroken[:8] != unbroken[8:]
    for state, done, left in (states[2], states[8], states[14]):
        assert train(state, left)[0] == unbroken[done:]


@pytest.mark.parametrize("options", [with_workers(0), with_workers(1), with_workers(1, persistent_workers=True)])
def test_set_epoch_chooses_what_follows_a_stateful_loaders_state(store, options):
    data = rs.Episodes(fill(store, [2] * 6))

    def train(state, epochs):
        sampler, seen, states = SAMPLERS["shuffled"](data), [], []
        loader = StatefulDataLoader(data, batch_sampler=sampler, **options)
        loader.load_state_dict(state)
        for place, epoch in enumerate(epochs):
            if epoch is not None:
                sampler.set_epoch(epoch)
            for batch in loader:
                seen.append(batch["key"].tolist())
                states.append((saved(loader), len(seen), epochs[place:]))
            states.append((saved(loader), len(seen), epochs[place + 1 :]))
        return seen, states

    unbroken, states = train({}, [10, 20, 20, None])
    for state, done, left in (states[1], states[2], states[3], states[7]):
        assert train(state, left)[0] == unbroken[done:]


@pytest.mark.parametrize(("kind", "workers"), [("sampler", 0), ("stream", 0), ("stream", 1)])
def test_accelerate_does_not_discard_a_loaded_state(store, kind, workers):
    snapshot = fill(store, [9] * 12)
    data = rs.Episodes(snapshot)

    def make(state=None):
        source = SAMPLERS["shuffled"](data) if kind == "sampler" else rs.ClipStream(snapshot, 2)
        if state:
            source.load_state_dict(state)
        if kind == "sampler":
            return source, DataLoader(data, batch_sampler=source)
        return source, DataLoader(source, batch_size=3, **with_workers(workers))

    def prepared(loader):
        return prepare_data_loader(loader, torch.device("cpu"), put_on_device=True)

    source, plain = make()
    source.set_epoch(3)
    rest = keys(plain, 6)[4:]
    state = source.state_dict(4) if kind == "sampler" else source.state_dict(4, 3)
    source.set_epoch(4)
    following = keys(plain, 2)

    loader = prepared(make(state)[1])
    with pytest.raises(rs.InputError, match=r'epoch 3\. Call loader.set_epoch\(state\["epoch"\]\)'):
        keys(loader, 1)
    loader.set_epoch(state["epoch"])
    assert keys(loader, 2) == rest
    loader = prepared(make(state)[1])
    loader.set_epoch(4)
    assert keys(loader, 2) == following
    source, plain = make(state)
    source.set_epoch(4)
    assert keys(plain, 2) == following


def test_accelerates_dispatcher_refuses_a_sampler_that_shards(store):
    data = rs.Episodes(fill(store, [2] * 8))

    def dispatched(world_size):
        loader = DataLoader(data, batch_sampler=rs.EpisodeAwareSampler(data, 2, rank=0, world_size=world_size))
        return keys(prepare_data_loader(loader, torch.device("cpu"), put_on_device=True, dispatch_batches=True), 9)

    assert len(dispatched(1)) == 4
    with pytest.raises(rs.InputError, match="world_size=1"):
        dispatched(2)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_resumes_a_clip_stream(store, workers):
    snapshot, pieces, state = fill(store, [50] * 4), [], {}

    def loader(epoch):
        stream = rs.ClipStream(snapshot, 2)
        stream.set_epoch(epoch)
        return StatefulDataLoader(stream, batch_size=300, **with_workers(workers))

    for count in (1, 8, 3):
        resumed = loader(0 if state else 3)
        resumed.load_state_dict(state)
        pieces += keys(resumed, count)
        state = saved(resumed)
    assert pieces == keys(loader(3), 12)


@pytest.mark.parametrize("loader_type", [DataLoader, StatefulDataLoader])
def test_persistent_workers_follow_set_epoch(store, loader_type):
    stream = rs.ClipStream(fill(store, [50] * 4), 2, seed=2**70)
    persistent = loader_type(stream, batch_size=8, **with_workers(2, persistent_workers=True))
    passes = []
    for epoch in (0, 1, 0):
        stream.set_epoch(epoch)
        passes.append(keys(persistent, 2))
    stream.set_epoch(1)
    assert passes[0] == passes[2] != passes[1] == keys(DataLoader(stream, batch_size=8, **with_workers(2)), 2)


def test_under_accelerate_two_ranks_see_everything_or_are_told_how_to(store, tmp_path):
    fill(store, [3] * 8)
    code = """
        import itertools, json, os, pathlib, sys, accelerate, torch, rollstore as rs
        from torch.utils.data import DataLoader

        snapshot, folder = rs.open(sys.argv[1]).select(), pathlib.Path(sys.argv[2])
        data = rs.Episodes(snapshot)
        LOADERS = {
            "shuffled": lambda **job: DataLoader(data, batch_sampler=rs.EpisodeAwareSampler(data, 3, shuffle=True, **job)),
            "budget": lambda **job: DataLoader(data, batch_sampler=rs.TokenBudgetSampler(data, 8, **job)),
            "prioritized": lambda **job: DataLoader(
                data, batch_sampler=rs.PrioritizedSampler(data, 50, num_samples_per_epoch=200, **job)
            ),
            "clips": lambda **job: DataLoader(rs.ClipStream(snapshot, 2, **job), batch_size=50),
        }

        def main(rank):
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
            os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
            os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
            torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
            accelerator, found = accelerate.Accelerator(cpu=True), {}
            for name, make in LOADERS.items():
                try:
                    refusal = next(iter(accelerator.prepare(make())))["key"].tolist()
                except rs.InputError as error:
                    refusal = str(error)
                batches = itertools.islice(accelerator.prepare(make(world_size=1)), 2)
                found[name] = refusal, [id for batch in batches for id in batch["key"][:, 0].tolist()]
            (folder / f"{rank}.json").write_text(json.dumps(found))
            torch.distributed.barrier()
            torch.distributed.destroy_process_group()

        torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
    """  # noqa: E501
    run_python(code, store.path, tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert len(first) == 4
    for name, (refusal, seen) in first.items():
        assert "world_size=1" in refusal and second[name][0] == refusal, name
        assert {*seen, *second[name][1]} == set(range(8)) and seen != second[name][1], name
