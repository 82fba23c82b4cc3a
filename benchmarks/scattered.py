"""Fully random and prioritised batches from data four times the memory allowed, beside those of the release."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import prepare, sources
from benchmarks.harness import ROOT, duration, forget, header, row, stretch, verdict

SECONDS = 10
_WORKS = (
    ("256 transitions of 17 + 6 floats, fully random", "uniform", prepare.large_steps),
    ("256 transitions of 376 + 17 floats, prioritised", "prioritised_wide", prepare.large_wide),
)


def run(data: Path) -> Iterator[str]:
    release, small = prepare.once(data, prepare.release), prepare.once(data, prepare.arrays).name
    yield header(f"{sources.LIMIT >> 30} GiB allowed", "A batch", f"At {prepare.RELEASE}", "Speed-up", "Target")
    for label, contender, make in _WORKS:
        folder, means = prepare.once(data, make), []
        for code in (ROOT, release):
            forget(folder)
            measured = stretch(f"ours.started:{small}:{contender}", folder, SECONDS, limit=sources.LIMIT, code=code)
            if not measured:
                raise SystemExit(f"{code} ran out of memory on {label}")
            means.append(measured.later)
        ratio = means[1] / means[0]
        yield row(label, *map(duration, means), f"{ratio:.3g}x", verdict("3.5x", ratio >= 3.5))
