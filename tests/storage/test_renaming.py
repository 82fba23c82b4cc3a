"""`rename` and `drop`: what they cover, and that everything which reads or writes afterwards agrees."""

import datetime
import json
import os
import re
import shutil
from pathlib import Path

import lance
import numpy as np
import pytest

import rollstore as rs
from rollstore.storage.backends.folder import Folder
from tests.format import reader
from tests.support import cli, fill, picture, rewrite, run_python

FIELDS = {
    "points": rs.Field(ragged=True),
    "prompt": rs.Field(axis="prompt", shared=True),
    "imu": rs.Field(axis="imu"),
    "imu/time": rs.Field(axis="imu", clock=True),
    "joints": rs.Field(names=["hip", "knee"]),
    "camera": rs.Field(codec="lossless"),
}
MOMENT = datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)
NAMES = ["points", "prompt", "imu", "joints", "camera", "gaps", "config", "level", "task", "score", "value"]


def episode(number, steps=3):
    rng = np.random.default_rng(number)
    fields = {
        "action": np.arange(steps) + number,
        "points": [rng.random((at, 2)) for at in range(steps)],
        "prompt": np.arange(5) + number % 2,
        "imu": {"time": np.arange(7) / 10, "accel": rng.random(7)},
        "joints": rng.random((steps, 2)),
        "camera": rng.integers(0, 255, (steps, 8, 8, 3), np.uint8),
        "gaps": [1.0, *[None] * (steps - 1)],
    }
    return fields, {"config": {"seed": number, "net": {"width": 8}}, "level": number, "task": f"task {number}"}


def furnish(store):
    """Every kind of column, in several files, of which one has a deleted row."""
    with store.writer(FIELDS) as writer:
        for number in range(4):
            fields, attributes = episode(number)
            writer.add(fields, **attributes)
            if number % 2:
                writer.flush()
    store.annotate("score", {0: 0.5, 1: 1.5})
    store.annotate("value", {1: [1.0, None, 3.0]})
    store.annotate("level", {2: 20})
    store.annotate("gaps", {0: [None, 2.0, 3.0]})
    store.delete("id = 3")
    return store


@pytest.fixture(scope="module")
def furnished(tmp_path_factory):
    return furnish(rs.open(tmp_path_factory.mktemp("furnished") / "store", create=True)).path


@pytest.fixture
def full(furnished, tmp_path):
    return rs.open(shutil.copytree(furnished, tmp_path / "full"))


def contents(store, **options):
    return list(rs.open(store.path, check=True, **options).select())


def edited(episodes, old, new):
    """The reference: episodes as dicts, with other keys. None drops them."""

    def name_of(name):
        is_covered = name == old or name.startswith(f"{old}/")
        return name if not is_covered else new and new + name.removeprefix(old)

    return [{name_of(name): value for name, value in each.items() if name_of(name)} for each in episodes]


def comparable(value):
    if isinstance(value, dict):
        return {name: comparable(part) for name, part in value.items() if part is not None}
    return [*map(comparable, value)] if isinstance(value, list) else getattr(value, "tolist", lambda: value)()


def assert_contents(store, expected):
    assert comparable(contents(store)) == comparable(expected)
    assert store.verify() == []


def data_files(store):
    return {path: path.stat().st_size for path in Path(store.path).glob("*.lance/data/*")}


def test_every_kind_of_column_is_renamed_without_a_copy(full):
    expected = original = contents(full)
    described, files, snapshot = full.info()["fields"], data_files(full), full.select()
    full.tag("before")
    for name in NAMES:
        full.rename(name, f"new/{name}")
        expected = edited(expected, name, f"new/{name}")
    assert_contents(full, expected)
    assert data_files(full) == files and full.info()["format_version"] == 2
    renamed = [each | {"name": each["name"].removeprefix("new/")} for each in full.info()["fields"]]
    assert renamed == described
    assert full.sql('select "new/level", "new/score" from episodes order by id').to_pydict() == {
        "new/level": [0, 1, 20],
        "new/score": [0.5, 1.5, None],
    }
    assert {"new/joints", "new/config/seed"} <= set(full.table().schema.names) - {"joints"}
    by_the_format = reader.read(full.path)[0]
    assert [set(each) for each in by_the_format.values()] == [set(each) for each in comparable(expected)]
    full.compact()
    assert_contents(full, expected)
    assert comparable(list(snapshot)) == comparable(contents(full, version="before")) == comparable(original)


