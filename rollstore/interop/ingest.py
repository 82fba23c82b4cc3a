"""`ingest`: episodes from an environment, a dataset or another store."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollstore import media
from rollstore.interop.imports.intake import Intake, Stopped
from rollstore.interop.imports.recognise import importer_for, is_store
from rollstore.interop.play import Play, play_into
from rollstore.interop.tally import Progress, Summary, Tally, deferred_interrupt
from rollstore.schema.errors import InputError, one_of, whole_number
from rollstore.schema.field import Field
from rollstore.store import Store, open
from rollstore.write.sink import Sink


def ingest(
    store: Store | str | os.PathLike[str],
    source: Store | str | os.PathLike[str],
    *,
    episodes: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    policy: str | Callable[[Any], Any] | None = None,
    pixels: bool = False,
    infos: bool = False,
    workers: int = 1,
    only: Iterable[int] | None = None,
    skip_bad: bool = False,
    codec: str | None = None,
    fields: Mapping[str, Field] | None = None,
    progress: Progress | None = None,
) -> Summary:
    """Play a Gymnasium id or import a path into a store, which is made if it is missing.

    For environments: `episodes`, `steps`, `seed`, `policy`, `pixels`, `infos`, `workers`.
    For imports: `only` (the source's episode numbers) and `skip_bad`. Running one again doubles nothing.
    codec: "lossless", "jpeg" or "video", for every new field of frames. Imports otherwise keep them as they come.
    """
    tally, fields = Tally(progress), dict(fields or {})
    if codec is not None:
        media.codec(one_of("codec", codec, ("lossless", "jpeg", "video")))
    options = {"episodes": episodes, "steps": steps, "seed": seed, "policy": policy, "pixels": pixels, "infos": infos}
    run: Callable[[Store], None]
    if (found := _stored(source)) is None:
        _refuse({"only": only, "skip_bad": skip_bad}, "imports, and this is no path")
        play = Play.checked(str(source), **options, codec=codec, fields=fields)  # type: ignore[arg-type]
        whole_number("workers", workers, 1)

        def run(target: Store) -> None:
            play_into(target, play, workers, tally)

    else:
        _refuse(options | {"workers": workers != 1}, "environments; an import takes --only")
        numbers = None if only is None else {whole_number("only", number, 0) for number in only}
        job = Import(found, numbers, skip_bad, codec, fields)
        importer_for(found, only is not None)

        def run(target: Store) -> None:
            job.run(target, tally)

    try:
        run(store if isinstance(store, Store) else open(store, create=True))
    finally:
        tally.report(1, 1, now=True)
    return tally.summary()


def _stored(source: Store | str | os.PathLike[str]) -> Path | Store | None:
    """The source, unless it is an environment's id."""
    if isinstance(source, Store):
        return source
    path = Path(source).expanduser()
    if os.path.exists(path) and str(source):
        return open(path) if is_store(path) else path
    is_id = isinstance(source, str) and source.count("/") <= 1 and not source.startswith(("/", ".", "~"))
    if not is_id or path.suffix in (".jsonl", ".gz", ".parquet", ".hdf5", ".json"):
        raise InputError(f"there is no file or folder {source}")
    return None


def _refuse(options: Mapping[str, Any], purpose: str) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise InputError(f"--{name.replace('_', '-')} is for {purpose}")


@dataclass(frozen=True)
class Import:
    source: Path | Store
    only: set[int] | None = None
    skip_bad: bool = False
    codec: str | None = None
    fields: Mapping[str, Field] | None = None

    def run(self, target: Store, tally: Tally) -> None:
        sink = Sink(target._writable(), self.fields)
        sink.catalog.image_codec = self.codec
        intake = Intake(sink, tally, self.only, self.skip_bad)
        with deferred_interrupt(intake.stop):
            try:
                with suppress(Stopped):
                    importer_for(self.source, self.only is not None)(intake, target)
            finally:
                sink.close()
