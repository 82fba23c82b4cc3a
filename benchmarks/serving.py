"""Groups a second that 16 clients can post to `rollstore serve`, and to Atropos's in-memory server."""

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

import aiohttp
import numpy as np

from benchmarks.harness import duration, header, row

CLIENTS, SECONDS, TURNS = 16, 3, 5
TRAINER = dict.fromkeys(("wandb_group", "wandb_project", "checkpoint_dir"), "none") | dict.fromkeys(
    ("batch_size", "max_token_len", "save_checkpoint_interval", "starting_step", "num_steps"), 8
)


def _body(tokens: int) -> bytes:
    ids = np.random.default_rng(0).integers(50_000, size=(8, tokens)).tolist()
    return gzip.compress(json.dumps({"tokens": ids, "masks": ids, "scores": [1.0, -1.0] * 4}).encode())


@contextmanager
def _running(*arguments: str) -> Iterator[tuple[str, float]]:
    """The server's address, and how long it took to accept connections."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command, began = [sys.executable, "-m", *arguments, "--host", "127.0.0.1", "--port", str(port)], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.005)
            yield f"http://127.0.0.1:{port}", time.perf_counter() - began
        finally:
            process.terminate()


async def _rate(url: str, body: bytes) -> float:
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:

        async def waiting() -> int:
            return (await (await session.get("/status")).json())["queue_size"]

        async def client() -> int:
            count, headers = 0, {"content-type": "application/json", "content-encoding": "gzip"}
            while time.perf_counter() < began + SECONDS:
                await (await session.post("/scored_data", data=body, headers=headers)).read()
                count += 1
            return count

        await session.post("/register", json=TRAINER)
        before, began = await waiting(), time.perf_counter()
        posted = sum(await asyncio.gather(*(client() for _ in range(CLIENTS))))
        taken = time.perf_counter() - began
        assert await waiting() == before + posted
        await session.get("/reset_data")
        return posted / taken


def run(data: Path) -> Iterator[str]:
    data.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=data) as folder,
        _running("uvicorn", "atroposlib.api.server:app", "--log-level", "warning") as (theirs, _),
        _running("rollstore_cli", "serve", folder) as (ours, starting),
    ):
        yield header("Groups of 8 rollouts a second", "rollstore, durable", "Atropos, in memory", "Ratio")
        for tokens in (128, 2048):
            rates = np.array([[asyncio.run(_rate(url, _body(tokens))) for url in (ours, theirs)] for _ in range(TURNS)])
            ratio = statistics.median(rates[:, 0] / rates[:, 1])
            yield row(f"{tokens:,} tokens a rollout", *(f"{each:.0f}" for each in np.median(rates, 0)), f"{ratio:.2f}x")
        yield f"\nA starting server accepts connections after {duration(starting)}."
