"""Changing one Lance table, durably."""

import dataclasses
import json
import os
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import lance
import numpy as np
import pyarrow as pa
from lance.fragment import FragmentMetadata, write_fragments

from rollstore.schema.errors import StorageError
from rollstore.schema.field import Spec
from rollstore.storage import copies, forks
from rollstore.storage.backends.base import HOME, Backend, Entry
from rollstore.storage.failures import is_damage, reported
from rollstore.storage.index import by_fragment
from rollstore.storage.rows import Known, Rows, files_of

# The last version in which fixed-width values are plain bytes.
FILE_FORMAT = "2.0"
_CLEAN_EVERY = 256
_NO_ROWS = np.zeros(0, np.int64)

forks.defer_warning()


def version_of(manifest: str) -> int | None:
    stem, _, suffix = os.path.basename(manifest).partition(".")
    if suffix != "manifest" or not stem.isdigit():
        return None
    return 2**64 - 1 - int(stem) if len(stem) == 20 else int(stem)


class Table:
    """Whatever changes the table's version must hold the commit lock. `stage` need not."""

    def __init__(self, folder: Backend, name: str) -> None:
        self.folder, self.name, self.home = folder, name, f"{name}.lance"
        self.versions = f"{self.home}/_versions"
        self.hint = f"{self.versions}/latest_version_hint.json"
        self.uri = folder.path(self.home)
        self._sound_files: set[str] = set()  # lists of deleted rows that are known to equal their copies
        self._latest: tuple[object, Rows] | None = None
        self._known = Known({}, set())
        self.has_turn_to_clean = False  # The turn falls to whoever commits a round version number.

    def forget(self) -> None:
        """Read everything afresh, since files have been put back."""
        self._latest, self._sound_files = None, set()

    def exists(self) -> bool:
        return self._latest is not None or self._newest() is not None

    def create(self, schema: pa.Schema) -> None:
        if not self.exists():
            self.check_whole()
            with self.folder.creating(self.home) as uri:
                lance.write_dataset(schema.empty_table(), uri, enable_v2_manifest_paths=True, **self._write_options())
            copies.make(self.folder, self.manifest(1))

    def _write_options(self) -> dict[str, Any]:
        return {"data_storage_version": FILE_FORMAT, "storage_options": self.folder.options}

    def manifest(self, version: int) -> str:
        return f"{self.versions}/{2**64 - 1 - version:020d}.manifest"

    def acknowledged(self) -> int:
        """The newest version that a commit is known to have reached."""
        place, hinted = copies.place_of(self.versions), 0
        first = self.folder.first(place)
        copied = first and (version_of(first) or max(version_of(name) or 0 for name in self.folder.names(place)))
        if not copied or self.folder.can_tear:  # Other programs make no copies, but in a folder Lance leaves a note.
            with suppress(ValueError, KeyError, TypeError):
                hinted = int(json.loads(self.folder.read(self.hint) or b"")["version"])
        return max(copied or 0, hinted)

    def loss(self) -> str | None:
        """What is lost, if the table has gone back to before a commit that was acknowledged."""
        acknowledged = self.acknowledged()  # This is read first, since it follows the manifests.
        if acknowledged <= (self._newest() or (0,))[0]:
            return None
        return f"{self.manifest(acknowledged)}, the newest version of its table, is missing"

    def check_whole(self) -> None:
        if problem := self.loss():
            raise copies.damaged(self.folder, problem)

    def manifests(self) -> dict[int, str]:
        """The file of each version that is retained."""
        names = (f"{self.versions}/{name}" for name in self.folder.names(self.versions))
        return {version: name for name in names if (version := version_of(name)) is not None}

    def _newest(self) -> tuple[int, Entry | None] | None:
        """The newest version, and what tells its manifest from an earlier one of the same number."""
        if (first := self.folder.first(self.versions)) is None:
            return None
        manifest = f"{self.versions}/{first}"
        # Lance's names of 20 digits count down, so that the newest is listed first. Its older names count up.
        if len(first) != 20 + len(".manifest") or (version := version_of(first)) is None:
            if not (manifests := self.manifests()):
                return None
            version, manifest = max(manifests.items())
        return version, self.folder.stat(manifest) if self.folder.can_tear else None

    def at(self, version: int) -> Rows:
        with reported(f"open version {version} of {self.uri}"):
            copies.check(self.folder, self.manifest(version))
            known = self._latest
            if known and not self.folder.can_tear:  # This reuses Lance's connections, but also its caches.
                dataset = known[1].dataset.checkout_version(version)
            else:
                dataset = lance.dataset(self.uri, version=version, storage_options=self.folder.options)
            rows = Rows(self.folder, self.home, dataset, self._known)
            rows.check_schema()
            for name in self._unchecked(rows):
                if copies.check(self.folder, name):
                    self._sound_files.add(name)
            return rows

    def _unchecked(self, rows: Rows) -> set[str]:
        if len(self._sound_files) > 10_000:
            self._sound_files = set()
        return {f"{self.home}/{name}" for name in rows.deletion_files} - self._sound_files

    def latest(self) -> Rows:
        with reported(f"open {self.uri}"):
            key, known = self._newest(), self._latest
        if key is None:
            raise copies.damaged(self.folder, f"{self.home} is missing, or has no manifest")
        version = key[0]
        if known and known[0] == key:
            return known[1]
        try:
            self._latest = known = key, self.at(version)
        except StorageError as error:
            if not self.folder.can_tear or not is_damage(error):
                raise
            if version != max(manifests := self.manifests(), default=version):
                return self.latest()  # That version was cleaned up while it was being opened.
            if len(manifests) < 2 or not self._is_torn(manifests[version]):
                raise
            return self._set_aside(manifests[version], sorted(manifests)[-2])
        return known[1]

    def _is_torn(self, manifest: str) -> bool:
        """A manifest that Lance cannot read is torn if its closing mark or a stretch of it never reached the disk.

        One that has a copy did reach it, so it is damaged.
        """
        if self.folder.stat(copies.place_of(manifest)):
            return False
        content = self.folder.read(manifest) or b""
        return not content.endswith(b"LANC") or bytes(64) in content

    def _set_aside(self, manifest: str, previous: int) -> Rows:
        rows = self.at(previous)
        warnings.warn(f"{self.folder.path(manifest)} is torn; going back to version {previous}", stacklevel=2)
        try:
            with self.folder.lock(wait=False) as is_free:
                if not is_free:
                    return rows
                if self.folder.stat(manifest) and self._is_torn(manifest):
                    self.folder.copy(manifest, f"{HOME}/{self.name}-{os.path.basename(manifest)}.torn")
                    self.folder.remove(self.hint)
                    self.folder.remove(manifest)
        except OSError:  # The store is read-only.
            return rows
        return self.latest()

    def stage(self, data: pa.Table | pa.RecordBatchReader, rows: Rows | None = None) -> list[FragmentMetadata]:
        """Write and sync data files, which no reader sees until they are committed."""
        with reported(f"write to {self.uri}"):
            dataset = (rows or self.latest()).dataset
            fragments = write_fragments(data, dataset, schema=data.schema, storage_options=self.folder.options)
            self._sync_files(fragments)
            return list(fragments)

    def stage_parts(
        self, schema: pa.Schema, parts: Iterable[pa.Table], rows: Rows | None = None, anew: bool = False
    ) -> list[FragmentMetadata]:
        """As `stage` or `stage_anew`, for rows that come a few MB at a time. If a part fails, no file is left."""
        failures: list[Exception] = []

        def batches() -> Iterator[pa.RecordBatch]:
            try:
                for part in parts:
                    yield from part.combine_chunks().to_batches()
            except Exception as error:  # Lance would hand it on as text, with a traceback inside.
                failures.append(error)

        data = pa.RecordBatchReader.from_batches(schema, batches())
        fragments = self.stage_anew(data) if anew else self.stage(data, rows)
        if failures:
            with reported(f"write to {self.uri}"):
                self.remove_staged(fragments)
                raise failures[0]
        return fragments

    def remove_staged(self, fragments: Sequence[FragmentMetadata]) -> None:
        """Remove files that no commit has been tried with."""
        for file in (file for fragment in fragments for file in files_of(fragment)):
            self.folder.remove(f"{self.home}/{file}")

    def unstage(self, fragments: Sequence[FragmentMetadata]) -> None:
        """Remove the files of a commit that failed. If it could yet arrive, they are left for clean-up."""
        if not self.folder.lock_can_lapse:
            with self.folder.lock():
                used = set().union(*(self.at(version).files for version in self.manifests()))
                for file in {file for fragment in fragments for file in files_of(fragment)} - used:
                    self.folder.remove(f"{self.home}/{file}")

    def _sync_files(self, fragments: Sequence[FragmentMetadata]) -> None:
        if files := [f"{self.home}/data/{file.path}" for fragment in fragments for file in fragment.files]:
            self.folder.sync([*files, self.home])

    def commit(
        self,
        add: Sequence[FragmentMetadata] = (),
        drop: Iterable[int] = (),
        delete: np.ndarray = _NO_ROWS,
        since: float | None = None,
    ) -> None:
        """One new version: with staged fragments, without the fragments `drop` and the row addresses `delete`.

        since: from when on a lease has kept clean-up away from staged files.
        """
        with reported(f"commit to {self.uri}"), self.folder.lock():
            dataset = self._head().dataset
            files = [f"{self.home}/data/{file.path}" for fragment in add for file in fragment.files]
            # A clean-up that has lost its lock could still remove a file that was old when it looked.
            oldest = (since or time.time()) - self.folder.orphan_seconds / 2 if self.folder.lock_can_lapse else 0
            for file, entry in zip(files, self.folder.each(self.folder.stat, files), strict=True):
                if not entry or entry.modified < oldest:
                    raise StorageError(f"cannot commit to {self.uri}: {file} waited so long that it was cleaned up")
            operation = self._operation(dataset, add, drop, delete)
            self.folder.confirm_lock()
            was_overtaken = self._commit(dataset, operation) != dataset.version + 1
            if was_overtaken and add:
                self._drop_doubles()

    def commit_recovered(self, add: Sequence[FragmentMetadata], delete: np.ndarray) -> None:
        """For a repair, which alone may commit on top of a loss."""
        dataset = self.latest().dataset
        self._commit(dataset, self._operation(dataset, add, (), delete))

    def _head(self) -> Rows:
        """The version to commit on. A commit on top of a loss would hide it."""
        self.check_whole()
        return self.latest()

    def _drop_doubles(self) -> None:
        """A commit that stalls can land beside another's of the same ids, since Lance lets appends pass each other.

        The later rows stay. This needs no lock: deletions that collide are refused.
        """
        rows = self.latest()
        ids, addresses = rows.index.take(np.lexsort((rows.index.addresses, rows.index.ids)))
        if len(doubles := addresses[:-1][ids[:-1] == ids[1:]]):
            self._commit(rows.dataset, self._operation(rows.dataset, (), (), doubles))

    def _operation(
        self, dataset: lance.LanceDataset, add: Sequence[FragmentMetadata], drop: Iterable[int], delete: np.ndarray
    ) -> lance.LanceOperation.BaseOperation:
        removed, updated = list(drop), []
        for number, members in by_fragment(delete).items():
            left = dataset.get_fragment(number).delete_rows((delete[members] & 0xFFFFFFFF).tolist())
            if left is None:
                removed.append(number)
            else:
                updated.append(left)
                self.folder.sync([f"{self.home}/{left.deletion_file.path(number)}", self.home])
        if removed or updated:
            return lance.LanceOperation.Update(removed, updated, list(add))
        return lance.LanceOperation.Append(list(add))

    def _commit(self, dataset: lance.LanceDataset, operation: lance.LanceOperation.BaseOperation) -> int:
        options = {"read_version": dataset.version, "storage_options": self.folder.options}
        if isinstance(operation, lance.LanceOperation.Overwrite):
            options["max_retries"] = 0  # Otherwise Lance lets it erase a commit that has overtaken it.
        dataset = lance.LanceDataset.commit(dataset, operation, **options)
        self._published(dataset)
        return int(dataset.version)

    def delete(self, ids: np.ndarray) -> int:
        """Delete the rows that have these ids, and count them."""
        with reported(f"commit to {self.uri}"), self.folder.lock():
            addresses = self.latest().lookup(ids)
            if len(addresses := addresses[addresses >= 0]):
                self.commit(delete=addresses)
        return len(addresses)

    def replace(self, data: pa.Table) -> None:
        """One new version that holds `data` alone, in its schema."""
        with reported(f"write to {self.uri}"), self.folder.lock():
            self.overwrite(data.schema, self.stage_anew(data))

    def stage_anew(self, data: pa.Table | pa.RecordBatchReader) -> list[FragmentMetadata]:
        """As `stage`, for `overwrite` with the schema of `data`."""
        with reported(f"write to {self.uri}"):
            fragments = write_fragments(data, self.uri, mode="overwrite", **self._write_options())
            self._sync_files(fragments)
            return list(fragments)

    def overwrite(self, schema: pa.Schema, fragments: Sequence[FragmentMetadata]) -> None:
        """One new version that holds these fragments alone, which are numbered afresh."""
        with reported(f"write to {self.uri}"), self.folder.lock():
            dataset = self._head().dataset
            numbered = [dataclasses.replace(fragment, id=number) for number, fragment in enumerate(fragments)]
            self.folder.confirm_lock()
            self._commit(dataset, lance.LanceOperation.Overwrite(schema, numbered))

    def apply(self, operation: lance.LanceOperation.BaseOperation) -> None:
        """One new version, by an operation that was made for the latest one under the same hold of the lock."""
        dataset = self._head().dataset
        self.folder.confirm_lock()
        self._commit(dataset, operation)

    def add_columns(self, specs: Sequence[Spec]) -> None:
        with reported(f"add columns to {self.uri}"), self.folder.lock():
            dataset = self.at(self._head().version).dataset
            dataset.add_columns(pa.schema([spec.to_arrow() for spec in specs]))
            self._published(dataset)

    def describe_columns(self, specs: Sequence[Spec]) -> None:
        """Change the descriptions of columns whose types stay."""
        described = {spec.name: spec.to_arrow().metadata for spec in specs}
        texts = {
            name: {key.decode(): value.decode() for key, value in each.items()} for name, each in described.items()
        }
        with reported(f"write to {self.uri}"), self.folder.lock():
            dataset = self.at(self._head().version).dataset
            dataset.update_field_metadata({f"`{name.replace('`', '``')}`": each for name, each in texts.items()})
            self._published(dataset)

    def set_metadata(self, values: Mapping[str, str | None]) -> None:
        with reported(f"write to {self.uri}"), self.folder.lock():
            dataset = self.at(self._head().version).dataset
            dataset.update_metadata(dict(values))
            self._published(dataset)

    def _published(self, dataset: lance.LanceDataset) -> None:
        self.has_turn_to_clean |= dataset.version % _CLEAN_EVERY == 0
        entry = None
        if self.folder.can_tear:
            self.folder.sync([manifest := self.manifests()[dataset.version]])
            entry = self.folder.stat(manifest)
        rows = Rows(self.folder, self.home, dataset, self._known)
        self._latest = (dataset.version, entry), rows
        self.copy_files(rows)

    def copy_files(self, rows: Rows) -> None:
        """Make the second copies of a durable version's small files. The manifest's says that it is acknowledged."""
        for name in self._unchecked(rows):
            copies.make(self.folder, name)
            self._sound_files.add(name)
        copies.make(self.folder, self.manifest(rows.version))

    def adopt(self, rows: Rows) -> None:
        """Make the copies of a version that another program has committed."""
        if not self.folder.stat(copies.place_of(self.manifest(rows.version))):
            with self.folder.lock():
                self.sync_latest()
                self.copy_files(self.latest())

    def sync_latest(self) -> None:
        if self.folder.can_tear:
            self.folder.sync([max(self.manifests().items())[1]])
