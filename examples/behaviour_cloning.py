"""Behaviour cloning from pixels with action chunks: python examples/behaviour_cloning.py STORE

A scripted expert steers a dot to a target. A small network learns its next four actions from one frame.
"""

import argparse

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import rollstore as rs

CHUNK = 4


class Reach(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)
    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.dot, self.target = self.np_random.uniform(2, 29, (2, 2))
        self.steps = 0
        return self.frame(), {}

    def step(self, action: np.ndarray) -> tuple:
        self.dot, self.steps = np.clip(self.dot + 1.5 * np.clip(action, -1, 1), 2, 29), self.steps + 1
        arrived = bool(np.abs(self.target - self.dot).max() < 1.5)
        return self.frame(), float(arrived), arrived, self.steps == 32, {}

    def frame(self) -> np.ndarray:
        frame = np.zeros((32, 32, 3), np.uint8)
        for channel, (y, x) in enumerate(np.rint([self.dot, self.target]).astype(int)):
            frame[y - 2 : y + 3, x - 2 : x + 3, channel] = 255
        return frame


@torch.no_grad()
def success_rate(policy: nn.Module, episodes: int = 50) -> float:
    env, successes = Reach(), 0
    for seed in range(10_000, 10_000 + episodes):
        (frame, _), plan, done = env.reset(seed=seed), [], False
        while not done:
            plan = plan or list(policy(torch.tensor(frame).permute(2, 0, 1)[None] / 255)[0].numpy())
            frame, _, arrived, timed_out, _ = env.step(plan.pop(0))
            successes, done = successes + arrived, arrived or timed_out
    return successes / episodes


parser = argparse.ArgumentParser()
parser.add_argument("store")
parser.add_argument("--epochs", type=int, default=12)
arguments = parser.parse_args()
torch.manual_seed(0)

store, expert = rs.open(arguments.store, create=True), Reach()
with rs.record(expert, store) as env:
    for seed in range(len(store), 800):
        env.reset(seed=seed)
        while not any(env.step(np.clip((expert.target - expert.dot) / 1.5, -1, 1).astype(np.float32))[2:4]):
            pass

data = rs.Windows(store.select("terminated"), {"action": range(CHUNK)}, fields=["observation"], channels_first=True)
loader = DataLoader(data, batch_sampler=rs.EpisodeAwareSampler(data, 64, shuffle=True))
policy = nn.Sequential(
    *(nn.Conv2d(3, 16, 4, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.Flatten()),
    *(nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, CHUNK * 2), nn.Unflatten(1, (CHUNK, 2))),
)
optimiser = torch.optim.Adam(policy.parameters(), 2e-3)
before = success_rate(policy)
for _ in range(arguments.epochs):
    for batch in loader:
        errors = (policy(batch["observation"] / 255) - batch["action"]).square().mean(-1)
        optimiser.zero_grad()
        errors[batch["action_mask"]].mean().backward()  # a chunk can reach past the episode's end
        optimiser.step()
print(f"success rate: {before:.2f} -> {success_rate(policy):.2f}")
