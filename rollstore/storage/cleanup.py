"""Removing old versions, and then the files that only they had. Whoever does this holds the upkeep lock.

This is not Lance's clean-up, which knows nothing of leases and can let a late commit reuse a freed version.
"""

import json
import math
import time
from typing import Any

from rollstore.storage import tags
from rollstore.storage.backends.bucket import Bucket
from rollstore.storage.backends.s3 import in_parallel
from rollstore.storage.database import Database
from rollstore.storage.table import Table, version_of

VERSIONS_KEPT = 16  # for a torn manifest to fall back on, and for other tools, which hold no lease
# In a bucket a version stays this long after it is replaced, so that a process which has stalled and lost the lock
# still sees every commit that its own could conflict with.
FLOOR_SECONDS = 600


def is_cluttered(table: Table) -> bool:
    return len(table.manifests()) >= 2 * VERSIONS_KEPT if table.folder.is_local else table.has_turn_to_clean


def clean(database: Database, table: Table, keep: int) -> None:
    """Remove all versions but the newest `keep` and those in use."""
    table.has_turn_to_clean = False
    if isinstance(database.folder, Bucket):
        _clean_bucket(database, database.folder, table, keep)
    else:
        _clean_folder(database, table, keep)


def _in_use(database: Database, table: Table) -> tuple[set[int], list[dict[str, Any]]]:
    """The versions that leases and tags name, and the leases. Call with the commit lock held."""
    leases = [json.loads(lease) for lease in database.folder.leases()]
    pinned = [lease.get("versions", {}) for lease in leases] + list(tags.read(database).values())
    theirs = {tag["version"] for tag in table.latest().dataset.tags.list().values()}
    return theirs | {versions[table.name] for versions in pinned if table.name in versions}, leases


def _orphaned_before(database: Database, now: float, leases: list[dict[str, Any]]) -> float:
    """A file that no version has, and that is older than this, will never be committed."""
    return min([now, *(lease.get("since") or now for lease in leases)]) - database.folder.orphan_seconds


def _stale_transactions(table: Table, kept: set[int], before: float = math.inf) -> list[str]:
    names = {name: name.partition("-")[0] for name in table.folder.names(f"{table.home}/_transactions")}
    made = {name: int(read) + 1 if read.isdigit() else -1 for name, read in names.items()}
    return [f"_transactions/{name}" for name, version in made.items() if version not in kept and version < before]


def _clean_folder(database: Database, table: Table, keep: int) -> None:
    folder = database.folder
    files = {number: table.at(number).files for number in table.manifests()}  # the slow part, outside the lock
    with folder.lock():
        manifests, (pinned, leases) = table.manifests(), _in_use(database, table)
        kept = {*sorted(manifests)[-keep:], *pinned} & manifests.keys()
        needed = set().union(*(files[number] if number in files else table.at(number).files for number in kept))
        dropped = set().union(*(files.get(number) or () for number in manifests.keys() - kept))
        table.sync_latest()
        for number in sorted(manifests.keys() - kept):
            folder.remove(manifests[number])
        folder.sync([f"{table.home}/_versions"])
        # A file that no version ever had is a dead writer's, or is about to be committed by a live one.
        is_quiet = keep == 1 and not any("chunk" in lease for lease in leases)
        before = math.inf if is_quiet else _orphaned_before(database, time.time(), leases)
        doomed = []
        for place in ("data", "_deletions"):
            for name in set(folder.names(f"{table.home}/{place}")):
                if (path := f"{place}/{name}") in needed:
                    continue
                if path in dropped:
                    doomed.append(path)
                elif (entry := folder.stat(f"{table.home}/{path}")) and entry.modified < before:
                    folder.remove(f"{table.home}/{path}")  # under the lock, so a commit of it would fail and retry
        doomed += _stale_transactions(table, kept)
    for path in doomed:
        folder.remove(f"{table.home}/{path}")


def _clean_bucket(database: Database, bucket: Bucket, table: Table, keep: int) -> None:
    """Nothing here relies on the lock once leases and tags are read: later ones can only name versions that stay."""
    listed = bucket.files(f"{table.home}/_versions")
    manifests = {number: name for name in listed if (number := version_of(name)) is not None}
    with bucket.lock():
        (pinned, leases), now = _in_use(database, table), bucket.now()
    pinned &= manifests.keys()
    numbers = sorted(manifests)
    settled = [number for number in numbers if listed[manifests[number]].modified < now - FLOOR_SECONDS]
    first = min(max(settled, default=numbers[0]), numbers[-keep:][0])  # it and all later ones stay
    dropped = [number for number in numbers if number < first and number not in pinned]
    # A file is in an unbroken run of versions. So one that is old, and is in any from `first` on, is in `first`.
    needed: set[str] = set().union(*in_parallel(lambda number: table.at(number).files, {first, numbers[-1], *pinned}))
    doomed = set().union(*in_parallel(lambda number: table.at(number).files, dropped))
    before = _orphaned_before(database, now, leases)
    for place in ("data", "_deletions"):
        for name, entry in bucket.files(f"{table.home}/{place}").items():
            if entry.modified < before:
                doomed.add(name.removeprefix(f"{table.home}/"))
    in_parallel(bucket.remove, [manifests[number] for number in dropped])
    doomed = (doomed - needed).union(_stale_transactions(table, pinned, first))
    in_parallel(bucket.remove, [f"{table.home}/{path}" for path in doomed])
