"""What one process does of an ingest: all of it, or else a block of episodes or a shard of an import."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from rollstore.envs.play import EnvRunner
from rollstore.formats.driver import Reader, run_import
from rollstore.formats.interface import WHOLE, Request, Shard
from rollstore.formats.progress import Progress
from rollstore.formats.registry import readers_for
from rollstore.schema.field import Field
from rollstore.storage.appender import Stager
from rollstore.store import Store, database_of
from rollstore.write.sink import FLUSH_SECONDS, Sink


@dataclass(frozen=True)
class Import:
    source: Path | Store
    only: set[int] | None = None
    skip_bad: bool = False
    codec: str | None = None
    fields: dict[str, Field] = field(default_factory=dict)

    def readers(self) -> list[Reader]:
        return readers_for(self.source, self.only is not None)

    def run(self, target: Store, progress: Progress, shard: Shard = WHOLE, stager: Stager | None = None) -> None:
        readers = self.readers()
        sink = _sink(target, self, stager)
        run_import(readers, Request(target, progress, self.only, self.skip_bad, shard), sink)

    def finish(self, target: Store) -> None:
        """What is left to do once every shard is committed."""
        for read in self.readers():
            read(Request(target, Progress(), self.only, self.skip_bad)).finish()


class Block(NamedTuple):
    """Episodes to play: the first one's number, the most episodes and steps, and ids that are reserved for them."""

    first: int
    episodes: int
    steps: int
    ids: range = range(0)


def collect(
    runner: EnvRunner,
    target: Store,
    progress: Progress,
    block: Block,
    should_stop: Callable[[], bool],
    stager: Stager | None = None,
) -> None:
    numbers = range(block.first, block.first + block.episodes)
    with closing(_sink(target, runner, stager, block.ids)) as sink, closing(runner.play(sink, numbers)) as steps:
        for step in steps:
            progress.episodes += step == 0
            progress.steps += 1
            progress.report(max((progress.episodes - 1) / block.episodes, progress.steps / block.steps))
            if progress.steps == block.steps or should_stop():
                break


def _sink(target: Store, job: EnvRunner | Import, stager: Stager | None, ids: range = range(0)) -> Sink:
    seconds = 3600 if stager else FLUSH_SECONDS  # Staged files are of no use until their task ends.
    return Sink(database_of(target), job.fields, None, seconds, appender=stager, ids=ids, image_codec=job.codec)
