"""An import of one source, whole or as one of several shards."""

from dataclasses import dataclass, field
from pathlib import Path

from rollstore.formats.driver import Reader, run_import
from rollstore.formats.interface import WHOLE, Request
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

    def run(
        self, target: Store, progress: Progress, shard: tuple[int, int] = WHOLE, stager: Stager | None = None
    ) -> None:
        readers, seconds = self.readers(), 3600 if stager else FLUSH_SECONDS
        sink = Sink(database_of(target), self.fields, None, seconds, appender=stager, image_codec=self.codec)
        run_import(readers, Request(target, progress, self.only, self.skip_bad, shard), sink)

    def finish(self, target: Store) -> None:
        """What is left to do once every shard is committed."""
        for read in self.readers():
            read(Request(target, Progress(), self.only, self.skip_bad)).finish()
