"""Offline Q-learning with prioritised replay: python examples/offline_q_learning.py STORE

It learns to balance CartPole from nothing but a random policy's episodes.
"""

import argparse
import copy

import gymnasium as gym
import torch
from torch import nn
from torch.utils.data import DataLoader

import rollstore as rs


@torch.no_grad()
def mean_return(q: nn.Module, episodes: int = 10) -> float:
    env, total = gym.make("CartPole-v1"), 0.0
    for seed in range(episodes):
        (observation, _), done = env.reset(seed=seed), False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(int(q(torch.tensor(observation)).argmax()))
            total, done = total + float(reward), terminated or truncated
    return total / episodes


parser = argparse.ArgumentParser()
parser.add_argument("store")
parser.add_argument("--updates", type=int, default=6000)
arguments = parser.parse_args()
torch.manual_seed(0)
torch.set_num_threads(1)

store = rs.open(arguments.store, create=True)
if not len(store):
    rs.ingest(store, "CartPole-v1", episodes=1500, seed=0)
data = rs.Transitions(store.select(), gamma=0.95, fields=["observation", "action", "reward"])
sampler = rs.PrioritizedSampler(data, 256, num_samples_per_epoch=256 * arguments.updates)

q = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))
target, optimiser = copy.deepcopy(q), torch.optim.Adam(q.parameters(), 1e-3)
for update, batch in enumerate(DataLoader(data, batch_sampler=sampler)):
    with torch.no_grad():
        following = batch["next_observation"]
        best = target(following).gather(1, q(following).argmax(1, keepdim=True))[:, 0]
    error = (
        q(batch["observation"]).gather(1, batch["action"][:, None])[:, 0] - batch["reward"] - batch["discount"] * best
    )
    optimiser.zero_grad()
    (batch["weight"] * error.square()).mean().backward()
    optimiser.step()
    sampler.update(batch["key"], error)
    sampler.beta = 0.4 + 0.6 * update / arguments.updates
    if update % 200 == 0:
        target.load_state_dict(q.state_dict())
sampler.save()
print(f"mean return, recorded and learnt: {data.snapshot.stats('total_reward').mean:.0f} -> {mean_return(q):.0f}")