def test_every_kind_of_column_is_dropped_and_its_name_is_free_for_any_type(full):
    expected, files = contents(full), data_files(full)
    for name in NAMES:
        full.drop(name)
        expected = edited(expected, name, None)
    assert_contents(full, expected)
    assert data_files(full) == files
    assert [field["name"] for field in full.info()["fields"]] == ["action"]
    assert not [name for name in full.sql("select * from episodes").column_names if "/" in name]
    assert [set(each) for each in reader.read(full.path)[0].values()] == [set(each) for each in comparable(expected)]
    again = {name: ["a", "b"] for name in NAMES[:5]}
    with full.writer({"prompt": rs.Field(shared=True), "t": rs.Field(axis="imu", clock=True)}) as writer:
        id = writer.add(again | {"t": [0.0]})
    full.annotate("score", {0: "good"})
    full.annotate("value", {1: [1, 2]}, axis="imu")
    assert {name: full.episode(id)[name] for name in again} == again
    assert full.sql("select score from episodes order by id")["score"].to_pylist() == ["good", None, None, None]
    expected = contents(full)
    full.compact()
    assert_contents(full, expected)
    assert not [name for name in full.table().schema.names if "dropped" in name]


@pytest.mark.filterwarnings("ignore:field 'camera' takes")
@pytest.mark.parametrize("name", ["camera", "prompt", "plain", "embedding"])
def test_compact_frees_what_was_dropped_unless_a_tag_has_it(store, name):
    rng, megabyte = np.random.default_rng(0), 1 << 20
    with store.writer({"camera": rs.Field(codec="lossless"), "prompt": rs.Field(axis="p", shared=True)}) as writer:
        noise = [rng.integers(0, 255, megabyte, np.uint8) for _ in range(4)]
        writer.add({"camera": noise[0].reshape(1, 512, 512, 4), "prompt": noise[1], "plain": noise[2][None]})
    store.annotate("embedding", {0: noise[3]}, axis="episode")
    store.tag("kept")
    expected = contents(store)
    store.drop(name)
    store.compact()
    assert comparable(contents(store, version="kept")) == comparable(expected)
    store.untag("kept")
    store.compact()
    assert 3 * megabyte < sum(data_files(store).values()) < 3.2 * megabyte
    assert_contents(store, edited(expected, name, None))


@pytest.mark.parametrize("seed", range(3))
def test_random_edits_among_writes_agree_with_dicts(store, seed):
    rng, pool, kinds, expected = np.random.default_rng(seed), ["a", "b", "c", "d"], {}, []
    for turn in range(22):
        name, other = map(str, rng.choice(pool, 2, replace=False))
        action = rng.choice(["add", "annotate", "rename", "rename", "drop", "compact"]) if turn > 2 else "add"
        value = np.arange(2) + turn + (0.5 if turn > 12 else 0)  # The later ones widen their columns.
        if action == "add":
            with store.writer({name: rs.Field(shared=kinds.setdefault(name, bool(rng.random() < 0.5)))}) as writer:
                writer.add({name: value, "action": [0, 0]})
            expected.append({name: value})
        elif action == "annotate":
            kinds.setdefault(name, False)
            store.annotate(name, {(id := int(rng.integers(len(expected)))): value})
            expected[id][name] = value
        elif action == "rename" and name in kinds and other not in kinds:
            store.rename(name, other)
            expected, kinds[other] = edited(expected, name, other), kinds.pop(name)
        elif action == "drop" and kinds.pop(name, None) is not None:
            store.drop(name)
            expected = edited(expected, name, None)
        elif action == "compact":
            store.compact()
        got = [{name: each.get(name) for name in pool} for each in contents(store)]
        assert comparable(got) == comparable(expected), (turn, action)
    assert store.verify() == []
    by_the_format = [{name: each.get(name) for name in pool} for _, each in sorted(reader.read(store.path)[0].items())]
    assert comparable(by_the_format) == comparable(expected)


