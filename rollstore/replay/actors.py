"""Whose steps are whose. Each thread is an actor, and so is each `Actor` that a user asks for."""

import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec

from rollstore.replay.episode import LiveEpisode

Latest = dict[int, LiveEpisode]  # an actor's last episode in each of its environments
_Arguments = ParamSpec("_Arguments")
MOST_ENDED_THREADS = 64


class _Local(threading.local):
    latest: Latest | None = None


class Actors:
    """The episodes of a thread that has ended stay open, since the next thread may go on with its environment."""

    def __init__(self) -> None:
        self.local = _Local()
        self._threads: dict[threading.Thread, Latest] = {}  # oldest first
        self._given: list[tuple[weakref.ref[Actor[Any]], Latest]] = []

    def enrol_thread(self) -> Latest:
        latest: Latest = {}
        self.local.latest = self._threads[threading.current_thread()] = latest
        return latest

    def enrol(self, actor: "Actor[Any]", latest: Latest) -> None:
        self._given.append((weakref.ref(actor), latest))

    def episodes(self) -> Iterator[LiveEpisode]:
        for latest in (*self._threads.values(), *(latest for _, latest in self._given)):
            yield from latest.values()

    def inherit(self, latest: Latest, env: int, seen: dict[str, Any]) -> LiveEpisode | None:
        """For a thread's first step: the episode of an ended thread that led to this observation."""
        if latest is not self._threads.get(threading.current_thread()):
            return None
        for thread, left in reversed(self._threads.items()):
            episode = None if thread.is_alive() else left.get(env)
            if episode and episode.may_go_on and episode.continues_with(seen):
                latest[env] = left.pop(env)
                return episode
        return None

    def take_over(self) -> LiveEpisode | None:
        """For a new environment: the last episode of one whose actor has gone, from which windows may run on."""
        gone = [latest for thread, latest in self._threads.items() if not thread.is_alive()]
        for left in gone + [latest for actor, latest in self._given if not actor()]:
            for env, episode in left.items():
                if not episode.may_go_on:
                    return left.pop(env)
        return None

    def is_another_threads(self, latest: Latest, env: int, seen: dict[str, Any]) -> bool:
        """Whether an open episode of another thread led to this observation."""
        others = (each.get(env) for each in self._threads.values() if each is not latest)
        return any(episode and episode.is_open and episode.continues_with(seen) for episode in others)

    def forsaken(self) -> list[LiveEpisode]:
        """The open episodes that nobody will go on with. It forgets all but the latest actors that have gone."""
        ended = [thread for thread in self._threads if not thread.is_alive()]
        unfinished = [thread for thread in ended if any(each.may_go_on for each in self._threads[thread].values())]
        finished = [thread for thread in ended if self._threads[thread] and thread not in unfinished]
        kept = {*unfinished[-MOST_ENDED_THREADS:], *finished[-MOST_ENDED_THREADS:]}  # for `inherit` and `take_over`
        dropped = [thread for thread in ended if thread not in kept]
        for thread in dropped:
            if not _open_in(self._threads[thread]):
                del self._threads[thread]
        living = {id(latest): (actor, latest) for actor, latest in self._given if actor()}
        gone = [(actor, latest) for actor, latest in self._given if latest and id(latest) not in living]
        older, newer = gone[:-MOST_ENDED_THREADS], gone[-MOST_ENDED_THREADS:]
        self._given = [*(each for each in older if _open_in(each[1])), *newer, *living.values()]
        left = [self._threads.get(thread, {}) for thread in dropped]
        left += [latest for actor, latest in self._given if not actor()]
        return [episode for latest in left for episode in _open_in(latest)]


def _open_in(latest: Latest) -> list[LiveEpisode]:
    return [episode for episode in latest.values() if episode.is_open]


class Actor(Generic[_Arguments]):
    """One environment's or vector environment's way into a replay buffer, from `ReplayBuffer.actor`."""

    def __init__(self, actors: Actors, add: Callable[_Arguments, None]) -> None:
        self._actors, self._add = actors, add
        self._latest: Latest = {}
        actors.enrol(self, self._latest)

    def add(self, *step: _Arguments.args, **fields: _Arguments.kwargs) -> None:
        """Copy a step into this actor's episodes, whichever thread calls it.

        Args:
            *step: The positional arguments of `ReplayBuffer.add`.
            **fields: Its keyword arguments.
        """
        local = self._actors.local
        own, local.latest = local.latest, self._latest
        try:
            self._add(*step, **fields)
        finally:
            local.latest = own
