"""NeMo Gym, ATIF and verifiers' traces: a step for each call of the model."""

import json
import random

import numpy as np
import pytest

import rollstore as rs
from rollstore.formats.chat.rollout import Logged
from rollstore.formats.chat.steps import Steps
from tests.formats.chat_logs import call, episodes, exported, listed, save, say
from tests.support import picture, sample


def contents(episode):
    return [[message["content"] for message in step] for step in episode["step_messages"]]


def one(store, query):
    return next(iter(store.sql(query).to_pylist()[0].values()))


def test_steps_joined_since_a_restart_are_the_prompt_that_the_model_saw():
    rng = random.Random(0)
    for _ in range(200):
        steps, context, prompts = Steps(), [], []
        for _ in range(6):
            context = (context if rng.random() < 0.7 else context[:1]) + [rng.randrange(3)] * rng.randrange(3)
            tokens = {"prompt_ids": np.array(context, int), "completion_ids": np.array([rng.randrange(3)])}
            given = {name: ids for name, ids in tokens.items() if not prompts or rng.random() < 0.85}
            steps.call(say("assistant", ""), given)
            prompts.append(context if "prompt_ids" in given else None)
            context = context + tokens["completion_ids"].tolist()
        steps.fill(episode := Logged({}, {}))
        joined = []
        for at, prompt in enumerate(prompts):
            fields = episode.fields["prompt_ids"], episode.fields["completion_ids"]
            new, reply = (each.values[each.spans[at, 0] :][: max(each.spans[at, 1], 0)].tolist() for each in fields)
            joined = ([] if episode.fields["restart"][at] else joined) + new
            assert prompt in (None, joined)
            joined += reply


def tokens(prompt, reply):
    return {"prompt_token_ids": prompt, "generation_token_ids": reply, "generation_log_probs": [-1.0] * len(reply)}


