import copy

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space, iterate

import rollstore as rs

POINT = spaces.Box(-1, 1, (2,))
GRAPH = spaces.Graph(POINT, spaces.Discrete(3))
THING = spaces.Dict(at=POINT, name=spaces.Text(3), pair=spaces.Tuple([spaces.Discrete(4), spaces.MultiBinary(2)]))
EVERY = spaces.Dict(
    plain=POINT,
    loose=spaces.Sequence(POINT),
    stacked=spaces.Sequence(spaces.Discrete(5), stack=True),
    things=spaces.Sequence(THING),
    stacked_things=spaces.Sequence(THING, stack=True),
    deep=spaces.Sequence(spaces.Sequence(spaces.Sequence(POINT, stack=True))),
    graph=GRAPH,
    bare=spaces.Graph(spaces.Discrete(3), None),
    graphs=spaces.Sequence(GRAPH),
    either=spaces.OneOf([POINT, THING, spaces.Sequence(POINT)]),
    eithers=spaces.Sequence(spaces.OneOf([POINT, spaces.Discrete(3)])),
)


class Sampling(gym.Env):
    """It observes samples of its space, or given values, and notes all that it sees."""

    def __init__(self, space=GRAPH, action_space=None, values=None):
        self.observation_space = copy.deepcopy(space)
        self.action_space = copy.deepcopy(action_space or spaces.Discrete(2))
        self.values, self.log = values and iter(values), []

    def _observe(self):
        self.log[-1][0].append(next(self.values) if self.values else self.observation_space.sample())
        return self.log[-1][0][-1]

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed or len(self.log))
        self.log.append(([], []))
        return self._observe(), {}

    def step(self, action):
        self.log[-1][1].append(action)
        return self._observe(), 1.0, len(self.log[-1][1]) == 3, False, {}


gym.register("Graphs-v0", Sampling, disable_env_checker=True)


def elements(space, value):
    return list(iterate(batch_space(space.feature_space), value) if space.stack else value)


def plain(space, value):
    """A value as lists."""
    if isinstance(space, spaces.Dict):
        return [plain(part, value[key]) for key, part in space.items()]
    if isinstance(space, spaces.Tuple):
        return [plain(*pair) for pair in zip(space, value, strict=True)]
    if isinstance(space, spaces.Sequence):
        return [plain(space.feature_space, each) for each in elements(space, value)]
    if isinstance(space, spaces.Graph):
        return [[] if part is None else part.tolist() for part in value]
    if isinstance(space, spaces.OneOf):
        return [value[0], plain(space[value[0]], value[1])]
    return np.asarray(value).tolist()


def rebuilt(space, name, left):
    """The next value, as `plain` gives it, taken from the rows that are left of each field."""

    def many(feature, name):
        return [rebuilt(feature, f"{name}/values", left) for _ in range(left[f"{name}/lengths"].pop(0))]

    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return [rebuilt(part, f"{name}/{key}", left) for key, part in parts]
    if isinstance(space, spaces.Sequence):
        return many(space.feature_space, name)
    if isinstance(space, spaces.Graph):
        return [many(None, f"{name}/{key}") for key in ("nodes", "edges", "edge_links")]
    if isinstance(space, spaces.OneOf):
        index = left[f"{name}/index"].pop(0)
        return [index, rebuilt(space[index], f"{name}/{index}", left)]
    return left[name].pop(0)


