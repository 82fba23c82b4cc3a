"""Group commit: the posts that arrive while one record of the log is being synced share the next."""

import asyncio
from collections.abc import Sequence

from rollstore.write.log import WriteAheadLog
from rollstore.write.logged import Episodes


class Rounds:
    """It lives on the event loop. Handing each post to a thread by itself would cost more than reading it does."""

    def __init__(self, log: WriteAheadLog) -> None:
        self._log = log
        self._arrived: list[tuple[Sequence[Episodes], asyncio.Future[list[int]]]] = []
        self._writer: asyncio.Task[None] | None = None

    def write(self, episodes: Sequence[Episodes]) -> asyncio.Future[list[int]]:
        """Their ids, once they are durable."""
        done: asyncio.Future[list[int]] = asyncio.get_running_loop().create_future()
        self._arrived.append((episodes, done))
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write_all())
        return done

    async def _write_all(self) -> None:
        while self._arrived:
            posts, self._arrived = self._arrived, []
            try:
                ids = await asyncio.to_thread(self._log.write, [each for episodes, _ in posts for each in episodes])
            except Exception as error:
                for _, done in posts:
                    if not done.cancelled():
                        done.set_exception(error)
                continue
            stop = 0
            for episodes, done in posts:
                start, stop = stop, stop + sum(len(each.lengths) for each in episodes)
                if not done.cancelled():
                    done.set_result(ids[start:stop])
