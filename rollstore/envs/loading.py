"""Finding the user's code by its name, and saying why it has failed."""

import ast
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from rollstore.schema.errors import InputError

_WORDS = {"true": True, "false": False, "null": None}


def importable_from_here() -> None:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def load(name: str) -> Any:
    """What `module:attribute` stands for. The attribute may have dots."""
    module, _, path = name.partition(":")
    importable_from_here()
    found: Any = importlib.import_module(module)
    for part in path.split("."):
        found = getattr(found, part)
    return found


def name_of(given: str | Callable[..., Any]) -> str:
    """`module:name` of a function or a class, or else of the object's class. It is the same in every process."""
    if isinstance(given, str):
        return given
    if isinstance(given, partial):
        return name_of(given.func)
    named = given if hasattr(given, "__qualname__") else type(given)
    module = "__main__" if (module := getattr(named, "__module__", None)) == "__mp_main__" else module
    return f"{module}:{named.__qualname__}" if module else named.__qualname__


def split_call(text: str) -> tuple[str, list[Any], dict[str, Any]]:
    """The name and the arguments in `name(4, shape=(84, 84))`. Values are read as data, and nothing is run."""
    name, bracket, rest = text.partition("(")
    try:
        call = ast.parse(f"f({rest.strip()}" if bracket else "f()", mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise ValueError
        keywords = {each.arg: _value(each.value) for each in call.keywords if each.arg}
        if len(keywords) < len(call.keywords):
            raise ValueError
        return name.strip(), [_value(each) for each in call.args], keywords
    except (SyntaxError, ValueError, TypeError, RecursionError):
        raise InputError(
            f"cannot read the arguments in {text!r}: expected plain values, each name once, as in "
            "'ResizeObservation(shape=(84, 84))'"
        ) from None


class _Words(ast.NodeTransformer):
    """A bare word is true, false, null or else text, as in the value of a flag."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(_WORDS.get(node.id.lower(), node.id))


def _value(node: ast.expr) -> Any:
    return ast.literal_eval(_Words().visit(node))


def reason(error: BaseException) -> str:
    """The error's type and message, and those of its first cause, which libraries often leave out."""
    causes = [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)
    if len(causes) == 1 or (str(causes[-1]) and str(causes[-1]) in str(error)):
        return _described(error)
    return f"{_described(error)} (caused by {_described(causes[-1])})"


def _described(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"it called sys.exit({'' if error.code is None else repr(error.code)})"
    if message := str(error).strip():
        return f"{type(error).__name__}: {message}"
    place = error.__traceback__  # Without a message, as from a bare `assert`, only the place tells what is wrong.
    while place and place.tb_next:
        place = place.tb_next
    where = f" at line {place.tb_lineno} of {place.tb_frame.f_code.co_filename}" if place else ""
    return f"{type(error).__name__}{where}"


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """Around the user's code. A module that parses its arguments as it is imported ends in `sys.exit`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise InputError(f"{failure}: {reason(error)}") from error
