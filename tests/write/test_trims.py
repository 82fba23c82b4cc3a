"""What a trim makes of returns, endings, clocks and conversations, and what it refuses."""

import json
from pathlib import Path

import numpy as np
import pytest

import rollstore as rs
from tests.support import assert_ramp, cli, fill, picture, ramp_frames


def column(store, name):
    return store.sql(f"select {name} from episodes order by id").column(0).to_pylist()


def ending(store, id=0):
    return tuple(store.episode(id)[name] for name in ("terminated", "truncated"))


def format_of(store):
    return json.loads(Path(store.path, "rollstore.json").read_text())["format_version"]


def test_trims_compose_and_are_undone(store):
    whole = fill(store, [8, 8], terminated=True)
    assert store.trim({0: (2, None), 1: (None, 6)}) == 2
    assert store.trim("select id, 1, length - 1 from episodes where id = 0") == 1
    assert store.episode(0)["observation"].tolist() == [3, 4, 5, 6, 7]
    found = store.sql("select start, stop, trimmed_start, trimmed_end, total_reward from episodes order by id")
    assert [list(row.values()) for row in found.to_pylist()] == [[0, 4, 3, 1, 4], [4, 10, 0, 2, 6]]
    assert (store.info()["trimmed"], store.select("id = 1").info()["trimmed"], whole.info()["trimmed"]) == (2, 1, 0)
    assert store.trim({0: None, 1: None}) == 2
    assert (column(store, "length"), ending(store), store.info()["trimmed"]) == ([8, 8], (True, False), 0)
    assert store.select().fingerprint == whole.fingerprint


def test_ranges_of_one_length_have_different_fingerprints(store):
    fill(store, [4])
    store.trim({0: (0, 2)})
    first = store.select().fingerprint
    store.trim({0: None})
    store.trim({0: (1, 3)})
    assert store.select().fingerprint != first


def test_only_a_trim_that_hides_something_raises_the_format(store):
    fill(store, [3])
    assert [store.trim(each) for each in ({}, {0: None}, {0: (0, 3)}, "select id, null, null from episodes")] == [
        0,
        1,
        1,
        1,
    ]
    assert format_of(store) == 1 and "trimmed_start" not in store.sql("from episodes").column_names
    store.trim({np.int64(0): np.array([1, 3])})
    assert format_of(store) == 2


def test_a_users_column_wins_over_trimmed_start(store):
    fill(store, [3], trimmed_start="mine")
    store.trim({0: (1, 2)})
    assert (column(store, "trimmed_start"), column(store, "trimmed_end")) == (["mine"], [1])


