"""The files `videos/<episode>/<camera>.mp4` that Diffusion Policy records beside a real robot's replay buffer."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from rollstore import codecs
from rollstore.formats.files import blaming, confined, in_order, inside, reading
from rollstore.formats.frames import Encoded, Part
from rollstore.formats.lerobot.videos import describe_stream
from rollstore.schema.errors import InputError

BUFFER = "replay_buffer.zarr"


class Cameras:
    """names: the files' names without `.mp4`. others: how many files there belong to no episode's camera."""

    def __init__(self, store: Path, lengths: Sequence[int]) -> None:
        store = store.absolute()
        self._root, self._lengths = store.parent, lengths
        found = confined(self._root, "videos").glob("[!.]*/[!.]*") if store.name == BUFFER else ()
        files, numbers = list(found), set(map(str, range(len(lengths))))
        videos = [file for file in files if file.suffix == ".mp4" and file.parent.name in numbers]
        self.names, self.others = in_order({file.stem for file in videos}), len(files) - len(videos)

    def follows_steps(self, camera: str) -> bool:
        """Whether no episode's video has another number of frames than it has steps."""
        for episode, length in enumerate(self._lengths):
            try:
                if len(self.footage(episode, camera, [])[1]) != length:
                    return False
            except InputError:  # It is reported when its episode is read.
                continue
        return True

    def footage(self, episode: int, camera: str, notes: list[str]) -> tuple[Encoded, np.ndarray]:
        """The frames as they are, and the seconds from the first to each."""
        video, name = codecs.codec("video"), f"videos/{episode}/{camera}.mp4"
        path = inside(self._root, name)
        with reading(name), path.open("rb") as file, blaming(name):
            listing, stream = video.mp4.listing(file), describe_stream(file)
        if stream.bits > 8:
            notes.append(f"episode's video {camera}.mp4 has {stream.bits} bits a channel, and is read with 8")
        if stream.has_audio:
            notes.append(f"episode's audio track in {camera}.mp4 was left out")
        first = int(np.searchsorted(listing.seconds, 0))  # A trimmed file begins with frames that are not shown.

        def parts() -> Iterator[Part]:
            with reading(name), path.open("rb") as file:
                yield from video.excerpt(file, listing.packets, first, len(listing.seconds) - first)

        return Encoded("video", (listing.header["height"], listing.header["width"], 3), parts), listing.seconds[first:]
