"""Changing one Lance table, durably."""

import os
import shutil
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import lance
import numpy as np
import pyarrow as pa
from lance.fragment import write_fragments

from rollstore.schema.errors import StorageError
from rollstore.schema.field import Spec
from rollstore.storage.failures import reported
from rollstore.storage.folder import HOME, Folder
from rollstore.storage.rows import Index, Rows

# The last version in which fixed-width values are plain bytes.
FILE_FORMAT = "2.0"
Fragment = Any  # lance.FragmentMetadata


class Table:
    """Whatever changes the table's version must hold the commit lock. `stage` need not."""

    def __init__(self, folder: Folder, name: str) -> None:
        self.folder = folder
        self.name = name
        self.home = f"{name}.lance"
        self.uri = folder.path(self.home)
        self._latest: tuple[object, Rows] | None = None
        self._indexes: dict[tuple[Any, ...], Index] = {}

    def create(self, schema: pa.Schema) -> None:
        """Make the table unless it is there. It is built aside and renamed, so a crash leaves none of it."""
        if self.manifests():
            return
        scratch = f"{HOME}/new-table"
        shutil.rmtree(self.folder.path(scratch), ignore_errors=True)
        lance.write_dataset(schema.empty_table(), self.folder.path(scratch), data_storage_version=FILE_FORMAT)
        self.folder.sync([*self.folder.files(scratch), scratch])
        os.rename(self.folder.path(scratch), self.uri)
        self.folder.sync([""])

    def manifests(self) -> dict[int, str]:
        """The file of each version that is retained."""
        found = {}
        for name in self.folder.names(f"{self.home}/_versions"):
            stem, _, suffix = name.partition(".")
            if suffix == "manifest" and stem.isdigit():
                found[2**64 - 1 - int(stem) if len(stem) == 20 else int(stem)] = f"{self.home}/_versions/{name}"
        return found

    def at(self, version: int) -> Rows:
        with reported(f"open version {version} of {self.uri}"):
            return Rows(self.folder, self.home, lance.dataset(self.uri, version=version), self._indexes)

    def latest(self) -> Rows:
        manifests = self.manifests()
        if not manifests:
            raise StorageError(f"cannot open {self.uri}: the table is missing")
        version = max(manifests)
        key, known = (version, self.folder.stat(manifests[version])), self._latest
        if known and known[0] == key:
            return known[1]
        try:
            self._latest = known = key, self.at(version)
        except StorageError:
            if version != max(self.manifests(), default=version):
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
            fragments = write_fragments(data, (rows or self.latest()).dataset, schema=data.schema)
            self._sync_files(fragments)
            return list(fragments)

    def _sync_files(self, fragments: Sequence[Fragment]) -> None:
        if files := [f"{self.home}/data/{file.path}" for fragment in fragments for file in fragment.files]:
            self.folder.sync([*files, self.home])

    def commit(self, add: Sequence[Fragment] = (), drop: Iterable[int] = (), delete: np.ndarray | None = None) -> None:
        """One new version: with staged fragments, without the fragments `drop` and the row addresses `delete`."""
        with reported(f"commit to {self.uri}"), self.folder.lock():
            dataset = self.latest().dataset
            for file in (file.path for fragment in add for file in fragment.files):
                if not self.folder.stat(f"{self.home}/data/{file}"):
                    raise StorageError(f"cannot commit to {self.uri}: {file} waited so long that it was cleaned up")
            removed, updated = list(drop), []
            for number in np.unique(delete >> 32).tolist() if delete is not None else []:
                assert delete is not None
                left = dataset.get_fragment(number).delete_rows((delete[delete >> 32 == number] & 0xFFFFFFFF).tolist())
                if left is None:
                    removed.append(number)
                else:
                    updated.append(left)
                    self.folder.sync([f"{self.home}/{left.deletion_file.path(number)}", self.home])
            operation = (
                lance.LanceOperation.Update(removed, updated, list(add))
                if removed or updated
                else lance.LanceOperation.Append(list(add))
            )
            self._published(lance.LanceDataset.commit(dataset, operation, read_version=dataset.version))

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
            fragments = write_fragments(data, self.uri, mode="overwrite", data_storage_version=FILE_FORMAT)
            self._sync_files(fragments)
            operation = lance.LanceOperation.Overwrite(data.schema, fragments)
            self._published(lance.LanceDataset.commit(dataset, operation, read_version=dataset.version))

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
        manifest = self.manifests()[dataset.version]
        self.folder.sync([manifest])
        self._latest = (
            (dataset.version, self.folder.stat(manifest)),
            Rows(self.folder, self.home, dataset, self._indexes),
        )

    def sync_latest(self) -> None:
        manifests = self.manifests()
        self.folder.sync([manifests[max(manifests)]])
