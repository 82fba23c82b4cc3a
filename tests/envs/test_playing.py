"""`ingest` with an environment's arguments, wrappers, attributes and policies."""

import sys
import threading
import types
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import FrameStackObservation, ReshapeObservation, TimeLimit

import rollstore as rs
from rollstore.envs.loading import split_call
from tests.support import cli

HERE, UNCHECKED = "tests.envs.test_playing", {"disable_env_checker": True}


class Alternating:
    """Its actions show how many it has taken since `reset`."""

    def __init__(self):
        self.count = 1

    def reset(self):
        self.count = 0

    def __call__(self, observation):
        self.count += 1
        return int(self.count % 3 == 0)

    act = __call__


alternating = Alternating()


def fails(how):
    if how == "exit":
        sys.exit(2)
    if how == "cause":
        raise RuntimeError("could not start") from OSError("no licence file")
    raise NotImplementedError


gym.register("tests/Fails-v0", fails)
gym.register("NeedsExtra-v0", "no_such_simulator:Env")


def assert_replays(episode, env):
    seen = [env.reset(seed=int(episode["seed"]))[0], *(env.step(action)[0] for action in episode["action"])]
    assert np.array_equal(episode["observation"], seen)


def test_flags_make_the_environment_that_gymnasium_would_in_every_worker(tmp_path):
    wrappers = ["ReshapeObservation(shape=(2, 2))", "gymnasium.wrappers:FrameStackObservation(3, padding_type=zero)"]
    flags = ["--env-kwarg", "sutton_barto_reward=true", "--env-kwarg", "max_episode_steps=5"]
    flags += ["--wrapper", wrappers[0], "--wrapper", wrappers[1], "--attribute", "level=2", "--attribute", "run=a'b"]
    cli("ingest", tmp_path, "CartPole-v1", "--episodes", 4, "--workers", 2, *flags)
    env = FrameStackObservation(ReshapeObservation(gym.make("CartPole-v1"), (2, 2)), 3, padding_type="zero")
    kwargs = {"sutton_barto_reward": True, "max_episode_steps": 5}
    snapshot = rs.open(tmp_path).select("level = 2 and run = 'a''b' and truncated")
    assert len(snapshot) == 4
    for episode in snapshot:
        assert_replays(episode, env)
        assert episode["reward"].tolist() == [0] * 5
        assert episode["metadata"] == {"policy": "random", "env_kwargs": kwargs, "wrappers": wrappers}


def test_a_dry_run_takes_a_list_shows_the_fields_and_makes_no_store(tmp_path):
    flags = ["--env-kwarg", 'desc=["SF", "FF", "FG"]', "--wrapper", "FlattenObservation", "--attribute", "map=small"]
    printed = cli("ingest", tmp_path / "new", "FrozenLake-v1", "--dry-run", *flags).stdout
    rows = {line.split()[0]: line for line in printed.splitlines()}
    assert "6" in rows["observation"].replace("int64", "") and "episode" in rows["map"]
    assert "played 1 episode" in printed and not list(tmp_path.iterdir())


def test_a_dry_run_ends_and_finds_what_would_not_fit(store):
    summary = rs.ingest(store, "tests.environments:Ticking-v0", dry_run=True)
    assert (summary.episodes, summary.steps, len(store), store.facts) == (1, 100, 0, {})
    rs.ingest(store, "CartPole-v1", episodes=1)
    with pytest.raises(rs.InputError, match="expected shape"):
        rs.ingest(store, "CartPole-v1", wrappers=["FrameStackObservation(2)"], dry_run=True)
    assert len(store) == 1


def test_the_note_is_in_sql_and_not_in_batches(store):
    rs.ingest(store, "CartPole-v1", episodes=1, seed=0)
    wrappers = [partial(TimeLimit, max_episode_steps=3), lambda env: env]
    rs.ingest(store, "CartPole-v1", episodes=2, policy=alternating, wrappers=wrappers)
    rs.ingest(store, "CartPole-v1", episodes=1, policy="tests.environments:lean")
    found = store.sql("select metadata->>'policy' as policy from episodes order by id")["policy"].to_pylist()
    assert found == ["random", *[f"{HERE}:Alternating"] * 2, "tests.environments:lean"]
    assert store.episode(1)["metadata"]["wrappers"][0] == "gymnasium.wrappers.common:TimeLimit(max_episode_steps=3)"
    for data in (rs.Transitions(store.select()), rs.Episodes(store.select()), rs.Windows(store.select(), [0])):
        assert not any(isinstance(values, list) for values in data.batch([0]).values())


def test_the_note_leaves_out_large_values_and_keeps_rare_infos(store, tmp_path):
    kwargs = {"endless": list(range(1000, 2000)), "last_seed": np.int64(7), "players": range(0)}
    rs.ingest(store, "tests.environments:FirstIsEndless-v0", steps=1, seed=0, env_kwargs=kwargs | UNCHECKED)
    noted = {"endless": "<list>", "last_seed": 7, "players": "<range>"}
    assert store.episode(0)["metadata"]["env_kwargs"] == noted | UNCHECKED
    rs.ingest(other := tmp_path / "other", "tests.environments:Ticking-v0", steps=5, infos=True)
    assert rs.open(other).episode(0)["metadata"] == {"policy": "random", "info/rare": {"3": "three"}}


