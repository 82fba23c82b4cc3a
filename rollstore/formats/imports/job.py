"""One import, from its options to its last commit."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from rollstore.formats.imports.intake import WHOLE, Intake, Stopped
from rollstore.formats.imports.recognise import importer_for
from rollstore.formats.tally import Tally, deferred_interrupt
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
    fields: Mapping[str, Field] | None = None

    def run(self, target: Store, tally: Tally, share: tuple[int, int] = WHOLE, stager: Stager | None = None) -> None:
        sink = Sink(
            database_of(target).writable(), self.fields, None, 3600 if stager else FLUSH_SECONDS, appender=stager
        )
        sink.catalog.image_codec = self.codec
        intake = Intake(sink, tally, self.only, self.skip_bad, share)
        with nullcontext() if stager else deferred_interrupt(intake.stop):  # a task that is told to end is run again
            try:
                with suppress(Stopped):
                    importer_for(self.source, self.only is not None)(intake, target)
            finally:
                sink.close()
