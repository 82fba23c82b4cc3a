"""Print the tables of docs/benchmarks.md."""

import argparse
import importlib
from pathlib import Path

from benchmarks import peers
from benchmarks.harness import TOOLS, verdict

OTHERS = ("growth", "startup", "upkeep", "serving", "bucket", "commits", "check", "clocks", "demonstration")
OTHERS += ("collators", "beyond", "scattered", "video", "pusht", "shuffle", "imports", "sharing", "hindsight")
OTHERS += ("sequences", "viewer_table", "viewer_playback", "sb3_dqn", "sb3_atari")


def draw(path: Path, results: list[tuple[peers.Row, float]]) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8.5, 0.27 * len(results) + 0.9), layout="constrained")
    for at, (row, ratio) in enumerate(results):
        axes.barh(at, ratio - 1, left=1, color="#c4320a" if ratio < (row.target or 0) else "#2f62d9")
        axes.annotate(
            f"{ratio:.3g}x", (max(ratio, 1, row.target or 0), at), (5, 0), textcoords="offset points", va="center"
        )
        if row.target:
            axes.plot(row.target, at, "|", color="black", markersize=14)
    axes.set_yticks(range(len(results)), [f"{row.work} / {row.peer}".replace("`", "") for row, _ in results])
    axes.set(xscale="log", xlim=(0.4, 900), xlabel="times as fast as the peer; a mark is a target")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("names", nargs="*", help=f"some of {', '.join([*peers.RACES, 'sizes', *OTHERS])}; by default all")
parser.add_argument("--data", type=Path, default=TOOLS / "bench", help="where the data is kept, about 35 GB")
parser.add_argument("--chart", type=Path, help="also draw the ratios into this file")
arguments = parser.parse_args()
names, data, results = arguments.names or [*peers.RACES, "sizes", *OTHERS], arguments.data.absolute(), []
if unknown := set(names) - {*peers.RACES, "sizes", *OTHERS}:
    parser.error(f"there is no benchmark {min(unknown)}")

for name in (name for name in names if name in peers.RACES):
    if not results:
        print("| Work | rollstore | Peer | Its time | Speed-up | Target |\n|---|--:|---|--:|--:|---|")
    for row, ours, theirs in peers.run(name, data):
        results.append((row, ratio := theirs.over(ours)))
        judged = verdict(f"{row.target:.2g}x", ratio >= row.target) if row.target else ""
        print(f"| {row.work} | {ours} | {row.peer} | {theirs} | {ratio:.3g}x | {judged} |", flush=True)
if arguments.chart:
    draw(arguments.chart, results)
if "sizes" in names:
    print(
        "\n| Frames | On disk, each |\n|---|--:|",
        *(f"| {label} | {size} |" for label, size in peers.sizes(data)),
        sep="\n",
    )
for name in (name for name in names if name in OTHERS):
    print()
    for line in importlib.import_module(f"benchmarks.{name}").run(data):
        print(line, flush=True)
