"""DQN on bit-flipping, with hindsight goals and without: python examples/hindsight.py FOLDER

An action flips one bit, and every step costs 1 until the bits equal a random goal. Chance hardly ever finds the goal,
so plain replay has nothing to learn from. Hindsight replays each attempt as if its goal had been what it reached.
"""

import argparse
import copy
from pathlib import Path

import numpy as np
import torch
from torch import nn

import rollstore as rs

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--bits", type=int, default=15)
parser.add_argument("--rounds", type=int, default=60)
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()
torch.set_num_threads(1)
BITS = arguments.bits


def has_reached(achieved: np.ndarray, goal: np.ndarray, info: object = None) -> np.ndarray:
    return (achieved == goal).all(-1)


def compute_reward(achieved: np.ndarray, goal: np.ndarray, info: object = None) -> np.ndarray:
    return has_reached(achieved, goal) - 1.0


def values(q: nn.Module, bits: torch.Tensor, goal: torch.Tensor) -> torch.Tensor:
    return q(torch.cat([bits, goal], -1) * 2.0 - 1)


def play(q: nn.Module, rng: np.random.Generator, replay: rs.ReplayBuffer | None = None) -> bool:
    """Whether one episode reaches its goal. With a buffer it explores, and is kept."""
    bits, goal = rng.random((2, BITS)) < 0.5
    for step in range(BITS):
        explore = replay is not None and rng.random() < 0.2
        action = int(rng.integers(BITS) if explore else values(q, torch.tensor(bits), torch.tensor(goal)).argmax())
        flipped = bits ^ (np.arange(BITS) == action)
        success = bool(has_reached(flipped, goal))
        if replay is not None:
            observation, following = {"bits": bits, "goal": goal}, {"bits": flipped, "goal": goal}
            replay.add(observation, action, compute_reward(flipped, goal), following, success, step == BITS - 1)
        if success:
            return True
        bits = flipped
    return False


def train(name: str, goals: rs.Goals | None) -> float:
    """The share of episodes that the trained policy solves."""
    torch.manual_seed(arguments.seed)
    q = nn.Sequential(nn.Linear(2 * BITS, 256), nn.ReLU(), nn.Linear(256, BITS))
    optimiser, rng = torch.optim.Adam(q.parameters(), 3e-3), np.random.default_rng(arguments.seed)
    with rs.ReplayBuffer(rs.open(arguments.folder / name, create=True), gamma=0.9, goals=goals) as replay:
        for _ in range(arguments.rounds):
            for _ in range(16):
                play(q, rng, replay)
            target = copy.deepcopy(q).requires_grad_(False)
            for _ in range(40):
                batch = replay.sample(128)
                best = values(target, batch["next_observation/bits"], batch["next_observation/goal"]).amax(1)
                wanted = batch["reward"].float() + batch["discount"] * best.clamp(max=0)
                value = values(q, batch["observation/bits"], batch["observation/goal"])
                optimiser.zero_grad()
                (value.gather(1, batch["action"][:, None])[:, 0] - wanted).square().mean().backward()
                optimiser.step()
    return float(np.mean([play(q, rng) for _ in range(100)]))


hindsight = rs.Goals("observation/bits", "observation/goal", compute_reward, terminated=has_reached)
print(f"solved, from plain replay to hindsight: {train('plain', None):.2f} -> {train('hindsight', hindsight):.2f}")
