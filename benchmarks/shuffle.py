"""How well `memory=` shuffles: the episodes in a batch, and what behaviour cloning learns."""

import itertools
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import rollstore as rs
from benchmarks import prepare, sources
from benchmarks.harness import header, row, verdict

SEEDS, EPOCHS, BATCH, ACTIONS = 3, 4, 64, 8


def _orders(size: int, *shares: int) -> dict[str, dict[str, Any]]:
    """The sampler's options, for data of `size` bytes."""
    bounded = {f"`memory=` 1/{share} of the data": {"shuffle": True, "memory": size / share} for share in shares}
    return {"full shuffle": {"shuffle": True}, **bounded, "in order": {}}


def _episodes_in_a_batch(path: Path, episodes: int, length: int) -> dict[str, str]:
    episode = {"observation": np.zeros((length + 1, 17), np.float32), "action": np.zeros((length, 6), np.float32)}
    with rs.open(path, create=True).writer() as writer:
        for _ in range(episodes):
            writer.add(episode)
    data, found = rs.Transitions(rs.open(path).select()), {}
    for label, options in _orders(episodes * sum(values.nbytes for values in episode.values()), 4, 16, 64).items():
        draws = rs.EpisodeAwareSampler(data, sources.BATCH, last="drop", **options)
        counts = [len(np.unique(np.asarray(draw) // length)) for draw in draws]
        found[label] = f"{np.mean(counts):.0f} ({min(counts)})"
    return found


class _Policy(nn.Module):
    """From a picture and the pusher's place to its next moves."""

    def __init__(self) -> None:
        super().__init__()
        layers = nn.Conv2d(3, 16, 4, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.Flatten()
        self.eye = nn.Sequential(*layers, nn.Linear(800, 128), nn.ReLU())
        self.head = nn.Sequential(nn.Linear(130, 128), nn.ReLU(), nn.Linear(128, 2 * ACTIONS))

    def loss(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        place = batch["state"][:, :, :2]
        seen = self.eye((255 - batch["pixels"][:, 0]) / 64)  # The table is white.
        moves = self.head(torch.cat([seen, place[:, 0] / 128 - 2], 1))
        return nn.functional.mse_loss(moves, (batch["action"] - place).flatten(1) / 50)


def _validation_loss(data: rs.Windows, episodes: int, options: dict[str, Any], seed: int) -> float:
    """After training on nine episodes of ten."""
    torch.manual_seed(seed)
    policy, training = _Policy(), [episode for episode in range(episodes) if episode % 10]
    sampler = rs.EpisodeAwareSampler(data, BATCH, training, last="drop", seed=seed, **options)
    optimiser = torch.optim.AdamW(policy.parameters(), 2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, EPOCHS * len(sampler))
    for draw in itertools.chain.from_iterable(itertools.repeat(sampler, EPOCHS)):
        optimiser.zero_grad()
        policy.loss(data.batch(draw)).backward()
        optimiser.step()
        schedule.step()
    (held_out,) = rs.EpisodeAwareSampler(data, len(data), range(0, episodes, 10))
    return policy.loss(data.batch(held_out)).item()


def _cloning(folder: Path) -> Iterator[str]:
    offsets = {"pixels": [0], "state": [0], "action": range(ACTIONS)}
    data = rs.Windows(rs.open(folder / "small").select(), offsets, pad=False, channels_first=True)
    ends = sources.pusht(folder)["ends"]
    yield header("Behaviour cloning on PushT", "Validation loss, by seed", "Mean", "Over the full shuffle's", "Target")
    full: list[float] = []
    for label, options in _orders(int(ends[-1]) * 24 * 24 * 3, 4).items():
        losses = [_validation_loss(data, len(ends), options, seed) for seed in range(SEEDS)]
        full = full or losses
        mean, expected = statistics.mean(losses), statistics.mean(full)
        same = mean <= expected + 2 * statistics.stdev(full)
        judged = verdict("the same", same) if options else verdict("worse", not same)
        each = ", ".join(f"{loss:.4f}" for loss in losses)
        yield row(label, each, f"{mean:.4f}", f"{mean / expected - 1:+.1%}", "" if losses is full else judged)


def run(data: Path) -> Iterator[str]:
    folder, shapes = prepare.once(data, prepare.pusht), ((20_000, 100), (2000, 1000), (100, 20_000))
    with tempfile.TemporaryDirectory(dir=data) as scratch:
        columns = [_episodes_in_a_batch(Path(scratch) / str(shape[0]), *shape) for shape in shapes]
    yield header(
        "Episodes in a batch of 256: mean (least)", *(f"{count:,} of {steps:,} steps" for count, steps in shapes)
    )
    for label in columns[0]:
        yield row(label, *(column[label] for column in columns))
    yield ""
    torch.set_num_threads(1)  # So that a seed gives one result.
    yield from _cloning(folder)
