"""Who chooses the actions of an ingest: the user's policy, or else chance."""

import inspect
import random
import sys
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from rollstore.envs.loading import explained, load
from rollstore.schema.errors import InputError

Policy = Callable[..., Any]


class Player:
    def __init__(self, given: str | Policy | None) -> None:
        self.policy = None if given is None else _load_policy(given)
        self._reset = _reset_of(self.policy)

    def check(self) -> None:
        if self._reset and not _takes_nothing(self._reset):
            warnings.warn("the policy's reset() needs arguments, so it is not called between episodes", stacklevel=4)

    def seed(self, seed: int) -> None:
        """A policy has no other way to get the episode's seed than from the global generators."""
        if self.policy is None:
            return
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seed)

    def reset(self) -> None:
        if self._reset and _takes_nothing(self._reset):
            self._reset()

    def act(self, space: spaces.Space, *seen: Any) -> tuple[Any, Mapping[str, Any]]:
        """The policy's action, and the values that it has returned beside it."""
        assert self.policy is not None
        result = self.policy(*seen)
        return result if _has_values(result, space) else (result, {})


def _has_values(result: Any, space: spaces.Space) -> bool:
    """Whether it is `(action, values)`. In some spaces an action is itself a pair that ends in a dict."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        return False
    if isinstance(space, spaces.Tuple):
        return not (len(space) == 2 and isinstance(last := space[1], spaces.Dict) and result[1].keys() == last.keys())
    if isinstance(space, spaces.OneOf) or (isinstance(space, spaces.Sequence) and not space.stack):
        return isinstance(result[0], tuple | list)
    return True


def _load_policy(given: str | Policy) -> Policy:
    policy: Any = given
    if isinstance(given, str):
        if not all(given.partition(":")):
            raise InputError(f"a policy is named as module:callable, got {given!r}")
        with explained(f"cannot load the policy {given!r}"):
            policy = load(given)
    if not callable(policy):
        raise InputError(f"the policy {given!r} is not callable")
    if inspect.isclass(policy) and any("__call__" in vars(each) for each in policy.__mro__):
        raise InputError(f"the policy {given!r} is a class; give an instance of it")
    return policy


def _reset_of(policy: Any) -> Callable[..., Any] | None:
    """The policy's own `reset`, or that of the object whose method it is."""
    if callable(reset := getattr(policy, "reset", None)):
        return reset
    if isinstance(policy, partial):
        return _reset_of(policy.func)
    return _reset_of(policy.__self__) if inspect.ismethod(policy) else None


def _takes_nothing(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    except ValueError:  # Compiled code may have no signature.
        pass
    return True
