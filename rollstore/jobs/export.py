"""`export`: a snapshot in another format."""

import os
from dataclasses import replace
from pathlib import Path

from rollstore.formats.interface import Export
from rollstore.formats.progress import Progress, ProgressCallback, Summary
from rollstore.formats.registry import FORMATS
from rollstore.jobs.scratch import scratch_folder
from rollstore.read.selection import Selection
from rollstore.schema.errors import InputError, one_of
from rollstore.schema.spelling import argument, either
from rollstore.snapshot import Snapshot, selection_of
from rollstore.storage.backends.bucket import is_url
from rollstore.storage.database import Database
from rollstore.storage.failures import reported


def export(
    snapshot: Snapshot,
    out: str | os.PathLike[str],
    to: str,
    *,
    fps: float | None = None,
    progress: ProgressCallback | None = None,
) -> Summary:
    """Write episodes in another format, whole or not at all.

    The notes of the `Summary` that it returns list what the format cannot hold.

    Args:
        snapshot: The episodes to write. Only "parquet" takes one that was selected with `steps`.
        out: The local path of a new file or folder.
        to: The format: "lerobot", "minari", "atropos", "chat", "pairs", "parquet" or "rollstore".
        fps: For "lerobot", a frame rate in place of the episodes' own.
        progress: A function that is called now and then with the summary so far, and the fraction done or None.
    """
    writers = {each.name: each.write for each in FORMATS if each.write}
    one_of("to", to, tuple(writers))
    if is_url(out):
        copying = either("ingest('s3://bucket/prefix', store)", "`rollstore ingest s3://bucket/prefix STORE`")
        raise InputError(f"an export goes to a local path; {copying} copies a store up")
    target = Path(out).expanduser().absolute()
    selection = selection_of(snapshot)
    if fps is not None and to != "lerobot":
        raise InputError(f"{argument('fps')} is for {argument('to', 'lerobot')}")
    if to != "parquet":
        selection.refuse_steps(f"the format {to!r}", "select without it, or export rows of steps to 'parquet'")
    elif selection.steps:
        selection.steps.check_any()
    with reported(f"write {out}"):
        if os.path.lexists(target) and not (target.is_dir() and not any(target.iterdir())):
            raise InputError(f"{out} exists; choose a new name")
        target.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(target.parent) as scratch:
            job = Export(_checked(selection), scratch / target.name, Progress(progress), fps, Path(out).expanduser())
            writers[to](job)
            if target.is_dir():
                target.rmdir()
            job.out.rename(target)
    return job.progress.summary()


def _checked(selection: Selection) -> Selection:
    """No other format would tell that a value was damaged, so every episode is checked first."""
    origin = selection.origin
    version = Database(origin.folder).bound(origin.identity).version(origin.versions)
    checked = replace(selection, checks=version.checks(version.find(selection.ids)))
    checked.check()
    return checked
