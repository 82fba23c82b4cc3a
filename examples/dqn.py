"""DQN with prioritised replay on CartPole: python examples/dqn.py STORE

Kill it at any time and start it again. Its buffer and priorities are the store; the network is saved beside it.
"""

import argparse
import copy
import os

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import rollstore as rs

parser = argparse.ArgumentParser()
parser.add_argument("store")
parser.add_argument("--steps", type=int, default=30_000)
arguments = parser.parse_args()
torch.manual_seed(0)
torch.set_num_threads(1)

store = rs.open(arguments.store, create=True)
replay = rs.ReplayBuffer(store, capacity=100_000, n_step=3, alpha=0.6)
q = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))
optimiser, checkpoint = torch.optim.Adam(q.parameters(), 5e-4), f"{store.path}.pt"
if len(replay) and os.path.exists(checkpoint):
    for part, state in zip((q, optimiser), torch.load(checkpoint), strict=True):
        part.load_state_dict(state)
target, start = copy.deepcopy(q), store.info()["steps"]
print(f"starting with {len(replay)} steps in the buffer", flush=True)


def learn() -> None:
    batch = replay.sample(128)
    with torch.no_grad():
        following = batch["next_observation"]
        best = target(following).gather(1, q(following).argmax(1, keepdim=True))[:, 0]
    value = q(batch["observation"]).gather(1, batch["action"][:, None])[:, 0]
    error = value - batch["reward"].float() - batch["discount"] * best
    optimiser.zero_grad()
    (batch["weight"] * error.square()).mean().backward()
    optimiser.step()
    replay.update(batch["key"], error)


env, rng = gym.make("CartPole-v1"), np.random.default_rng(start)
observation, _ = env.reset(seed=start)
for step in range(start + 1, arguments.steps + 1):
    explore = rng.random() < max(0.02, 1 - step / 4000)
    action = int(rng.integers(2) if explore else q(torch.tensor(observation)).argmax())
    following, reward, terminated, truncated, _ = env.step(action)
    replay.add(observation, action, reward, following, terminated, truncated)
    observation = env.reset()[0] if terminated or truncated else following
    replay.beta = 0.4 + 0.6 * step / arguments.steps
    if step > 500 and step % 2 == 0:
        learn()
    if step % 250 == 0:
        target.load_state_dict(q.state_dict())
    if step % 2000 == 0:
        replay.flush()
        torch.save([q.state_dict(), optimiser.state_dict()], f"{checkpoint}.new")
        os.replace(f"{checkpoint}.new", checkpoint)
        recent = store.sql("select avg(total_reward) from (from episodes order by id desc limit 10)")
        print(f"step {step}: the last ten episodes average {recent.column(0)[0].as_py():.0f}", flush=True)
replay.close()
