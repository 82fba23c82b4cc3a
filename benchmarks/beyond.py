"""`memory=` on data four times the memory allowed, beside the same data in memory, the disk and other loaders."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import rollstore as rs
from benchmarks import prepare, sources
from benchmarks.harness import Stretch, duration, forget, header, load, row, script, stretch, verdict

MEMORY = 400e6  # The process itself takes about as much of the limit again.
SECONDS, PEER_SECONDS = 20, 4
_WORKS = {
    "transitions": ("256 transitions", "uniform", prepare.large_steps),
    "windows": ("64 windows of 32 steps", "windows", prepare.large_steps),
    "rollouts": ("64 token rollouts, padded", "rollouts", prepare.large_rollouts),
}
_LOADERS = {"litdata": "litdata", "mosaic": "MosaicML Streaming"}


def _epoch(work: str, folder: Path) -> tuple[int, int]:
    """Its batches, and the bytes of the arrays that it reads."""
    if work == "rollouts":
        items = len(rs.Episodes(rs.open(folder / "rollouts").select()))
        size = items // sources.ROLLOUTS * sum(values.nbytes for each in sources.rollouts() for values in each.values())
    else:
        episodes = len(rs.Episodes(rs.open(folder / "steps").select()))
        items = episodes * (sources.LENGTH if work == "transitions" else sources.LENGTH - sources.WINDOW + 1)
        size = episodes * sum(values[0].nbytes for values in sources.episodes())
    return items // sources.BATCHES[work], size


def _in_memory(contender: str, folder: Path) -> tuple[float, str]:
    """Seconds for a fully shuffled batch, and a note.

    A stretch that went to the disk would flatter `memory=`, and is void. Some virtual machines take back their page
    cache unasked, and there one lap stands in, which is faster than the whole and so harder to match.
    """
    for place, note in ((folder, ""), (folder, ""), (folder.with_name(prepare.arrays.__name__), " (one lap)")):
        measured = stretch(f"ours.warmed:{contender}", place, 3)
        if measured.read < 1e6:
            return measured.mean, note
    raise SystemExit(f"{folder} does not stay in the page cache")


def _ours(work: str, data: Path) -> tuple[Stretch, str]:
    label, contender, make = _WORKS[work]
    folder, small = prepare.once(data, make), prepare.once(data, prepare.arrays).name
    batches, size = _epoch(work, folder)
    forget(folder)
    disk = load(folder)
    within, note = _in_memory(contender, folder)
    forget(folder)
    ours = stretch(f"ours.started:{small}:{contender}:{MEMORY}", folder, SECONDS, batches, sources.LIMIT)
    if not ours:
        raise SystemExit(f"rollstore ran out of memory on {label}")
    ratio, rate = ours.mean / within, size / batches / ours.mean
    times = duration(within) + note, duration(ours.mean), f"{ratio:.2f}x", duration(ours.first)
    rates = f"{ours.read / 1e9:.1f} GB", f"{rate / 1e9:.2f} GB/s", f"{disk / 1e9:.2f} GB/s"
    return ours, row(label, *times, *rates, verdict("1.5x or 70%", ratio <= 1.5 or rate >= 0.7 * disk))


def _cold(name: str, folder: Path, limit: int | None = sources.LIMIT) -> Stretch | None:
    forget(folder)
    return stretch(name, folder, PEER_SECONDS, limit=limit)


def _loaders(work: str, data: Path) -> dict[str, Stretch | None]:
    laps, found = prepare.once(data, prepare.shards), {}
    for peer, label in _LOADERS.items():
        with tempfile.TemporaryDirectory(dir=data) as folder:
            script("shards", "repeat", laps / f"{peer}-{work}", folder)
            limit = sources.LIMIT
            for workers in (0, 2):
                name, setting = f"shards.{peer}:{work}:{workers}", f"{label}, {workers or 'no'} workers"
                if limit:
                    found[setting] = _cold(name, Path(folder))
                    limit = limit if found[setting] else None
                if not limit:
                    found[f"{setting}, with no limit"] = _cold(name, Path(folder), None)
    return found


def _torchrl(data: Path) -> dict[str, Stretch | None]:
    found = {}
    for works in (("transitions", "windows"), ("rollouts",)):
        with tempfile.TemporaryDirectory(dir=data) as folder:
            script("torchrl", folder, works[0])
            found |= {work: _cold(f"torchrl.large:{work}", Path(folder)) for work in works}
    return found


def _beside(work: str, ours: Stretch, peer: str, theirs: Stretch | None, target: int | None) -> str:
    if not theirs:
        return row(_WORKS[work][0], duration(ours.mean), peer, "out of memory", "", "", "")
    ratio = theirs.later / ours.mean
    judged = verdict(f"{target}x", ratio >= target) if target else ""
    times = duration(theirs.later), duration(theirs.first)
    return row(_WORKS[work][0], duration(ours.mean), peer, *times, f"{ratio:,.1f}x", judged)


def run(data: Path) -> Iterator[str]:
    times = "All in memory", "With `memory=`", "Ratio", "First batch"
    yield header(f"{sources.LIMIT >> 30} GiB allowed", *times, "Read", "Data used", "The disk", "Target")
    ours = {}
    for work in _WORKS:
        ours[work], line = _ours(work, data)
        yield line
    yield "\n" + header("The same", "rollstore", "Peer", "Its time", "Its first batch", "Speed-up", "Target")
    torchrl = _torchrl(data)
    for work in _WORKS:
        loaders = _loaders(work, data)
        fastest = min(filter(None, loaders.values()), key=lambda each: each.later, default=None)
        for peer, theirs in loaders.items():
            yield _beside(work, ours[work], peer, theirs, 3 if theirs is fastest else None)
        yield _beside(work, ours[work], "TorchRL memmap", torchrl[work], 50)