def test_new_writers_and_copies_use_the_new_names(full, tmp_path):
    for name in NAMES:
        full.rename(name, f"{name}2")
    fields, attributes = episode(1)
    with full.writer() as writer:
        id = writer.add(
            {name + "2" * (name != "action"): value for name, value in fields.items()},
            **{f"{name}2": value for name, value in attributes.items()},
        )
    added, earlier = full.episode(id), full.episode(1)
    for name in earlier.keys() - {"id", "created_at", "score2", "value2"}:
        assert comparable(added[name]) == comparable(earlier[name]), name
    full.drop("joints2")
    rs.export(full.select(), tmp_path / "copy", "rollstore")
    ignored = {"id": None, "source_key": None}
    copied = [each | ignored for each in contents(rs.open(tmp_path / "copy"))]
    assert comparable(copied) == comparable([each | ignored for each in contents(full)])
    assert full.verify() == []


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("length", "n", "store's own columns"),
        ("checksum", "n", "store's own columns"),
        ("terminated", None, "store's own columns"),
        ("scor", "n", "no field, attribute or annotation 'scor'.*score"),
        ("/spans/gaps", None, "no field"),
        ("", None, "no field"),
        ("level", "task", "'task' is taken"),
        ("level", "score", "'score' is taken"),
        ("level", "config", "'config' is taken"),
        ("level", "Task", "SQL ignores case"),
        ("level", "Source", "SQL ignores case"),
        ("level", "total_reward", "annotate it"),
        ("level", "step", "reserved"),
        ("level", "/dropped/1/x", "cannot be a name"),
        ("level", "a`b", "cannot be a name"),
        ("level", "level", "already"),
        ("level", 3, "must be text"),
        ("level", "imu", "both a column and the parent"),
        ("level", "joints/x", "both a column and the parent"),
        ("level", "config/level", "cannot gain the part"),
        ("camera", "inline_pictures", "pictures"),
        ("config/seed", "seed", "part of the dict 'config'"),
        ("config/net", None, "part of the dict 'config'"),
    ],
)
def test_what_is_refused_changes_nothing(furnished, old, new, message):
    store = rs.open(furnished)
    before = store.table().version
    with pytest.raises(rs.InputError, match=message):
        store.drop(old) if new is None else store.rename(old, new)
    assert store.table().version == before


def test_odd_renames(full):
    expected = contents(full)
    for old, new in [("score", "Score"), ("task", "task/text"), ("imu/accel", "accel"), ("imu", "é \"x'")]:
        full.rename(old, new)
        expected = edited(expected, old, new)
    assert full.rename("task.text", "goal.text") == ["goal/text"]
    assert_contents(full, edited(expected, "task/text", "goal/text"))
    full.tag("now")
    with pytest.raises(rs.InputError, match="read-only"):
        rs.open(full.path, version="now").drop("level")


def test_a_field_that_becomes_reward_is_summed(store):
    with store.writer() as writer:
        for rewards in ([1.0, 2.0], [3.0, None, 4.0], [5.0], [6.0]):
            writer.add({"rew": rewards, "action": np.zeros(len(rewards))})
        writer.add({"action": [0.0]})
        writer.add({"rew": [1.0]}, total_reward=9.0)
    store.delete("id = 2")
    store.tag("before")
    with pytest.warns(UserWarning, match="total_reward of 1 of the episodes is not"):
        store.rename("rew", "reward")
    for _ in range(2):
        assert [each["total_reward"] for each in contents(store)] == [3, 7, 6, None, 9]
        assert store.select("total_reward > 5").ids.tolist() == [1, 3, 5] and store.verify() == []
        assert reader.read(store.path)[0][1]["total_reward"] == 7
        store.compact()
    assert [each["total_reward"] for each in contents(store, version="before")] == [None] * 4 + [9]
    store.drop("reward")
    assert store.episode(0)["total_reward"] == 3


def test_trimmed_episodes_are_as_if_they_had_been_recorded_under_the_new_names(store, tmp_path):
    right = rs.open(tmp_path / "right", create=True)
    for each, (obs, rew, gyro) in [(store, ("obs", "rew", "imu")), (right, ("observation", "reward", "gyro"))]:
        declared = {gyro: rs.Field(axis="imu"), f"{gyro}/time": rs.Field(axis="imu", clock=True)}
        with each.writer(declared, facts={"fps": 1}) as writer:
            for _ in range(2):
                fields = {obs: np.arange(6), rew: 2.0 ** np.arange(6), gyro: {"time": np.arange(12) / 2}}
                writer.add(fields | ({"idle": [1, None] * 3} if each is store else {}), created_at=MOMENT)
        each.annotate(obs, {0: -np.arange(6)})
        each.trim({0: (1, 4)})
    for old, new in [("obs", "observation"), ("rew", "reward"), ("imu", "gyro")]:
        store.rename(old, new)
    store.drop("idle")
    assert store.episode(0)["total_reward"] == reader.read(store.path)[0][0]["total_reward"] == 14
    assert reader.read(store.path)[0][0]["observation"].tolist() == [-1, -2, -3, -4]
    for change in ({}, {0: (1, None), 1: (0, 2)}, {0: None}):
        for each in (store, right):
            each.trim(change)
        assert_contents(store, contents(right))
        store.compact()
    store.drop("reward")
    store.trim({1: (1, None)})
    assert store.episode(1)["total_reward"] == 3


