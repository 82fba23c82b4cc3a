"""A snapshot's columns. Episodes are named by their position in the snapshot, not by id."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rollstore.read.maps import Pages
from rollstore.schema.errors import StorageError
from rollstore.schema.field import Spec
from rollstore.schema.layout import COUNT, OFFSET, PAGE, ramps

HERE = np.zeros(1, np.int64)
Runs = tuple[np.ndarray, np.ndarray, np.ndarray]  # for each run of entries or steps: its episode, start and stop


class ImageOptions(NamedTuple):
    """How images are handed out."""

    size: tuple[int, int] | None = None
    channels_first: bool = False
    is_stored_last: bool | None = None  # whether the stored channels come last, if the user has said so


class Column:
    """A subclass gives `counts`, `take` and `at`. The rest follows from them, and is overridden only for speed.

    Text, and pictures of varying size, come as arrays of objects.
    """

    spec: Spec
    pages = Pages([])  # the files that it reads
    is_fixed = True  # as opposed to one whose episodes come, grow and go

    @property
    def counts(self) -> np.ndarray:
        """Entries in each episode, and -1 where it lacks the column."""
        raise NotImplementedError

    def take(self, episodes: np.ndarray) -> "Column":
        raise NotImplementedError

    def cut(self, episodes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> "Column":
        """A column with each of these runs of entries for an episode. Only one that lies in files has it."""
        raise NotImplementedError

    def at(self, episodes: np.ndarray, entries: np.ndarray) -> np.ndarray:
        """`[N, ...]`: one entry of each episode. Entry -1 is a blank: zeros, or None."""
        raise NotImplementedError

    def check(self) -> None:
        """Raise if a read of the column's files has faulted."""
        self.pages.check()

    def announce(self, episodes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
        """These runs of entries, which lie within their episodes, will be read soon. No value depends on this."""

    def expect_all(self, reads: int) -> None:
        """Every entry will be read, so a bucket's column fetches a stretch ahead. reads: the requests that are due."""

    def viewed(self, images: ImageOptions) -> "Column":
        """The column with its images handed out in this way."""
        return self

    def window(self, episodes: np.ndarray, steps: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`[B, K, ...]` entries at `steps + offsets`, clamped to the episode, and a mask of those not clamped."""
        wanted = steps[:, None] + offsets
        entries = np.minimum(np.maximum(wanted, 0), np.maximum(self.counts[episodes], 0)[:, None] - 1)
        values = self.at(episodes.repeat(len(offsets)), entries.reshape(-1))
        return values.reshape(*wanted.shape, *values.shape[1:]), (entries == wanted) & (entries >= 0)

    def picked(self, episodes: np.ndarray, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """As `at`, for `[B, K]` entries. If the field can have missing ones, a mask of those that exist comes too."""
        values = self.at(np.repeat(episodes, entries.shape[1]), entries.reshape(-1))
        return values.reshape(*entries.shape, *values.shape[1:]), None

    def spread(self, episodes: np.ndarray, places: np.ndarray, total: int, fill: Any = 0) -> np.ndarray:
        """`[total, ...]`: each episode's entries from its place on, and `fill` between them."""
        owners, entries = laid_out(episodes, self.counts[episodes], places, total)
        values = self.at(owners, entries)
        if fill and values.dtype != object:
            values[entries < 0] = fill
        return values

    def run(self, episode: int, start: int, stop: int) -> np.ndarray:
        """Consecutive entries of one episode. It needs no compiled kernel."""
        return self.at(np.full(stop - start, episode), np.arange(start, stop))


def laid_out(episodes: np.ndarray, counts: np.ndarray, places: np.ndarray, total: int) -> tuple[np.ndarray, np.ndarray]:
    """The episode and the entry in each of `total` slots, if episodes begin at `places`. Between them is entry -1."""
    counts = np.maximum(counts, 0)
    ramp = ramps(counts)
    slots = np.repeat(places, counts) + ramp
    owners, entries = np.full(total, episodes[0] if len(episodes) else 0, np.int64), np.full(total, -1)
    owners[slots], entries[slots] = np.repeat(episodes, counts), ramp
    return owners, entries


def compact_mask(mask: np.ndarray) -> np.ndarray:
    """The same mask, which takes no memory if it is true throughout."""
    return np.broadcast_to(True, mask.shape) if mask.all() else mask


class ScalarColumn(Column):
    """A numeric attribute, held in memory."""

    def __init__(self, spec: Spec, values: np.ndarray, present: np.ndarray) -> None:
        self.spec, self.values, self.present = spec, values, compact_mask(present)
        values.flags.writeable = False  # users are handed the ids and the lengths

    def __reduce__(self) -> tuple[Any, ...]:
        return ScalarColumn, (self.spec, self.values, self.present)

    @cached_property
    def counts(self) -> np.ndarray:
        if self.present.all():
            return np.broadcast_to(np.int8(1), self.present.shape)
        return self.present.astype(np.int8) * 2 - 1

    def peek(self) -> np.ndarray:
        """`values`, for whoever needs them only once."""
        return self.values

    def take(self, episodes: np.ndarray) -> "ScalarColumn":
        return ScalarColumn(self.spec, self.values[episodes], self.present[episodes])

    def at(self, episodes: np.ndarray, entries: np.ndarray) -> np.ndarray:
        return self.values[episodes]

    def window(self, episodes: np.ndarray, steps: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.values[episodes][:, None], self.present[episodes][:, None]


class MappedColumn(Column):
    def __init__(self, spec: Spec, pages: Pages, rows: np.ndarray) -> None:
        self.spec, self.pages, self.rows = spec, pages, rows

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.spec, self.pages, self.rows)

    @property
    def counts(self) -> np.ndarray:
        return self.rows[:, COUNT]

    def take(self, episodes: np.ndarray) -> "MappedColumn":
        return type(self)(self.spec, self.pages, self.rows[episodes])

    def cut(self, episodes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> "MappedColumn":
        rows = self.rows[episodes]
        rows[:, OFFSET] += starts
        rows[:, COUNT] = stops - starts
        return type(self)(self.spec, self.pages, rows)


class TextColumn(MappedColumn):
    def announce(self, episodes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
        rows = self.rows[episodes]
        self.pages.announce_blobs(np.column_stack([rows[:, PAGE], rows[:, OFFSET] + starts]), stops - starts)

    def at(self, episodes: np.ndarray, entries: np.ndarray) -> np.ndarray:
        values = np.full(len(episodes), None, object)
        rows = zip(self.rows[episodes].tolist(), entries.tolist(), strict=True)
        places = [(page, offset + entry) for (page, offset, _), entry in rows if entry >= 0]
        distinct = list(dict.fromkeys(places))
        try:
            texts = dict(zip(distinct, (str(blob, "utf-8") for blob in self.pages.blobs(distinct)), strict=True))
        except UnicodeDecodeError:
            raise StorageError(f"{self.spec.label} is damaged; run `rollstore verify`") from None
        values[entries >= 0] = np.array([texts[place] for place in places], object)
        return values
