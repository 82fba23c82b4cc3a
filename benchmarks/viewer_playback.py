"""Two cameras of 640x480 playing in the viewer, in Chromium, with the server on the same machine."""

import shutil
import statistics
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import rollstore as rs
from benchmarks import prepare
from benchmarks.harness import duration, header, row, verdict

FPS, SECONDS, TURNS = 30, 12, 3
STORES = {"av1": "`video`, AV1 as LeRobot wrote it", "video": "`video`", "jpeg": "`jpeg`", "lossless": "`lossless`"}
_CAMERAS = ("observation.images.cam_high", "observation.images.second")

# It presses Play, and then looks once at each picture that the browser makes of the page. A step counts as painted
# if the page names it, no camera is marked as late, and each has been drawn anew since the step before.
_COUNT = """(seconds) => new Promise((done) => {
  const [drawn, painted, cameras] = [new Set(), new Map(), [...document.querySelectorAll("figure canvas")]];
  const { drawImage } = CanvasRenderingContext2D.prototype;
  CanvasRenderingContext2D.prototype.drawImage = function (picture, ...place) {
    if (picture.width === 640 && picture.height === 480) drawn.add(this.canvas);
    drawImage.call(this, picture, ...place);
  };
  const began = performance.now();
  document.querySelector(".play").click();
  (function look() {
    const elapsed = (performance.now() - began) / 1000;
    if (elapsed >= seconds) return done({ cameras: cameras.length, painted: [...painted] });
    const step = parseInt(document.querySelector(".position").textContent);
    const isWhole = !document.querySelector("figure.stale") && (!step || cameras.every((each) => drawn.has(each)));
    if (isWhole && !painted.has(step)) painted.set(step, elapsed);
    if (painted.has(step)) drawn.clear();
    requestAnimationFrame(look);
  })();
})"""


def two_cameras(folder: Path) -> None:
    """An episode of the G1 recording, with its 26 joints. It has one camera, which is therefore taken twice."""
    rs.ingest(folder / "av1", prepare.g1_with(_CAMERAS, folder / "source"), only=[1])
    episode, names = rs.open(folder / "av1").episode(0), [name.replace(".", "/") for name in _CAMERAS]
    for codec in list(STORES)[1:]:
        fields = dict.fromkeys(names, rs.Field(codec=codec))
        store = rs.open(folder / codec, create=True)
        # The store advises against keeping camera frames without loss.
        with warnings.catch_warnings(action="ignore"), store.writer(fields, facts={"fps": FPS}) as writer:
            writer.add({name: episode[name] for name in (*names, "observation/state", "action")})


@contextmanager
def viewing(store: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "rollstore_cli", "view", str(store), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().split()[1]
        finally:
            server.terminate()


def play(browser: Any, url: str) -> tuple[float, float]:
    """The share of the frames that were due and not painted, and the seconds until the first after step 0 was."""
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    page.goto(f"{url}/#0")
    page.wait_for_selector(".chart[data-low^='-']")
    page.wait_for_selector("figure.stale", state="detached")
    page.wait_for_timeout(1000)
    found = page.evaluate(_COUNT, SECONDS)
    page.close()
    assert found["cameras"] == len(_CAMERAS)
    due = FPS * SECONDS
    return 1 - sum(step < due for step, _ in found["painted"]) / due, found["painted"][1][1]


def run(data: Path) -> Iterator[str]:
    from playwright.sync_api import sync_playwright

    folder = prepare.once(data, two_cameras)
    yield header("Two cameras at 30 frames a second", "Starts in", "Dropped", "In the worst turn", "Target")
    with sync_playwright() as playwright:
        program = shutil.which("chromium") or shutil.which("chromium-browser")
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-component-update"])
        for name, label in STORES.items():
            with viewing(folder / name) as url:
                dropped, starts = zip(*(play(browser, url) for _ in range(TURNS)), strict=True)
            figures = duration(statistics.median(starts)), f"{statistics.median(dropped):.1%}", f"{max(dropped):.1%}"
            yield row(label, *figures, verdict("under 5%", max(dropped) < 0.05))
