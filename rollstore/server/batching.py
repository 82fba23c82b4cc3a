"""Which waiting groups make the next batch: exactly `batch_size` rollouts, whole groups, oldest first."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple


class Group(NamedTuple):
    ids: tuple[int, ...]
    env: int | None

    @property
    def size(self) -> int:
        return len(self.ids)


def exactly(groups: Iterable[Group], total: int) -> list[Group] | None:
    """Groups whose sizes add up to `total`. An older one is passed over only if no such choice includes it."""
    useful, taken, seen = list[Group](), Counter[int](), 0
    for group in groups:
        if seen == total:  # The oldest groups fit, so a long queue need not be read.
            return useful
        seen += group.size
        taken[group.size] += group.size
        if taken[group.size] <= total:
            useful.append(group)
    sums = [1]  # bit n of sums[k]: whether the last k groups can make n
    for group in reversed(useful):
        sums.append((sums[-1] | sums[-1] << group.size) & ((2 << total) - 1))
    if not sums.pop() >> total & 1:
        return None
    chosen = []
    for group in useful:
        if sums.pop() << group.size >> total & 1:
            chosen.append(group)
            total -= group.size
    return chosen


def can_fill(sizes: Iterable[int], total: int) -> bool:
    """Whether any number of groups of these sizes makes `total`."""
    sums = 1
    for size in set(sizes):
        while 0 < size <= total:
            sums, size = (sums | sums << size) & ((2 << total) - 1), size * 2
    return bool(sums >> total & 1)


def choose(queue: Sequence[Group], batch_size: int, shares: Mapping[int, float]) -> list[Group] | None:
    """shares: environments' minimum allocations. As in Atropos, a batch waits for a group from each of them,
    and takes as many as the share asks for if they are there.
    """
    least = {env: count for env, share in shares.items() if (count := int(batch_size * share)) > 0}
    if (asked := sum(least.values())) > batch_size:
        least = {env: max(int(count * (batch_size / asked)), 1) for env, count in least.items()}
    owed, room = [], batch_size
    for env, count in least.items():
        own = (group for group in queue if group.env == env and group.size <= batch_size)
        if (oldest := next(own, None)) is None:
            return None
        for group in itertools.chain([oldest], own):
            if count <= 0:
                break
            if group.size <= room:
                owed.append(group)
                count, room = count - group.size, room - group.size
    while True:
        taken = set(owed)
        if (rest := exactly((group for group in queue if group not in taken), room)) is not None:
            return sorted(owed + rest)
        if not owed or sum(group.size for group in queue) < 2 * batch_size:
            return None
        room += owed.pop().size  # what the shares leave cannot be filled, and waiting has not helped
