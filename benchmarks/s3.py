"""An S3 server on loopback, which can also be reached as if from afar."""

import asyncio
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.services import S3

DELAY = 0.02


async def _carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float) -> None:
    """Every byte arrives `delay` later, however many are on their way."""
    loop = asyncio.get_running_loop()
    with suppress(ConnectionError):
        while piece := await reader.read(1 << 20):
            loop.call_at(loop.time() + delay, writer.write, piece)
    loop.call_at(loop.time() + delay, writer.close)


def _afar(port: int) -> int:
    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            answers, requests = await asyncio.open_connection("127.0.0.1", port)
        except ConnectionError:
            return writer.close()
        await asyncio.gather(_carry(reader, requests, DELAY), _carry(answers, writer, 0))

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(join, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return server.sockets[0].getsockname()[1]


@contextmanager
def running(data: Path) -> Iterator[tuple[S3, dict[str, dict[str, str]]]]:
    """The server, and the storage options for each way to it."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    data.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=data) as folder:
        server = S3(folder)
        try:
            time.sleep(15)  # SeaweedFS stalls on writes while it settles
            far = server.options | {"endpoint": f"http://127.0.0.1:{_afar(server.port)}"}
            yield server, {"bucket on loopback": server.options, f"bucket {DELAY * 1000:.0f} ms away": far}
        finally:
            server.kill()