def test_tags_and_snapshots_keep_what_they_saw_through_compaction(store):
    whole = fill(store, [5, 5, 5])
    store.tag("whole")
    store.trim({0: (1, 4), 1: (2, 5)})
    store.tag("once")
    once = store.select()
    store.trim({0: (1, 2)})
    store.delete("id = 1")
    store.compact()
    seen = [whole, rs.open(store.path, version="whole").select(), once, rs.open(store.path, version="once").select()]
    assert [each[0]["action"].tolist() for each in seen] == [[0, 1, 2, 3, 4]] * 2 + [[1, 2, 3]] * 2
    assert (store.episode(0)["action"].tolist(), store.verify()) == ([2], [])
    with pytest.raises(rs.InputError, match="read-only"):
        rs.open(store.path, version="once").trim({0: None})
    store.untag("whole")
    store.untag("once")
    del whole, once, seen
    store.compact()
    assert rs.store.database_of(store).annotation("/trim").latest().index.ids.tolist() == [0]
    store.trim({0: None})
    assert store.episode(0)["action"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "ranges, message",
    [
        ({0: (True, 2)}, "start of episode 0 must be the number of a step"),
        ({0: (0, 2.0)}, "stop of episode 0 must be the number of a step"),
        ({0: (0, "2")}, "stop of episode 0 must be"),
        ({0: (0, 2**70)}, "stop of episode 0 must be"),
        ({0: (0, -1)}, "negative"),
        ({0: (0, 4)}, "outside episode 0, which has 3 steps"),
        ({0: (2, 2)}, "no step"),
        ({0: (2, 1)}, "no step"),
        ({0: (3, None)}, "no step"),
        ({0: 2}, r"expected \(start, stop\) for episode 0"),
        ({0: (1, 2, 3)}, r"expected \(start, stop\)"),
        ({9: (0, 1)}, "no episode 9"),
        ({9: None}, "no episode 9"),
        ({-1: (0, 1)}, "no episode -1"),
        ({"0": (0, 1)}, "ids must be integers"),
        ({0.0: (0, 1)}, "ids must be integers"),
        ({False: (0, 1)}, "ids must be integers"),
        ([(0, 1)], "expected a dict"),
        ("select id, 1 from episodes", "three columns"),
        ("select 0, 1, 2 from episodes", "episode 0 is given more than once"),
        ("select null, 1, 2", "NULL"),
        ("select id, 0, length / 2 from episodes", "stop must hold integers"),
        ("select id, true, 2 from episodes", "start must hold integers"),
        ("select id, 0, 1::hugeint << 80 from episodes", "too large"),
    ],
)
def test_bad_ranges_change_nothing(store, ranges, message):
    fill(store, [3, 3])
    with pytest.raises(rs.InputError, match=message):
        store.trim({1: (1, 2)} | ranges if isinstance(ranges, dict) else ranges)
    assert (column(store, "length"), format_of(store)) == ([3, 3], 1)


def test_a_total_is_summed_again_only_if_it_was_the_sum(store):
    rewards = np.float32([0.1, 0.2, 0.4, 0.8])
    with store.writer() as writer:
        writer.add({"reward": rewards}, total_reward=1.5)  # the sum, but for rounding
        writer.add({"reward": rewards}, total_reward=7.0)
        writer.add({"reward": np.float32([np.nan, 1, 2, np.inf])})
        writer.add({"reward": np.float32([np.inf, 1, 2, 3])}, total_reward=7.0)
        writer.add({"reward": [1.0, None, None, 2.0]})
        writer.add({"action": np.arange(4)}, total_reward=7.0)
        writer.add({"action": np.arange(4)})
    store.trim("select id, 1, 3 from episodes")
    assert column(store, "total_reward") == [pytest.approx(0.6), 7, 3, 7, 0, 7, None]


def test_a_vector_reward_is_summed_over_its_dimensions(store):
    with store.writer() as writer:
        for _ in range(2):
            writer.add({"reward": np.arange(8).reshape(4, 2)})
    store.trim({0: (1, 3), 1: (3, 4)})
    assert column(store, "total_reward") == [14, 13]


def test_annotated_totals_and_rewards(store):
    fill(store, [4] * 4)
    store.annotate("reward", dict.fromkeys([0, 1], (1.0, 2.0, 4.0, 8.0)))
    store.annotate("total_reward", {1: 15.0, 2: 99.0, 3: 4.0})
    store.trim("select id, 1, null from episodes")
    assert column(store, "total_reward") == [3, 14, 99, 3]
    store.trim("select id, null, 2 from episodes")
    assert column(store, "total_reward") == [2, 6, 99, 2]
    store.annotate("total_reward", {0: 5.0, 1: 15.0, 3: None})  # What is said after a trim holds.
    assert column(store, "total_reward") == [5, 15, 99, 2]
    store.trim(dict.fromkeys(range(4)))
    assert column(store, "total_reward") == [5, 15, 99, 4]


