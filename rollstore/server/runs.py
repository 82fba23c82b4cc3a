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
_NAMES = ("wandb_project", "wandb_group")


def new_run(number: int) -> dict[str, Any]:
    return {"run": number, "id": uuid.uuid4().hex[:12], "trainer": None, "started": False, "step": 0, "envs": []}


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


def is_another_experiment(first: Mapping[str, Any], trainer: Mapping[str, Any]) -> bool:
    """It has other names, or starts over with other settings. One that goes on from a later step may change them."""
    changed = changes(first, trainer)
    starts_over = trainer["starting_step"] <= first["starting_step"]
    return any(name in changed for name in _NAMES) or (bool(changed) and starts_over)
