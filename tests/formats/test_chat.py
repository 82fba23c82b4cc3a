"""Chat records and verifiers' results, in and out."""

import base64
import json
import random
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import rollstore as rs
from rollstore.formats import objects
from tests.formats.chat_logs import call, episodes, exported, save, say
from tests.support import picture, sample

URL = "data:image/png;base64," + base64.b64encode(picture()).decode()
TOOLS = [{"type": "function", "function": {"name": "ls"}}]
ROWS = [
    {
        "messages": [
            say("user", question),
            say("assistant", None, tool_calls=[call("a")]),
            say("tool", f"é{reward}", tool_call_id="a"),
        ],
        "tools": TOOLS,
        "reward": reward,
        "metrics": {"format": 0.5},
    }
    for question, reward in [("one", 1.0), ("two", 0.5), ("one", 0.0)]
]


def same_json(got, expected):
    """Unlike ==, it tells 1 from 1.0 and true."""
    assert json.dumps(got, sort_keys=True, indent=1) == json.dumps(expected, sort_keys=True, indent=1)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.json", "a.json.gz", "a.parquet"])
def test_chat_comes_in_and_back_however_it_is_saved(store, tmp_path, name):
    save(tmp_path / "logs" / name, ROWS)
    assert rs.ingest(store, tmp_path / "logs").layouts == ["chat"]
    first, second, third = episodes(store)
    assert (first["messages"], first["tools"], first["metrics/format"]) == (ROWS[0]["messages"], TOOLS, 0.5)
    assert [each["total_reward"] for each in (first, second, third)] == [1, 0.5, 0]
    assert first["group_id"] == third["group_id"] != second["group_id"]
    same_json(exported(store, tmp_path / "out.jsonl"), ROWS)
    assert rs.ingest(store, tmp_path / "out.jsonl").episodes == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", [3, 5])
def test_any_keys_and_values_come_back(store, tmp_path, seed):
    rng = random.Random(seed)
    keys = "id reward score total_reward group_id metadata source step length Model model a.b a/b terminated tools"
    keys += (
        " created_at _chat images image prompt_ids response_ids policy_version metrics restart source_key fps tokens"
    )
    values = [None, 0, 1, 2.5, True, False, "", "x", "1.5", [], {}, [1, 2], ["a"], {"k": 1}, 2**70, URL, [URL]]
    values += [float("nan"), URL.replace("png", "x-png"), {"id": 2, "_chat": 1}]
    talks = [
        {"messages": [say("user", [{"type": "image_url", "image_url": {"url": URL}}]), say("assistant", "b")]},
        {"messages": json.dumps([say("user", "a")])},
        {"prompt": "a", "completion": ""},
        {"prompt": [say("user", "a")], "completion": []},
    ]
    rows = [rng.choice(talks) | {key: rng.choice(values) for key in rng.sample(keys.split(), 4)} for _ in range(40)]
    assert rs.ingest(store, save(tmp_path / "a.jsonl", rows)).episodes == len(rows)
    same_json(exported(store, tmp_path / "out.jsonl"), rows)


def test_rewards_groups_and_tokens(store, tmp_path):
    row = {"prompt": "p", "completion": "c", "prompt_token_ids": [1, 2], "completion_ids": [3], "logprobs": [-0.5]}
    rows = [
        row | {"score": 2, "step": 1},
        row | {"reward": "0.5", "step": 2},
        row | {"reward": float("inf"), "group_id": 7},
        row | {"reward": {"a": 1, "b": 2}, "group_id": "seven"},
    ]
    summary = rs.ingest(store, save(tmp_path / "a.jsonl", rows))
    found = episodes(store)
    assert [each["total_reward"] for each in found] == [2, 0.5, None, None]
    assert summary.notes["episode has no finite score, so its total_reward is NULL"] == 2
    assert len({each["group_id"] for each in found}) == 4 and found[2]["group_id"] == 7
    assert [found[0][name].tolist() for name in ("prompt_ids", "completion_ids", "logprobs")] == [[1, 2], [3], [-0.5]]
    assert (found[1]["trainer_step"], found[3]["rewards/b"]) == (2, 2)
    store.annotate("total_reward", {found[1]["id"]: 9.0})
    assert exported(store, tmp_path / "out.jsonl")[1] == rows[1] | {"reward": 9.0}
    path = save(tmp_path / "b.jsonl", rows[3:])
    rs.ingest(tmp_path / "weighted", path, rewards={"rewards/a": 1, "rewards/b": 0.25})
    assert episodes(rs.open(tmp_path / "weighted"))[0]["total_reward"] == 1.5


