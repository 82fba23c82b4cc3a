"""Where finished drafts go: ids, new columns, and the hand-over to the background threads.

`Writer`, the recorder, the importers and the replay buffer are all fronts of this.
"""

import atexit
import os
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from rollstore.schema.errors import InputError, RollstoreError, StorageError
from rollstore.schema.field import BUILTIN, Field
from rollstore.schema.values import to_json
from rollstore.storage.appender import Appender
from rollstore.storage.database import Database
from rollstore.write.builder import EpisodeBuilder
from rollstore.write.catalog import Catalog, Values
from rollstore.write.pipeline import Pipeline, Row
from rollstore.write.tracks import ship

FLUSH_SECONDS = 5.0
_LARGEST_BLOCK = 4096


class Sink:
    def __init__(
        self,
        database: Database,
        fields: Mapping[str, Field] | None = None,
        facts: Mapping[str, Any] | None = None,
        flush_seconds: float = FLUSH_SECONDS,
        *,
        appender: Appender | None = None,
        ids: range = range(0),
    ) -> None:
        """ids: to be used first. Whoever has reserved them gives back the rest."""
        if not flush_seconds >= 0:
            raise InputError(f"flush_seconds must be 0 or more, got {flush_seconds!r}")
        self._database = database
        self.catalog = Catalog(database, fields)
        self.facts = dict(facts or {})
        to_json(self.facts)
        self.pipeline = Pipeline(appender or Appender(database), flush_seconds)
        self.closed = False
        # Called first by `close`, also at exit, to hand over what is unfinished.
        self.before_close: Callable[[], None] = lambda: None
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._ids, self._block, self._reserved_at = ids, 1, 0.0
        self._keys: dict[str, int] | None = None
        atexit.register(self.close)

    @property
    def is_forked(self) -> bool:
        return self._process != os.getpid()

    def check(self) -> None:
        """Begin a call of the user's."""
        self._check_open()
        self.pipeline.check()

    def flush(self) -> None:
        """An earlier failure is no reason not to try again."""
        self._check_open()
        self.pipeline.flush()

    def _check_open(self) -> None:
        if self.closed:
            raise InputError("the writer is closed")
        if self.is_forked:
            raise InputError(
                "a writer cannot be used in a forked process; start the process with spawn and open one there"
            )

    def draft(self, stream: bool = True) -> EpisodeBuilder:
        """Without `stream`, frames stay in memory until the episode ends."""
        return EpisodeBuilder(self.catalog, self.pipeline if stream else None)

    def next_id(self) -> int:
        with self._lock:
            if not self._ids:
                # A reservation is a synced write. A busy writer takes more at once, and `close` returns the rest.
                busy = time.monotonic() - self._reserved_at < 1
                self._block = min(self._block * 4, _LARGEST_BLOCK) if busy else max(self._block // 4, 1)
                first = self._database.reserve("episode", self._block)
                self._ids, self._reserved_at = range(first, first + self._block), time.monotonic()
            given, self._ids = self._ids[0], self._ids[1:]
            return given

    def find(self, source_key: str) -> int | None:
        """The id of the episode with this key, among those stored when first asked and those given since."""
        with self._lock:
            if self._keys is None:
                version = self._database.version()
                table = version.episodes.take(version.episodes.index.addresses, ["source_key", "id"]).drop_null()
                self._keys = dict(zip(*table.to_pydict().values(), strict=True))
            return self._keys.get(source_key)

    def submit(self, drafts: Sequence[EpisodeBuilder]) -> list[int]:
        """Finish episodes, all or none, and commit them together. One whose `source_key` is known is skipped."""
        with self._lock:
            self._check_open()  # another thread may have closed it since the call began
            keys = [draft.whole["source_key"].entries[0] if "source_key" in draft.whole else None for draft in drafts]
            known = [None if key is None else self.find(key) for key in keys]
            fresh = [(draft, *draft.columns()) for draft, found in zip(drafts, known, strict=True) if found is None]
            for _, _, columns in fresh:
                self.catalog.register(columns)
            if fresh and self.facts:
                self._database.add_facts(self.facts)
                self.facts = {}
            for draft, _, _ in fresh:
                draft.id = self.next_id() if draft.id is None else draft.id
            if fresh:
                self.pipeline.episodes([self._row(*episode) for episode in fresh])
            ids = [draft.id if found is None else found for draft, found in zip(drafts, known, strict=True)]
            if self._keys is not None:
                self._keys.update((key, at) for key, at in zip(keys, ids, strict=True) if key and at is not None)
            return [at for at in ids if at is not None]

    def _row(self, draft: EpisodeBuilder, length: int, columns: dict[str, Values]) -> Row:
        reward = columns.get("reward")
        own: dict[str, Any] = {
            "id": draft.id,
            "length": length,
            "terminated": False,
            "truncated": False,
            "created_at": np.datetime64(time.time_ns() // 1000, "us"),
        }
        if reward and isinstance(reward.entries, np.ndarray):
            own["total_reward"] = float(reward.entries.sum(dtype=np.float64))
        row: Row = {name: (BUILTIN[name], value) for name, value in own.items()}
        for name, (spec, entries) in columns.items():
            if spec.is_image:
                entries = ship(self.pipeline, spec, entries, self.catalog.field(name).quality)
            elif name in draft.tracks and isinstance(entries, np.ndarray):
                entries = entries.copy()  # not the whole buffer that it is a view of
            row[name] = spec, entries[0] if spec.is_scalar else entries
        return row

    def close(self) -> None:
        """If the last commit fails, the sink stays open and `close` can be called again."""
        if not self.is_forked:
            with self._lock:
                if not self.closed:
                    self._close()

    def _close(self) -> None:
        failure: RollstoreError | None = None
        try:
            self.before_close()
        except InputError as error:
            failure = error
        try:
            self.pipeline.flush()
        except RollstoreError as error:
            if self.pipeline.is_failing:
                raise
            failure = failure or error
        self.closed = True
        atexit.unregister(self.close)
        self.pipeline.stop()
        if self._ids and self._reserved_at:
            with suppress(StorageError):  # it only leaves a gap
                self._database.give_back("episode", self._ids)
        if failure:
            raise failure
        for name, near in self.catalog.misspelt():
            warnings.warn(f"fields= declares {name!r}, which no episode has; did you mean {near!r}?", stacklevel=4)
