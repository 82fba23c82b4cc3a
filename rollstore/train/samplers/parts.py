"""What samplers need to know of a dataset or a mixture. To them, a plain dataset is a mixture of one part."""

import hashlib
import warnings
from typing import NamedTuple

import numpy as np

from rollstore.read import groups
from rollstore.train.dataset import Batched, DatasetCore, core_of
from rollstore.train.mixing.mixture import Mixture, inside_of
from rollstore.train.mixing.shares import ID_STRIDE, Share, spread_evenly
from rollstore.train.samplers.packing import Units


class Runs(NamedTuple):
    """A dataset's indices in order, as runs of `counts` items from an episode's first. A count may be 0.

    episodes: positions in the part's snapshot. ids: as in `batch["key"]`. laps: how often the part has come before.
    """

    parts: np.ndarray
    episodes: np.ndarray
    counts: np.ndarray
    ids: np.ndarray
    laps: np.ndarray


def parts_of(data: Batched) -> list[DatasetCore]:
    return inside_of(data).cores if isinstance(data, Mixture) else [core_of(data)]


def shares_of(data: Batched) -> list[Share]:
    return inside_of(data).shares if isinstance(data, Mixture) else [Share(core_of(data).items, 0, len(data))]


def fingerprint_of(data: Batched) -> str:
    if not isinstance(data, Mixture):
        return core_of(data).selection.fingerprint
    parts = [
        (core.selection.fingerprint, share.size) for core, share in zip(parts_of(data), shares_of(data), strict=True)
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def runs_of(data: Batched) -> Runs:
    pieces = []
    for part, ((selection, items, _), share) in enumerate(zip(parts_of(data), shares_of(data), strict=True)):
        laps, episodes = np.divmod(np.arange(share.laps * len(selection)), len(selection))
        counts = np.tile(items.counts, share.laps)
        if share.rest:
            chosen = np.flatnonzero(share.rest.counts)
            episodes, counts = np.append(episodes, chosen), np.append(counts, share.rest.counts[chosen])
            laps = np.append(laps, np.full(len(chosen), share.laps))
        pieces.append((np.full(len(laps), part), episodes, counts, selection.ids[episodes] + part * ID_STRIDE, laps))
    return Runs(*(np.concatenate(arrays) for arrays in zip(*pieces, strict=True)))


def check_shares(data: Batched, runs: Runs, counts: np.ndarray) -> None:
    """Warn if drawing only `counts` items of each run loses a part, or moves a weighted share by over a tenth of it."""
    if not isinstance(data, Mixture):
        return
    meant = np.array([share.size for share in shares_of(data)]) / len(data)
    drawn = np.bincount(runs.parts, counts, len(meant)) / counts.sum()
    if not drawn.all() or (inside_of(data).has_weights and (np.abs(drawn / meant - 1) > 0.1).any()):
        got, wanted = (", ".join(f"{share:.1%}" for share in each) for each in (drawn, meant))
        warnings.warn(
            f"after episodes= and dropped frames, the datasets' shares are {got}, where the mixture has {wanted}. "
            "An id in episodes= is the dataset's number times 10**12, plus the id in its store. "
            "To keep the shares, select episodes before mixing, or adjust the weights",
            stacklevel=4,
        )


def units_of(data: Batched, items: np.ndarray, by: str) -> Units:
    """The groups among these ascending indices. A group never spans parts or laps.

    A partial lap would cut groups, so about as many items in whole groups of the first lap stand in for it.
    """
    cores, members, numbers, count = parts_of(data), [], [], 0
    for core, share, labels in zip(cores, shares_of(data), _labels(cores, by), strict=True):
        edges = share.start + np.array([0, core.items.total, share.laps * core.items.total, share.size])
        start, second, partial, stop = np.searchsorted(items, edges)
        laps, places = np.divmod(items[start:partial] - share.start, core.items.total)
        own, width = labels[core.items.locate(places)[0]], int(labels.max()) + 1
        members.append(items[start:partial])
        numbers.append(count + laps * width + own)
        if stop > partial:
            first_lap = own[: second - start]
            sizes = np.bincount(first_lap, minlength=width)
            is_in = (2 * spread_evenly(sizes, stop - partial) >= sizes)[first_lap]
            members.append(items[start:second][is_in])
            numbers.append(count + share.laps * width + first_lap[is_in])
        count += (share.laps + 1) * width
    return Units.of(np.concatenate(members), np.concatenate(numbers))


def _labels(cores: list[DatasetCore], by: str) -> list[np.ndarray]:
    """Each part's groups. Where only other parts have the attribute, each episode is a group of its own."""
    selections = [core.selection for core in cores]
    has_it = [by in each.columns and bool((each.column(by).counts >= 0).any()) for each in selections]
    return [
        groups.labels(each.column(by)) if is_grouped or not any(has_it) else np.arange(len(each))
        for each, is_grouped in zip(selections, has_it, strict=True)
    ]
