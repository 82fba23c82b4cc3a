"""Reading a Lance table that another program wrote, and never a file outside its folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

import lance
import pyarrow as pa

from rollstore.schema.errors import InputError
from rollstore.storage.failures import reported

_OWN_BLOBS = {0, 1, 2}  # the kinds of blob that lie in a data file, or in a file that is named after it


class ForeignTable:
    """The newest version. Its indexes are not used. The caller checks the links in its folder."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with reported(f"read {path}"):
            self._dataset = lance.dataset(path.absolute())
            self.schema: pa.Schema = self._dataset.schema
            fragments = [fragment.metadata for fragment in self._dataset.get_fragments()]
            for file in (file for fragment in fragments for file in fragment.files):
                if file.base_id is not None or Path(file.path).name != file.path:
                    raise self._outside(f"the data file {file.path!r}")
            if any(each.deletion_file and each.deletion_file.base_id is not None for each in fragments):
                raise self._outside("a list of deleted rows")

    def _outside(self, what: str) -> InputError:
        return InputError(f"{self._path} names {what}, which lies outside its folder")

    def rows(self, start: int, stop: int, columns: list[str] | None = None) -> pa.Table:
        with reported(f"read {self._path}"):
            return self._dataset.to_table(columns=columns, offset=start, limit=stop - start)

    def batches(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        with reported(f"read {self._path}"):
            yield from self._dataset.to_batches(columns=columns)

    def check_blobs(self, column: str) -> None:
        """A blob can be the address of any file or server."""
        for batch in self.batches([column]):
            if not pa.types.is_struct(batch[column].type):
                raise InputError(f"{self._path}: {column!r} is no column of blobs")
            for blob in filter(None, batch[column].to_pylist()):
                if blob.get("blob_uri") or blob.get("kind", 0) not in _OWN_BLOBS:
                    raise self._outside(f"the file {blob.get('blob_uri')!r}")

    def open_blob(self, column: str, row: int) -> IO[bytes]:
        """Call `check_blobs` first."""
        with reported(f"read {self._path}"):
            blobs = self._dataset.take_blobs(column, indices=[row])
            if not blobs or (blob := blobs[0]) is None:
                raise InputError(f"row {row} of {self._path} has no {column!r}")
            blob.seek(max(blob.size() - 1, 0))
            blob.read(1)  # A file that is cut short fails here, and not within the library that reads it next.
            blob.seek(0)
            return blob
