"""Where the journals of open episodes lie: a local folder for each writer, which it keeps locked while it lives."""

import os
import shutil
import uuid
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rollstore import posix

_LOCK, _SUFFIX = "lock", ".journal"
_claims: "weakref.WeakSet[WriterFolder]" = weakref.WeakSet()


def _drop_inherited_claims() -> None:
    """A forked child shares its parent's lock, and would make a killed writer seem to live."""
    for claim in list(_claims):
        claim.unlock()


posix.after_fork(_drop_inherited_claims)


class WriterFolder:
    def __init__(self, home: Path) -> None:
        while True:
            self.path = home / uuid.uuid4().hex
            self.path.mkdir(parents=True)
            with suppress(FileNotFoundError):  # Until it is locked it looks dead, so it may have been removed.
                file = os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
                self.unlock = weakref.finalize(self, os.close, file)
                self.unlock.atexit = False  # Writers still commit at exit.
                if posix.lock(file, wait=False) and os.fstat(file).st_nlink:
                    break
                self.unlock()
        _claims.add(self)
        for folder in (home.parent, home):
            posix.sync_path(folder)

    def close(self) -> None:
        """Journals that are still there are left to be recovered."""
        self.unlock()
        tidy(self.path)


def journal_path(folder: Path, id: int) -> Path:
    return folder / f"{id}{_SUFFIX}"


def frames_path(journal: Path, number: int) -> Path:
    """A file for frames that are not yet encoded."""
    return journal.with_suffix(f".{number}.frames")


def frames_paths(journal: Path) -> list[Path]:
    return list(journal.parent.glob(f"{journal.stem}.*.frames"))


def id_of(path: Path) -> int:
    return int(path.name.partition(".")[0])


def journals_in(folder: Path) -> list[Path]:
    return sorted((path for path in folder.glob(f"*{_SUFFIX}") if path.stem.isdecimal()), key=id_of)


def remove(journal: Path, frames: list[Path] | None = None) -> None:
    for path in (journal, *(frames_paths(journal) if frames is None else frames)):
        path.unlink(missing_ok=True)


def remove_stored(home: Path, ids: Collection[int]) -> None:
    """A writer that died just after its commit has left a journal, which would bring back a deleted episode."""
    for folder in _folders(home):
        for journal in journals_in(folder):
            if id_of(journal) in ids:
                remove(journal)


def _folders(home: Path) -> list[Path]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return sorted(path for path in home.iterdir() if path.is_dir())
    return []


def abandoned(home: Path) -> list[Path]:
    """The folders whose writers have died. One that is only suspended still holds its lock."""
    return [folder for folder in _folders(home) if _is_abandoned(folder)]


def _is_abandoned(folder: Path) -> bool:
    with held_if_abandoned(folder) as is_abandoned:
        return is_abandoned


@contextmanager
def held_if_abandoned(folder: Path) -> Iterator[bool]:
    """A writer that is only just making the folder cannot lock it meanwhile, and makes another."""
    try:
        file = (folder / _LOCK).open("a+b")
    except (FileNotFoundError, PermissionError):  # It is gone, or it is another user's.
        yield False
        return
    with file:
        yield posix.lock(file.fileno(), shared=True, wait=False)


def tidy(folder: Path, always: bool = False) -> None:
    """Remove a dead writer's folder, unless it still has journals."""
    with suppress(OSError), (folder / _LOCK).open("ab") as file:
        if posix.lock(file.fileno(), wait=False) and (always or not journals_in(folder)):
            shutil.rmtree(folder)