def test_a_cut_end_is_truncated_until_an_annotation_says_otherwise(store):
    fill(store, [6, 6])
    store.annotate("terminated", {0: True})
    store.annotate("truncated", {0: False})
    store.trim({0: (1, None)})
    assert ending(store) == (True, False)
    store.trim({0: (0, 4), 1: (0, 4)})
    assert [ending(store, 0), ending(store, 1)] == [(False, True)] * 2
    store.annotate("terminated", {0: True, 1: True})
    store.trim({0: (1, None), 1: (None, 3)})
    assert [ending(store, 0), ending(store, 1)] == [(True, True), (False, True)]
    store.trim({0: None})
    assert (ending(store), store.verify()) == ((True, False), [])


@pytest.mark.parametrize("codec", ["video", "jpeg", "lossless"])
def test_frames_that_begin_inside_a_chunk(store, tmp_path, codec):
    with store.writer({"observation": rs.Field(codec=codec)}) as writer:
        for _ in range(2):
            writer.add({"observation": ramp_frames(300), "action": np.arange(300)})
    store.trim({0: (7, 281), 1: (299, None)})
    assert_ramp(store.episode(0)["observation"], range(7, 282))
    assert_ramp(store.episode(1)["observation"], [299])
    assert_ramp(rs.Transitions(store.select()).batch([0, 273])["next_observation"], [8, 281])
    store.render(1, tmp_path / "sheet.png")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("has_clock", [False, True])
def test_each_step_still_meets_the_same_entries(store, dtype, has_clock):
    """30 frames a second are exact in no float, and every third entry falls on a step."""
    fields = {"imu": rs.Field(axis="imu"), "imu/time": rs.Field(axis="imu", clock=True, dtype=dtype)}
    fields |= {"timestamp": rs.Field(dtype=dtype)} if has_clock else {}
    with store.writer(fields, facts={"fps": 30}) as writer:
        episode = {
            "action": np.arange(3000),
            "imu/x": np.arange(9000),
            "imu/time": (np.arange(9000) / 90).astype(dtype),
        }
        writer.add(episode | ({"timestamp": (np.arange(3000) / 30).astype(dtype)} if has_clock else {}))
    store.trim({0: (2000, 2500)})
    store.trim({0: (101, None)})
    windows = rs.Windows(store.select(), {"imu/x": [0.0]}, unit="seconds", match="before")
    batch = windows.batch(np.arange(len(windows)))
    assert np.asarray(batch["imu/x"])[:, 0].tolist() == list(range(3 * 2101, 3 * 2500, 3))
    assert store.episode(0)["imu/x"][[0, -1]].tolist() == [3 * 2101, 3 * 2500]


def test_an_axis_stays_whole_where_its_time_is_not_known(store):
    fields = {"imu": rs.Field(axis="imu"), "imu/time": rs.Field(axis="imu", clock=True)}
    with store.writer(fields) as writer:
        imu = {"action": np.arange(4), "imu/time": np.arange(4.0)}
        writer.add(imu | {"timestamp": 1e9 + np.arange(4.0)})  # The clocks never meet.
        writer.add(imu | {"timestamp": [0.0, np.nan, 2.0, 3.0]})
        writer.add(imu | {"timestamp": [np.nan, 1.0, 2.0, 3.0]})  # The trim removes what is wrong.
        writer.add(imu)
    with pytest.raises(rs.InputError, match=r"frame rate of episode 3.*so that the imu axis stays in step"):
        store.trim({3: (1, 2)})
    store.trim({0: (1, 2), 1: (1, 2), 2: (1, 2), 3: (0, 2)})
    assert column(store, '"imu/time"') == [[0, 1, 2, 3], [0, 1, 2, 3], [1, 2], [0, 1, 2, 3]]


