import d3rlpy
import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

import rollstore as rs
from rollstore.schema.names import flatten
from tests.support import assert_holds, assert_same, cli, fill, sample

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


def arrays(episode):
    """An episode of Minari's reader, in our names."""
    infos = {name: np.squeeze(values) for name, values in (episode.infos or {}).items()}
    given = {"observation": episode.observations, "action": episode.actions, "reward": episode.rewards, "info": infos}
    return flatten(given) | {"terminated": episode.terminations[-1], "truncated": episode.truncations[-1]}


def made(tmp_path, monkeypatch, format):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    spaces = {
        "camera": gym.spaces.Box(0, 255, (32, 40, 3), np.uint8),
        "pair": gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Box(-np.inf, np.inf, (2, 3))]),
        "mission": gym.spaces.Text(5),
    }
    observed, acted = gym.spaces.Dict(spaces, seed=0), gym.spaces.MultiDiscrete([2, 5], seed=0)
    buffers = []
    for number, length in enumerate([2, 1, 4] * 4):
        seen = [observed.sample() for _ in range(length + 1)]
        observations = {
            "camera": np.stack([each["camera"] for each in seen]),
            "pair": tuple(np.stack([each["pair"][at] for each in seen]) for at in (0, 1)),
            "mission": [each["mission"] for each in seen],
        }
        last = np.arange(length) == length - 1
        buffers.append(
            EpisodeBuffer(
                seed=2**64 - 1 - number,
                observations=observations,
                actions=np.stack([acted.sample() for _ in range(length)]),
                rewards=[number] + [0.5] * (length - 1),
                terminations=last & (number % 2 == 0),
                truncations=last & (number % 2 == 1),
                infos={"lives": np.arange(2.0 * length + 2).reshape(-1, 2)},
            )
        )
        buffers[-1].rewards[0] += 0.25
    options = {"observation_space": observed, "action_space": acted, "data_format": format}
    return minari.create_dataset_from_buffers("made-v0", buffers, **options)


@pytest.mark.parametrize("format", ["hdf5", "arrow", "parquet"])
def test_what_minari_wrote_comes_in_and_goes_out_as_its_reader_gives_it(store, tmp_path, monkeypatch, format):
    theirs = made(tmp_path, monkeypatch, format)
    assert [rs.ingest(store, tmp_path / "made-v0").episodes for _ in range(2)] == [12, 0]
    cli("export", store.path, tmp_path / "again-v0", "--to", "minari")
    again = minari.load_dataset("again-v0")
    assert (again.observation_space, again.action_space) == (theirs.observation_space, theirs.action_space)
    for ours, original, exported in zip(store.select(), theirs, again, strict=True):
        assert_holds(ours, arrays(original) | {"seed": 2**64 - 1 - int(original.id)})
        assert_same(arrays(exported), arrays(original))
    assert next(iter(again.storage.get_episode_metadata([3])))["seed"] == 2**64 - 4


def test_recordings_and_plain_episodes_load_in_minari(store, tmp_path):
    rs.ingest(tmp_path / "played", "CartPole-v1", episodes=2, seed=0, pixels=True)
    fill(store, [2, 3], task="count")
    for number, each in enumerate([rs.open(tmp_path / "played"), store]):
        rs.export(each.select(), tmp_path / f"out-v{number}", "minari")
        for ours, theirs in zip(each.select(), minari.MinariDataset(tmp_path / f"out-v{number}/data"), strict=True):
            assert_same([theirs.observations, theirs.actions], [ours["observation"], ours["action"]])
            assert number or np.array_equal(theirs.infos["observation"]["pixels"], ours["observation/pixels"])


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari"


def record_steps(env, store, count=3):
    with rs.record(env, store) as recorded:
        recorded.reset(seed=0)
        recorded.action_space.seed(0)
        for _ in range(count):
            recorded.step(recorded.action_space.sample())


def test_an_export_is_listed_and_its_environment_replays_it(store, home):
    rs.ingest(store, "CartPole-v1", episodes=3, seed=0)
    assert not rs.export(store.select(), home / "me/cart-v0", "minari").notes
    assert list(minari.list_local_datasets()) == ["me/cart-v0"]
    theirs = minari.load_dataset("me/cart-v0")
    env, episode = theirs.recover_environment(), store.episode(1)
    seen = [env.reset(seed=episode["seed"])[0], *(env.step(action)[0] for action in theirs[1].actions)]
    assert_same(np.stack(seen), episode["observation"])
    buffer, env = d3rlpy.datasets.get_minari("me/cart-v0")
    assert (env.unwrapped.spec.id, env._max_episode_steps) == ("CartPole-v1", 500)
    assert [len(each.actions) for each in buffer.episodes] == store.select().lengths.tolist()
    assert_same(buffer.episodes[0].observations, store.episode(0)["observation"][:-1])
    rs.ingest(home.parent / "back", home / "me/cart-v0")
    rs.export(rs.open(home.parent / "back").select(), home / "again-v1", "minari")
    assert minari.load_dataset("again-v1").env_spec == theirs.env_spec