def test_a_field_that_becomes_an_observation_moves_to_that_axis(store):
    with store.writer({"obs/goal": rs.Field(shared=True)}) as writer:
        writer.add({"obs": {"x": [0.0, 1.0, 2.0], "goal": [7, 7, 7]}, "action": [0, 1, 2], "reward": [0.0] * 3})
    store.annotate("obs/x", {0: [0.0, 1.0, 5.0]})
    store.rename("obs", "observation")
    with store.writer() as writer:
        writer.add({"observation": {"x": [3.0, 4.0], "goal": [8, 8]}, "action": [3], "reward": [0.0]})
    store.annotate("observation/x", {1: [3.0, 6.0]})
    assert {field["axis"] for field in store.info()["fields"] if "/" in field["name"]} == {"observation"}
    batch = rs.Transitions(store.select()).batch([0, 1, 2])
    assert np.asarray(batch["next_observation/x"]).tolist() == [1, 5, 6]
    assert store.verify() == []


def test_names_that_tell_time(store):
    for fps in (10, 20):
        with store.writer(facts={"fps": fps}) as writer:
            writer.add({"t": [0.0, 0.5, 1.0]})
    with pytest.raises(rs.InputError, match="frame rates"):
        store.drop("fps")
    store.rename("t", "timestamp")
    assert np.asarray(rs.Windows(store.select(), {"timestamp": [0.5]}, unit="seconds")[0]["timestamp"]) == [0.5]
    store.annotate("timestamp", {0: [0.0, 1.0, 2.0]})
    with pytest.warns(UserWarning, match="was the steps' clock"):
        store.rename("timestamp", "time")
    store.writer({"time": rs.Field(clock=True)}).close()
    assert store.info()["fields"][0]["clock"] and store.facts["fps"] == 10


def test_a_clock_that_becomes_an_observation_is_that_axis_only_one(store):
    with store.writer({"t": rs.Field(clock=True)}) as writer:
        writer.add({"t": [0.0, 1.0]})
    store.rename("t", "observation/t")
    with store.writer({"u": rs.Field(clock=True)}) as writer:
        writer.add({"observation/t": [0.0, 0.5, 1.0], "u": [0.0, 0.5]})
    with pytest.raises(rs.InputError, match="has the clock 'observation/t'"):
        store.rename("u", "observation/u")
    assert store.verify() == []


def test_columns_are_added_and_widened_after_a_dropped_one_is_gone(store):
    with store.writer() as writer:
        writer.add({"first": [[1, 2]], "n": np.int8([1]), "last": ["x"]})
    store.rename("n", "number")
    store.drop("first")
    store.drop("last")
    with store.writer() as writer:  # It is at work while the columns go.
        writer.add({"number": np.int8([2])})
        store.compact()
        writer.add({"number": [3.5], "new": [7]})
    store.rename("new", "n")
    assert store.sql("select number, n from steps order by 1").to_pydict() == {
        "number": [1, 2, 3.5],
        "n": [None, None, 7],
    }
    assert store.verify() == []


def test_pictures_in_documents(store):
    with store.writer() as writer:
        writer.add({"action": [0]}, msgs=[{"role": "user", "content": [{"type": "image", "image": picture()}]}])
    given = store.episode(0)["msgs"]
    store.rename("msgs", "messages")
    assert store.episode(0)["messages"] == given and store.sql("select role from messages")["role"].to_pylist() == [
        "user"
    ]
    with pytest.raises(rs.InputError, match="pictures"):
        store.rename("inline_pictures", "pictures")
    with pytest.warns(UserWarning, match="stay in 'inline_pictures'"):
        store.drop("messages")


def test_caches_do_not_confuse_columns_that_swap_names(store):
    with store.writer() as writer:
        writer.add({"a": [1, 2], "b": [3, 4]}, task="open the door", note="secret")
    rewrite(store, "2.1")
    store = rs.open(store.path)
    with pytest.warns(UserWarning, match="decoded"):
        assert store.episode(0)["a"].tolist() == [1, 2] and len(store.search("secret")) == 1
        for old, new in [("a", "c"), ("b", "a"), ("c", "b")]:
            store.rename(old, new)
        store.drop("note")
        assert store.episode(0)["a"].tolist() == [3, 4]
        assert (len(store.search("secret")), len(store.search("door"))) == (0, 1)


