"""What Minari's metadata says of a dataset as a whole: its id, and the environment that it came from."""

import dataclasses
import importlib
import inspect
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import WrapperSpec

from rollstore.formats.interface import Export
from rollstore.schema.errors import InputError

_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")
_VECTOR_OPTIONS = ("num_envs", "vectorization_mode", "vector_kwargs", "max_episode_steps")  # from `make_vec`
_WATCHERS = ("Recorder", "RecordEpisodeStatistics", "RecordVideo", "Monitor", "Autoreset")  # They change no step.


def dataset_id(export: Export) -> str:
    """Minari lists a dataset only if its id is its path in Minari's folder."""
    home = Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets")
    for resolved in (os.path.abspath, os.path.realpath):
        target, root = Path(resolved(export.target)), resolved(home.expanduser())
        if target.is_relative_to(root):
            if not _ID.fullmatch(name := target.relative_to(root).as_posix()):
                raise InputError(f"in Minari's folder {home}, a dataset needs a name such as me/cart-v0, not {name!r}")
            return name
    name = export.target.as_posix()
    if not _ID.fullmatch(name):
        name = re.sub(r"[^\w-]", "_", export.target.name)
        name = name if _ID.fullmatch(name) else f"{name}-v0"
    export.progress.note(f"dataset has the id {name!r}, so Minari lists it once it is at {home / name}")
    return name


def env_spec(export: Export, spaces: Mapping[str, Any]) -> str | None:
    """The environment as Gymnasium's JSON, unless one made from it might not be that of the episodes."""
    facts = export.selection.facts
    found = []
    try:
        for each in (facts, *facts.get("variants", ())):
            found += [_recorded(each["env_spec"])] if "env_spec" in each else []
            found += [each["minari"].get("env_spec")] if "minari" in each else []
        if not any(found):
            raise InputError("the store names no environment")
        if len(set(found)) > 1:
            raise InputError("the store has episodes of several environments")
        if any(space != facts.get(f"{root}_space") for root, space in spaces.items()):
            raise InputError("the fields do not fit the environment's spaces")
    except InputError as error:
        export.progress.note(f"dataset has no env_spec for recover_environment(), since {error}")
        return None
    return found[0]


def _recorded(described: Any) -> str:
    """Entry points come from Gymnasium's registry and never from the store, which could name any code."""
    if not isinstance(described, dict) or not isinstance(name := described.get("id"), str):
        raise InputError("the store's fact env_spec names no environment")
    if name not in gymnasium.registry:
        with suppress(ImportError):
            importlib.import_module("ale_py")  # It registers the Atari games.
    if name not in gymnasium.registry or not isinstance(entry_point := gymnasium.registry[name].entry_point, str):
        raise InputError(f"{name} is not registered in this process with an entry point as text")
    options = described.get("kwargs", {})
    if options.get("wrappers"):
        raise InputError("the store does not know the wrappers that make_vec was given")
    if options.get("vectorization_mode") == "vector_entry_point" and not entry_point.startswith("gymnasium."):
        raise InputError(f"the vector form of {name} may differ from the single one, as Atari's does")
    spec = dataclasses.replace(
        gymnasium.registry[name],
        max_episode_steps=options.get("max_episode_steps", described.get("max_episode_steps")),
        kwargs={key: value for key, value in options.items() if key not in (*_VECTOR_OPTIONS, "render_mode")},
        additional_wrappers=tuple(_wrapper(each) for each in described.get("wrappers", ()) if each not in _WATCHERS),
        vector_entry_point=None,
    )
    return spec.to_json()


def _wrapper(name: str) -> WrapperSpec:
    """A store has only a wrapper's name, which is enough for those of Gymnasium that take no arguments."""
    kind = vars(gymnasium.wrappers).get(name)
    if not inspect.isclass(kind) or list(inspect.signature(kind.__init__).parameters) != ["self", "env"]:
        raise InputError(f"the store does not know the arguments of the wrapper {name}")
    return WrapperSpec(name, f"{kind.__module__}:{name}", {})
