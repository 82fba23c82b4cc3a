"""A name that can be written can be read."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader

import rollstore as rs
from tests.support import assert_same, fill

YES, NO = True, False


@pytest.fixture
def masked(store):
    with store.writer() as writer:
        writer.add({"action": [1, 2], "action_mask": [NO, YES], "reward": [1, 1]})
        writer.add({"action": [3], "action_mask": [NO], "reward": [1]})
    return store.select()


def one_by_one(data, indices):
    return rs.collate([data[index] for index in indices])


def test_a_stored_mask_keeps_its_name_and_the_padding_mask_makes_way(masked):
    episodes, windows = rs.Episodes(masked), rs.Windows(masked, [0, 1])
    for data, indices in ((episodes, [0, 1]), (windows, [0, 2])):
        batch = data.batch(indices)
        assert batch["action_mask"].tolist() == [[NO, YES], [NO, NO]]
        assert batch["action_valid_mask"].tolist() == batch["action_mask_mask"].tolist() == [[YES, YES], [YES, NO]]
        assert_same(one_by_one(data, indices), batch)
        assert_same(rs.collate([dict(data[index]) for index in indices]), batch)
    assert rs.Episodes(masked, fields=["action"]).batch([0, 1])["action_mask"].tolist() == [[YES, YES], [YES, NO]]


def test_to_lerobot_leaves_a_stored_mask_alone(masked, store):
    padded = rs.Windows(masked, [0, 1]).batch([0, 2])
    for batch in map(rs.to_lerobot, (padded, dict(padded))):
        assert batch["action_mask"].tolist() == [[NO, YES], [NO, NO]]
        assert batch["action_is_pad"].tolist() == [[NO, NO], [NO, YES]]
    steps = rs.Transitions(masked)
    with rs.ReplayBuffer(store) as buffer:
        drawn = buffer.sample(8, demos=masked)
    for batch in (steps.batch([0, 1]), pickle.loads(pickle.dumps(steps.batch([0]))), one_by_one(steps, [0, 1]), drawn):
        converted = rs.to_lerobot(batch)
        assert converted["action_mask"].equal(batch["action"] == 2) and "action_is_pad" not in converted


def test_to_lerobot_hides_no_entry_behind_another():
    batch = {"reward": torch.ones(1), "next/reward": torch.zeros(1), "lerobot/key": ["a"], "key": torch.zeros(1, 2)}
    assert list(rs.to_lerobot(batch)) == ["next.reward", "next/reward", "lerobot/key", "key"]


def test_one_sources_padding_mask_is_never_joined_with_anothers_field(masked, store, tmp_path):
    plain = fill(rs.open(tmp_path / "plain", create=True), [1])
    (batch,) = DataLoader(ConcatDataset([rs.Episodes(plain), rs.Episodes(masked)]), batch_size=3)
    assert batch["action_valid_mask"].tolist() == [[YES, NO], [YES, YES], [YES, NO]]
    assert batch["action_mask"].tolist() == [[NO, NO], [NO, YES], [NO, NO]]
    assert batch["action_mask_mask"].tolist() == [[NO, NO], [YES, YES], [YES, NO]]
    with rs.ReplayBuffer(store, offsets=[0]) as buffer:
        batch = buffer.sample(8, demos=plain)
    assert batch["action_valid_mask"].all() and batch["action_mask_mask"][:, 0].equal(~batch["is_demo"])
    assert batch["action_mask"].equal(batch["action"] == 2)


def prioritized(data):
    return data.batch(next(iter(rs.PrioritizedSampler(data, 2))))


def packed(store, fields):
    return rs.Episodes(store.select(), packed=True, fields=fields).batch([0])


def transitions(store, fields):
    return prioritized(rs.Transitions(store.select(), fields=fields))


def replayed(store, fields):
    with rs.ReplayBuffer(store, alpha=0.5, fields=fields) as buffer:
        return buffer.sample(2, demos=store.select())


@pytest.mark.parametrize(
    ("read", "names"),
    [
        (packed, ["position_ids", "cu_seqlens"]),
        (transitions, ["discount", "weight", "next_observation"]),
        (replayed, ["discount", "weight", "next_observation", "is_demo"]),
    ],
)
def test_a_name_that_a_dataset_makes_is_read_under_another(store, read, names):
    with store.writer() as writer:
        writer.add({"observation": [0, 1, 2]} | {name: [7, 7] for name in names})
    for name in names:
        with pytest.raises(rs.InputError, match=f"fields={{'stored_{name}': '{name}', ...}}"):
            read(store, ["observation", name])
        assert read(store, {"observation": "observation", "mine": name})["mine"].tolist() == [7, 7]


def test_options_follow_a_renamed_field(store):
    with store.writer() as writer:
        for length in (2, 1):
            seen = {"state": np.arange(length + 1), "camera": np.zeros((length + 1, 8, 8, 3), np.uint8)}
            writer.add({"observation": seen, "reward": np.ones(length), "bonus": np.full(length, 2.0)})
    snapshot = store.select()
    fields = {"obs": "observation", "r": "reward", "reward": "bonus", "ends": "terminated"}
    item = rs.Transitions(snapshot, 2, 1, fields=fields, resize={"obs/camera": (2, 2)})[0]
    assert (item["next_obs/state"], item["r"], item["reward"], item["ends"]) == (2, 2, 4, False)
    assert item["next_obs/camera"].shape == (2, 2, 3)
    for key in ("my.bonus", "bonus"):
        assert rs.Episodes(snapshot, {key: -1}, fields={"my.bonus": "bonus"}).batch([0, 1])["my.bonus"][1, 1] == -1
    twice = {"past": "observation.state", "now": "observation.state"}
    item = rs.Windows(snapshot, {"past": [-1, 0]}, fields=twice)[1]
    assert (item["past"].tolist(), item["now"].tolist()) == ([0, 1], 1)
    with rs.ReplayBuffer(store, offsets={"past": [-1, 0]}, fields=twice) as buffer:
        batch = buffer.sample(8, demos=snapshot)
    assert batch["past"][:, 1].equal(batch["now"]) and batch["now"].equal(batch["key"][:, 1])
    for fields, message in (({"key": "bonus"}, "clashes"), ({"terminated": "bonus"}, "clashes"), ({"a": "b"}, "'b'")):
        with pytest.raises(rs.InputError, match=message):
            rs.Transitions(snapshot, fields=fields)


def test_a_buffers_fields_declare_or_read(store):
    with rs.ReplayBuffer(store, fields={"action": rs.Field(dtype="int8"), "w": "weight"}, alpha=1) as buffer:
        buffer.add(0, 3, 0.0, 1, False, weight=0.5)
        batch = buffer.sample(1)
        with pytest.raises(rs.InputError, match="cannot be pickled"):
            pickle.dumps(buffer)
    assert (batch["action"].dtype, batch["w"], batch["weight"], "reward" in batch) == (torch.int8, 0.5, 1, False)


FLAGS = ["is_first", "is_last", "is_terminal"]


def test_flags_mark_the_steps_at_which_episodes_begin_and_end(store):
    fill(store, [3], terminated=True)
    snapshot = fill(store, [2], truncated=True)
    expected = [[YES, NO, NO, YES, NO], [NO, NO, YES, NO, YES], [NO, NO, YES, NO, NO]]
    steps = range(5)
    for batch in (
        rs.Transitions(snapshot, fields=FLAGS).batch(steps),
        rs.Windows(snapshot, {name: [0] for name in FLAGS}, pad=False).batch(steps),
        pickle.loads(pickle.dumps(rs.Episodes(snapshot, packed=True, fields=FLAGS))).batch([0, 1]),
    ):
        assert [batch[name].flatten().tolist() for name in FLAGS] == expected
    assert rs.Episodes(snapshot, fields=FLAGS).batch([0, 1])["is_last"].tolist() == [[NO, NO, YES], [NO, YES, NO]]
    clip = next(iter(rs.ClipStream(snapshot, 3, fields={"done": "is_terminal"})))
    assert clip["done"].tolist() == [NO, NO, YES]
    assert not set(FLAGS) & rs.Windows(snapshot, [0])[0].keys()
    with store.writer() as writer:
        writer.add({"is_first": [5]})
    assert rs.Transitions(store.select("id = 2"), fields=FLAGS)[0]["is_first"].tolist() == 5


@pytest.mark.parametrize("offsets", [None, [0]])
def test_a_running_episode_has_no_last_step(store, offsets):
    def flagged(name):
        batch = buffer.sample(200)
        return set(batch["action"][batch[name]].tolist())

    with rs.ReplayBuffer(store, offsets=offsets, fields=["action", *FLAGS]) as buffer:
        for step in range(4):
            buffer.add(step, step, 0.0, step + 1, step == 1)
        assert list(map(flagged, FLAGS)) == [{0, 2}, {1}, {1}]
        buffer.add(9, 9, 0.0, 10, False)
        for _ in range(2):
            assert list(map(flagged, FLAGS)) == [{0, 2, 9}, {1, 3}, {1}]
            buffer.flush()


@pytest.mark.parametrize("name", ["task", "step_task"])
def test_to_lerobot_gives_each_step_its_own_task(store, name):
    said = ["pick", "pick", "place"]
    with store.writer() as writer:
        writer.add({"action": [0, 1, 2], name: said}, **({"task": "pick"} if name == "step_task" else {}))
        if name == "task":
            writer.add({"action": [3], "task": ["rest"]})
        else:
            writer.add({"action": [3]}, task="rest")
    snapshot, expected = store.select(), [*said, "rest"]
    for data in (
        rs.Transitions(snapshot),
        rs.Windows(snapshot, [-1, 1]),
        rs.Windows(snapshot, {"action": [0, 1]}, fields=["task"]),
    ):
        assert (
            rs.to_lerobot(data.batch(range(4)))["task"] == rs.to_lerobot(one_by_one(data, range(4)))["task"] == expected
        )
    assert rs.to_lerobot(rs.Episodes(snapshot).batch([0]))["task"] == [said]
    with rs.ReplayBuffer(store, fields=["action", "task"], transform=rs.to_lerobot) as buffer:
        batch = buffer.sample(20, demos=snapshot)
    assert batch["task"] == [expected[action] for action in batch["action"]]


def test_a_field_of_another_axis_is_sent_to_episodes_at_once(store):
    with store.writer(fields={"imu": rs.Field(axis="imu")}) as writer:
        writer.add({"action": [1], "imu": [4, 5]})
    for options in ({"offsets": {"imu": [0]}}, {"offsets": [0], "fields": ["imu"]}):
        with pytest.raises(rs.InputError, match=r"imu axis.*rollstore\.Episodes"):
            rs.Windows(store.select(), **options)
    assert rs.Episodes(store.select(), fields=["imu"])[0]["imu"].tolist() == [4, 5]
