"""Counting what an ingest or an export has done, and stopping it cleanly."""

import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

Progress = Callable[["Summary", float | None], None]


@dataclass
class Summary:
    """episodes, steps: how many were written. notes: what else happened, and how often."""

    episodes: int = 0
    steps: int = 0
    notes: Counter[str] = field(default_factory=Counter)


class Tally(Summary):
    def __init__(self, progress: Progress | None) -> None:
        super().__init__()
        self._progress = progress
        self._next_report = 0.0

    def report(self, done: float, total: float | None, now: bool = False) -> None:
        if self._progress and (now or time.monotonic() > self._next_report):
            self._next_report = time.monotonic() + 0.1
            self._progress(self.summary(), done / total if total else None)

    def summary(self) -> Summary:
        return Summary(self.episodes, self.steps, self.notes)


@contextmanager
def deferred_interrupt(stop: Callable[[], None]) -> Iterator[None]:
    """Turn Ctrl-C or SIGTERM into a call of `stop`, and raise `KeyboardInterrupt` once the block has wound down.

    A second one interrupts at once.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)
        stop()

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        raise KeyboardInterrupt
