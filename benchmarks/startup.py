"""How long `rollstore query` takes on a small store, beside a program that only imports DuckDB and Lance."""

import compileall
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import rollstore as rs
from benchmarks.harness import ROOT, Timing, header, row, verdict

_TURNS = 15


def _seconds(*arguments: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True, cwd=ROOT)
    return time.perf_counter() - began


def run(data: Path) -> Iterator[str]:
    for package in ("rollstore", "cli"):  # pip does this when it installs, and has done it for DuckDB and Lance.
        compileall.compile_dir(ROOT / package, quiet=1)
    with tempfile.TemporaryDirectory() as store:
        rs.ingest(store, "CartPole-v1", seed=0)
        query = "-m", "rollstore_cli", "query", store, "select count(*) from steps"
        turns = [(_seconds(*query), _seconds("-c", "import duckdb, lance")) for _ in range(_TURNS + 1)]
    ours, theirs = (Timing(list(each)) for each in zip(*turns[1:], strict=True))
    ratio = ours.over(theirs)
    yield header("A small store", "Its time", "`import duckdb, lance`", "Ratio", "Target")
    yield row("`rollstore query`", ours, theirs, f"{ratio:.3g}x", verdict("1.2x", ratio <= 1.2))
