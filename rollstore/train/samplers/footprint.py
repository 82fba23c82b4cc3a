"""How many bytes a sampler's items take, and so how large its blocks are."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollstore.train.dataset import DatasetCore
from rollstore.train.fields import BatchField
from rollstore.train.needs import entry_bytes, episode_bytes, is_kept
from rollstore.train.reader import Reader
from rollstore.train.samplers.blocks import COHORTS, Sizes
from rollstore.train.samplers.parts import Runs

_BLOCKS = 1024  # in memory, at least, so that the items of a batch seldom share one
_BLOCKS_AN_ITEM = 4  # for a larger batch
_READ_BYTES = 32 << 10  # A shorter read of a column wastes the disk's time.
_PAGE_BYTES = 4096
_KEPT_ITEMS = 16  # Decoding fewer frames in a row is slower.
_MARGINS = 4  # A block is this many times as large as what its windows read beyond it.


class Footprint(NamedTuple):
    """total: the bytes of all items. margin: what a block reads beyond its own items. least: a block worth reading."""

    total: int
    margin: int
    least: int

    def sizes(self, units: int, batch: float, memory: int, world_size: int) -> Sizes:
        """batch: about how many units one has."""
        unit, room = max(self.total, 1) / units, min(memory, max(self.total, 1) / world_size)
        wanted = max(room / max(_BLOCKS, _BLOCKS_AN_ITEM * batch), self.least)
        block = max(int(min(wanted, room / COHORTS) / unit), 1)
        fit = int(memory / (block * unit + self.margin))
        return Sizes(block, min(max(fit, 1), 2 * (units // block + COHORTS)))


def footprint(cores: Sequence[DatasetCore], runs: Runs, counts: np.ndarray) -> Footprint:
    """counts: the items that are drawn from each run."""
    total = margin = least = 0.0
    for part, (selection, items, reader) in enumerate(cores):
        drawn = np.bincount(runs.episodes[runs.parts == part], counts[runs.parts == part], len(selection))
        laps, share = drawn / np.maximum(items.counts, 1), drawn.sum() / counts.sum()
        for field in (field for field in reader.fields if entry_bytes(field.column)):
            size, offsets = float((episode_bytes(field.column) * laps).sum()), reader.offsets_of(field)
            reuse = 0 if offsets is None else len(offsets)
            beyond = _reach(reader, field, drawn) * entry_bytes(field.column)
            kept = _KEPT_ITEMS * size / counts.sum() if is_kept(field.column, reuse) else 0
            total, margin = total + size, margin + share * (beyond + _PAGE_BYTES)
            least += max(share * max(_READ_BYTES, _MARGINS * beyond), kept)
    return Footprint(round(total), round(margin), round(least))


def _reach(reader: Reader, field: BatchField, drawn: np.ndarray) -> int:
    """About how many entries a block reads besides those of its own steps. drawn: items, by episode."""
    if (offsets := reader.offsets_of(field)) is None or len(offsets) == 1 or not drawn.any():
        return 0
    if reader.by_time and reader.by_time.has(field):  # Only clocks tell how many entries a second has.
        return reader.by_time.reach(field, int(np.where(drawn > 0, field.column.counts, -2).argmax()))
    return int(np.ptp(offsets))
