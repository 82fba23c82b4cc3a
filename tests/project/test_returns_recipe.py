"""The recipe for returns-to-go and GAE, against Stable-Baselines3 and against plain sums."""

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO

import rollstore as rs
from tests.project.test_docs import blocks
from tests.support import ROOT


def test_the_recipe_agrees_with_a_rollout_buffer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = (code for _, code in blocks(ROOT / "docs/recipes.md", "python") if "def gae(" in code)
    exec(code, recipe := {})
    for episode in recipe["store"].select():
        assert episode["return_to_go"].tolist() == [episode["reward"][at:].sum() for at in range(episode["length"])]

    store = rs.open("ppo", create=True)
    with rs.record(gym.make("CartPole-v1", max_episode_steps=20), store) as env:
        model = PPO("MlpPolicy", env, n_steps=192, n_epochs=1, learning_rate=0.0, seed=0, device="cpu")
        monkeypatch.setattr(model, "train", lambda: None)
        model.learn(192)
    episodes = list(store.select())
    ends = {(bool(each["terminated"]), bool(each["truncated"])) for each in episodes}
    assert ends >= {(True, False), (False, True), (False, False)}
    found = []
    for episode in episodes:
        value = model.policy.predict_values(torch.tensor(episode["observation"]))[:, 0].detach().numpy()
        found.append(recipe["gae"](episode["reward"], value, episode["terminated"]))
    advantages, targets = np.concatenate(found, axis=1)
    np.testing.assert_allclose(advantages, model.rollout_buffer.advantages[:, 0], atol=1e-4)
    np.testing.assert_allclose(targets, model.rollout_buffer.returns[:, 0], atol=1e-4)
