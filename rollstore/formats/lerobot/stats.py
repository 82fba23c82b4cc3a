"""The statistics by which LeRobot normalises: the whole dataset's, and each episode's for its editing tools."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from rollstore.analysis.stats import Stats
from rollstore.codecs import pixels
from rollstore.formats.arrow import nested
from rollstore.formats.interface import Export
from rollstore.schema.field import Spec

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_LEVELS = np.array(list(_QUANTILES.values()))
_NAMES = ("min", "max", "mean", "std", *_QUANTILES)  # the rows of an array of figures
_FRAMES_IN_ALL, _FRAMES_AN_EPISODE = 200, 8  # the least that are sampled


class Statistics:
    """As in LeRobot, figures are by an entry's last dimension.

    Those of frames are from a sample: in 0..1, or for depth as stored.
    """

    def __init__(self, export: Export, specs: dict[str, Spec], features: dict[str, Any]) -> None:
        self._export, self._specs = export, specs
        self._selection, self._lengths = export.selection, export.selection.lengths.astype(np.int64)
        self._steps = int(self._lengths.sum())
        self._cameras = {key: each["shape"][2] for key, each in features.items() if each["dtype"] in ("image", "video")}
        colours = {key: channels for key, channels in self._cameras.items() if specs[key].dtype == "uint8"}
        self._histograms = {key: np.zeros((channels, 256)) for key, channels in colours.items()}
        self._episodes: dict[str, list[np.ndarray]] = {key: [] for key in self._cameras}

    def add_values(self, key: str, values: np.ndarray) -> None:
        """The next episode's entries of a feature."""
        values = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1).astype(np.float64)
        with warnings.catch_warnings(action="ignore"):  # NumPy warns of a dimension that is all NaN.
            if np.isnan(values).any():
                moments = [each(values, 0) for each in (np.nanmin, np.nanmax, np.nanmean, np.nanstd)]
                quantiles = np.nanquantile(values, _LEVELS, 0)
            else:
                moments = [values.min(0), values.max(0), values.mean(0), values.std(0)]
                quantiles = np.quantile(values, _LEVELS, 0)
        self._episodes.setdefault(key, []).append(np.vstack([*moments, quantiles]))

    def add_frames(self, position: int) -> None:
        """The next episode's frames of every camera."""
        length = int(self._lengths[position])
        count = max(_FRAMES_AN_EPISODE, _FRAMES_IN_ALL * length // self._steps)
        steps = np.unique(np.linspace(0, length - 1, count).astype(np.int64)).tolist()
        for key in self._cameras:
            column = self._selection.columns[self._specs[key].name]
            frames = (column.run(position, step, step + 1)[0] for step in steps)
            pictures = (np.atleast_3d(pixels.to_picture(frame))[::4, ::4] for frame in frames)
            if key not in self._histograms:
                depths = np.concatenate([picture.ravel() for picture in pictures]).astype(np.float64)
                self.add_values(key, np.where(np.isfinite(depths), depths, np.nan))
                continue
            total, histogram = self._histograms[key], np.zeros_like(self._histograms[key])
            for picture in pictures:
                histogram += [np.bincount(each.ravel(), minlength=256) for each in np.moveaxis(picture, 2, 0)]
            total += histogram * length / len(steps)
            self._episodes[key].append(_of_histogram(histogram))

    def _shaped(self, key: str, figures: np.ndarray) -> np.ndarray:
        return figures[..., None, None] if key in self._cameras else figures

    def episode_columns(self) -> Iterator[tuple[str, pa.Array]]:
        for key, figures in self._episodes.items():
            if "image" in key and key not in self._cameras:
                self._export.progress.note(f"{key!r} has 'image' in its name, so LeRobot's tools drop its statistics")
                continue  # They would fail on any but those of pictures.
            for name, values in zip(_NAMES, np.stack(figures, 1), strict=True):
                yield f"stats/{key}/{name}", nested(self._shaped(key, values), fixed=False)
            yield f"stats/{key}/count", nested(self._lengths[:, None], fixed=False)

    def overall(self) -> dict[str, dict[str, Any]]:
        """The content of `stats.json`."""
        return {
            key: dict(zip(_NAMES, self._shaped(key, self._overall(key)).tolist(), strict=True))
            | {"count": [self._steps]}
            for key in self._episodes
        }

    def _overall(self, key: str) -> np.ndarray:
        if key in self._histograms:
            return _of_histogram(self._histograms[key])
        if key in self._specs and len(self._specs[key].shape) < 2:
            found = Stats(self._selection, self._specs[key].name)
            return np.reshape(
                [found.min, found.max, found.mean, found.std, *found.quantile(_LEVELS.tolist())], (len(_NAMES), -1)
            )
        return _combined(np.stack(self._episodes[key], 1), self._lengths)


def _of_histogram(counts: np.ndarray) -> np.ndarray:
    """counts: `[channels, 256]`"""
    levels, shares = np.arange(256) / 255, counts / counts.sum(1, keepdims=True)
    mean = shares @ levels
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1))
    low, high = levels[(counts > 0).argmax(1)], levels[::-1][(counts[:, ::-1] > 0).argmax(1)]
    return np.vstack([low, high, mean, std, levels[(shares.cumsum(1) >= _LEVELS[:, None, None]).argmax(2)]])


def _combined(figures: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """figures: `[names, episodes, width]`. As in LeRobot, a quantile is the outermost of the episodes' own."""
    low, high, means, stds, *quantiles = figures
    weights = lengths[:, None] * ~np.isnan(means)
    with np.errstate(all="ignore"):
        mean = np.nansum(means * weights, 0) / weights.sum(0)
        std = np.sqrt(np.nansum((stds**2 + (means - mean) ** 2) * weights, 0) / weights.sum(0))
    outermost = [
        (np.fmin if level <= 0.5 else np.fmax).reduce(each) for level, each in zip(_LEVELS, quantiles, strict=True)
    ]
    return np.vstack([np.fmin.reduce(low), np.fmax.reduce(high), mean, std, *outermost])