def stored(space, name, episode, at):
    """One entry of an episode, as `plain` gives it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return [stored(part, f"{name}/{key}", episode, at) for key, part in parts]
    if isinstance(space, spaces.Graph):
        fields = [episode.get(f"{name}/{key}") for key in ("nodes", "edges", "edge_links")]
        return [[] if field is None else field[at].tolist() for field in fields]
    if isinstance(space, spaces.OneOf):
        index = episode[f"{name}/index"][at]
        return [index, stored(space[index], f"{name}/{index}", episode, at)]
    if not isinstance(space, spaces.Sequence):
        return np.asarray(episode[name][at]).tolist()
    left = {key: np.asarray(episode[key][at]).tolist() for key in episode if f"{key}/".startswith(f"{name}/")}
    found = []
    while any(left.values()):
        found.append(rebuilt(space.feature_space, name, left))
    return found


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_every_value_can_be_put_together_again(store, mode):
    acts = spaces.Tuple([spaces.Sequence(spaces.Discrete(3)), spaces.OneOf([POINT, spaces.Discrete(2)])])
    inner = [Sampling(EVERY, acts) for _ in range(2 if mode else 1)]
    made = SyncVectorEnv([lambda each=each: each for each in inner], autoreset_mode=mode) if mode else inner[0]
    with rs.record(made, store) as env:
        env.reset(seed=5)
        env.action_space.seed(0)
        for _ in range(5):
            if env.step(env.action_space.sample())[2] is True:
                env.reset()
    given = [
        [[plain(EVERY, each) for each in seen], [plain(acts, each) for each in acted]]
        for env in inner
        for seen, acted in env.log
    ]
    found = [
        [
            [stored(EVERY, "observation", episode, at) for at in range(episode["length"] + 1)],
            [stored(acts, "action", episode, at) for at in range(episode["length"])],
        ]
        for episode in store.select()
    ]
    assert len(found) == len(given) and all(each in found for each in given)
    assert len(rs.collate(list(rs.Transitions(store.select())))["observation/deep/lengths"]) > 4
    assert not store.verify()


def graph(nodes):
    links = np.array([[0, node] for node in range(1, nodes)], np.int32) if nodes > 1 else None
    return spaces.GraphInstance(np.full((nodes, 2), nodes, np.float32), links if links is None else links[:, 1], links)


def test_graphs_reach_batches_and_the_replay_buffer(store):
    with rs.record(Sampling(values=map(graph, (1, 3, 2, 1))), store) as env:
        env.reset()
        for _ in range(3):
            env.step(0)
    batch = rs.collate(list(rs.Transitions(store.select())))
    assert batch["observation/nodes"][:, :, 0].tolist() == [[1, 0, 0], [3, 3, 3], [2, 2, 0]]
    assert batch["next_observation/edge_links_mask"].sum(1).tolist() == [2, 1, 0]
    assert batch["observation/edge_links"][1].tolist() == [[0, 1], [0, 2]]
    with rs.ReplayBuffer(store, seed=0) as replay:
        replay.add(graph(4)._asdict(), 0, 0.0, graph(1)._asdict(), False)
        drawn = replay.sample(64)
    sizes = drawn["observation/nodes_mask"].sum(1)
    assert set(sizes.tolist()) == {1, 2, 3, 4}
    assert (drawn["observation/nodes"][:, 0, 0] == sizes).all()
    assert (drawn["observation/edges_mask"].sum(1) == sizes - 1).all()


def test_rendered_frames_beside_a_ragged_observation_stay_pictures(store):
    inner = Sampling(spaces.Sequence(POINT))
    inner.render_mode, inner.render = "rgb_array", lambda: np.zeros((8, 8, 3), np.uint8)
    with rs.record(inner, store, pixels=True) as env:
        env.reset()
        env.step(0)
    assert store.episode(0)["observation/pixels"].shape == (2, 8, 8, 3)


def test_sequences_that_begin_empty_have_their_spaces_type(store):
    with rs.record(Sampling(spaces.Sequence(POINT), values=[(), (), ([0.5, 1],)]), store) as env:
        env.reset()
        env.step(0)
        env.step(0)
    seen = store.episode(0)["observation"]
    assert [(each.shape, each.dtype) for each in seen] == [((rows, 2), np.float32) for rows in (0, 0, 1)]


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (spaces.Sequence(POINT), 3, "does not fit its Sequence space"),
        (spaces.Sequence(spaces.Dict(a=POINT)), ({"a": [0, 0], "b": 1},), r"has the parts \['a'\], got \['a', 'b'\]"),
        (spaces.Graph(POINT, None), graph(2), "its Graph space has the parts"),
        (spaces.OneOf([POINT]), (1, [0, 0]), "its OneOf space has no part 1"),
    ],
)
def test_a_value_that_is_not_of_its_space_is_refused(store, space, value, message):
    with rs.record(Sampling(space, values=[value]), store) as env, pytest.raises(rs.InputError, match=message):
        env.reset()


def test_a_custom_space_may_be_declared_ragged(store):
    inner = Sampling(spaces.Dict(path=gym.Space()), values=[{"path": (1,)}, {"path": (1, 2)}])
    inner.observation_space.seed = lambda seed: None
    with rs.record(inner, store, fields={"observation/path": rs.Field(ragged=True)}) as env:
        env.reset()
        env.step(0)
    assert [each.tolist() for each in store.episode(0)["observation/path"]] == [[1], [1, 2]]


@pytest.mark.parametrize("to", ["minari", "lerobot"])
def test_an_export_names_the_graphs_that_it_cannot_hold(store, tmp_path, to):
    with rs.record(Sampling(spaces.Dict(graph=GRAPH, at=POINT)), store) as env:
        env.reset()
        env.step(0)
    summary = rs.export(store.select(), tmp_path / "out-v0", to, **({"fps": 5} if to == "lerobot" else {}))
    assert any("observation/graph/nodes" in note and "ragged" in note for note in summary.notes)


def test_graphs_are_ingested(store):
    assert rs.ingest(store, "Graphs-v0", episodes=2, seed=1).steps == 6
    again = Sampling()
    assert plain(GRAPH, again.reset(seed=2)[0]) == stored(GRAPH, "observation", store.episode(1), 0)


def test_minigrids_missions(store, tmp_path):
    rs.ingest(store, "minigrid:BabyAI-GoToLocal-v0", episodes=2, seed=0)
    env, episode = gym.make("BabyAI-GoToLocal-v0"), store.episode(1)
    seen = [env.reset(seed=1)[0], *(env.step(action)[0] for action in episode["action"])]
    for key in ("mission", "direction", "image"):
        assert np.array_equal(episode[f"observation/{key}"], [each[key] for each in seen])
    assert rs.ReplayBuffer(store).sample(2)["observation/mission"][0].startswith("go to")
    rs.export(store.select(), tmp_path / "baby-v0", "minari")
    exported = minari.MinariDataset(tmp_path / "baby-v0/data")
    assert exported.observation_space["direction"] == spaces.Discrete(4)
    assert list(exported[1].observations["mission"]) == episode["observation/mission"]


def test_minigrid_in_a_vector(store):
    with rs.record(SyncVectorEnv([lambda: gym.make("minigrid:MiniGrid-Fetch-5x5-N2-v0")] * 2), store) as env:
        missions = env.reset(seed=0)[0]["mission"]
        env.step(np.zeros(2, int))
    assert [episode["observation/mission"] for episode in store.select()] == [[each] * 2 for each in missions]
