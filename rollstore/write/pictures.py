"""Telling pictures, which a lossy codec may have, from uint8 grids of symbols, which it would spoil,
and from other large entries, which `lossless` would shrink.
"""

import warnings

import numpy as np

from rollstore.codecs import pixels, planes

SMALLEST_PICTURE = 32
_LARGE_BYTES, _SAMPLE_BYTES = 32 << 10, 128 << 10


class Pictures:
    """What is known of the fields for which no codec is declared."""

    def __init__(self) -> None:
        self.rendered: str | None = None  # The field that holds what `render()` returns.
        self.symbols: set[str] = set()  # The fields whose space rules out a picture.
        self._guessed: set[str] = set()
        self.unhinted: set[str] = set()  # The fields that have been tried as `lossless`, or cannot be stored so.

    def hint(self, name: str, entry: np.ndarray) -> None:
        """Warn, once, if a new raw field is large and `lossless` would halve it. Only part of one entry is tried."""
        if entry.nbytes < _LARGE_BYTES or name in self.unhinted:
            return
        self.unhinted.add(name)
        unit = entry.shape[-1] if entry.ndim > 1 and entry.shape[-1] * entry.itemsize < _SAMPLE_BYTES else 1
        rows, count = entry.reshape(-1, unit), _SAMPLE_BYTES // (unit * entry.itemsize)
        sample = rows[max(len(rows) - count, 0) // 2 :][:count]
        if (sample == sample[0]).all():  # A blank first entry says nothing of those to come.
            return
        if (ratio := sample.nbytes / len(planes.encode([sample]))) >= 2:
            warnings.warn(
                f"field {name!r} takes {entry.nbytes:,} bytes an entry, and would be about {ratio:.0f} times smaller, "
                f"still exact, in a store where it is declared: fields={{{name!r}: Field(codec='lossless')}}",
                stacklevel=2,
            )

    def codec(self, name: str, shape: tuple[int, ...], wanted: str | None) -> str:
        """The codec of a new field of frames. wanted: the one that was chosen for pictures."""
        if not wanted or not pixels.is_picture(shape):
            return "lossless"
        if wanted not in ("jpeg", "video") or name == self.rendered:
            return wanted
        if name in self.symbols:
            return "lossless"
        channel = pixels.channel_axis(shape, pixels.channels_last(shape))
        is_small = min(size for at, size in enumerate(shape) if at != channel) < SMALLEST_PICTURE
        if not is_small and not self.rendered:
            return wanted
        if name not in self._guessed:
            self._guessed.add(name)
            reason = f"frames of shape {shape} may be symbols" if is_small else f"the codec is for {self.rendered!r}"
            warnings.warn(
                f"field {name!r} is kept exact and not as {wanted}, since {reason}. "
                f"If it is a picture, declare it: fields={{{name!r}: Field(codec={wanted!r})}}",
                stacklevel=2,
            )
        return "lossless"
