"""`samples_per_insert`: holding back the actors or the learners, whichever are ahead.

A call waits only while its side is ahead already, and is counted afterwards. So the two sides never wait at once,
however large a batch is. A side waits only for another thread or process that is there to catch up.
"""

import math
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

from rollstore.replay.contents import Contents
from rollstore.replay.ledger import ACTOR, LEARNER, ROLES, Ledger, LockFile, Totals
from rollstore.schema.errors import InputError, number
from rollstore.storage.database import Database

_SETTLE_SECONDS = 0.05  # Counts go to the ledger in lots, since a system call for each step would hand over the GIL.
_POLL_SECONDS, _REFRESH_SECONDS = 0.005, 0.25
_SIGNS = {ACTOR: 1, LEARNER: -1}


class _Roles(threading.local):
    def __init__(self) -> None:
        self.files: dict[int, LockFile] = {}
        self.is_alone = False


class RateLimiter:
    """Its methods are called under `lock`, which a wait lets go of. refresh: takes in other processes' episodes."""

    def __init__(
        self,
        database: Database,
        contents: Contents,
        lock: Any,
        refresh: Callable[[], object],
        samples_per_insert: float,
        slack: float,
        timeout: float,
    ) -> None:
        self._ratio = number("samples_per_insert", samples_per_insert)
        self._slack, self._timeout = number("slack", slack), number("timeout", timeout)
        if not self._ratio:
            raise InputError("samples_per_insert must be above 0, or None for no limit")
        self._contents, self._refresh = contents, refresh
        self._ledger, self._roles, self._changed = Ledger(database.writable()), _Roles(), threading.Condition(lock)
        self._unsettled = [0, 0]  # by role
        self._balance = self._settle_at = self._refresh_at = 0.0  # The balance is the ledger's, when last settled.
        self._silent_at = [-1, -1]  # by role: its count when a wait for it last timed out
        self._waiting = 0
        self._is_learning = self._has_writers = False
        with self._ledger.totals() as totals:
            self._accounted = totals.counts[ACTOR] - contents.arrived  # the ledger's steps, but for others' since

    @property
    def _unsettled_steps(self) -> float:
        return self._unsettled[ACTOR] - self._unsettled[LEARNER] / self._ratio

    def wait(self, role: int) -> None:
        """Return once this side is not ahead, the other is gone or silent, or the buffer is closed."""
        is_ahead = _SIGNS[role] * (self._balance + self._unsettled_steps) > self._slack
        if not is_ahead and time.monotonic() < self._settle_at:
            return
        other = 1 - role
        own = self._roles.files.get(other)
        is_both = bool(own and own.is_held)
        try:
            while self._wait_until(lambda totals: self._may_go(role, totals, is_both), role):
                warnings.warn(
                    f"samples_per_insert: the {ROLES[other]} have done nothing for {self._timeout:g} seconds "
                    f"(timeout=), so the {ROLES[role]} go on without them until they are back",
                    stacklevel=3,
                )
        finally:
            if own and is_both and not own.is_held and self._ledger.is_open:
                with self._ledger.totals():
                    own.take(shared=True)

    def _may_go(self, role: int, totals: Totals, is_both: bool) -> bool:
        other = 1 - role
        if _SIGNS[role] * totals.balance <= self._slack:
            return True
        if is_both:  # Nobody can count on a thread for the other side while it waits, and least of all itself.
            self._roles.files[other].release()
        is_awaited = self._ledger.has(other) or (role == LEARNER and self._has_writers and not is_both)
        if is_awaited and totals.counts[other] != self._silent_at[other]:
            return False
        totals.balance = 0  # Whoever comes later owes nothing for the time that they were away.
        return True

    def wait_for(self, can_draw: Callable[[], bool]) -> None:
        """Return once a learner has something to draw, or after the time-out.

        A thread that adds may be alone, or its actors may be starting. Once it has waited in vain, it waits no more.
        """
        if not can_draw() and not self._roles.is_alone:
            has_timed_out = self._wait_until(lambda _: can_draw(), LEARNER)
            self._roles.is_alone = has_timed_out and ACTOR in self._roles.files

    def _wait_until(self, is_done: Callable[[Totals], bool], role: int) -> bool:
        """Whether it has timed out. The time begins again whenever the other side does something."""
        heard, limit = -1, math.inf
        while self._ledger.is_open:
            with self._ledger.totals() as totals:
                self._settle(totals)
                done = is_done(totals)
            self._balance = totals.balance
            if done:
                break
            if totals.counts[1 - role] != heard:
                heard, limit = totals.counts[1 - role], time.monotonic() + self._timeout
            elif time.monotonic() > limit:
                self._silent_at[1 - role] = heard
                return True
            self._pause(role)
        return False

    def _pause(self, role: int) -> None:
        self._waiting += 1
        try:
            self._changed.wait(_POLL_SECONDS)
        finally:
            self._waiting -= 1
        if role == LEARNER and time.monotonic() > self._refresh_at:
            self._refresh()
            self._refresh_at = time.monotonic() + _REFRESH_SECONDS

    def count(self, role: int, count: int) -> None:
        """This thread has added that many steps, or drawn that many items."""
        file = self._roles.files.get(role)
        if not (file and file.is_held) and self._ledger.is_open:
            self._join(role)
        self._unsettled[role] += count
        if abs(self._unsettled_steps) > self._slack / 4:
            self.settle()
        if self._waiting and -_SIGNS[role] * (self._balance + self._unsettled_steps) <= self._slack:
            self._changed.notify_all()

    def _join(self, role: int) -> None:
        files = self._roles.files
        self._is_learning |= role == LEARNER
        with self._ledger.totals() as totals:
            self._settle(totals)
            if role not in files:
                files[role] = self._ledger.role_file(role)
                if role == LEARNER and not self._ledger.has(LEARNER):
                    totals.balance = 0  # The steps so far were the warm-up.
                if role == LEARNER and ACTOR in files:
                    files[ACTOR].release()  # It may have added only to warm up.
            files[role].take(shared=True)
        self._balance = totals.balance

    def settle(self) -> None:
        if self._ledger.is_open:
            with self._ledger.totals() as totals:
                self._settle(totals)
            self._balance = totals.balance

    def _settle(self, totals: Totals) -> None:
        totals.balance += self._unsettled_steps
        totals.counts = [total + more for total, more in zip(totals.counts, self._unsettled, strict=True)]
        self._accounted += self._unsettled[ACTOR]
        self._unsettled, self._settle_at = [0, 0], time.monotonic() + _SETTLE_SECONDS
        # Steps that have arrived in the store, and that no limiter has counted, are those of plain writers.
        uncounted = self._accounted + self._contents.arrived - totals.counts[ACTOR]
        if uncounted > 0 and self._is_learning:
            totals.balance += uncounted
            totals.counts[ACTOR] += uncounted
            self._has_writers = True

    def close(self) -> None:
        self.settle()
        self._ledger.close()
        self._changed.notify_all()
