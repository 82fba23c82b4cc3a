"""What one process does of an ingest: all of it, or else a share of the episodes or a shard of an import."""

import multiprocessing
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rollstore.envs.play import EnvRunner
from rollstore.formats.driver import Reader, run_import
from rollstore.formats.hub import HubSource
from rollstore.formats.interface import WHOLE, NewStore, Request, Shard
from rollstore.formats.mapping import FieldMap
from rollstore.formats.preview import Preview
from rollstore.formats.progress import Progress, Summary
from rollstore.formats.registry import readers_for
from rollstore.jobs.workers import CLOSE_SECONDS
from rollstore.schema.field import Field
from rollstore.storage.appender import Stager
from rollstore.store import Store, database_of
from rollstore.write.sink import FLUSH_SECONDS, Sink


@dataclass(frozen=True)
class Import:
    source: Path | Store | HubSource
    only: set[int] | None = None
    skip_bad: bool = False
    codec: str | None = None
    fields: dict[str, Field] = field(default_factory=dict)
    rewards: dict[str, float] | None = None
    field_map: FieldMap = field(default_factory=FieldMap)
    attributes: dict[str, Any] = field(default_factory=dict)

    def readers(self) -> list[Reader]:
        source = self.source.local() if isinstance(self.source, HubSource) else self.source
        return readers_for(source, self.only is not None, self.rewards is not None, self.field_map, self.skip_bad)

    def run(
        self, target: Store | NewStore, progress: Progress, shard: Shard = WHOLE, stager: Stager | None = None
    ) -> None:
        run_import(self.readers(), self._request(target, progress, shard), partial(_sink, job=self, stager=stager))

    def _request(self, target: Store | NewStore, progress: Progress, shard: Shard = WHOLE) -> Request:
        options = self.rewards, self.field_map, self.attributes
        request = Request(target, progress, self.only, self.skip_bad, shard, *options)
        if isinstance(self.source, HubSource) and not self.source.is_store:
            return replace(request, source_name=self.source.name, fetch=partial(self.source.fetch, progress=progress))
        return request

    def preview(self, scratch: Store, progress: Progress, preview: Preview) -> None:
        run_import(self.readers(), self._request(scratch, progress), partial(_sink, job=self), preview.add)

    def finish(self, target: Store) -> None:
        """What is left to do once every shard is committed."""
        for read in self.readers():
            read(self._request(target, Progress())).finish()


class Block(NamedTuple):
    """Episodes to play: the first one's number, the most episodes and steps, and ids that are reserved for them."""

    first: int
    episodes: int
    steps: int
    ids: range = range(0)
    is_game: bool = False  # If so, these are games and their steps, and other numbers of each are stored.

    @staticmethod
    def whole(runner: EnvRunner) -> "Block":
        return Block(0, runner.episodes, runner.steps, is_game=runner.is_game)


class Budget:
    """Counts the episodes and steps of a block as they begin, and refuses those that are too many."""

    def __init__(self, block: Block) -> None:
        self.block, self._players = block, 1
        self._begun = [0, 0]  # episodes and steps
        self._stored = [0, 0]

    @property
    def begun(self) -> Summary:
        return Summary(self._begun[0], self._begun[1])

    def count_stored(self, episodes: int, steps: int) -> None:
        self._stored[0] += episodes
        self._stored[1] += steps

    def take(self, is_first: bool, should_stop: Callable[[], bool]) -> int | None:
        """Ask for a step, which may be a new episode's first. Returns the newest episode's number, or None for no."""
        episodes, steps = self._begun[0] + is_first, self._begun[1] + 1
        if episodes > self.block.episodes or steps > self.block.steps or should_stop():
            return None
        self._begun[0], self._begun[1] = episodes, steps
        return self.block.first + episodes - 1

    def report(self, progress: Progress) -> None:
        episodes, steps = self._begun[:]
        progress.episodes, progress.steps = self._stored[:] if self.block.is_game else (episodes, steps)
        progress.report(max((episodes - self._players) / self.block.episodes, steps / self.block.steps))


class SharedBudget(Budget):
    """One budget for several processes on this machine. Each must be given it as it is spawned."""

    def __init__(self, block: Block, players: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.block, self._players = block, players
        self._begun, self._stored, self._lock = context.RawArray("q", 2), context.RawArray("q", 2), context.Lock()

    def count_stored(self, episodes: int, steps: int) -> None:
        if self._lock.acquire(timeout=CLOSE_SECONDS):  # Else its holder was killed, and the ingest fails uncounted.
            try:
                super().count_stored(episodes, steps)
            finally:
                self._lock.release()

    def take(self, is_first: bool, should_stop: Callable[[], bool]) -> int | None:
        while not self._lock.acquire(timeout=0.2):  # Its holder may have been killed.
            if should_stop():
                return None
        try:
            return super().take(is_first, should_stop)
        finally:
            self._lock.release()


def collect(
    runner: EnvRunner,
    target: Store,
    progress: Progress,
    budget: Budget,
    should_stop: Callable[[], bool],
    stager: Stager | None = None,
) -> None:
    """Play until the budget is spent. A step that raises is not counted in `progress`, though it may be stored."""
    sink = _sink(target, runner, stager, budget.block.ids)
    counted = [0, 0]

    def count_stored() -> None:
        if runner.is_game:
            budget.count_stored(sink.episodes - counted[0], sink.steps - counted[1])
            counted[:] = sink.episodes, sink.steps

    def take(is_first: bool) -> int | None:
        if is_first:
            count_stored()
        budget.report(progress)
        return budget.take(is_first, should_stop)

    numbers = iter(lambda: take(is_first=True), None)
    with closing(sink), closing(runner.play(sink, numbers)) as steps:
        for _ in steps:
            if take(is_first=False) is None:
                break
    count_stored()
    budget.report(progress)


def _sink(target: Store, job: EnvRunner | Import, stager: Stager | None = None, ids: range = range(0)) -> Sink:
    seconds = 3600 if stager else FLUSH_SECONDS  # Staged files are of no use until their task ends.
    database, codec = database_of(target), job.codec
    return Sink(database, job.fields, None, seconds, appender=stager, ids=ids, image_codec=codec, is_live=False)
