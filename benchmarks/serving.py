"""Groups that 16 clients can post and batches that one can fetch: `rollstore serve` beside Atropos's server."""

import asyncio
import gzip
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp
import numpy as np
import psutil

import rollstore as rs
from benchmarks.harness import duration, header, row

CLIENTS, SECONDS, TURNS = 16, 3, 5
BATCH_SIZE, BATCHES = 64, 20
TRAINER = dict.fromkeys(("wandb_group", "wandb_project", "checkpoint_dir"), "none") | dict.fromkeys(
    ("batch_size", "max_token_len", "save_checkpoint_interval", "starting_step", "num_steps"), BATCH_SIZE
)


def _body(tokens: int) -> bytes:
    ids = np.random.default_rng(0).integers(50_000, size=(8, tokens)).tolist()
    return gzip.compress(json.dumps({"tokens": ids, "masks": ids, "scores": [1.0, -1.0] * 4}).encode())


class _Server(NamedTuple):
    url: str
    process: psutil.Process
    starting: float  # how long it took to accept connections
    store: rs.Store | None = None

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])


@contextmanager
def _running(*arguments: str) -> Iterator[_Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command, began = [sys.executable, "-m", *arguments, "--host", "127.0.0.1", "--port", str(port)], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.005)
            yield _Server(f"http://127.0.0.1:{port}", psutil.Process(process.pid), time.perf_counter() - began)
        finally:
            process.terminate()


@contextmanager
def _measured(server: _Server, costs: list[float]) -> Iterator[None]:
    """Add the seconds, and the server's CPU seconds, until all is committed."""
    began, used = time.perf_counter(), server.cpu_seconds()
    yield
    if server.store:
        len(server.store)  # A reader waits for the commit of all that has been answered.
    costs += [time.perf_counter() - began, server.cpu_seconds() - used]


async def _rest(server: _Server) -> None:
    """Merges that are still under way must not slow the other server."""
    while True:
        used = server.cpu_seconds()
        await asyncio.sleep(0.2)
        if server.cpu_seconds() - used < 0.02:
            return


async def _turn(server: _Server, body: bytes) -> list[float]:
    """Seconds and CPU seconds for a post, and then for a batch."""
    async with aiohttp.ClientSession(server.url, raise_for_status=True) as session:

        async def client() -> int:
            count, headers = 0, {"content-type": "application/json", "content-encoding": "gzip"}
            while time.perf_counter() < began + SECONDS:
                await (await session.post("/scored_data", data=body, headers=headers)).read()
                count += 1
            return count

        await session.post("/register", json=TRAINER)
        costs: list[float] = []
        stored, began = len(server.store or ()), time.perf_counter()
        with _measured(server, costs):
            posted = sum(await asyncio.gather(*(client() for _ in range(CLIENTS))))
        assert (await (await session.get("/status")).json())["queue_size"] == posted
        assert not server.store or len(server.store) == stored + 8 * posted
        await _rest(server)
        await (await session.get("/batch")).read()  # Atropos cuts its whole queue into batches at the first.
        batches = min(BATCHES, posted * 8 // BATCH_SIZE - 1)
        with _measured(server, costs):
            replies = [await (await session.get("/batch")).read() for _ in range(batches)]
        assert all(len(json.loads(reply)["batch"]) * 8 == BATCH_SIZE for reply in replies)
        await session.get("/reset_data")
        await _rest(server)
        return list(np.divide(costs, [posted, posted, batches, batches]))


def run(data: Path) -> Iterator[str]:
    data.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=data) as folder,
        _running("uvicorn", "atroposlib.api.server:app", "--log-level", "warning") as theirs,
        _running("rollstore_cli", "serve", (store := rs.open(folder, create=True)).path) as ours,
    ):
        yield header("", "Tokens a rollout", "rollstore, durable", "Atropos, in memory", "Ratio", "CPU time of each")
        servers = ours._replace(store=store), theirs
        for tokens in (128, 2048):
            turns = np.array([[asyncio.run(_turn(each, _body(tokens))) for each in servers] for _ in range(TURNS)])
            for name, at in (("Groups of 8 posted a second", 0), (f"Batches of {BATCH_SIZE} fetched a second", 2)):
                rates = 1 / turns[:, :, at]
                ratio = statistics.median(rates[:, 0] / rates[:, 1])
                used = " and ".join(map(duration, np.median(turns[:, :, at + 1], 0)))
                yield row(name, f"{tokens:,}", *(f"{each:.0f}" for each in np.median(rates, 0)), f"{ratio:.2f}x", used)
        yield f"\nA starting server accepts connections after {duration(ours.starting)}."