def test_recorded_episodes_come_back_equal(store, tmp_path):
    fields = {"prompt_ids": rs.Field(ragged=True), "completion_ids": rs.Field(ragged=True)}
    with store.writer(fields=fields) as writer:
        writer.add({}, messages=ROWS[0]["messages"], tools=TOOLS, total_reward=1.0, success=False, metadata={"a": [1]})
        writer.add({}, prompt="p", completion="c", group_id=3, score=4, config={"lr": 0.1}, vector=np.ones(2, "f4"))
        writer.add({}, prompt="p", completion="d", labels=["a"], input="x", output="y")
        steps = {
            "step_messages": [[say("user", "a"), say("assistant", "b")], [say("assistant", "c")]],
            "prompt_ids": [np.array([1, 2], np.int32), None],
            "completion_ids": [[3], [4, 5]],
            "reward": [0.0, 2.0],
            "note": ["x", None],
        }
        writer.add(steps, terminated=True, policy_version=2)
    lines = exported(store, tmp_path / "out.jsonl")
    assert set(lines[0]) == {"messages", "tools", "reward", "success", "metadata", "group_id"}
    assert [each["content"] for each in lines[3]["messages"]] == ["a", "b", "c"] and lines[3]["reward"] == 2
    rs.ingest(tmp_path / "copy", tmp_path / "out.jsonl")
    for got, given in zip(episodes(rs.open(tmp_path / "copy")), episodes(store), strict=True):
        for name in (got.keys() | given.keys()) - {"created_at", "source", "source_key"}:
            assert repr(got[name]) == repr(given[name]), name


def test_an_export_splits_at_restarts_and_says_what_it_leaves_out(store, tmp_path):
    image = Image.new("RGB", (4, 4), "red")
    with store.writer() as writer:
        turns = [[say("user", [{"type": "image", "image": image}])], [say("assistant", "b")], [say("user", "short")]]
        writer.add({"messages": turns, "restart": [False, False, True], "state": np.ones((3, 2))})
        writer.add({"reward": [1.0]})
    summary = rs.export(store.select(), tmp_path / "out.jsonl", "chat")
    first, second = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert first["messages"][0]["content"][0]["image"].startswith("data:image/png;base64,")
    assert (len(first["messages"]), second["messages"], second["sequence"]) == (2, turns[2], 1)
    assert set(summary.notes) == {
        "episode has 'state', which this format cannot hold",
        "episode has no conversation, and is left out",
        "episode has restarts, so each of its sequences is a line",
    }
    with pytest.raises(rs.InputError, match="none of these episodes has a conversation"):
        rs.export(store.select("length = 1"), tmp_path / "none.jsonl", "chat")
    # Here `messages` is a field of steps, so an imported conversation is one step.
    rs.ingest(store, save(tmp_path / "a.jsonl", ROWS[:1]))
    assert episodes(store)[-1]["messages"] == [ROWS[0]["messages"]]
    assert exported(store, tmp_path / "again.jsonl")[-1] == ROWS[0]


def test_other_formats_keep_their_files(tmp_path):
    talk = [say("user", "a")]
    for name, row, layout in [
        ("a.jsonl", {"tokens": [[1]], "masks": [[1]], "scores": [1], "messages": [talk]}, "atropos"),
        ("b.json", {"input": "a", "output": "b", "score": 1, "messages": talk}, "verl"),
        ("c.parquet", {"prompt": talk, "completion": talk, "reward": 1.0}, "trl"),
        ("d.parquet", {"action": 1, "messages": json.dumps(talk)}, "step table (Parquet)"),
        ("e.parquet", {"reward": 1.0, "messages": json.dumps(talk)}, "chat"),
        ("f.parquet", {"prompt": talk, "completion": talk, "example_id": 0}, "verifiers"),
    ]:
        assert rs.ingest(tmp_path / "none", save(tmp_path / name, [row]), dry_run=True).layouts == [layout]


def test_verl_and_trl_logs_go_out_as_chat(store, tmp_path):
    talk = [say("user", "a")]
    rs.ingest(store, save(tmp_path / "a.jsonl", [{"input": "a", "output": "b", "score": 1}]))
    rs.ingest(store, save(tmp_path / "b.parquet", [{"prompt": talk, "completion": "b", "reward": 2.0}]))
    lines = exported(store, tmp_path / "out.jsonl")
    assert [(each["prompt"], each["completion"], each["reward"]) for each in lines] == [("a", "b", 1), (talk, "b", 2)]


