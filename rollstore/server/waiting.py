"""The groups that wait for a batch: the ids of all, and the content of as many as a bounded memory holds."""

import bisect
import threading
from collections import Counter
from collections.abc import Mapping, Sequence

from rollstore.server.batching import Group, choose, exactly
from rollstore.server.plain import Plain

KEPT_BYTES = 256 << 20


class Queue:
    """One run's. It never waits for the disk. `counts` is replaced and never changed, so any thread may read it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._groups: list[Group] = []  # in the order of their ids
        self._odd: dict[int | None, list[Group]] = {}
        self._kept: dict[Group, Plain] = {}
        self._kept_bytes = 0
        self.counts: Counter[tuple[int | None, int]] = Counter()  # groups, by environment and size
        self.latest: Group | None = None

    def add(self, group: Group, content: Plain | None = None) -> None:
        with self._lock:
            bisect.insort(self._groups, group, key=_first)
            if content and self._kept_bytes + content.size <= KEPT_BYTES:
                self._kept[group] = content
                self._kept_bytes += content.size
            counts = self.counts.copy()
            counts[group.env, group.size] += 1
            self.counts, self.latest = counts, group

    def content(self, group: Group) -> Plain | None:
        return self._kept.get(group)

    def choose(self, size: int, shares: Mapping[int, float]) -> list[Group] | None:
        with self._lock:
            groups = list(self._groups)
        return choose(groups, size, shares)

    def remove(self, chosen: Sequence[Group]) -> None:
        with self._lock:
            for group in chosen:
                del self._groups[bisect.bisect_left(self._groups, _first(group), key=_first)]
                if content := self._kept.pop(group, None):
                    self._kept_bytes -= content.size
            taken = set(chosen)
            self._odd = {env: [group for group in odd if group not in taken] for env, odd in self._odd.items()}
            self.counts = self.counts - Counter((group.env, group.size) for group in chosen)

    def buffered(self, group: Group, usual_size: int) -> int:
        """What Atropos calls the buffer's size, once it has a group of an unusual size."""
        with self._lock:
            odd = [*self._odd.get(group.env, [])[-1000:], group]
            whole = exactly(odd, usual_size) or []
            self._odd[group.env] = [each for each in odd if each not in whole]
            return sum(each.size for each in self._odd[group.env])


def _first(group: Group) -> int:
    return group.ids[0]
