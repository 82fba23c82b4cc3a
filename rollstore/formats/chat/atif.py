"""Harbor's Agent Trajectory Interchange Format. A run and its continuations are one episode, and a subagent another."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollstore.codecs import encoded
from rollstore.codecs.encoded import data_url
from rollstore.formats.chat.rollout import Logged, expected, in_any_order, present
from rollstore.formats.chat.steps import Message, Steps, take_tokens, tool_call, tool_schemas
from rollstore.formats.files import MAX_LINE, blaming, inside, read_json, reading
from rollstore.formats.frames import digest
from rollstore.formats.rewards import Total
from rollstore.schema.errors import InputError
from rollstore.schema.messages import COPIED

Trajectory = dict[str, Any]
_ROLES = {"system": "system", "user": "user", "agent": "assistant"}
_TOKENS = ("prompt_token_ids", "completion_token_ids", "logprobs")
_COUNTS = {"prompt_tokens": int, "completion_tokens": int, "cached_tokens": int, "cost_usd": float}
_NEXT, _EMBEDDED = "continued_trajectory_ref", "subagent_trajectories"


def trials(folder: Path) -> list[Path]:
    """The trajectories of a folder that is one of Harbor's trials, or a job of them."""
    places = ("", "steps/*/", "[!.]*/", "[!.]*/steps/*/")  # A task of several steps has a trajectory for each.
    return [path for place in places for path in folder.glob(f"{place}agent/trajectory.json")]


def linked(path: Path) -> list[Path]:
    """The files of a trajectory's continuation and subagents, which are imported with it."""
    with suppress(InputError), reading(path):  # The import says what is wrong with it.
        trajectory = read_json(path)
        names = [trajectory.get(_NEXT), *_subagent_files(trajectory)]
        return [found for name in names if (found := _beside(path.parent, name)) and found != path]
    return []


def to_episodes(row: Trajectory, total: Total | None, path: Path) -> list[Logged]:
    """The run comes first. Each `source_key` is its content's, so a subagent's own file adds nothing later."""
    trial, episodes = _trial(path), list[Logged]()
    seen, waiting = {path.resolve()}, [(row, None)]
    for trajectory, parent in waiting:
        episode = Logged({}, {})
        parts = [trajectory]
        while more := _load(path.parent, parts[-1].get(_NEXT), seen, episode, "continuation"):
            parts.append(more)
        key = f"atif:{digest(in_any_order(parts), trial.get('trial_name'))}"
        rest = _fill(episode, parts, path.parent)
        if parent:
            rest |= {"parent_key": parent, "is_subagent": True} | present({"trial_name": trial.get("trial_name")})
        else:
            rest |= trial | {"is_subagent": "parent_session_id" in (rest["agent"].get("extra") or ())}
            rest = present(rest, episode.score(rest, total) or "")
        if not rest["is_subagent"]:
            task = trial.get("task_name") or episode.attributes["prompt"]
            task = [task, trial["step_name"]] if "step_name" in trial else task
            episode.group(task, rest.get("agent_name"), rest.get("model"))
        episode.keep(rest)
        episode.attributes["source_key"] = key
        episodes.append(episode)
        for part in parts:
            loaded = [_load(path.parent, name, seen, episode, "subagent") for name in _subagent_files(part)]
            waiting += [(each, key) for each in (*expected(part.get(_EMBEDDED), list, _EMBEDDED), *loaded) if each]  # type: ignore[misc]
    return list({each.attributes["source_key"]: each for each in episodes}.values())


def _trial(path: Path) -> dict[str, Any]:
    """ATIF has no reward. Harbor writes it into the trial's result.json."""
    folder, step = path.absolute().parent.parent, None
    if folder.parent.name == "steps" and not (folder / "result.json").is_file():
        folder, step = folder.parent.parent, folder.name
    if (
        path.absolute().parent.name != "agent"
        or path.name != "trajectory.json"
        or not (folder / "result.json").is_file()
    ):
        return {}
    result = read_json(inside(folder, "result.json"))
    steps = {each.get("step_name"): each for each in expected(result.get("step_results"), list, "step_results")}
    verified = (steps.get(step, {}) if step else result).get("verifier_result")
    rewards = expected(expected(verified, dict, "verifier_result").get("rewards"), dict, "rewards")
    only = next(iter(rewards.values())) if len(rewards) == 1 else rewards.get("reward")
    names = {name: result.get(name) for name in ("task_name", "trial_name")} | {"step_name": step}
    return present(names | {"reward": only, "rewards": rewards or None, "result": result})


def _subagent_files(trajectory: Trajectory) -> Iterator[Any]:
    embedded = [each.get("trajectory_id") for each in expected(trajectory.get(_EMBEDDED), list, _EMBEDDED)]
    for step in expected(trajectory.get("steps"), list, "steps"):
        for result in _results(step):
            for each in expected(result.get("subagent_trajectory_ref"), list, "subagent_trajectory_ref"):
                if each.get("trajectory_id") not in filter(None, embedded):
                    yield each.get("trajectory_path")


def _results(step: dict[str, Any]) -> list[dict[str, Any]]:
    return expected(expected(step.get("observation"), dict, "observation").get("results"), list, "results")


