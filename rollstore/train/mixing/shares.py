"""How the parts of a mixture fill its indices: each with whole laps over its items, and then a partial one."""

from collections.abc import Iterable, Sequence

import numpy as np

from rollstore.schema.errors import InputError, number
from rollstore.train.items import Items

ID_STRIDE = 10**12  # A mixture's id of an episode is its part's number times this, plus its id in its store.
_MOST_EPISODES, _MOST_ITEMS = 2 * 10**7, 10**11  # that may be repeats. Samplers keep a few numbers for each episode.


def spread_evenly(counts: np.ndarray, total: int) -> np.ndarray:
    """How much to take of each count to get `total`: all or nothing, but for one. The golden ratio spaces them."""
    order = np.argsort(np.arange(len(counts), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    taken = np.empty(len(counts), np.int64)
    taken[order] = np.diff(np.minimum(np.cumsum(counts[order]), total), prepend=0)
    return taken


class Share:
    """`size` indices from `start` on: `laps` times all of a part's items, and then the first `rest[e]` of episode e."""

    def __init__(self, items: Items, start: int, size: int) -> None:
        self._items, self.start, self.size = items, start, size
        self.laps, rest = divmod(size, items.total)
        self.rest = Items(spread_evenly(items.counts, rest)) if rest else None

    def items_at(self, places: np.ndarray) -> np.ndarray:
        """The part's own index for each of these places in the share."""
        if self.size == self._items.total:
            return places
        laps, items = np.divmod(places, self._items.total)
        if self.rest:
            partial = (laps == self.laps).nonzero()[0]
            episodes, offsets = self.rest.locate(items[partial])
            items[partial] = self._items.starts[episodes] + offsets
        return items


def shares_for(parts: Sequence[Items], weights: Iterable[float] | None) -> list[Share]:
    """The smallest shares in proportion to the weights that hold every item."""
    sizes = [items.total for items in parts]
    if weights is not None:
        given = _checked(weights, len(parts))
        with np.errstate(all="ignore"):
            wanted = np.rint(given * (sizes / given).max())
            repeats = wanted / sizes - 1
        episodes = [len(items.counts) for items in parts]
        if not ((repeats * episodes).sum() <= _MOST_EPISODES and (repeats * sizes).sum() <= _MOST_ITEMS):
            lightest = int((np.log(sizes) - np.log(given)).argmax())
            raise InputError(
                f"with these weights, the mixture needs {wanted.sum():.3g} items to hold each of the "
                f"{sizes[lightest]:,} of dataset {lightest} once. Give that one more weight, or select less of it"
            )
        sizes = [max(size, int(each)) for size, each in zip(sizes, wanted, strict=True)]
    return [Share(items, sum(sizes[:at]), sizes[at]) for at, items in enumerate(parts)]


def _checked(weights: Iterable[float], count: int) -> np.ndarray:
    listed = weights.tolist() if hasattr(weights, "tolist") else weights
    if not isinstance(listed, Iterable) or isinstance(listed, str | dict | set) or len(listed := list(listed)) != count:
        raise InputError(f"weights must be a list with a number for each of the {count} datasets, got {weights!r}")
    given = np.array([number(f"the weight of dataset {at}", weight) for at, weight in enumerate(listed)], np.float64)
    if not given.all():
        raise InputError(f"the weight of dataset {given.argmin()} is 0, but every item is in a mixture; leave it out")
    return given
