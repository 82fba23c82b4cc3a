"""The errors and warnings of a writer's threads, which wait for the user's next call."""

import threading
import warnings
from collections import deque

from rollstore.schema.errors import RollstoreError


class Reports:
    def __init__(self) -> None:
        self.waiting: deque[RollstoreError | str] = deque()
        self._advised: set[str] = set()
        self._lock = threading.Lock()

    def add(self, report: RollstoreError | str) -> None:
        with self._lock:
            self.waiting.append(report)

    def advise(self, topic: str, warning: str) -> None:
        """Warn once of each topic."""
        if topic not in self._advised:
            self._advised.add(topic)
            self.add(warning)

    def withdraw(self, failure: RollstoreError | None) -> None:
        """One that has been made good is no longer worth reporting."""
        with self._lock:
            self.waiting = deque(each for each in self.waiting if each is not failure)

    def deliver(self) -> None:
        while True:
            with self._lock:
                if not self.waiting:
                    return
                report = self.waiting.popleft()
            if not isinstance(report, str):
                raise report
            warnings.warn(report, stacklevel=4)
