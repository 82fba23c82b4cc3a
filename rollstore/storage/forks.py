"""Lance's warning about forks, put off until a forked process uses Lance.

Lance warns before every fork, and LanceDB in every child, whatever the child goes on to do. Most are a DataLoader's
workers, which only read maps. So both warnings are held back, and the child watches the classes and functions through
which tables and files are read and written. That also catches a program's own use of Lance.
"""

import functools
import inspect
import re
import sys
import warnings
from contextlib import suppress
from typing import Any

from rollstore import posix

_THEIRS = ("ignore", re.compile("lance is not fork-safe|lancedb fork support is experimental"), Warning, None, 0)
# The private functions are those that the public ones call, which a program may have imported by name already.
_WATCHED = {
    "lance.dataset": ("LanceDataset", "LanceScanner", "_write_dataset"),
    "lance.file": ("LanceFileReader", "LanceFileSession", "LanceFileWriter"),
    "lance.fragment": ("LanceFragment", "_write_fragments", "_write_fragments_transaction"),
    "lancedb.db": ("LanceDBConnection", "AsyncConnection"),
    "lancedb.table": ("LanceTable", "AsyncTable"),
}
_has_warned = False


def defer_warning() -> None:
    """Call once, after importing Lance: of the hooks that run before a fork, the latest comes first."""
    posix.around_fork(_hold_back, _let_through, _watch)


def _hold_back() -> None:
    # `filterwarnings` would make every warning that the program has had once come again after each fork.
    warnings.filters.insert(0, _THEIRS)  # type: ignore[attr-defined]


def _let_through() -> None:
    with suppress(ValueError):  # Another thread may have replaced the filters.
        warnings.filters.remove(_THEIRS)  # type: ignore[attr-defined]


def _watch() -> None:
    """The child keeps the filter, since LanceDB's hook may run after this one."""
    global _has_warned
    _has_warned = False
    forking = sys._getframe().f_back  # noqa: SLF001
    if forking and forking.f_globals.get("__name__") == "multiprocessing.forkserver":
        return  # A fork server has only imported modules, and Lance itself recommends one.
    for module, names in _WATCHED.items():
        for name in names:
            found: Any = getattr(sys.modules.get(module), name, None)
            if inspect.isclass(found):
                for method in ("__init__", "__getattribute__"):
                    setattr(found, method, _warning(getattr(found, method)))
            elif found:
                setattr(sys.modules[module], name, _warning(found))


def _warning(method: Any) -> Any:
    @functools.wraps(method)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        global _has_warned
        if not _has_warned and arguments[1:] != ("__class__",):  # `isinstance` asks for that, and uses nothing.
            _has_warned = True
            warnings.warn(
                "Lance is not fork-safe, and this forked process is using it, so it may hang. To open, query or write "
                "a store in a child process, start that with spawn or forkserver",
                stacklevel=2,
            )
        return method(*arguments, **keywords)

    return watched
