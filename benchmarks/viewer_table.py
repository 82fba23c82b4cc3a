"""How long the viewer takes to answer for a page of a million episodes."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import rollstore as rs
from benchmarks.harness import duration, header, row, verdict
from tests.support import Server
from tests.viewer.million import TASKS, fill_many

EPISODES, TARGET, _TURNS = 1_000_000, 0.5, 7


def _cases(returns: np.ndarray) -> Iterator[tuple[str, dict, np.ndarray]]:
    """Each request, with the ids that it must give."""
    ids, best = np.arange(EPISODES), np.argsort(-returns, kind="stable")
    by_return, tasks = {"order": "total_reward", "descending": 1}, np.array(TASKS)[ids % len(TASKS)]
    yield "the first page", {}, ids[:50]
    yield "the last page", {"page": EPISODES // 50 - 1}, ids[-50:]
    yield "sorted by return", by_return, best[:50]
    yield "sorted by return, the last page", by_return | {"page": EPISODES // 50 - 1}, best[-50:]
    yield "sorted by a text", {"order": "task"}, np.argsort(tasks, kind="stable")[:50]
    yield "`total_reward > 0`", {"where": "total_reward > 0"}, ids[returns > 0][:50]
    yield "`task like '%cup'`", {"where": "task like '%cup'"}, ids[np.char.endswith(tasks, "cup")][:50]
    yield "`good is null`, sorted by return", by_return | {"where": "good is null"}, best[best % 100 > 0][:50]


def run(data: Path) -> Iterator[str]:
    yield header(f"A page of {EPISODES:,} episodes", "Median", "Slowest", "Target")
    data.mkdir(parents=True, exist_ok=True)
    returns = np.random.default_rng(0).normal(size=EPISODES).astype(np.float32)
    with tempfile.TemporaryDirectory(dir=data) as folder:
        fill_many(store := rs.open(Path(folder) / "store", create=True), returns)
        store.annotate("good", dict.fromkeys(range(0, EPISODES, 100), True))
        with Server("view", store.path, Path(folder) / "log") as viewer:
            for label, parameters, expected in _cases(returns):
                times = []
                for _ in range(_TURNS + 1):
                    began = time.perf_counter()
                    rows = viewer.client.get("/api/table", params=parameters).raise_for_status().json()["rows"]
                    times.append(time.perf_counter() - began)
                    assert [each[0] for each in rows] == expected.tolist(), label
                median, slowest = float(np.median(times[1:])), max(times[1:])
                yield row(label, duration(median), duration(slowest), verdict(duration(TARGET), median < TARGET))