def test_a_conversation_begins_only_where_its_context_does(store):
    said = [[{"role": "user", "content": f"turn {at}"}] for at in range(4)]
    with store.writer() as writer:
        turns = {"step_messages": said, "restart": [False, False, True, False]}
        writer.add(turns)
        writer.add(turns, prompt="Begin.", completion="Done.")
    for ranges, message in [
        ({0: (1, 4)}, "cannot begin at step 1"),
        ({1: (2, 4)}, "start of episode 1 cannot be cut, since its 'prompt'"),
        ({1: (0, 3)}, "end of episode 1 cannot be cut, since its 'completion'"),
    ]:
        with pytest.raises(rs.InputError, match=message):
            store.trim(ranges)
    store.trim({0: (2, 3)})
    assert store.transcript(0) == [("user", "turn 2")]
    assert store.sql("select step, content from messages where episode_id = 0").to_pylist() == [
        {"step": 0, "content": "turn 2"}
    ]


def test_tokens_refuses_turns_whose_context_is_trimmed_off(store):
    with store.writer({"asked": rs.Field(ragged=True), "said": rs.Field(ragged=True)}) as writer:
        writer.add({"asked": [[1], [1, 2, 3], [5]], "said": [[2], [4], [6]], "restart": [False, False, True]})
    store.trim({0: (1, None)})
    with pytest.raises(rs.InputError, match="episode 0 has its first turns trimmed off"):
        rs.Tokens(store.select(), ["asked", "said"])
    whole = rs.Tokens(store.select(), ["asked", "said"], history="whole")
    assert np.asarray(whole.batch([0])["input_ids"]).tolist() == [[1, 2, 3, 4]]
    store.trim({0: (1, None)})
    assert np.asarray(rs.Tokens(store.select(), ["asked", "said"]).batch([0])["input_ids"]).tolist() == [[5, 6]]


def test_documents_keep_their_pictures(store):
    files = [picture(size=(2 + at, 2)) for at in range(3)]
    with store.writer() as writer:
        writer.add({"seen": [{"type": "image", "image": file} for file in files], "action": np.arange(3)})
    whole = store.episode(0)["seen"]
    store.trim({0: (1, 2)})
    assert store.episode(0)["seen"] == whole[1:2] == [{"type": "image", "image": files[1]}]


def test_earlier_annotations_are_cut_like_fields(store):
    fill(store, [5, 5])
    store.annotate("value", {0: [0.0, None, 2.0, 3.0, None], 1: [None, 1.0, None, 3.0, 4.0]})
    store.annotate("action", {1: [9, 8, 7, 6, 5]})
    store.trim({0: (2, 4), 1: (1, 4)})
    assert type(store.episode(0)["value"]) is np.ndarray
    assert [store.episode(1)[name].tolist() for name in ("value", "action")] == [[1, None, 3], [8, 7, 6]]
    assert column(store, "value") == [2.5, 2]


def test_a_damaged_trim_is_found(store):
    fill(store, [0x1234])
    store.trim({0: (0x1122, None)})
    (file,) = Path(store.path).glob("annotation_-2ftrim.lance/data/*")
    file.write_bytes(file.read_bytes().replace(np.int64(0x1122).tobytes(), np.int64(0x1123).tobytes()))
    checked = rs.open(store.path, check=True)
    for call in (checked.select, lambda: checked.sql("select length from episodes"), lambda: store.trim({0: (1, 2)})):
        with pytest.raises(rs.StorageError, match="fails its checksum"):
            call()
    assert store.verify()


def test_the_command(store):
    fill(store, [5, 5, 2])
    done = cli("trim", store.path, "--where", "length = 5", "--steps", "1:4").stdout
    assert done == "trimmed 4 steps off 2 episodes; --undo brings them back\n"
    assert "3 episodes, 8 steps" in (described := cli("info", store.path).stdout) and ", 2 trimmed" in described
    cli("trim", store.path, "--sql", "select id, 0, length - 1 from episodes")
    assert cli("trim", store.path, "--undo", "--where", "id > 0").stdout == "brought back 4 steps of 2 episodes\n"
    assert "--where" in cli("trim", store.path, "--steps", "1:", code=1).stderr
    assert column(store, "length") == [2, 5, 2]
