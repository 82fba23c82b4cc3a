"""NeMo Gym's rollouts. Their items are those of OpenAI's Responses API, and become chat messages."""

from collections.abc import Iterator
from typing import Any

from rollstore.formats.chat.rollout import Logged, expected, present
from rollstore.formats.chat.steps import Message, Steps, take_tokens, tool_call, tool_schemas
from rollstore.formats.rewards import Total

_PARAMETERS = "responses_create_params"
_TOKENS = ("prompt_token_ids", "generation_token_ids", "generation_log_probs")


def to_episodes(row: dict[str, Any], total: Total | None) -> list[Logged]:
    asked, response = expected(row.get(_PARAMETERS), dict, _PARAMETERS), expected(row.get("response"), dict, "response")
    episode, steps = Logged({}, {}), Steps()
    if asked.get("instructions"):
        steps.say({"role": "system", "content": asked["instructions"]})
    given = [{"role": "user", "content": asked["input"]}] if isinstance(asked.get("input"), str) else asked.get("input")
    for message in _messages(expected(given, list, f"{_PARAMETERS}.input")):
        steps.say(message)
    opening = [{key: each.get(key) for key in ("role", "content")} for each in steps.prompt]
    for message in _messages(expected(response.get("output"), list, "response.output")):
        if message["role"] == "assistant":
            steps.call(message, take_tokens(message, _TOKENS, episode.notes))
        else:
            (steps.result if message["role"] == "tool" else steps.say)(message)
    steps.fill(episode)
    tools = expected(asked.get("tools"), list, f"{_PARAMETERS}.tools")
    episode.attributes["tools"] = tool_schemas([present(tool) for tool in tools])
    episode.group(opening, tools, row.get("_ng_task_index"), response.get("model"))
    # The response repeats the request's tools.
    repeated = ["tools"] if response.get("tools") == asked.get("tools") else []
    rest = {
        _PARAMETERS: present(asked, "input", "instructions", "tools"),
        "response": present(response, "output", *repeated),
    }
    scored = episode.score(row, total)
    episode.keep(present({"model": response.get("model")}) | present(row, scored or "") | rest)
    return [episode]


def _messages(items: list[dict[str, Any]]) -> Iterator[Message]:
    """The reasoning, text and calls of one reply are several items in a row, and become one message."""
    reply: Message = {}
    for item in map(present, items):
        kind = str(item.get("type", "message"))
        is_own = item.get("role") == "assistant" if kind == "message" else not kind.endswith(("_output", "_response"))
        # A reply's last item has its tokens.
        if reply and (not is_own or _TOKENS[1] in reply or (kind in ("message", "reasoning") and reply["content"])):
            yield reply
            reply = {}
        if is_own:
            reply = reply or {"role": "assistant", "content": None}
            _add_to(reply, kind, item)
        elif kind == "message":
            yield present(item, "type") | {"role": item.get("role", "user"), "content": _content(item.get("content"))}
        else:
            result = {"role": "tool", "tool_call_id": item.get("call_id"), "content": _content(item.get("output"))}
            yield present(item, "call_id", "output", *(["type"] if kind == "function_call_output" else [])) | result
    if reply:
        yield reply


def _add_to(reply: Message, kind: str, item: dict[str, Any]) -> None:
    reply |= {key: item.pop(key) for key in (*_TOKENS, "routed_experts") if key in item}
    if kind == "message":
        reply |= present(item, "type") | {"content": _content(item.get("content"))}
    elif kind == "function_call":
        others = present(item, "call_id", "name", "arguments", "id") | present({"item_id": item.get("id")})
        call = tool_call(item.get("call_id"), item.get("name"), item.get("arguments"), others)
        reply.setdefault("tool_calls", []).append(call)
    else:
        # A chat message has no place for reasoning's id or for a call of a built-in tool, so they stay whole.
        reply.setdefault("items", []).append(item)
        parts = expected(item.get("summary"), list, "summary") if kind == "reasoning" else []
        if texts := [part["text"] for part in parts if isinstance(part.get("text"), str)]:
            reply["reasoning_content"] = "\n".join(filter(None, [reply.get("reasoning_content"), *texts]))


def _content(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    parts = list(map(_part, expected(content, list, "content")))
    is_plain = len(parts) == 1 and parts[0].keys() == {"type", "text"}
    return parts[0]["text"] if is_plain else parts


def _part(part: dict[str, Any]) -> dict[str, Any]:
    part = {key: value for key, value in part.items() if value not in (None, [])}
    if part.get("type") in ("input_text", "output_text"):
        return part | {"type": "text"}
    if part.get("type") == "input_image" and "image_url" in part:
        image = {"url": part["image_url"]} | present({"detail": part.pop("detail", None)})
        return part | {"type": "image_url", "image_url": image}
    return part