@pytest.mark.parametrize("policy", [alternating, alternating.act, partial(alternating), f"{HERE}:alternating.act"])
def test_a_policy_is_reset_before_each_episode(store, policy):
    rs.ingest(store, "CartPole-v1", episodes=3, policy=policy, env_kwargs={"max_episode_steps": 4})
    assert [each["action"].tolist() for each in store.select()] == [[0, 0, 1, 0]] * 3


def test_a_reset_that_needs_arguments_is_left_alone(store):
    policy = Alternating()
    policy.reset = lambda batch_size: 1 / 0
    with pytest.warns(UserWarning, match="needs arguments"):
        assert rs.ingest(store, "CartPole-v1", episodes=2, policy=policy).episodes == 2


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("tests/Fails-v0", {"env_kwargs": {"how": "exit"}}, r"sys.exit\(2\)"),
        ("tests/Fails-v0", {"env_kwargs": {"how": "cause"}}, "could not start.*OSError: no licence file"),
        (f"{HERE}:tests/Fails-v0", {"env_kwargs": {"how": ""}}, r"NotImplementedError at line \d+ of .*test_playing"),
        ("NeedsExtra-v0", {}, "No module named 'no_such_simulator'"),
        ("nowhere:Env-v0", {}, "No module named 'nowhere'"),
        ("nowhere/Env-v0", {}, "nowhere.*module:nowhere/Env-v0"),
        ("a:b:Env-v0", {}, "which is Env-v0 or module:Env-v0"),
        (":Env-v0", {}, "which is Env-v0 or module:Env-v0"),
        ("CartPole-v1", {"env_kwargs": {"gravty": 1}}, "unexpected keyword argument 'gravty'"),
        ("CartPole-v1", {"env_kwargs": ["a"]}, "env_kwargs takes a dict"),
        ("CartPole-v1", {"env_kwargs": {"render_mode": None}, "pixels": True}, "render_mode='rgb_array'"),
        ("CartPole-v1", {"wrappers": ["TimeLimt(3)"]}, "did you mean 'TimeLimit'"),
        ("CartPole-v1", {"wrappers": "TimeLimit"}, "'TimeLimit' cannot wrap CartPole-v1.*max_episode_steps"),
        ("CartPole-v1", {"wrappers": ["nowhere:Wrap"]}, "cannot load the wrapper.*No module named"),
        ("CartPole-v1", {"wrappers": [lambda env: None]}, "gave NoneType"),
        ("CartPole-v1", {"wrappers": [3]}, "names or callables"),
        ("CartPole-v1", {"wrappers": [lambda env: env], "workers": 2}, "that they can import"),
        ("CartPole-v1", {"policy": partial(max, threading.Lock()), "workers": 2}, "that they can import"),
        ("CartPole-v1", {"policy": Alternating}, "give an instance"),
        ("CartPole-v1", {"policy": 3}, "not callable"),
        ("CartPole-v1", {"attributes": {"seed": 1}}, "fills in 'seed'"),
        ("CartPole-v1", {"attributes": {"source_key": "a"}}, "fills in 'source_key'"),
        (".", {"env_kwargs": {"a": 1}}, "is for environments"),
    ],
)
def test_a_failure_gives_its_reason_and_makes_no_store(tmp_path, source, options, message):
    with pytest.raises(rs.InputError, match=message):
        rs.ingest(tmp_path / "new", tmp_path if source == "." else source, **options)
    assert not list(tmp_path.iterdir())


def test_a_worker_says_why_it_cannot_make_the_environment(store):
    with pytest.raises(rs.InputError, match=r"module:tests/Fine-v0, which workers need too"):
        gym.register("tests/Fine-v0", "tests.environments:Counting")
        rs.ingest(store, "tests/Fine-v0", workers=2)


def test_a_worker_says_why_it_cannot_load_the_policy(store, monkeypatch):
    notebook = types.ModuleType("notebook_cell")
    notebook.Policy = type("Policy", (Alternating,), {"__module__": "notebook_cell"})
    monkeypatch.setitem(sys.modules, "notebook_cell", notebook)
    with pytest.raises(rs.InputError, match=r"that they can import.*No module named 'notebook_cell'"):
        rs.ingest(store, "CartPole-v1", policy=notebook.Policy(), workers=2)


def test_the_arguments_of_a_wrapper_are_data():
    found = split_call("a.b:C(-1, 'x(', on=true, off=False, none=null, mode=zero, shape=(2, [3e-1]))")
    assert found == ("a.b:C", [-1, "x("], {"on": True, "off": False, "none": None, "mode": "zero", "shape": (2, [0.3])})
    for text in ("C(print(1))", "C(a.b)", "C(1", "C(1)(2)", "C(1) + 1", "C(**{})", "C(*[1])", "C(a=1, a=2)"):
        with pytest.raises(rs.InputError, match="plain values"):
            split_call(text)
