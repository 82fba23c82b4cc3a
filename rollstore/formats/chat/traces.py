"""verifiers' traces.jsonl. A line has a trace for each agent, whose messages form a tree. Each branch is a sequence."""

from typing import Any

import numpy as np

from rollstore.formats.chat.rollout import Logged, expected, present
from rollstore.formats.chat.steps import Message, Steps, numbers_in, take_tokens, tool_call, tool_schemas
from rollstore.formats.rewards import Total
from rollstore.schema.errors import InputError

_NO_TOKENS = np.zeros(0, np.int64)


def to_episodes(row: dict[str, Any], total: Total | None) -> list[Logged]:
    if "nodes" in row:
        return [_episode(row, {}, total)]
    if not (traces := expected(row.get("traces"), list, "traces")):
        failed = Logged({}, {}, notes=["episode has no trace, and so no messages"])
        failed.keep(present(row))
        return [failed]
    return [_episode(trace, present(row, "traces"), total) for trace in traces]


def _episode(trace: dict[str, Any], line: dict[str, Any], total: Total | None) -> Logged:
    episode, agent = Logged({}, {}), expected(trace.get("agent"), dict, "agent")
    nodes = [present(node) for node in expected(trace.get("nodes"), list, "nodes")]
    _walk(nodes, episode.notes).fill(episode)
    episode.attributes["tools"] = tool_schemas(expected(trace.get("tools"), list, "tools"))
    model = expected(agent.get("config"), dict, "agent.config").get("model")
    episode.group(line.get("group"), trace.get("task"), agent.get("name"), model)
    rewards = present(expected(trace.get("rewards"), dict, "rewards"))
    rest = present(trace, "tools", "rewards") | present({"agent_name": agent.get("name"), "model": model})
    rest |= {"nodes": nodes, "episode": present(line, *(["task"] if line.get("task") == trace.get("task") else []))}
    # A reward was a bare number before it had a weight.
    parts = {name: each if isinstance(each, dict) else {"score": each} for name, each in rewards.items()}
    weights = {name: each.get("weight", 1.0) for name, each in parts.items()}
    scores = {name: each.get("score") for name, each in parts.items()}
    rest |= {"rewards": scores, "reward_weights": weights} if parts else {}
    episode.score(rest | {"reward": Total(weights).of(scores)}, total)
    episode.keep(rest)
    return episode


def _walk(nodes: list[dict[str, Any]], notes: list[str]) -> Steps:
    """What goes into the steps is taken out of the nodes."""
    steps, messages, ids = Steps(), list[Message](), list[np.ndarray]()
    path: list[int] = []
    for at, node in enumerate(nodes):
        parent = node.get("parent")
        if parent is not None and (type(parent) is not int or not 0 <= parent < at):
            raise InputError(f"field 'nodes': node {at} has the parent {parent!r:.40}, which is no earlier node")
        if path and parent != path[-1]:
            path = []
            while parent is not None:
                path.append(parent)
                parent = nodes[parent].get("parent")
            path.reverse()
            steps.replace([messages[each] for each in path])
        messages.append(message := _message(expected(node.pop("message", None), dict, "message")))
        if (own := numbers_in(node.pop("token_ids", []), "int64")) is None:
            raise InputError(f"field 'token_ids': node {at} has no list of token ids")
        ids.append(own)
        mask = node.pop("mask", [])
        if node.get("sampled"):
            tokens = {}
            if len(own):
                start = len(own) - sum(mask)
                if len(mask) != len(own) or not all(mask[start:]):
                    raise InputError(f"field 'mask': the sampled tokens of node {at} are not its last ones")
                node["completion"] = own[start:].tolist()
                tokens = take_tokens(node, ("", "completion", "logprobs"), notes)
                tokens["prompt_ids"] = np.concatenate([_NO_TOKENS, *(ids[each] for each in path), own[:start]])
            steps.call(message, tokens)
        else:
            (steps.result if message["role"] == "tool" else steps.say)(message)
        path.append(at)
    # No call followed these, so no step has their tokens.
    called: set[int | None] = set()
    for at in reversed(range(len(nodes))):
        if at in called or nodes[at].get("sampled"):
            called.add(nodes[at].get("parent"))
        elif len(ids[at]):
            nodes[at]["token_ids"] = ids[at].tolist()
    return steps


def _message(message: dict[str, Any]) -> Message:
    found = {"role": message["role"], "content": None} | present(message, "tool_calls")
    calls = [
        call if "function" in call else _nested(call)
        for call in expected(message.get("tool_calls"), list, "tool_calls")
    ]
    return found | ({"tool_calls": calls} if calls else {})


def _nested(call: dict[str, Any]) -> Message:
    others = present(call, "name", "arguments")
    return tool_call(call.get("id"), call.get("name"), call.get("arguments"), {}) | others
