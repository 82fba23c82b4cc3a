"""Seeded draws over one fixed store, described as JSON. A case must never change, since its result is recorded."""

import datetime
import itertools

import numpy as np
import torch

import rollstore as rs

LENGTHS = [5, 1, 9, 3, 7, 2, 12, 4, 6, 8, 3, 5]
CREATED = datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC)  # A snapshot's fingerprint depends on this.
CLIPS = 12


def write(path):
    store = rs.open(path, create=True)
    with store.writer(fields={"prompt": rs.Field(axis="prompt")}) as writer:
        for number, length in enumerate(LENGTHS):
            counting = 100.0 * number + np.arange(length + 1)
            fields = {"reward": np.ones(length), "observation": counting, "action": np.arange(length)}
            fields |= {"prompt": np.arange(number % 3 + 1), "note": ["text"] * length}
            attributes = {"group_id": number // 2, "task": f"task {number % 5}"} if number < 10 else {}
            writer.add(fields, terminated=number % 3 == 0, created_at=CREATED, **attributes)
    store.annotate("error", {number: 1.0 + number % 4 for number in range(9)})
    store.delete("id = 3")
    return store


def samplers(snapshot):
    """By name, a function that makes the sampler or stream."""
    steps, windows = rs.Transitions(snapshot), rs.Windows(snapshot, [0, 2], pad=False)
    padded, packed = rs.Episodes(snapshot), rs.Episodes(snapshot, packed=True)
    aware, budget, prioritized = rs.EpisodeAwareSampler, rs.TokenBudgetSampler, rs.PrioritizedSampler
    return {
        "in order": lambda **job: aware(steps, 8, **job),
        "shuffled": lambda **job: aware(steps, 8, shuffle=True, **job),
        "another seed": lambda **job: aware(steps, 8, shuffle=True, seed=7, **job),
        "drop": lambda **job: aware(steps, 7, shuffle=True, last="drop", **job),
        "wrap": lambda **job: aware(steps, 7, shuffle=True, last="wrap", **job),
        "trimmed": lambda **job: aware(steps, 3, [9, 0, 2, 6], 1, 2, True, **job),
        "windows": lambda **job: aware(windows, 8, shuffle=True, **job),
        "groups": lambda **job: aware(padded, 3, shuffle=True, by="group_id", **job),
        "budget": lambda **job: budget(padded, 30, seed=1, **job),
        "packed budget": lambda **job: budget(packed, 20, **job),
        "budget by group": lambda **job: budget(packed, 24, "group_id", **job),
        "no priorities": lambda **job: prioritized(steps, 8, **job),
        "stored priorities": lambda **job: prioritized(steps, 4, 0.9, 0.5, 0.01, "error", 30, seed=2, **job),
        "episode priorities": lambda **job: prioritized(padded, 2, name="error", **job),
        "clips": lambda **job: rs.ClipStream(snapshot, 3, **job),
        "strided clips": lambda **job: rs.ClipStream(snapshot, 2, 3, seed=5, **job),
        "last clips": lambda **job: rs.ClipStream(snapshot, 2, only_last=True, **job),
    }


def drawn(sampler, limit=None):
    """One pass: a sampler's batches of indices, or the keys of a stream's first clips."""
    if isinstance(sampler, rs.ClipStream):
        return [clip["key"].tolist() for clip in itertools.islice(sampler, limit or CLIPS)]
    return [list(map(int, batch)) for batch in itertools.islice(sampler, limit)]


def passes(make):
    sampler = make()
    found = {"first": drawn(sampler), "second": drawn(sampler)}
    sampler.set_epoch(5)
    found["epoch 5"] = drawn(sampler)
    for rank in (0, 1):
        found[f"rank {rank}"] = drawn(make(rank=rank, world_size=2))
    return found


def interrupted(make):
    """The state of a sampler in the middle of an epoch, having drawn one batch ahead of its training loop."""
    sampler = make()
    sampler.set_epoch(2)
    if isinstance(sampler, rs.PrioritizedSampler):
        sampler.update([[0, 0], [6, 0]], [9.0, 0.25])
    if isinstance(sampler, rs.ClipStream):
        drawn(sampler, 6)
        return sampler.state_dict(consumed=2, batch_size=2)
    drawn(sampler, 2)
    return sampler.state_dict(consumed=1)


def resumed(make, state):
    sampler = make()
    sampler.load_state_dict(state)
    return [drawn(sampler), drawn(sampler)]


def tensor_from_json(value):
    """An `object_hook` for the tensors in a recorded state."""
    return torch.tensor(value["tensor"], dtype=getattr(torch, value["dtype"])) if "tensor" in value else value


def splits(snapshot):
    return [
        [part.ids.tolist() for part in snapshot.split(fraction, seed)] for fraction in (0.3, 0.7) for seed in (0, 1, 9)
    ]


def replay_draws(folder):
    """The keys that each kind of buffer draws: when new, with an unfinished episode, and with demonstrations."""
    kinds = {
        "uniform": {},
        "small": {"capacity": 20, "n_step": 3, "seed": 4},
        "windows": {"offsets": [0, 1]},
        "prioritized": {"alpha": 0.7},
    }
    found = {}
    for name, options in kinds.items():
        store = write(folder / name)
        with rs.ReplayBuffer(store, **{"capacity": 100} | options) as buffer:
            keys = [buffer.sample(8)["key"].tolist()]
            if "alpha" in options:
                buffer.update(keys[0], np.arange(8.0))
            for step in range(6):
                buffer.add(float(step), step, 1.0, step + 1.0, False)
            batches = [buffer.sample(12), buffer.sample(8, demos=store.select("id < 3"))]
        # Which id a writer is given is not promised, so the new episode counts as the next one.
        found[name] = keys + [[[min(id, len(LENGTHS)), step] for id, step in each["key"].tolist()] for each in batches]
    return found


def batch_keys(store):
    snapshot = store.select()
    datasets = {
        "transitions": rs.Transitions(snapshot),
        "stacked transitions": rs.Transitions(snapshot, 2, frame_stack=2, fields=["note", "task"]),
        "windows": rs.Windows(snapshot, [-1, 0]),
        "windows by field": rs.Windows(snapshot, {"reward": [0], "action": [0, 1]}, fields=["task"]),
        "padded": rs.Episodes(snapshot),
        "packed": rs.Episodes(snapshot, packed=True),
        "chosen fields": rs.Episodes(snapshot, fields=["task", "reward", "action"]),
    }
    found = {name: list(data.batch([0, 1])) for name, data in datasets.items()}
    found["episode"] = list(snapshot[0])
    found["clip"] = list(next(iter(rs.ClipStream(snapshot, 2))))
    steps = datasets["transitions"]
    found["prioritized"] = list(steps.batch(next(iter(rs.PrioritizedSampler(steps, 2)))))
    with rs.ReplayBuffer(store, 100, alpha=0.5) as buffer:
        found["replay"] = list(buffer.sample(4))
        found["replay with demos"] = list(buffer.sample(4, demos=snapshot))
    return found
