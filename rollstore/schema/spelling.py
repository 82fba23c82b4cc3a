"""How a message names an argument: as Python takes it, or as a flag if a command is running.

The choice is made where the message is written, so nothing has to search a finished message, which may quote a
user's data. The command line makes it with an environment variable, which its workers inherit.
"""

import os
import shlex
from collections.abc import Mapping
from typing import Any

_VARIABLE = "_ROLLSTORE_IS_COMMAND"  # cli/main.py sets it.
# These flags are repeated, with one value each time.
_SINGULAR = {"rewards": "reward", "wrappers": "wrapper", "env_kwargs": "env_kwarg", "attributes": "attribute"}


def is_command() -> bool:
    return os.environ.get(_VARIABLE) == "1"


def follow(command: bool) -> None:
    """Spell as another process does. A Ray worker inherits nothing from it, and may have served others before."""
    os.environ[_VARIABLE] = str(int(command))


def either(python: str, command: str) -> str:
    """For advice that differs by more than an argument's spelling."""
    return command if is_command() else python


def argument(name: str, value: Any = None) -> str:
    """`skip_bad=True` or `--skip-bad`, `map={'a': 'b'}` or `--map a=b`. Without a value, `map=` or `--map`."""
    if not is_command():
        return f"{name}={'' if value is None else repr(value)}"
    flag = "--" + _SINGULAR.get(name, name).replace("_", "-")
    if value is None or value is True:
        return flag
    if isinstance(value, Mapping):
        return " ".join(f"{flag} {key}={each}" for key, each in value.items())
    return f"{flag} {','.join(value) if isinstance(value, list) else value}"


def selecting(condition: str | None = None) -> str:
    """How the episodes of an export are chosen, which in Python is a call of its own."""
    if condition is None:
        return either("store.select(where)", "--where")
    return either(f"store.select({condition!r})", f"--where {shlex.quote(condition)}")