def _beside(folder: Path, name: Any) -> Path | None:
    """A file that a trajectory names. A URL, or a path that leads out of its folder, is never followed."""
    with suppress(InputError, OSError, ValueError):
        if isinstance(name, str) and (path := inside(folder, name)).is_file():
            return path
    return None


def _load(folder: Path, name: Any, seen: set[Path], episode: Logged, what: str) -> Trajectory | None:
    path = _beside(folder, name)
    if name and not path:
        episode.notes.append(f"{what}'s file is not in the trajectory's folder, and is left out")
    if not path or path.resolve() in seen:
        return None
    seen.add(path.resolve())
    return read_json(path)


def _fill(episode: Logged, parts: list[Trajectory], folder: Path) -> dict[str, Any]:
    """Returns what is in no field."""
    steps, rests = Steps(), list[dict[str, Any]]()
    for part in parts:
        steps.replace()
        if not isinstance(part.get("steps"), list):
            raise InputError(f"field 'steps': expected a list of objects, got {part.get('steps')!r:.40}")
        others = []
        for number, step in enumerate(expected(part["steps"], list, "steps"), 1):
            with blaming(f"step {number}"):
                others.append(_add(steps, step, folder, episode.notes))
        agent = expected(part.get("agent"), dict, "agent")
        tools = tool_schemas(expected(agent.get("tool_definitions"), list, "tool_definitions"))
        is_known = episode.attributes.setdefault("tools", tools) == tools
        agent = present(agent, *(["tool_definitions"] if is_known else []))
        rests.append(present(part, _EMBEDDED) | {"agent": agent, "steps": others})
    steps.fill(episode)
    first, *later = rests
    labels = {"agent_name": first["agent"].get("name"), "model": first["agent"].get("model_name")}
    return first | present(labels | {"continuations": later or None})


def _add(steps: Steps, step: dict[str, Any], folder: Path, notes: list[str]) -> dict[str, Any]:
    """Returns what is in no message and no field of tokens."""
    if (role := _ROLES.get(str(step.get("source")))) is None:
        raise InputError(f"field 'source': expected system, user or agent, got {step.get('source')!r:.40}")
    copied = {COPIED: True} if step.get(COPIED) else {}
    message: Message = {"role": role, "content": _content(step.get("message"), folder, notes)} | copied
    message |= present({"reasoning_content": step.get("reasoning_content")})
    if calls := [_call(each) for each in expected(step.get("tool_calls"), list, "tool_calls")]:
        message["tool_calls"] = calls
    rest = present(step, "message", "reasoning_content", "tool_calls", "observation", "metrics", COPIED)
    metrics, results = present(expected(step.get("metrics"), dict, "metrics")), _results(step)
    if role == "assistant" and not copied:
        tokens = take_tokens(metrics, _TOKENS, notes)
        counts = {
            name: kind(metrics[name]) for name, kind in _COUNTS.items() if type(metrics.get(name)) in (int, float)
        }
        steps.call(message, tokens, counts)
    else:
        steps.say(message)
    if role == "system" and _replaces_context(step):
        steps.replace()
    for at, result in enumerate(results):
        if result.get("content") is not None or result.get("source_call_id"):
            # Terminus names no call. Its results follow the order of its calls.
            call = result.get("source_call_id") or (calls[at]["id"] if len(calls) == len(results) else None)
            said = {"role": "tool" if calls else "user", "content": _content(result.get("content"), folder, notes)}
            steps.result(said | present({"tool_call_id": call}) | copied)
    others = [present(result, "content", "source_call_id") for result in results]
    observation = present(step.get("observation") or {}, "results") | ({"results": others} if any(others) else {})
    return rest | present({"metrics": metrics or None, "observation": observation or None})


def _replaces_context(step: dict[str, Any]) -> bool:
    """Before ATIF had a key for it, Terminus said so only in words."""
    management = expected(step.get("extra"), dict, "extra").get("context_management")
    if isinstance(management, dict):
        return management.get("boundary") != "append"
    return str(step.get("message")).startswith("Performed context summarization")


def _call(call: dict[str, Any]) -> Message:
    arguments = call.get("arguments")
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)
    others = present(call, "tool_call_id", "function_name", "arguments")
    return tool_call(call.get("tool_call_id"), call.get("function_name"), text, others)


def _content(content: Any, folder: Path, notes: list[str]) -> Any:
    if not isinstance(content, list):
        return content
    return [_part(present(part), folder, notes) for part in expected(content, list, "message")]


def _part(part: dict[str, Any], folder: Path, notes: list[str]) -> dict[str, Any]:
    if part.get("type") != "image":
        return part
    name = expected(part.get("source"), dict, "source").get("path")
    url = name if str(name).startswith("data:") else None
    if not url and (path := _beside(folder, name)) and path.stat().st_size <= MAX_LINE:
        with blaming(path):
            encoded.check(picture := path.read_bytes())
        url = data_url(picture)
    if not url:
        notes.append("picture is not in the trajectory's folder, so its message keeps only the path")
        return part
    return present(part, *(["source"] if url == name else [])) | {"type": "image_url", "image_url": {"url": url}}
