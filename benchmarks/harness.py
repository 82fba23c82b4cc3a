"""Timing contenders, in turns or over one stretch. Each has a process of its own, as the peers' dependencies clash."""

import importlib
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
TOOLS = ROOT / ".tools"
PUBLIC = ROOT.parent / "shared/data/public"
QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RL_LOGGING_LEVEL": "WARNING",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
_ENVIRONMENTS = {"lerobot": "lerobot", "torchrl": "torchrl", "shards": "loaders", "worldmodel": "loaders"}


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


class Stretch(NamedTuple):
    """Steps taken without a pause. first: the seconds of the first. read: the bytes that came from the disk."""

    first: float
    seconds: float
    steps: int
    read: int

    @property
    def mean(self) -> float:
        return self.seconds / self.steps

    @property
    def later(self) -> float:
        """The mean without the first step, which a short stretch would give too much weight."""
        return (self.seconds - self.first) / (self.steps - 1)


def verdict(target: str, met: bool) -> str:
    return f"{target}, {'met' if met else '**missed**'}"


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
    return str(TOOLS / _ENVIRONMENTS[module] / "bin/python") if module in _ENVIRONMENTS else sys.executable, variables


def script(module: str, *arguments: object) -> None:
    """Run a module of contenders in its environment, which writes its data."""
    python, variables = environment(module)
    command = [python, "-m", f"benchmarks.contenders.{module}", *map(str, arguments)]
    if (result := subprocess.run(command, env=variables, capture_output=True, text=True)).returncode:
        raise SystemExit(result.stderr)


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def forget(folder: Path) -> None:
    """Drop a folder's files from the page cache."""
    for path in _files(folder):
        with path.open("rb") as file:
            os.fdatasync(file.fileno())  # Pages that are not yet written would stay.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def load(folder: Path) -> float:
    """Read a folder's files into the page cache, with four sequential readers. Gives the bytes a second."""

    def read(path: Path, start: int) -> int:
        with path.open("rb", buffering=0) as file:
            file.seek(start)
            buffer = bytearray(1 << 20)
            return sum(file.readinto(buffer) for _ in range(min(64, (path.stat().st_size - start >> 20) + 1)))

    pieces = [(path, start) for path in _files(folder) for start in range(0, path.stat().st_size, 64 << 20)]
    began = time.perf_counter()
    with ThreadPoolExecutor(4) as pool:
        return sum(pool.map(read, *zip(*pieces, strict=True))) / (time.perf_counter() - began)


@contextmanager
def _limited(size: int) -> Iterator[Path]:
    """A control group inside this process's own, whose memory is limited, its share of the page cache included."""
    own = {line.split(":")[1]: line.split(":", 2)[2] for line in Path("/proc/self/cgroup").read_text().splitlines()}
    kind, limit = ("memory", "memory.limit_in_bytes") if "memory" in own else ("", "memory.max")
    group = Path(f"/sys/fs/cgroup/{kind}{own[kind]}/rollstore-benchmark-{os.getpid()}")
    try:
        group.mkdir()
        (group / limit).write_text(str(size))
    except OSError as error:
        raise SystemExit(f"this benchmark needs a control group with a memory limit: {error}") from error
    else:
        yield group
    finally:
        if group.exists():
            while (group / "cgroup.procs").read_text():  # Workers outlive their parent by a moment.
                time.sleep(0.1)
            group.rmdir()


def stretch(
    name: str, folder: Path, seconds: float, steps: int = sys.maxsize, limit: int | None = None, code: Path = ROOT
) -> Stretch | None:
    """Time a contender from its first step, for `seconds` after it or `steps` in all. None if it ran out of memory.

    limit: the bytes of memory allowed. code: the folder that rollstore is imported from.
    """
    python, variables = environment(name.partition(".")[0])
    command = [python, "-m", "benchmarks.harness", name, str(folder), str(seconds), str(steps)]
    with _limited(limit) if limit else nullcontext() as group:
        enter = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"] if group else []
        result = subprocess.run([*enter, *command], env=variables, cwd=code, capture_output=True, text=True)
    if limit and (result.returncode == -signal.SIGKILL or "killed by signal: Killed" in result.stderr):
        return None
    if result.returncode:
        raise SystemExit(f"{name} failed:\n{result.stderr}")
    return Stretch(*json.loads(result.stdout))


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


def _bytes_read() -> int:
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["read_bytes"])


def _keep_stepping(step: Callable[[], object], seconds: float, steps: int) -> Stretch:
    before, began = _bytes_read(), time.perf_counter()
    step()
    count, first = 1, time.perf_counter() - began
    while (taken := time.perf_counter() - began) < first + seconds and count < steps:
        step()
        count += 1
    return Stretch(first, taken, count, _bytes_read() - before)


def _contend(name: str, folder: Path, bounds: list[str]) -> None:
    replies = os.fdopen(os.dup(1), "w", 1)
    os.dup2(2, 1)  # whatever a library prints
    path, *arguments = name.split(":")
    module, function = path.split(".")
    step, check = getattr(importlib.import_module(f"benchmarks.contenders.{module}"), function)(folder, *arguments)
    if bounds:
        measured = _keep_stepping(step, float(bounds[0]), int(bounds[1]))
        check()  # It comes last, since it would warm the cache.
        print(json.dumps(measured), file=replies)
        return
    check()
    for line in sys.stdin:
        count, began = 0, time.perf_counter()
        while (taken := time.perf_counter() - began) < float(line):
            step()
            count += 1
        print(taken / count, file=replies)


if __name__ == "__main__":
    _contend(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
