"""A run's registrations, as they are saved, and when a trainer begins another run."""

import json
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rollstore.storage import copies
from rollstore.storage.backends.base import HOME, Backend
from rollstore.storage.failures import reported

STATE = f"{HOME}/server.json"


def new_run(number: int, displaced: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """displaced: the state of the run that another experiment has ended, whose environments may still post."""
    last = displaced and {key: displaced[key] for key in ("run", "id", "step", "envs")}
    own = {"run": number, "id": uuid.uuid4().hex[:12], "trainer": None, "started": False, "step": 0, "envs": []}
    return own | {"displaced": last}


def name_of(state: Mapping[str, Any]) -> str:
    return f"{state['run']}-{state['id']}"


def env_of(state: Mapping[str, Any], number: int | None) -> dict[str, Any] | None:
    envs = state["envs"]
    return envs[number] if number is not None and 0 <= number < len(envs) else None


def owner(state: Mapping[str, Any], env: int | None) -> Mapping[str, Any]:
    """The run that an environment's groups belong to."""
    last = state.get("displaced")
    return last if last and env_of(last, env) and not env_of(state, env) else state


def saved(folder: Backend) -> dict[str, Any] | None:
    """The state is written twice. The copy, which has a checksum, counts unless it has fallen behind."""
    with reported(f"read {folder.path(STATE)}"):
        content, copy = folder.read(STATE), copies.read(folder, STATE)
        if copy is None:
            return json.loads(content) if content else None
        with suppress(ValueError, KeyError, TypeError):
            if (state := json.loads(content or b""))["saves"] > json.loads(copy)["saves"]:
                return dict(state)
        return dict(json.loads(copy))


def save(folder: Backend, state: Mapping[str, Any]) -> None:
    """Call with the commit lock held."""
    folder.write(STATE, content := json.dumps(state).encode())
    copies.write(folder, STATE, content)


def changes(first: Mapping[str, Any], trainer: Mapping[str, Any]) -> dict[str, str]:
    """The settings in which a trainer differs from the run's, each in words. A restart may change its step."""
    changed = (key for key in trainer if key != "starting_step" and trainer[key] != first[key])
    return {key: f"{key} is {trainer[key]!a}, not {first[key]!a}" for key in changed}


def is_another_experiment(first: Mapping[str, Any], trainer: Mapping[str, Any], step: int) -> bool:
    """It has other names, or starts over with other settings. One that goes on from a later step may change them.

    Trainers that are given no group draw one at each start, so a checkpoint of this run counts for more than that.
    step: the one that the run has reached.
    """
    changed = changes(first, trainer)
    goes_on = trainer["starting_step"] > first["starting_step"]
    is_from_checkpoint = goes_on and trainer["starting_step"] <= step and "checkpoint_dir" not in changed
    is_renamed = "wandb_project" in changed or ("wandb_group" in changed and not is_from_checkpoint)
    return is_renamed or (bool(changed) and not goes_on)
