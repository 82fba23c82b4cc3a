"""Writing RLDS datasets as TensorFlow Datasets does, without it."""

import io
import json
import struct

import google_crc32c
import numpy as np
from PIL import Image


def tensor(dtype, *shape, encoding="none"):
    return {"tensor": {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype, "encoding": encoding}}


def image(dtype, *shape):
    return {"image": {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype}}


def group(features):
    return {"featuresDict": {"features": features}}


def sequence(feature, length=-1):
    return {"sequence": {"feature": feature, "length": str(length)}}


def picture_file(frame, format="PNG"):
    Image.fromarray(frame).save(file := io.BytesIO(), format)
    return file.getvalue()


def _varint(number):
    number, found = int(number) % 2**64, bytearray()
    while number > 127:
        found.append(number & 127 | 128)
        number >>= 7
    return bytes([*found, number])


def _field(number, data):
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _list(values):
    if isinstance(values, list) and isinstance(values[0], str | bytes):
        return _field(1, b"".join(_field(1, each.encode() if isinstance(each, str) else each) for each in values))
    if (values := np.ravel(values)).dtype.kind == "f":
        return _field(2, _field(1, values.astype("<f4").tobytes()))
    return _field(3, _field(1, b"".join(map(_varint, values.tolist()))))


def checked(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def record(example):
    entries = (_field(1, _field(1, key.encode()) + _field(2, _list(values))) for key, values in example.items())
    data = _field(1, b"".join(entries))
    return checked(struct.pack("<Q", len(data))) + checked(data)


def write(root, steps, splits, **own):
    """steps, own: the features of a step and of an episode. splits: the shards of each, as lists of examples."""
    (folder := root / "1.0.0").mkdir(parents=True)
    (folder / "features.json").write_text(json.dumps(group({"steps": sequence(group(steps)), **own})))
    listed = [{"name": name, "shardLengths": [str(len(each)) for each in shards]} for name, shards in splits.items()]
    (folder / "dataset_info.json").write_text(json.dumps({"name": "toy", "version": "1.0.0", "splits": listed}))
    for name, shards in splits.items():
        for number, examples in enumerate(shards):
            with (folder / f"toy-{name}.tfrecord-{number:05}-of-{len(shards):05}").open("wb") as file:
                file.writelines(map(record, examples))
    return folder
