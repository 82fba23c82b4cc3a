"""`ingest`: episodes from an environment."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from rollstore.interop.play import Play, play_into
from rollstore.interop.tally import Progress, Summary, Tally
from rollstore.schema.errors import whole_number
from rollstore.schema.field import Field
from rollstore.store import Store, open


def ingest(
    store: Store | str | os.PathLike[str],
    source: str | os.PathLike[str],
    *,
    episodes: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    policy: str | Callable[[Any], Any] | None = None,
    pixels: bool = False,
    infos: bool = False,
    workers: int = 1,
    fields: Mapping[str, Field] | None = None,
    progress: Progress | None = None,
) -> Summary:
    """Play a Gymnasium environment into a store, which is made if it is missing."""
    tally = Tally(progress)
    whole_number("workers", workers, 1)
    play = Play.checked(
        str(source), episodes, steps, seed, policy=policy, pixels=pixels, infos=infos, fields=dict(fields or {})
    )
    try:
        play_into(store if isinstance(store, Store) else open(store, create=True), play, workers, tally)
    finally:
        tally.report(1, 1, now=True)
    return tally.summary()
