"""Timing contenders in turns. Each runs in a process of its own, since the peers' dependencies clash."""

import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
TOOLS = ROOT / ".tools"
QUIET = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "RL_LOGGING_LEVEL": "WARNING"}


class Timing(NamedTuple):
    """Seconds for a step in each turn."""

    turns: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.turns)

    def __str__(self) -> str:
        low, _, high = statistics.quantiles(self.turns, n=4)
        return f"{duration(self.median)} ±{(high - low) / 2 / self.median:.0%}"

    def over(self, other: "Timing") -> float:
        """The median of the ratios within turns, which a slow moment of the machine affects least."""
        return statistics.median(ours / theirs for ours, theirs in zip(self.turns, other.turns, strict=True))


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 0.9995e-3 else (1e3, "ms") if seconds < 0.9995 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def header(*cells: str) -> str:
    """Of a Markdown table whose first column is words and whose others are figures."""
    return f"{row(*cells)}\n|---|{'--:|' * (len(cells) - 1)}"


def private_mb(process: int | str = "self") -> float:
    """Memory that is not a file's, and that no other process shares."""
    lines = Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss_Anon")) / 1000


def environment(module: str) -> tuple[str, dict[str, str]]:
    """The Python and the variables for a module of contenders."""
    variables = os.environ | QUIET | {"PYTHONPATH": str(ROOT)}
    if module == "lerobot":
        variables["LD_LIBRARY_PATH"] = str(TOOLS / "ffmpeg/lib")
    return str(TOOLS / module / "bin/python") if module in ("lerobot", "torchrl") else sys.executable, variables


def race(names: list[str], folder: Path, turns: int = 15, seconds: float = 0.25) -> dict[str, Timing]:
    """names: such as "ours.uniform", with any arguments after colons."""
    processes = {}
    try:
        for name in names:
            python, variables = environment(name.partition(".")[0])
            command = [python, "-m", "benchmarks.harness", name, str(folder)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            processes[name] = subprocess.Popen(command, env=variables, text=True, bufsize=1, **pipes)
            _ask(name, processes[name], seconds)  # it checks its values first, and this turn warms it up
        times = [{name: _ask(name, process, seconds) for name, process in processes.items()} for _ in range(turns)]
    finally:
        for process in processes.values():
            process.communicate()
    return {name: Timing([turn[name] for turn in times]) for name in names}


def _ask(name: str, process: subprocess.Popen, seconds: float) -> float:
    print(seconds, file=process.stdin)
    if not (line := process.stdout.readline()):
        raise SystemExit(f"{name} failed")
    return json.loads(line)


def _contend(name: str, folder: Path) -> None:
    replies = os.fdopen(os.dup(1), "w", 1)
    os.dup2(2, 1)  # whatever a library prints
    path, *arguments = name.split(":")
    module, function = path.split(".")
    step, check = getattr(importlib.import_module(f"benchmarks.contenders.{module}"), function)(folder, *arguments)
    check()
    for line in sys.stdin:
        count, began = 0, time.perf_counter()
        while (taken := time.perf_counter() - began) < float(line):
            step()
            count += 1
        print(taken / count, file=replies)


if __name__ == "__main__":
    _contend(sys.argv[1], Path(sys.argv[2]))
