"""An episode's frames as a contact sheet, a GIF or an mp4, with all cameras side by side."""

import os
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from rollstore.codecs import pixels
from rollstore.display import alignment
from rollstore.read.columns import Column
from rollstore.read.selection import Selection
from rollstore.schema.errors import InputError, require
from rollstore.schema.spelling import argument
from rollstore.storage.failures import reported

SHEET_FRAMES, GIF_FRAMES, GIF_HEIGHT = 24, 500, 240
_DARKEST, _BLANK_SIZE = 48, (96, 96)


def flat(frame: np.ndarray) -> np.ndarray:
    """Any frame as `[H, W]` or `[H, W, 3]`. Of a stack, the newest is shown."""
    while not pixels.is_picture(frame.shape):
        frame = frame[..., -1] if frame.ndim == 3 and pixels.channels_last(frame.shape) else frame[-1]
    return pixels.to_picture(frame)


def viewable(frame: np.ndarray) -> Image.Image:
    frame = flat(frame)
    return Image.fromarray(np.ascontiguousarray(frame if frame.dtype == np.uint8 else _stretched(frame)))


def _stretched(frame: np.ndarray) -> np.ndarray:
    """Depth or labels as uint8, brighter where larger. Black is kept for what has no reading: 0, NaN and infinity."""
    with np.errstate(all="ignore"):
        values = frame.astype(np.float64)
        is_read, shown = np.isfinite(values) & (values != 0), np.zeros(frame.shape, np.uint8)
        if is_read.any():
            low, high = np.quantile(values[is_read], [0.01, 0.99], method="nearest")  # Outliers would flatten the rest.
            shares = np.nan_to_num((values[is_read] - low) / (high - low), nan=1)
            shown[is_read] = _DARKEST + (255 - _DARKEST) * shares.clip(0, 1)
    return shown


def picture(column: Column, position: int, entry: int) -> Image.Image:
    """A missing frame is black."""
    frame = column.run(position, entry, entry + 1)[0]
    column.check()
    if frame is None:
        return Image.new("RGB", _BLANK_SIZE)
    return viewable(np.asarray(frame)) if column.spec.shape else Image.fromarray(frame)


def _cameras(episode: Selection) -> dict[Column, np.ndarray]:
    """Each camera's frame at each step. One that no clock places shows its frames in order."""
    by_clock = {each["name"]: each["entries"] for each in alignment.cameras(episode) if "entries" in each}
    return {
        column: by_clock.get(name, np.arange(column.counts[0]))
        for name, column in episode.columns.items()
        if pixels.has_pixels(column.spec) and column.counts[0] > 0
    }


def _shown(camera: Column, entry: int) -> Image.Image:
    """It is black before its first frame."""
    frame = picture(camera, 0, max(entry, 0))
    return frame.convert("RGB") if entry >= 0 else Image.new("RGB", frame.size)


def _strips(cameras: dict[Column, np.ndarray], steps: np.ndarray, height: int) -> Iterator[Image.Image]:
    for step in steps.tolist():
        shown = [_shown(each, int(entries[min(step, len(entries) - 1)])) for each, entries in cameras.items()]
        widths = [max(round(each.width * height / each.height), 1) for each in shown]
        strip = Image.new("RGB", (sum(widths), height))
        for at, (each, width) in enumerate(zip(shown, widths, strict=True)):
            method = Image.Resampling.NEAREST if each.height < height else Image.Resampling.LANCZOS
            strip.paste(each.resize((width, height), method), (sum(widths[:at]), 0))
        yield strip


def write(episode: Selection, out: Path) -> None:
    """episode: a snapshot of one."""
    kind = out.suffix.lower()
    if kind not in (".png", ".gif", ".mp4"):
        raise InputError(f"{argument('out')} takes a name that ends in .png, .gif or .mp4, got {out.name!r}")
    cameras = _cameras(episode)
    if not cameras:
        raise InputError(f"episode {episode.ids[0]} has no images")
    count, fps = max(map(len, cameras.values())), episode.playing_rate()
    height = max(*(picture(each, 0, 0).height for each in cameras), 96)
    scratch = out.with_name(f".{os.getpid()}.{out.name}")
    with reported(f"write {out}"):
        try:
            if kind == ".mp4":
                _write_mp4(scratch, _strips(cameras, np.arange(count), height), fps)
            else:
                most = SHEET_FRAMES if kind == ".png" else GIF_FRAMES
                entries = np.linspace(0, count - 1, min(count, most)).round().astype(int)
                first, *others = _strips(cameras, entries, min(height, GIF_HEIGHT))
                if kind == ".png":
                    _sheet([first, *others], entries).save(scratch)
                else:
                    delay = min(max(1000 / fps * count / len(entries), 20), 1000)
                    first.save(scratch, save_all=True, append_images=others, duration=delay, loop=0)
            scratch.replace(out)
        finally:
            scratch.unlink(missing_ok=True)


def _sheet(strips: list[Image.Image], entries: np.ndarray) -> Image.Image:
    width, height = max(strip.width for strip in strips) + 4, strips[0].height + 18
    across = min(len(strips), next((count for count in (8, 6, 4, 3, 2) if count * width <= 2000), 1))
    sheet = Image.new("RGB", (across * width + 4, -(-len(strips) // across) * height + 4), "#181a1f")
    for at, (strip, entry) in enumerate(zip(strips, entries, strict=True)):
        x, y = at % across * width + 4, at // across * height + 4
        ImageDraw.Draw(sheet).text((x, y), str(entry), "white")
        sheet.paste(strip, (x, y + 14))
    return sheet


def _write_mp4(path: Path, strips: Iterator[Image.Image], fps: float) -> None:
    av = require("av", "video")
    with path.open("wb") as file, av.open(file, "w", format="mp4") as target:
        stream = target.add_stream("libx264", Fraction(fps).limit_denominator(1001), {"crf": "18"})
        for at, strip in enumerate(strips):
            if not at:
                stream.width, stream.height = (size + size % 2 for size in strip.size)
            target.mux(stream.encode(av.VideoFrame.from_image(strip.crop((0, 0, stream.width, stream.height)))))
        target.mux(stream.encode())
