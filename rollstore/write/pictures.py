"""Telling pictures, which a lossy codec may have, from uint8 grids of symbols, which it would spoil."""

import warnings

from rollstore.codecs import pixels

SMALLEST_PICTURE = 32


class Pictures:
    """What is known of the fields for which no codec is declared."""

    def __init__(self) -> None:
        self.rendered: str | None = None  # The field that holds what `render()` returns.
        self.symbols: set[str] = set()  # The fields whose space rules out a picture.
        self._guessed: set[str] = set()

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