def test_columns_that_another_tool_added(store):
    fill(store, [2])
    lance.dataset(f"{store.path}/episodes.lance").add_columns({"twice": "length * 2", "pair": "[0, 2]"})
    store.rename("twice", "double")
    store.rename("pair", "both")
    assert store.sql('select double, "both" from episodes').to_pylist() == [{"double": 4, "both": [0, 2]}]
    store.drop("both")
    assert "dropped" not in str(store.sql("select * from episodes").column_names)
    store.compact()
    assert store.verify() == [] and store.episode(0)["double"] == 4


def test_damage_is_still_found_and_a_repair_is_undone_under_the_new_names(store):
    with store.writer() as writer:
        for number in range(3):
            writer.add({"a": np.full(4, 0x1234560 + number), "b": np.full(4, number), "c": np.zeros(4)})
    store.rename("a", "first")
    (file,) = Path(store.path).glob("episodes.lance/data/*")
    content = bytearray(file.read_bytes())
    content[content.index(np.int64(0x1234561).tobytes())] ^= 1
    file.write_bytes(content)
    (damage,) = store.verify(repair=True)
    assert damage.episodes == [1] and "another tool" not in damage.problem
    store.rename("b", "a")
    store.drop("c")
    store.compact()
    assert [each.episodes for each in store.verify(undo=True)] == [[1]]
    assert store.episode(1)["a"].tolist() == [1] * 4 and "c" not in store.episode(1)


def test_whoever_is_at_work_holds_the_names(store):
    fill(store, [3])
    for begin in (store.writer, lambda: rs.ReplayBuffer(store)):
        with begin(), pytest.raises(rs.StorageError, match=f"process {os.getpid()} .* close or stop that first"):
            store.rename("action", "move")
    with pytest.raises(rs.InputError) as kept:  # Its traceback must not keep a writer's lease.
        store.writer({"id": rs.Field()})
    with rs.ReplayBuffer(store) as closed:
        pass
    store.rename("action", "move")
    with pytest.raises(rs.StorageError, match="make a new buffer"):
        closed.refresh()
    assert kept and "move" in rs.ReplayBuffer(store).sample(2)


_DYING = """
    import os, sys, numpy as np, rollstore as rs
    writer = rs.open(sys.argv[1]).writer({"camera": rs.Field(codec="lossless")})
    episode = writer.begin()
    for step in range(2):
        frame = np.full((8, 8), step, np.uint8)
        episode.step({"action": step, "reward": 1.0, "camera": frame, "a": None if step else 1})
    writer.flush()
    os._exit(0)
"""


def test_a_journal_that_is_found_later_follows(store, tmp_path):
    with store.writer({"camera": rs.Field(codec="lossless")}) as writer:
        writer.add({"action": [5], "reward": [2.0], "camera": np.zeros((1, 8, 8), np.uint8), "a": [3]})
    store.rename("a", "b")
    run_python(_DYING, store.path)
    shutil.move(f"{store.path}/_rollstore/open", tmp_path / "open")  # as on another host, if the store is in a bucket
    store.rename("action", "move")
    store.rename("camera", "observation")
    store.drop("reward")
    shutil.move(tmp_path / "open", f"{store.path}/_rollstore/open")
    recovered = comparable(contents(store)[1])
    assert (recovered["move"], recovered["a"], recovered["observation"][1][0][0]) == ([0, 1], [1, None], 1)
    assert not {"action", "camera", "reward", "b"} & recovered.keys() and store.verify() == []


@pytest.mark.parametrize("old, new", [("joints", "reward"), ("prompt", "question"), ("level", None)])
def test_an_edit_is_whole_or_absent_wherever_it_stops(furnished, tmp_path, monkeypatch, old, new):
    """Every durable change is followed by a sync, so stopping at each sync in turn visits every state."""
    states, sync = [], Folder.sync

    def edit(store):
        store.drop(old) if new is None else store.rename(old, new)

    done = rs.open(shutil.copytree(furnished, tmp_path / "done"))
    done.trim({1: (0, 2)})
    before = comparable(contents(done))
    monkeypatch.setattr(
        Folder,
        "sync",
        lambda self, names: (sync(self, names), states.append(shutil.copytree(done.path, tmp_path / str(len(states))))),
    )
    edit(done)
    monkeypatch.setattr(Folder, "sync", sync)
    after, seen = comparable(contents(done)), set()
    for store in map(rs.open, states):
        seen.add(is_done := comparable(contents(store)) == after)
        assert store.verify() == []
        if not is_done:
            assert comparable(contents(store)) == before
            edit(store)
            assert comparable(contents(store)) == after
    assert seen == {False, True}


