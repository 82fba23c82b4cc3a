"""Counting what an ingest or an export has done, and stopping it cleanly."""

import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

# The notes that count what an import did not store.
ALREADY_THERE = "episode was already there"
BAD_RECORD = "bad record skipped"
FILES_MISSING = "episode skipped, since its files are missing"
NOT_FOUND = "episode is listed but missing"
# It ends every note that advises other arguments, since an import that is run again skips what it has stored.
ANEW = " (episodes that are already stored must be deleted first, or use a new store)"


@dataclass
class Summary:
    """What `ingest` or `export` has done.

    Attributes:
        episodes: How many episodes were written. For PettingZoo, each agent's counts.
        steps: How many steps they have.
        notes: What else happened, as a `Counter` of sentences.
        layouts: After a dry run, the names of the layouts that it recognised.
        fields: After a dry run, a dict for each field that it would store. It has `name`, `axis`, `dtype`, `shape`,
            `codec` and `ragged` as in `Store.info`, and the source's `columns` that it is made of.
    """

    episodes: int = 0
    steps: int = 0
    notes: Counter[str] = field(default_factory=Counter)
    layouts: list[str] = field(default_factory=list)
    fields: list[dict[str, Any]] = field(default_factory=list)


ProgressCallback = Callable[[Summary, float | None], None]


class Progress(Summary):
    """The running summary of a job, and whether the job has been asked to stop."""

    def __init__(self, callback: ProgressCallback | None = None) -> None:
        super().__init__()
        self.is_stopped = False
        self._callback = callback
        self._next_report = 0.0

    def note(self, text: str, count: int = 1) -> None:
        if count:
            self.notes[text] += int(count)

    def report(self, done: float, now: bool = False) -> None:
        """Tell the user's callback which fraction is done, at most ten times a second."""
        if self._callback and (now or time.monotonic() > self._next_report):
            self._next_report = time.monotonic() + 0.1
            self._callback(self.summary(), done)

    @property
    def has_skipped_all(self) -> bool:
        is_any_good = self.episodes or self.notes[ALREADY_THERE]
        return not is_any_good and any(self.notes[each] for each in (BAD_RECORD, FILES_MISSING, NOT_FOUND))

    def summary(self) -> Summary:
        return Summary(self.episodes, self.steps, self.notes, self.layouts, self.fields)

    @contextmanager
    def stopped_by_signals(self) -> Iterator[None]:
        """Have Ctrl-C or SIGTERM set `is_stopped`, and raise `KeyboardInterrupt` once the block has wound down."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def handle(*_: object) -> None:
            if self.is_stopped:  # A second signal interrupts at once.
                raise KeyboardInterrupt
            self.is_stopped = True

        before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        if self.is_stopped:
            raise KeyboardInterrupt
