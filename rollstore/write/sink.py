"""Where ended episodes go: it gives them ids and new columns, and hands them to the background threads."""

import atexit
import os
import threading
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn, Protocol

import numpy as np
import pyarrow as pa

from rollstore import posix
from rollstore.schema.errors import InputError, RollstoreError, StorageError
from rollstore.schema.field import BUILTIN, RAW, Field, Row
from rollstore.schema.values import to_json
from rollstore.storage.appender import Appender
from rollstore.storage.database import Database
from rollstore.write.blocks import Spilled
from rollstore.write.catalog import Catalog, Values
from rollstore.write.facts import Facts
from rollstore.write.pipeline import Pipeline
from rollstore.write.registration import register
from rollstore.write.spiller import Spiller

FLUSH_SECONDS = 5.0
_LARGEST_BLOCK = 4096
_process = os.getpid()  # Every step looks at it, and asking the system each time would be a tenth of a step.


def _note_fork() -> None:
    global _process
    _process = os.getpid()


posix.after_fork(_note_fork)


class Episode(Protocol):
    """What the sink needs of an `EpisodeBuilder`."""

    id: int | None

    @property
    def source_key(self) -> str | None: ...
    def columns(self) -> tuple[int, dict[str, Values]]: ...
    def accepted(self, id: int, job: int) -> None: ...
    def end(self) -> int: ...
    def abandon(self) -> None: ...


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
        image_codec: str | None = None,
        is_live: bool = True,
        hints: bool = False,
    ) -> None:
        """ids: to be used first. Whoever has reserved them gives back the rest.
        image_codec: for new image fields that are not declared.
        is_live: steps come at the world's pace. If not, they wait for the encoder.
        hints: say once if sharing a field would save much.
        """
        if not isinstance(flush_seconds, int | float | np.number) or not flush_seconds >= 0:
            raise InputError(f"flush_seconds must be 0 or more, got {flush_seconds!r}")
        if not isinstance(facts, Mapping | None):
            raise InputError(f"facts must be a dict, got {type(facts).__name__}")
        self._database = database = database.writable().bound()
        to_json(dict(facts or {}))
        appender = appender or Appender(database)  # It comes first, since its lease keeps the catalog's names valid.
        try:
            self.catalog = Catalog(database, fields, image_codec, self._commit_waiting)
        except BaseException:
            appender.close()
            raise
        self.facts, self._facts = dict(facts or {}), Facts(database, self.catalog)
        self.pipeline = Pipeline(appender, flush_seconds, hints)
        self.spiller = Spiller(database, self.catalog, self.pipeline, lambda: self.facts, is_live)
        self.pipeline.on_commit = self.spiller.forget
        self.closed = False
        self.episodes = self.steps = 0  # how many it has accepted
        self.unfinished: dict[Episode, None] = {}  # `close` ends these, in order
        self.lock = threading.RLock()
        self._process = os.getpid()
        self._ids, self._block, self._reserved_at = ids, 1, 0.0
        self._keys: dict[str, int] = {}
        self._has_keys = False
        self._jobs: dict[str, int] = {}  # for each key that was given here, the pipeline's job that commits it
        atexit.register(self.close)

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "a writer, an open episode or a recording environment cannot be pickled or copied, since it holds threads "
            "and unwritten steps; pass the store, and make one where it is needed"
        )

    @property
    def is_forked(self) -> bool:
        return self._process != os.getpid()

    def check(self) -> None:
        """Begin a call of the user's."""
        if self.closed or self._process != _process:
            self._check_open()
        self.pipeline.check()
        if self.spiller.failure:
            self.spiller.check()

    def flush(self) -> None:
        """An earlier failure is no reason not to try again."""
        self._check_open()
        try:
            self.spiller.flush()
        finally:
            self.pipeline.flush()

    def _commit_waiting(self) -> None:
        self.pipeline.flush()

    def _check_open(self) -> None:
        if self.closed:
            raise InputError("the writer is closed")
        if self.is_forked:
            raise InputError(
                "a writer cannot be used in a forked process; start the process with spawn and open one there"
            )

    def next_id(self) -> int:
        with self.lock:
            self.reserve_ids()
            given, self._ids = self._ids[0], self._ids[1:]
            return given

    def reserve_ids(self) -> None:
        """A reservation is a synced write. A busy writer takes more at once, and `close` returns the rest."""
        with self.lock:
            if not self._ids:
                busy = time.monotonic() - self._reserved_at < 1
                self._block = min(self._block * 4, _LARGEST_BLOCK) if busy else max(self._block // 4, 1)
                first = self._database.reserve("episode", self._block)
                self._ids, self._reserved_at = range(first, first + self._block), time.monotonic()

    def find(self, source_key: str) -> int | None:
        """The id of the episode with this key, among those stored when first asked and those given since."""
        with self.lock:
            if not self._has_keys:
                self._keys, self._has_keys = self._stored_keys(), True
            return self._keys.get(source_key)

    def _stored_keys(self) -> dict[str, int]:
        version = self._database.version()
        table = pa.table(version.read(version.episodes.index, ["source_key", "id"])).drop_null()
        return dict(zip(*table.to_pydict().values(), strict=True))

    def existing(self, source_key: str | None) -> int | None:
        """As `find`, but never an episode that has been deleted since."""
        if source_key is None or (found := self.find(source_key)) is None:
            return None
        committed = self.pipeline.committed
        is_pending = self._jobs.get(source_key, 0) > committed
        if not is_pending and self._database.episodes.latest().lookup(np.array([found]))[0] < 0:
            pending = {key: id for key, id in self._keys.items() if self._jobs.get(key, 0) > committed}
            self._keys = self._stored_keys() | pending
        return self.find(source_key)

    def submit(self, episodes: Sequence[Episode]) -> list[int]:
        """End episodes, all or none, and commit them together. One whose `source_key` is known is skipped."""
        with self.lock:
            self._check_open()  # another thread may have closed it since the call began
            known = {episode: self.existing(episode.source_key) for episode in episodes}
            fresh = {episode: episode.columns() for episode in episodes if known[episode] is None}
            register(self.catalog, *(columns for _, columns in fresh.values()))
            self._facts.apply(self.facts, [columns for _, columns in fresh.values()])
            ids = {episode: found for episode, found in known.items() if found is not None}
            ids |= {episode: self.next_id() if episode.id is None else episode.id for episode in fresh}
            if fresh:
                rows = [self._row(ids[episode], *values) for episode, values in fresh.items()]
                self.pipeline.shared = self.catalog.shared
                self.pipeline.episodes(rows, self.spiller.unsafe_since(rows[0]["id"][1]))
                self.episodes += len(rows)
                self.steps += sum(length for length, _ in fresh.values())
            for episode in episodes:
                if episode in fresh and (key := episode.source_key):
                    self._keys[key], self._jobs[key] = ids[episode], self.pipeline.given
                episode.accepted(ids[episode], self.pipeline.given)
            return [ids[episode] for episode in episodes]

    def _row(self, id: int, length: int, columns: dict[str, Values]) -> Row:
        reward = columns.get("reward")
        own: dict[str, Any] = {
            "id": id,
            "length": length,
            "terminated": False,
            "truncated": False,
            "created_at": np.datetime64(time.time_ns() // 1000, "us"),
        }
        if reward and reward.spec.codec == RAW:
            own["total_reward"] = _total(reward.entries)
        row: Row = {name: (BUILTIN[name], value) for name, value in own.items()}
        for name, (spec, entries) in columns.items():
            if spec.is_image:
                entries = self.pipeline.ship(spec, entries, self.catalog.field(name).quality)
            row[name] = spec, entries[0] if spec.is_scalar else entries
        return row

    def close(self) -> None:
        """If the last commit fails, the sink stays open and `close` can be called again."""
        if not self.is_forked:
            with self.lock:
                if not self.closed:
                    self._close()

    def declare_facts(self) -> None:
        """Store the facts even if no episode has brought them along."""
        if not self.is_forked:
            with self.lock:
                kept = self._facts.declare(self.facts)
            for name in kept:
                said = f"the store already has another value of the fact {name!r}, and a fact keeps its first"
                warnings.warn(f"{said}; this writer added no episode, so its value was not stored", stacklevel=3)

    def stop(self) -> None:
        """End the threads, whatever is not yet committed."""
        self.closed = True
        atexit.unregister(self.close)
        self.pipeline.stop()
        self.spiller.stop()

    def _close(self) -> None:
        failure: RollstoreError | None = None
        for episode in list(self.unfinished):
            try:
                if episode in self.unfinished:  # Another thread may have discarded it.
                    episode.end()
            except RollstoreError as error:
                if not isinstance(error, InputError) and not self.pipeline.is_dead:
                    raise
                failure = type(error)(f"the unfinished episode {episode.id} was not stored: {error}")
                episode.abandon()
        try:
            self.pipeline.flush()
        except RollstoreError as error:
            if self.pipeline.is_failing:
                raise
            failure = failure or error
        self.stop()
        if self._ids and self._reserved_at:
            with suppress(StorageError):  # it only leaves a gap
                self._database.give_back("episode", self._ids)
        if failure:
            raise failure
        for name, near in self.catalog.misspelt():
            warnings.warn(f"fields= declares {name!r}, which no episode has; did you mean {near!r}?", stacklevel=4)


def _total(rewards: np.ndarray | Spilled) -> float:
    return sum(map(_total, rewards.parts())) if isinstance(rewards, Spilled) else float(rewards.sum(dtype=np.float64))