def test_in_a_bucket(bucket):
    with bucket.writer(FIELDS) as writer:
        fields, attributes = episode(0)
        writer.add(fields, **attributes)
        with pytest.raises(rs.StorageError, match="If it was killed"):
            bucket.drop("level")
    bucket.annotate("score", {0: 1.0})
    expected = contents(bucket)
    for old, new in [("prompt", "question"), ("score", "prompt"), ("camera", None), ("gaps", "reward")]:
        bucket.drop(old) if new is None else bucket.rename(old, new)
        expected = edited(expected, old, new)
    expected[0]["total_reward"] = 1.0
    assert_contents(bucket, expected)
    bucket.compact()
    assert_contents(bucket, expected)


def test_the_commands(full):
    assert "imu2/time" in cli("rename", full.path, "imu", "imu2").stdout
    asked = cli("drop", full.path, "imu2", input="n\n", code=1).stderr
    assert "field imu2/accel: 168 B in 3 episodes" in asked and "imu2/time" in asked
    assert sorted(full.drop("imu2", dry_run=True)) == sorted(re.findall(r"field (\S+):", asked))
    assert "imu2/time" in full.episode(0)
    assert "dropped imu2/" in cli("drop", full.path, "imu2", input="y\n").stdout
    assert "store's own" in cli("drop", full.path, "length", code=1).stderr
    assert "imu2/time" not in full.episode(0)


@pytest.fixture
def trimmed_imu(store):
    with store.writer({name: FIELDS[name] for name in ("imu", "imu/time")}, facts={"fps": 10}) as writer:
        writer.add({"t": np.arange(10) / 10, "imu": np.arange(20), "imu/time": np.arange(20) / 20})
    store.trim({0: (4, 8)})
    return store


def test_a_trimmed_episode_whose_steps_gain_a_clock_is_told_of(trimmed_imu):
    with pytest.warns(UserWarning, match="1 trimmed episodes .* no longer line up"):
        trimmed_imu.rename("t", "timestamp")
    trimmed_imu.trim({0: None})
    trimmed_imu.trim({0: (4, 8)})
    episode = trimmed_imu.episode(0)
    assert episode["timestamp"][0] == episode["imu/time"][0] == 0.4


def test_the_trim_of_a_dropped_axis_cuts_no_new_entries(trimmed_imu):
    trimmed_imu.drop("imu")
    with pytest.raises(rs.InputError, match="undo that trim"):
        trimmed_imu.annotate("new", {0: list(range(12))}, axis="imu")
    trimmed_imu.trim({0: None})
    trimmed_imu.trim({0: (4, 8)})
    trimmed_imu.annotate("new", {0: list(range(12))}, axis="imu")
    assert trimmed_imu.episode(0)["new"].tolist() == list(range(12))


@pytest.mark.parametrize("table", ["episodes", "annotation_-2ftrim"])
def test_an_edit_stops_a_release_that_has_the_store_open(store, table):
    """That release fails at a description with a key that it does not know."""
    fill(store, [3, 3])
    store.annotate("good", {0: True})
    store.rename("good", "fine") if table == "episodes" else store.trim({0: (1, 2)})
    with store.writer() as writer:
        writer.add({"count": [1]})
        writer.add({"count": [0.5]})
    store.compact()
    described = lance.dataset(f"{store.path}/{table}.lance").schema.field("id").metadata[b"rollstore"]
    assert json.loads(described)["format"] == 2 and store.verify() == []


def test_writing_a_name_from_before_a_rename_warns_once(store, recwarn):
    with store.writer() as writer:
        writer.add({"act": [1], "debug": [2]})
    store.rename("act", "action")
    store.drop("debug")
    with store.writer() as writer:
        writer.add({"act": [3], "debug": [4]})
        writer.add({"act": [5], "debug": [6]})
    [warning] = [str(each.message) for each in recwarn if "renamed" in str(each.message)]
    assert warning.startswith("'act' was renamed to 'action'")
    assert store.episode(1)["act"].tolist() == [3]
