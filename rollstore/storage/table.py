"""Changing one Lance table, durably."""

import os
import shutil
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import lance
import numpy as np
import pyarrow as pa
from lance.fragment import write_fragments

from rollstore.schema.errors import StorageError
from rollstore.schema.field import Spec
from rollstore.storage.backends.bucket import Bucket, Home
from rollstore.storage.backends.folder import HOME, Entry
from rollstore.storage.failures import reported
from rollstore.storage.rows import Index, Rows, by_fragment, files_of

# The last version in which fixed-width values are plain bytes.
FILE_FORMAT = "2.0"
Fragment = Any  # lance.FragmentMetadata
_CLEAN_EVERY = 256
_NO_ROWS = np.zeros(0, np.int64)


def version_of(manifest: str) -> int | None:
    stem, _, suffix = os.path.basename(manifest).partition(".")
    if suffix != "manifest" or not stem.isdigit():
        return None
    return 2**64 - 1 - int(stem) if len(stem) == 20 else int(stem)


class Table:
    """Whatever changes the table's version must hold the commit lock. `stage` need not."""

    def __init__(self, folder: Home, name: str) -> None:
        self.folder = folder
        self.name = name
        self.home = f"{name}.lance"
        self.uri = folder.path(self.home)
        self._latest: tuple[object, Rows] | None = None
        self._indexes: dict[tuple[Any, ...], Index] = {}
        self.has_turn_to_clean = False  # it falls to whoever commits a round version number

    def exists(self) -> bool:
        return self._latest is not None or self._newest() is not None

    def create(self, schema: pa.Schema) -> None:
        """Make the table unless it is there. It is built aside and renamed, so a crash leaves none of it."""
        if self.exists():
            return
        if not self.folder.is_local:  # there it is whole with its first manifest
            options = {"data_storage_version": FILE_FORMAT, "storage_options": self.folder.options}
            lance.write_dataset(schema.empty_table(), self.uri, **options)
            return
        scratch = f"{HOME}/new-table"
        shutil.rmtree(self.folder.path(scratch), ignore_errors=True)
        lance.write_dataset(schema.empty_table(), self.folder.path(scratch), data_storage_version=FILE_FORMAT)
        self.folder.sync([*self.folder.files(scratch), scratch])
        os.rename(self.folder.path(scratch), self.uri)
        self.folder.sync([""])

    def manifests(self) -> dict[int, str]:
        """The file of each version that is retained."""
        names = (f"{self.home}/_versions/{name}" for name in self.folder.names(f"{self.home}/_versions"))
        return {version: name for name in names if (version := version_of(name)) is not None}

    def _newest(self) -> tuple[int, Entry | None] | None:
        if isinstance(self.folder, Bucket):  # Lance names manifests so that the newest is listed first
            if (first := self.folder.first(f"{self.home}/_versions")) is None:
                return None
            if len(os.path.basename(first[0])) == len(".manifest") + 20 and (version := version_of(first[0])):
                return version, None
        manifests = self.manifests()
        return (max(manifests), self.folder.stat(manifests[max(manifests)])) if manifests else None

    def at(self, version: int) -> Rows:
        with reported(f"open version {version} of {self.uri}"):
            if self._latest and not self.folder.is_local:  # with the connections that it has
                dataset = self._latest[1].dataset.checkout_version(version)
            else:
                dataset = lance.dataset(self.uri, version=version, storage_options=self.folder.options)
            return Rows(self.folder, self.home, dataset, self._indexes)

    def latest(self) -> Rows:
        with reported(f"open {self.uri}"):
            key, known = self._newest(), self._latest
        if key is None:
            raise StorageError(f"cannot open {self.uri}: the table is missing")
        version = key[0]
        if known and known[0] == key:
            return known[1]
        try:
            self._latest = known = key, self.at(version)
        except StorageError:
            if not self.folder.is_local:
                raise
            if version != max(manifests := self.manifests(), default=version):
                return self.latest()  # cleaned up while it was being opened
            if len(manifests) < 2 or not self._is_torn(manifests[version]):
                raise
            return self._set_aside(manifests[version], sorted(manifests)[-2])
        return known[1]

    def _is_torn(self, manifest: str) -> bool:
        """A manifest that Lance cannot read is torn if its closing mark or a stretch of it never reached the disk."""
        content = self.folder.read(manifest) or b""
        return not content.endswith(b"LANC") or bytes(64) in content

    def _set_aside(self, manifest: str, previous: int) -> Rows:
        rows = self.at(previous)
        warnings.warn(f"{self.folder.path(manifest)} is torn; going back to version {previous}", stacklevel=2)
        try:
            with self.folder.lock():
                if self.folder.stat(manifest) and self._is_torn(manifest):
                    aside = f"{HOME}/{self.name}-{os.path.basename(manifest)}.torn"
                    os.replace(self.folder.path(manifest), self.folder.path(aside))
                    self.folder.remove(f"{self.home}/_versions/latest_version_hint.json")
        except OSError:  # read-only
            return rows
        return self.latest()

    def stage(self, data: pa.Table | pa.RecordBatchReader, rows: Rows | None = None) -> list[Fragment]:
        """Write and sync data files, which no reader sees until they are committed."""
        with reported(f"write to {self.uri}"):
            dataset = (rows or self.latest()).dataset
            fragments = write_fragments(data, dataset, schema=data.schema, storage_options=self.folder.options)
            self._sync_files(fragments)
            return list(fragments)

    def unstage(self, fragments: Sequence[Fragment]) -> None:
        """Remove the files of a commit that failed. In a bucket it could yet arrive, so they are left to age."""
        if self.folder.is_local:
            with self.folder.lock():
                used = set().union(*(self.at(version).files for version in self.manifests()))
                for file in {file for fragment in fragments for file in files_of(fragment)} - used:
                    self.folder.remove(f"{self.home}/{file}")

    def _sync_files(self, fragments: Sequence[Fragment]) -> None:
        if files := [f"{self.home}/data/{file.path}" for fragment in fragments for file in fragment.files]:
            self.folder.sync([*files, self.home])

    def commit(
        self,
        add: Sequence[Fragment] = (),
        drop: Iterable[int] = (),
        delete: np.ndarray = _NO_ROWS,
        since: float | None = None,
    ) -> None:
        """One new version: with staged fragments, without the fragments `drop` and the row addresses `delete`.

        since: from when on a lease has kept clean-up away from staged files.
        """
        with reported(f"commit to {self.uri}"), self.folder.lock():
            dataset = self.latest().dataset
            files = [f"{self.home}/data/{file.path}" for fragment in add for file in fragment.files]
            # In a bucket, a clean-up that has stalled could still remove a file that was old when it looked.
            oldest = 0 if self.folder.is_local else (since or time.time()) - self.folder.orphan_seconds / 2
            for file, entry in zip(files, self.folder.each(self.folder.stat, files), strict=True):
                if not entry or entry.modified < oldest:
                    raise StorageError(f"cannot commit to {self.uri}: {file} waited so long that it was cleaned up")
            operation = self._operation(dataset, add, drop, delete)
            self.folder.confirm_lock()
            if self._commit(dataset, operation) != dataset.version + 1 and add:
                self._drop_doubles()

    def _drop_doubles(self) -> None:
        """A commit that stalls can land beside another's of the same ids, since Lance lets appends pass each other.

        The later rows stay. This needs no lock: deletions that collide are refused.
        """
        rows = self.latest()
        ids, addresses = rows.index.take(np.lexsort((rows.index.addresses, rows.index.ids)))
        if len(doubles := addresses[:-1][ids[:-1] == ids[1:]]):
            self._commit(rows.dataset, self._operation(rows.dataset, (), (), doubles))

    def _operation(self, dataset: Any, add: Sequence[Fragment], drop: Iterable[int], delete: np.ndarray) -> Any:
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

    def _commit(self, dataset: Any, operation: Any) -> int:
        options = {"read_version": dataset.version, "storage_options": self.folder.options}
        self._published(dataset := lance.LanceDataset.commit(dataset, operation, **options))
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
            dataset = self.latest().dataset
            options = {"data_storage_version": FILE_FORMAT, "storage_options": self.folder.options}
            fragments = write_fragments(data, self.uri, mode="overwrite", **options)
            self._sync_files(fragments)
            self.folder.confirm_lock()
            self._commit(dataset, lance.LanceOperation.Overwrite(data.schema, fragments))

    def add_columns(self, specs: Sequence[Spec]) -> None:
        with reported(f"add columns to {self.uri}"), self.folder.lock():
            dataset = self.at(self.latest().version).dataset
            dataset.add_columns(pa.schema([spec.to_arrow() for spec in specs]))
            self._published(dataset)

    def set_metadata(self, values: Mapping[str, str]) -> None:
        with reported(f"write to {self.uri}"), self.folder.lock():
            dataset = self.at(self.latest().version).dataset
            dataset.update_metadata(dict(values))
            self._published(dataset)

    def _published(self, dataset: Any) -> None:
        self.has_turn_to_clean |= dataset.version % _CLEAN_EVERY == 0
        entry = None
        if self.folder.is_local:
            self.folder.sync([manifest := self.manifests()[dataset.version]])
            entry = self.folder.stat(manifest)
        self._latest = (dataset.version, entry), Rows(self.folder, self.home, dataset, self._indexes)

    def sync_latest(self) -> None:
        if self.folder.is_local:
            manifests = self.manifests()
            self.folder.sync([manifests[max(manifests)]])