NEMO = {
    "responses_create_params": {"instructions": "Be brief.", "input": "List.", "tools": [{"name": "ls"}], "top_p": 0.5},
    "response": {
        "model": "m",
        "output": [
            {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "a", "name": "ls", "arguments": "{}"},
            {"type": "function_call", "call_id": "b", "name": "ls", "arguments": "{}", **tokens([1, 2], [3])},
            {"type": "function_call_output", "call_id": "b", "output": "B"},
            {"type": "function_call_output", "call_id": "a", "output": "A"},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Two."}], **tokens([1, 2, 3, 4], [5, 6])},
            {"role": "user", "content": [{"type": "input_text", "text": "Sure?"}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Yes."}], **tokens([1, 2, 4, 7], [8])},
        ],
    },
    "reward": 1.0,
    "hit": True,
}


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_nemo_gym(store, tmp_path, name):
    assert rs.ingest(store, save(tmp_path / name, [NEMO, NEMO])).layouts == ["NeMo Gym"]
    episode, twin = episodes(store)
    assert episode["prompt"] == [say("system", "Be brief."), say("user", "List.")]
    assert episode["tools"] == [{"type": "function", "function": {"name": "ls"}}]
    assert contents(episode)[:2] == [[None, "B", "A"], ["Two."]]
    assert contents(episode)[2] == ["Be brief.", "List.", None, "B", "A", "Two.", "Sure?", "Yes."]
    reply = episode["step_messages"][0][0]
    assert (reply["reasoning_content"], reply["tool_calls"]) == ("Hm.", [call("a"), call("b")])
    assert listed(episode["prompt_ids"]) == [[1, 2], [4], [1, 2, 4, 7]]
    assert listed(episode["completion_ids"]) == [[3], [5, 6], [8]]
    assert episode["restart"].tolist() == [False, False, True]
    assert (episode["total_reward"], episode["hit"], episode["group_id"]) == (1, True, twin["group_id"])
    assert episode["metadata"]["responses_create_params"] == {"top_p": 0.5}
    results = store.sql(f"select result from tool_calls where episode_id = {episode['id']}")
    assert results["result"].to_pylist() == ["A", "B"]
    assert [len(line["messages"]) for line in exported(store, tmp_path / "out.jsonl")] == [6, 8, 6, 8]


@pytest.mark.parametrize(("name", "calls", "reward"), [("workplace", 8, 4), ("circle-click", 5, 2)])
def test_the_public_nemo_gym_rollouts(store, name, calls, reward):
    assert rs.ingest(store, sample(f"public/nemo-gym-{name}")).episodes == 5
    assert one(store, "select count(result) from tool_calls") == calls
    assert one(store, "select sum(total_reward) from episodes") == reward
    if name == "circle-click":
        assert all(each["prompt"][1]["content"][0]["image_url"]["url"].startswith("data:") for each in episodes(store))
        assert one(store, "select max(length(prompt)) from episodes") < 2000


def trajectory(name, *steps, **more):
    return {"schema_version": "ATIF-v1.7", "session_id": name, "agent": {"name": "a"}, "steps": list(steps), **more}


def step(source, message, *results, **more):
    return {"source": source, "message": message, "observation": {"results": list(results)}, **more}


def image(path):
    return {"type": "image", "source": {"media_type": "image/png", "path": path}}


def test_a_harbor_job(store, tmp_path):
    references = [{"trajectory_path": "helper.json"}, {"trajectory_id": "inner"}, {"trajectory_path": "gone.json"}]
    calls = [{"tool_call_id": "c", "function_name": "ls", "arguments": {"path": "é"}}]
    run = trajectory(
        "run",
        step("user", [image("shot.png"), image("../other.png")]),
        step("agent", "one", {"content": "out", "subagent_trajectory_ref": references}, tool_calls=calls),
        step("system", "Compacted", {"content": "so far"}, extra={"context_management": {"boundary": "replace"}}),
        step("agent", "two", metrics={"completion_tokens": 2, "completion_token_ids": [1, 2], "logprobs": [-1.0]}),
        continued_trajectory_ref="more.json",
        subagent_trajectories=[trajectory("inner", step("user", "q"), step("agent", "r"), trajectory_id="inner")],
    )
    more = trajectory("run", step("agent", "two", is_copied_context=True), step("agent", "three"))
    for trial, reward in (("a", 1), ("b", 0)):
        folder = tmp_path / "job" / trial / "agent"
        save(folder / "trajectory.json", run)
        save(folder / "more.json", more | {"continued_trajectory_ref": "trajectory.json"})
        save(folder / "helper.json", trajectory("helper", step("user", "help")))
        result = {"task_name": "t", "trial_name": trial, "verifier_result": {"rewards": {"reward": reward}}}
        save(folder.parent / "result.json", result)
        (folder / "shot.png").write_bytes(picture())
        (folder.parent / "other.png").write_bytes(picture())
    save(tmp_path / "job/config.json", {"jobs": 2})
    summary = rs.ingest(store, tmp_path / "job")
    first, inner, helper, second, *_ = found = episodes(store)
    assert [each["session_id"] for each in found] == ["run", "inner", "helper"] * 2
    assert (first["total_reward"], second["total_reward"], first["group_id"]) == (1, 0, second["group_id"])
    assert inner["parent_key"] == helper["parent_key"] == first["source_key"] and inner["group_id"] is None
    assert contents(first) == [["one", "out", "Compacted"], ["so far", "two"], ["two", "three"]]
    assert first["restart"].tolist() == [False, True, True]
    assert first["step_messages"][0][0]["tool_calls"] == [call("c", arguments='{"path": "é"}')]
    assert first["step_messages"][0][1] == say("tool", "out", tool_call_id="c")
    assert listed(first["completion_ids"]) == [None, [1, 2], None] and "logprobs" not in first
    assert first["metadata"]["steps"][3]["metrics"]["logprobs"] == [-1.0]
    inside, outside = first["prompt"][0]["content"]
    assert inside["image_url"]["url"].startswith("data:image/png") and outside == image("../other.png")
    assert summary.notes["subagent's file is not in the trajectory's folder, and is left out"] == 2
    assert rs.ingest(store, tmp_path / "job/a/agent/trajectory.json").episodes == 0


def test_a_folder_of_trajectories_has_each_once(store, tmp_path):
    save(tmp_path / "logs/b.json", trajectory("run", step("agent", "one"), continued_trajectory_ref="a.json"))
    save(tmp_path / "logs/a.json", trajectory("run", step("agent", "two")))
    (tmp_path / "logs/torn.json").write_text('{"schema_version": ')
    with pytest.warns(UserWarning, match="also has torn.json, which is left out"):
        rs.ingest(store, tmp_path / "logs")
    assert list(map(contents, episodes(store))) == [[["one"], ["two"]]]
    with pytest.raises(rs.InputError, match="step 2: field 'source': expected system, user or agent, got 'robot'"):
        rs.ingest(store, save(tmp_path / "bad.json", trajectory("x", step("user", ""), step("robot", ""))))


def test_a_store_of_single_prompts_says_how_to_take_an_agents_tokens(store, tmp_path):
    rs.ingest(store, save(tmp_path / "a.jsonl", [{"messages": [say("user", "a")], "prompt_ids": [1]}]))
    with pytest.raises(rs.InputError, match=r"map={'turn_prompt_ids': 'prompt_ids'}"):
        rs.ingest(store, save(tmp_path / "b.jsonl", [NEMO]))
    rs.ingest(store, tmp_path / "b.jsonl", map={"turn_prompt_ids": "prompt_ids"})
    assert listed(episodes(store)[1]["turn_prompt_ids"]) == [[1, 2], [4], [1, 2, 4, 7]]


def test_the_public_atif_trajectories(store):
    folder = sample("public/atif-harbor")
    path = folder / "harbor_terminus2_summarization.json"
    rs.ingest(store, path)
    (episode,), steps = episodes(store), json.loads(path.read_text())["steps"]
    assert (episode["length"], len(episode["metadata"]["steps"])) == (7, 10)
    assert one(store, "select count(*) from tool_calls") == 7
    assert sum(map(len, episode["completion_ids"])) == episode["completion_tokens"].sum() == 690
    assert listed(episode["prompt_ids"]) == [each["metrics"]["prompt_token_ids"] for each in steps if "metrics" in each]
    # The file's ids are made up: every prompt counts from 100, and none has the completion before it.
    assert episode["restart"].tolist() == [False] + [True] * 6
    assert contents(episode)[3][0].startswith("Here are the answers")
    assert rs.ingest(store, folder).episodes == 8
    # The calls in a subagent's copied context are its parent's.
    assert one(store, "select count(*) from tool_calls join episodes on id = episode_id where is_subagent") == 0


def test_verifiers_traces_keep_their_branches_apart(store, tmp_path):
    def node(parent, message, ids, sampled=0):
        mask = [False] * (len(ids) - sampled) + [True] * sampled
        tokens = {"token_ids": ids, "mask": mask, "logprobs": [-1.0] * sampled}
        return {"parent": parent, "message": message, "sampled": bool(sampled), **tokens}

    nodes = [
        node(None, say("user", "q"), [1]),
        node(0, {"role": "assistant", "tool_calls": [{"id": "a", "name": "ls", "arguments": "{}"}]}, [2, 3], 1),
        node(1, say("tool", "out", tool_call_id="a"), [4]),
        node(2, say("assistant", "done"), [2, 5], 1),
        node(0, say("assistant", "other"), [2, 6, 7], 2),
        node(4, say("user", "bye"), [8]),
    ]
    rewards = {"right": {"score": 1.0, "weight": 2.0}, "short": {"score": 0.5, "weight": 1.0}, "unscored": None}
    trace = {"task": {"type": "T"}, "agent": {"name": "agent"}, "nodes": nodes, "rewards": rewards}
    rows = [{"task": {"type": "T"}, "group": {"id": group}, "traces": [trace]} for group in "aab"]
    rs.ingest(store, save(tmp_path / "traces.jsonl", [*rows, {"task": {"type": "T"}, "traces": [], "ok": False}]))
    episode, twin, other, failed = episodes(store)
    assert episode["group_id"] == twin["group_id"] != other["group_id"] and failed["ok"] is False
    assert (episode["total_reward"], episode["rewards/short"]) == (2.5, 0.5)
    assert contents(episode) == [[None, "out"], ["done"], ["q", "other", "bye"]]
    assert episode["step_messages"][0][0]["tool_calls"] == [call("a")]
    assert listed(episode["prompt_ids"]) == [[1, 2], [4, 2], [1, 2]]
    assert listed(episode["completion_ids"]) == [[3], [5], [6, 7]]
    assert episode["restart"].tolist() == [False, False, True]
    assert episode["metadata"]["nodes"][5]["token_ids"] == [8]


def test_each_step_of_a_harbor_task_has_its_own_reward_and_group(store, tmp_path):
    for trial, rewards in {"a": (1, 0), "b": (0.5, 0.25)}.items():
        results = []
        for name, reward in zip(("build", "test"), rewards, strict=True):
            steps = [{"source": "user", "message": name}, {"source": "agent", "message": trial}]
            trajectory = {"schema_version": "ATIF-v1.7", "agent": {"name": "x"}, "steps": steps}
            save(tmp_path / "job" / trial / "steps" / name / "agent" / "trajectory.json", trajectory)
            results.append({"step_name": name, "verifier_result": {"rewards": {"reward": reward}}})
        save(tmp_path / "job" / trial / "result.json", {"task_name": "t", "trial_name": trial, "step_results": results})
    rs.ingest(store, tmp_path / "job")
    found = episodes(store)
    expected = [("build", 1), ("test", 0), ("build", 0.5), ("test", 0.25)]
    assert [(each["step_name"], each["total_reward"]) for each in found] == expected
    assert found[0]["group_id"] == found[2]["group_id"] != found[1]["group_id"] == found[3]["group_id"]
