"""What the committed store holds. It was written once, by `python -m tests.format.contents FOLDER`."""

import base64
import datetime
import sys
from pathlib import Path

import numpy as np

import rollstore as rs
from rollstore.server.exchange import Exchange
from tests.support import DTYPES, picture, ramp_frames

STORE = Path(__file__).with_name("store-1")
FACTS = {"fps": 10, "robot": {"arms": 2}}
LOSSY = ("observation/jpeg", "observation/video", "grey_jpeg")
FIELDS = {
    "observation/jpeg": rs.Field(codec="jpeg"),
    "observation/video": rs.Field(codec="video"),
    "grey_jpeg": rs.Field(codec="jpeg"),
    "grid": rs.Field(codec="raw"),
    "action": rs.Field(names=["x", "y"]),
    "prompt": rs.Field(axis="prompt"),
    "photos": rs.Field(axis="photo"),
}
PHOTOS = [("PNG", (200, 30, 30), (5, 4)), ("JPEG", (30, 200, 30), (16, 8)), ("WEBP", (30, 30, 200), (8, 16))]


def counting(dtype, *shape):
    return (np.arange(np.prod(shape)) % (2 if dtype == np.bool_ else 97)).astype(dtype).reshape(shape)


def moving_dot(count, *shape):
    """The last frame has nothing in common with the first."""
    frames = np.tile(counting(np.uint8, *shape), (count, *[1] * len(shape)))
    frames.reshape(count, -1)[np.arange(count), np.arange(count)] = 255
    frames[-1] += 100
    return frames


def episode(steps, final):
    seen = steps + final
    return {
        "observation/state": counting(np.float32, seen, 2, 3),
        "observation/lossless": moving_dot(seen, 8, 8, 3),
        "observation/jpeg": ramp_frames(seen, (16, 16, 3)),
        "observation/video": ramp_frames(seen, (16, 16, 3)),
        "odd_frames": moving_dot(steps, 9, 9),
        "grey_jpeg": ramp_frames(steps, (1, 8, 8)),
        "grid": counting(np.uint8, steps, 8, 8),
        "action": counting(np.float64, steps, 2),
        "reward": np.full(steps, 0.5, np.float32),
        "said": ["", "é", "two\nlines"][:steps] + ["more"] * (steps - 3),
        "prompt": counting(np.int32, 5),
        **{f"as/{dtype.name}": counting(dtype, steps) for dtype in DTYPES},
    }


ATTRIBUTES = {
    "terminated": True,
    "group_id": 7,
    "policy_version": 3,
    "source": "a script",
    "source_key": "first",
    "created_at": datetime.datetime(2026, 1, 2, 3, 4, 5, 6, datetime.UTC),
    "metadata": {"nested": [1, None, "ü"]},
    "task": "pick",
    "seed": 2**63 + 1,
    "success": False,
    "speed": 0.25,
    "goal": counting(np.float32, 3),
}
# By id. Episode 1 is deleted after the tag, and episode 3 has a field that was added later.
EPISODES = {
    0: (episode(8, True), ATTRIBUTES),
    1: (episode(2, True), {"total_reward": 9.0}),
    2: (episode(3, False), {"truncated": True}),
    3: ({"late": counting(np.int16, 1, 2)}, {}),
    4: ({}, {"task": "no steps"}),
}
# By name: the axis to declare, and values by id.
ANNOTATIONS = {
    "good": (None, {0: True, 2: False}),
    "label é/x": (None, {2: "blurred"}),
    "priority": (None, {2: np.array([1, np.nan, 3])}),
    "caption": (None, {2: ["a", "b", "c"]}),
    "embedding": ("episode", {0: counting(np.float32, 4)}),
    "weights": ("prompt", {0: counting(np.float16, 5)}),
    "reward": (None, {2: counting(np.float32, 3)}),
    "task": (None, {0: "place"}),
}
TRAINER = {"batch_size": 2, "max_token_len": 9, "starting_step": 4}


def group(picture_file):
    """It is posted twice, as episodes 5 to 8, and served once."""
    return {
        "tokens": [[1, 2], [3]],
        "masks": [[-100, 2], [3]],
        "scores": [1.0, None],
        "messages": [[{"role": "user", "content": "hi"}], "plain"],
        "images": [base64.b64encode(picture_file).decode(), None],
        "unknown": {"kept": True},
    }


def write(path):
    store = rs.open(path, create=True)
    with store.writer(FIELDS, facts=FACTS) as writer:
        for number, (fields, attributes) in EPISODES.items():
            photos = [picture(colour, size, format) for format, colour, size in PHOTOS]
            writer.add(fields | ({} if number else {"photos": photos}), **attributes)
            if number == 2:
                writer.flush()
                store.tag("before")
    store.delete("id = 1")
    for name, (axis, values) in ANNOTATIONS.items():
        store.annotate(name, values, axis=axis)
    exchange = Exchange(store)
    exchange.register_trainer(TRAINER)
    exchange.post([group(picture())] * 2)
    exchange.batch()
    exchange.close()


if __name__ == "__main__":
    write(sys.argv[1])