@pytest.mark.parametrize(
    "make",
    [
        lambda: gym.make("Pendulum-v1", g=3.0, max_episode_steps=7),
        lambda: gym.wrappers.FlattenObservation(gym.make("Blackjack-v1")),
        lambda: gym.make_vec("CartPole-v1", 2, "sync"),
        lambda: gym.make_vec("CartPole-v1", 2),
    ],
)
def test_the_recovered_environment_is_the_recorded_one(store, home, make):
    record_steps(env := make(), store, 1)
    rs.export(store.select(), home / "env-v0", "minari")
    theirs = minari.load_dataset("env-v0")
    again = theirs.recover_environment()
    assert (again.observation_space, again.spec.id) == (theirs.observation_space, env.spec.id)
    assert again.spec.max_episode_steps == env.spec.max_episode_steps
    assert getattr(again.unwrapped, "g", 3) == 3
    assert all(each.terminations[-1] or each.truncations[-1] for each in theirs)


@pytest.mark.parametrize(
    ("makers", "reason"),
    [
        ([lambda: gym.wrappers.ClipReward(gym.make("CartPole-v1"), 0, 0.5)], "arguments of the wrapper ClipReward"),
        ([lambda: gym.make("Pendulum-v1"), lambda: gym.make("Pendulum-v1", g=1.0)], "several environments"),
    ],
)
def test_an_environment_that_is_not_known_is_not_claimed(store, home, makers, reason):
    for make in makers:
        record_steps(make(), store)
    assert reason in "".join(rs.export(store.select(), home / "env-v0", "minari").notes)
    assert minari.load_dataset("env-v0").env_spec is None


def test_the_id_follows_the_path_and_the_version_the_content(store, home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "has the id 'me/plain-v0'" in "".join(rs.export(fill(store, [2]), "me/plain-v0", "minari").notes)
    with pytest.raises(rs.InputError, match="needs a name such as"):
        rs.export(store.select(), home / "plain", "minari")
    (tmp_path / "me").rename(home / "me")
    with rs.open(tmp_path / "frames", create=True).writer() as writer:
        fields = {"observation": np.zeros((2, 32, 32, 3), np.uint8), "action": [1], "info/x": [1], "x": [2]}
        writer.add(fields, total_steps=9)
    notes = "".join(rs.export(rs.open(tmp_path / "frames").select(), home / "frames-v0", "minari").notes)
    assert "x', which this format cannot hold" in notes and "'total_steps', which" in notes
    versions = {name: each["minari_version"] for name, each in minari.list_local_datasets().items()}
    assert versions == {"me/plain-v0": "0.5.0", "frames-v0": "0.5.4"}


def test_a_bad_episode_is_named_and_links_are_not_followed(store, tmp_path, monkeypatch):
    made(tmp_path, monkeypatch, "hdf5")
    with h5py.File(tmp_path / "made-v0/data/main_data.hdf5", "a") as file:
        file["episode_2/actions"].resize(1, axis=0)
        del file["episode_10/rewards"]
        file["episode_10/rewards"] = h5py.ExternalLink(tmp_path / "other.hdf5", "rewards")
    with pytest.raises(rs.InputError, match="episode 2: field 'reward' has 4 entries, but 'action'"):
        rs.ingest(store, tmp_path / "made-v0")
    result = cli("ingest", store.path, tmp_path / "made-v0", "--skip-bad")
    assert "is a link" in result.stderr and "2 x bad record skipped" in result.stdout
    assert len(store) == 10


def test_the_door_sample(store):
    rs.ingest(store, sample("public/minari-door-human-v2"))
    query = "select count(*), sum(length), sum(len(observation)), bool_and(truncated), round(sum(total_reward), 2)"
    assert list(store.sql(f"{query} from episodes").to_pylist()[0].values()) == [25, 6729, 6754, True, 20070.33]
    first = store.episode(0)
    assert (first["length"], round(first["total_reward"], 3), len(first["info/success"])) == (300, 524.984, 301)


@pytest.mark.parametrize("name", ["dict_arrow-v0", "blackjack_hdf5-v0", "jpeg_hdf5-v0"])
def test_the_samples_that_minari_wrote(store, name):
    rs.ingest(store, sample(f"generated/minari/{name}"))
    for key, values in np.load(sample(f"generated/minari/{name}.npz")).items():
        number, _, path = key.partition("/")
        root, *rest = path.split(".")
        episode = store.episode(int(number))
        if root in ("terminations", "truncations"):
            assert episode[root.replace("ions", "ed")] == values[-1]
        else:
            assert_same(episode["/".join([root[:-1], *rest])], values, key)


def test_an_export_says_that_it_loses_a_total_reward_and_claims_no_space_that_values_leave(store, tmp_path):
    with store.writer(facts={"action_space": {"type": "Discrete", "dtype": "int64", "start": 0, "n": 2}}) as writer:
        writer.add({"observation": np.zeros((2, 1)), "action": [0.25], "reward": [0.0]}, total_reward=1.0)
    assert "loses its total_reward" in str(rs.export(store.select(), tmp_path / "scored-v0", "minari").notes)
    assert isinstance(minari.MinariDataset(tmp_path / "scored-v0/data").action_space, gym.spaces.Box)
