"""What the committed store in format 2 holds: `python -m tests.format.contents_2 FOLDER` writes it.

Once a release has written format 2, the committed store must never be written again.
"""

import shutil
import sys
from pathlib import Path

import rollstore as rs
from tests import streams

STORE = Path(__file__).with_name("store-2")
INTERRUPTED = streams.episode(2, 1)  # episode 4, at 20 frames a second where the others have 10
UNCLOCKED = {  # episode 5. Its steps go by the frame rate, so a trim moves the other clock.
    "action": streams.numbers("float32", 4, 2),
    "reward": streams.numbers("float32", 4),
    "imu/time": streams.episode(4)["imu/time"],
}
TRIMS = {0: (2, 4), 5: (1, 3)}


def misnamed(fields):
    return {"terms" if name == "words" else name: value for name, value in fields.items()}


def write(path):
    store = rs.open(path, create=True)
    # `words` is recorded under another name, and `value` takes the name of a shared field that was dropped.
    with store.writer(misnamed(streams.FIELDS) | {"value": rs.Field(shared=True)}, facts={"fps": 10}) as writer:
        for fields in streams.EPISODES:
            writer.add(misnamed(fields) | {"value": [1] * len(fields["action"])})
    store.rename("terms", "words")
    store.drop("value")
    store.tag("before")
    # Declared so, the column is the one that recovery makes.
    with store.writer({"interrupted": rs.Field(axis="episode", dtype="bool")}, facts={"fps": 20}) as writer:
        writer.add(INTERRUPTED, interrupted=True)
    streams.annotate(store)
    store.tag("whole")
    with store.writer(facts={"fps": 10}) as writer:
        writer.add(UNCLOCKED)
    store.annotate("terminated", {5: True})
    store.trim(TRIMS)


if __name__ == "__main__":
    write(sys.argv[1])
    for folder in Path(sys.argv[1], "_rollstore").iterdir():  # Locks, leases and second copies are no part of the data.
        if folder.suffix != ".json":
            shutil.rmtree(folder) if folder.is_dir() else folder.unlink()
