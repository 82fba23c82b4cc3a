"""Making an environment from its id, its keyword arguments and its wrappers."""

import importlib
import json
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from rollstore.envs.loading import explained, importable_from_here, load, name_of, reason, split_call
from rollstore.envs.recorder import is_game
from rollstore.schema.errors import InputError, require, suggest

Wrapper = str | Callable[[Any], Any]
_LONGEST_NOTE = 1000  # Every episode repeats the note, so a longer value is noted by its type alone.


@dataclass(frozen=True)
class EnvMaker:
    id: str
    kwargs: dict[str, Any]
    wrappers: tuple[Wrapper, ...]  # The first is the innermost.

    @staticmethod
    def checked(id: str, kwargs: Mapping[str, Any] | None, wrappers: Wrapper | Iterable[Wrapper] | None) -> "EnvMaker":
        if not isinstance(kwargs, Mapping | None) or not all(isinstance(name, str) for name in kwargs or ()):
            raise InputError(f"env_kwargs takes a dict from name to value, got {kwargs!r}")
        is_one = isinstance(wrappers, str) or not isinstance(wrappers, Iterable | None)
        listed: tuple[Any, ...] = (wrappers,) if is_one else tuple(wrappers or ())  # type: ignore[arg-type]
        for each in listed:
            if not (isinstance(each, str) or callable(each)):
                raise InputError(f"wrappers takes a list of names or callables, got {each!r}")
        return EnvMaker(id, dict(kwargs or {}), listed)

    def note(self) -> dict[str, Any]:
        """What it takes besides the id to make the environment again, as JSON data."""
        kwargs = {name: _plain(value) for name, value in self.kwargs.items()}
        noted = {"env_kwargs": kwargs, "wrappers": [_call_of(each) for each in self.wrappers]}
        return {name: value for name, value in noted.items() if value}

    def make(self, pixels: bool) -> Any:
        wrappers = [_load_wrapper(each) for each in self.wrappers]
        env = self._bare(({"render_mode": "rgb_array"} if pixels else {}) | self.kwargs)
        with ExitStack() as on_failure:
            on_failure.callback(env.close)
            for given, wrapper in zip(self.wrappers, wrappers, strict=True):
                with explained(f"the wrapper {name_of(given)!r} cannot wrap {self.id}"):
                    env = wrapper(env)
                _check_is_env(env, f"the wrapper {name_of(given)!r}")
            on_failure.pop_all()
        return env

    def _bare(self, kwargs: dict[str, Any]) -> Any:
        if self.id.count(":") > 1 or "" in self.id.split(":"):
            raise InputError(f"{self.id!r} is neither a path nor an environment's id, which is Env-v0 or module:Env-v0")
        if self.id.startswith("ALE/"):
            ale = require("ale_py", "atari")
            ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
        try:
            env = self._creator()(**kwargs)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"{self.id!r} is neither a path nor an environment that can be made: {reason(error)}{self._hint(error)}"
            ) from error
        _check_is_env(env, repr(self.id))
        return env

    def _creator(self) -> Callable[..., Any]:
        importable_from_here()
        module, _, name = self.id.rpartition(":")
        if module:
            importlib.import_module(module)
        if name not in gymnasium.registry:
            with suppress(ImportError):
                importlib.import_module("ale_py")  # It registers names such as PongNoFrameskip-v4.
        # An id may leave out its version, and is then often the name of the environment's class too.
        if module and not any(name in (spec.id, spec.name) for spec in gymnasium.registry.values()):
            if callable(getattr(sys.modules[module], name, None)):
                return load(self.id)
            if game := _game_creator(name, is_certain=module.partition(".")[0] == "pettingzoo"):
                return game
        return partial(gymnasium.make, self.id)

    def _hint(self, error: BaseException) -> str:
        is_unknown = isinstance(error, gymnasium.error.NameNotFound | gymnasium.error.NamespaceNotFound)
        if not is_unknown or ":" in self.id:
            return ""
        atari = "" if sys.modules.get("ale_py") else ", and Atari needs pip install 'rollstore[atari]'"
        return f" An id that a module registers is given as module:{self.id}, which workers need too{atari}"


def _game_creator(name: str, is_certain: bool) -> Callable[..., Any] | None:
    """From PettingZoo's registry, and parallel if it can be. is_certain: the name cannot be one of Gymnasium's."""
    zoo: Any = sys.modules.get("pettingzoo")
    for kind in ("parallel", "aec") if hasattr(zoo, "make") else ():  # Earlier releases have no registry.
        with suppress(zoo.env_registry.exceptions.PettingZooRegistryError):
            return partial(zoo.make, kind, zoo.spec(kind, name))
    return partial(zoo.make, "aec", name) if is_certain else None


def _check_is_env(env: Any, origin: str) -> None:
    if not isinstance(env, gymnasium.Env) and not is_game(env):
        raise InputError(f"{origin} gave {type(env).__name__}, and not a single Gymnasium or PettingZoo environment")


def _load_wrapper(given: Wrapper) -> Callable[[Any], Any]:
    if not isinstance(given, str):
        return given
    name, arguments, keywords = split_call(given)
    if ":" not in name and name not in gymnasium.wrappers.__all__:
        near = suggest(name, gymnasium.wrappers.__all__)
        raise InputError(f"Gymnasium has no wrapper {name!r}, and others are named as module:callable{near}")
    with explained(f"cannot load the wrapper {name!r}"):
        wrapper = load(name if ":" in name else f"gymnasium.wrappers:{name}")
    return lambda env: wrapper(env, *arguments, **keywords)


def _call_of(wrapper: Wrapper) -> str:
    if not isinstance(wrapper, partial):
        return name_of(wrapper)
    keywords = ", ".join(f"{name}={_plain(value)!r}" for name, value in wrapper.keywords.items())
    return f"{name_of(wrapper)}({keywords})"


def _plain(value: Any) -> Any:
    """The value if it is short and plain data, and else the name of its type."""
    value = value.item() if isinstance(value, np.generic) else value
    with suppress(TypeError, ValueError):
        if len(json.dumps(value)) <= _LONGEST_NOTE:
            return value
    return f"<{type(value).__name__}>"
