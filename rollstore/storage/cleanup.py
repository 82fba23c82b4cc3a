"""Removing old versions, and then the files that only they had. Whoever does this holds the upkeep lock.

This is not Lance's clean-up, which knows nothing of leases and can let a late commit reuse a freed version.
"""

import math
import time
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cache

from rollstore.storage import copies, leases, tags
from rollstore.storage.backends.base import Backend
from rollstore.storage.database import Database
from rollstore.storage.table import Table, version_of

VERSIONS_KEPT = 16  # for a torn manifest to fall back on, and for other tools, which hold no lease
_CHOOSING_SECONDS = 0.1


def is_cluttered(table: Table) -> bool:
    """Where replaced versions must stay for a while, their number does not tell whether any can go."""
    return table.has_turn_to_clean if table.folder.replaced_seconds else len(table.manifests()) >= 2 * VERSIONS_KEPT


def clean(database: Database, table: Table, keep: int) -> None:
    """Remove all versions but the newest `keep`, those in use, and those that were replaced too recently."""
    folder, now = table.folder, table.folder.now()
    table.has_turn_to_clean = False
    files_at = cache(lambda version: {f"{table.home}/{name}" for name in table.at(version).files})

    def files(versions: Iterable[int]) -> set[str]:
        return set().union(*folder.each(files_at, versions))

    files(_versions(table, now)[1])  # This is the slow part, so it is cached before the lock is taken.
    with ExitStack() as lock:
        lock.enter_context(folder.lock())
        manifests, settled = _versions(table, now)
        database.confirm_identity()
        database.latest()  # It raises if any table has lost a commit, whose files would look like a dead writer's.
        claims = _settled_claims(folder)
        pinned = _pinned(database, table, [claim.versions or {} for claim in claims]) & manifests.keys()
        if any(claim.is_choosing for claim in claims) and not folder.replaced_seconds:
            pinned = set(manifests)
        # A file that no version has is a dead writer's, or is about to be committed by a live one.
        orphaned_before = min([now, *(claim.since or now for claim in claims)]) - folder.orphan_seconds
        if folder.lock_can_lapse:
            lock.close()  # Ages keep the rest safe: later leases name versions that stay, and commits refuse old files.
        elif keep == 1 and all(claim.chunk is None for claim in claims):
            orphaned_before = math.inf  # There is no live writer.
        oldest_kept = min(max(settled), *sorted(manifests)[-keep:])
        dropped = {version for version in settled if version < oldest_kept} - pinned
        # A file is in an unbroken run of versions, so an old one that a recent version has is in a settled one too.
        needed = files({*settled, *pinned, max(manifests)} - dropped)
        unused = files(dropped) - needed
        stored = folder.files(f"{table.home}/data") | folder.files(f"{table.home}/_deletions")
        newest = table.at(max(manifests))
        folder.each(newest.check_sizes, newest.fragments)  # Older files may hold what a lost one held.
        orphans = {name for name, entry in stored.items() if entry.modified < orphaned_before} - needed - unused
        table.sync_latest()
        folder.each(folder.remove, [manifests[version] for version in sorted(dropped)])
        unused |= _stale_copies(table, oldest_kept, pinned, unused | orphans)
        folder.sync([table.versions])
        folder.each(folder.remove, orphans)  # A writer that commits one of these next will fail, and write it again.
        for name in folder.names(f"{table.home}/_transactions"):
            read_version = name.partition("-")[0]
            version = int(read_version) + 1 if read_version.isdigit() else -1
            if version < oldest_kept and version not in pinned:
                unused.add(f"{table.home}/_transactions/{name}")
    folder.each(folder.remove, unused)


def _settled_claims(folder: Backend) -> list[leases.Claim]:
    """A reader chooses its versions within moments, unless it is suspended."""
    deadline = time.monotonic() + _CHOOSING_SECONDS
    while True:
        claims = leases.read(folder)
        if folder.replaced_seconds or not any(claim.is_choosing for claim in claims) or time.monotonic() > deadline:
            return claims
        time.sleep(0.002)


def _stale_copies(table: Table, oldest_kept: int, pinned: set[int], removed: set[str]) -> set[str]:
    place = copies.place_of(table.versions)
    versions = {name: version_of(name) or 0 for name in table.folder.names(place)}
    stale = {f"{place}/{name}" for name, version in versions.items() if version < oldest_kept and version not in pinned}
    return stale | {copies.place_of(name) for name in removed if "/_deletions/" in name}


def _versions(table: Table, now: float) -> tuple[dict[int, str], list[int]]:
    """Each version's manifest, and the settled versions: those up to the last that is `replaced_seconds` old."""
    listed, wait = table.folder.files(table.versions), table.folder.replaced_seconds
    manifests = {version: name for name in listed if (version := version_of(name)) is not None}
    old = (version for version, name in manifests.items() if not wait or listed[name].modified < now - wait)
    last = max(old, default=min(manifests))
    return manifests, [version for version in manifests if version <= last]


def _pinned(database: Database, table: Table, leased: list[dict[str, int]]) -> set[int]:
    """The versions that leases, the store's tags and Lance's own tags name."""
    ours = {versions[table.name] for versions in (*leased, *tags.read(database).values()) if table.name in versions}
    return ours | {tag["version"] for tag in table.latest().dataset.tags.list().values()}