def test_a_bad_record_is_named_or_skipped(store, tmp_path):
    rows = [ROWS[0], {"messages": [{"from": "human"}]}, {"messages": 3}, {"other": 1}, 5, ROWS[1]]
    with pytest.raises(
        rs.InputError, match=r"a.json, record 2: field 'messages': message 0 has no 'role'; it has from"
    ):
        rs.ingest(store, save(tmp_path / "a.json", rows))
    with pytest.warns(UserWarning, match="skipped") as warned:
        rs.ingest(store, tmp_path / "a.json", skip_bad=True)
    assert (len(store), len(warned)) == (2, 4)
    text = json.dumps(ROWS)
    (tmp_path / "cut.json").write_text(text[:-20])
    with pytest.warns(UserWarning, match="cut short in record 3"):
        assert rs.ingest(store, tmp_path / "cut.json").episodes == 0
    for number, broken in ((2, text.replace('"two"', "two")), (3, text[:-2] + ",}]")):
        (tmp_path / "broken.json").write_text(broken)
        with pytest.raises(rs.InputError, match=f"record {number}: not valid JSON"):
            rs.ingest(store, tmp_path / "broken.json", skip_bad=True)


def test_verifiers_parquet_that_was_imported_as_trls_does_not_double(store, tmp_path, monkeypatch):
    path = save(tmp_path / "a.parquet", [{"prompt": "p", "completion": "c", "example_id": 0, "reward": 1.0}] * 2)
    with monkeypatch.context() as patch:
        patch.setattr("rollstore.formats.chat.parquet.kind", lambda path: None)
        assert rs.ingest(store, path).layouts == ["trl"]
    summary = rs.ingest(store, path)
    assert (summary.layouts, len(store)) == (["verifiers"], 2)


def test_parquet_with_pictures_and_json_columns(store, tmp_path):
    messages = pa.array([json.dumps(ROWS[0]["messages"])], pa.json_())
    images = [[{"bytes": picture(), "path": None}]]
    pq.write_table(pa.table({"messages": messages, "images": images}), tmp_path / "a.parquet")
    rs.ingest(store, tmp_path / "a.parquet")
    assert len(episodes(store)[0]["images"]) == 1
    assert exported(store, tmp_path / "out.jsonl") == [{"messages": ROWS[0]["messages"], "images": [URL]}]


def test_prompts_and_tools_are_stored_once(store, tmp_path):
    text = base64.b64encode(random.Random(0).randbytes(60_000)).decode()
    row = {"prompt": [say("user", text)], "tools": [{"name": text[::-1]}], "prompt_ids": list(range(10_000))}
    rs.ingest(store, save(tmp_path / "a.jsonl", [row | {"completion": str(number)} for number in range(16)]))
    assert sum(path.stat().st_size for path in (tmp_path / "store").rglob("*.lance") if path.is_file()) < 400_000
    assert episodes(store)[-1]["prompt"] == row["prompt"]


def test_an_array_is_read_in_blocks_of_any_size(tmp_path, monkeypatch):
    rows = [{"a": ['\U0001f600]}\\"', -1.5e-9, float("-inf"), None, False], "b": {"": n}} for n in range(5)]
    for size in range(1, 70):
        monkeypatch.setattr(objects, "_BLOCK", size)
        text = json.dumps(rows, indent=size % 2 or None) if size % 3 else "".join(json.dumps(r, indent=1) for r in rows)
        (tmp_path / "a.json").write_text(text, ["utf-8", "utf-8-sig", "utf-16", "utf-8"][size % 4])
        assert [each.parsed() for each in objects.objects(tmp_path / "a.json")] == rows


def test_a_large_array_is_never_whole_in_memory(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"prompt": "x" * 10_000}] * 2000))
    tracemalloc.start()
    count = sum(1 for _ in objects.objects(tmp_path / "a.json"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 2000 and peak < 2e6


def test_the_public_verifiers_results(store, tmp_path):
    folder = sample("public/verifiers-wordle")
    assert rs.ingest(store, folder).layouts == ["verifiers"]
    found = episodes(store)
    assert (len(found), len({each["group_id"] for each in found})) == (15, 5)
    assert store.sql("select count(*) n from messages").to_pylist() == [{"n": 200}]
    assert sum(each["total_reward"] for each in found) == pytest.approx(17.9868, abs=1e-4)
    assert (found[0]["env"], found[0]["format_reward_func"]) == ("wordle", 0.85)
    rows = [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]
    same_json(exported(store, tmp_path / "out.jsonl"), rows)
    assert rs.ingest(store, save(tmp_path / "a.parquet", rows)).episodes == 0
