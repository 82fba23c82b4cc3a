"""A reader of formats 1 and 2 that follows docs/format.md, and imports nothing of rollstore."""

import hashlib
import io
import itertools
import json
import math
import re
import struct
import zlib
from pathlib import Path

import av
import lance
import ml_dtypes
import numpy as np
import pyarrow as pa
import zstandard
from PIL import Image


def parts(data):
    (count,) = struct.unpack_from("<I", data)
    ends, body = struct.unpack_from(f"<{count}I", data, 4), data[4 + 4 * count :]
    return [body[start:stop] for start, stop in itertools.pairwise([0, *ends])]


def laid_out(picture, shape):
    if not shape:
        return np.asarray(picture)
    is_last = len(shape) == 2 or shape[-1] <= 4
    if len(shape) == 2 or shape[-1 if is_last else 0] == 1:
        return np.asarray(picture.convert("L")).reshape(shape)
    return np.asarray(picture) if is_last else np.moveaxis(np.asarray(picture), -1, 0)


def lossless(data, shape):
    size = math.prod(shape)
    expanded, word = [zstandard.decompress(part) for part in parts(data)], math.gcd(size, 8)
    for content in expanded:
        frame = bytearray(content if len(content) == size else expanded[0])
        if len(content) != size:
            used = math.ceil(size / word / 8)
            for at in range(size // word):
                if content[at // 8] >> (7 - at % 8) & 1:
                    frame[at * word : (at + 1) * word], used = content[used : used + word], used + word
        yield np.frombuffer(frame, np.uint8).reshape(shape)


def planes(data, dtype, trailing):
    """`lossless` in format 2. trailing: a frame's shape without its first dimension."""
    width = np.dtype(dtype).itemsize
    for part in parts(data):
        (rows,), content = struct.unpack_from("<I", part), zstandard.decompress(part[4:])
        lag, count = content[0], rows * math.prod(trailing)
        words = [int.from_bytes(content[1 + at :: count], "little") for at in range(count)]
        for at, word in enumerate(words if lag else ()):
            difference = -(word + 1) // 2 if word % 2 else word // 2
            words[at] = (difference + (words[at - lag] if at >= lag else 0)) % 256**width
        yield np.array(words, f"<u{width}").view(dtype).reshape(rows, *trailing)


def dtype_of(described):
    return ml_dtypes.bfloat16 if described["dtype"] == "bfloat16" else described["dtype"]


def frames(data, described):
    codec, shape, is_ragged = described["codec"], described.get("shape", []), described.get("ragged")
    if codec == "lossless" and (is_ragged or described["dtype"] != "uint8" or len(shape) < 2):
        return list(planes(data, dtype_of(described), shape if is_ragged else shape[1:]))
    if codec == "lossless":
        return list(lossless(data, shape))
    if codec == "video":
        with av.open(io.BytesIO(parts(data)[2])) as file:
            return [laid_out(frame.to_image(), shape) for frame in file.decode(video=0)]
    return [laid_out(Image.open(io.BytesIO(file)), shape) for file in (parts(data) if codec == "jpeg" else [data])]


def numbers(scalar):
    values = scalar.values if pa.types.is_large_list(scalar.type) else pa.array([scalar])
    return (values.flatten() if pa.types.is_fixed_size_list(values.type) else values).to_numpy(zero_copy_only=False)


def stored_bytes(scalar):
    if scalar.type in (pa.large_string(), pa.large_binary()):
        return scalar.as_buffer().to_pybytes()
    if pa.types.is_large_list(scalar.type) and scalar.type.value_type == pa.large_string():
        return b"".join(text.encode() + b"\xff" for text in scalar.as_py())
    return numbers(scalar).tobytes()


def value(scalar, described, chunks):
    codec, shape = described["codec"], described.get("shape", [])
    if codec == "text" or not pa.types.is_large_list(scalar.type):
        return scalar.as_py()
    if codec == "raw":
        entries = numbers(scalar).view(dtype_of(described)).reshape(-1, *shape)
    else:
        clips = (frames(chunks[chunk], described)[first : first + count] for chunk, first, count in scalar.as_py())
        entries = [frame for clip in clips for frame in clip]
        entries = np.array(entries) if shape and not described.get("ragged") else entries
    return entries[0] if described["axis"] == "episode" else entries


def spread(values, spans, described):
    """A field's entries from the values that exist, with None for the missing ones."""
    if described.get("ragged") and described["codec"] != "lossless":
        return [None if size < 0 else values[first : first + size] for first, size in spans]
    return [None if size < 0 else values[first] for first, size in spans]


def present_name(column, renames):
    """What a column of `shared` or of an annotation is called now."""
    prefix, number, name = re.fullmatch(r"(/spans/|)(?:/since/(\d+)/)?(.*)", column).groups()
    for rename in renames[int(number or 0) :]:
        name = rename.get(name, name)
    return prefix + name


def summed_name(field):
    return (field.metadata or {}).get(b"rollstore.summed_as", field.name.encode())


def rows(dataset, chunks, shared=None, renames=()):
    table = dataset.to_table()
    for at in range(len(table)):
        present = {field: table[field.name][at] for field in table.schema if table[field.name][at].is_valid}
        checksum = present.pop(table.schema.field("checksum")).as_py()
        crcs = (zlib.crc32(summed_name(field) + stored_bytes(scalar)) for field, scalar in present.items())
        assert sum(crcs) % 2**32 == checksum
        named = {present_name(field.name, renames): field for field in present}
        named = {name: field for name, field in named.items() if not re.match("(/[a-z]+/)?/dropped/", name)}
        described = {name: json.loads(field.metadata[b"rollstore"]) for name, field in named.items()}
        row = {name: value(present[field], described[name], chunks) for name, field in named.items()}
        for references in [name for name in row if name.startswith("/shared/")]:
            name = references.removeprefix("/shared/")
            row[name] = shared[row.pop(references)][name]
            described[name] = json.loads(table.schema.field(name).metadata[b"rollstore"])
        for spans in [name for name in row if described[name].get("is_spans")]:
            name = spans.removeprefix("/spans/")
            row[name] = spread(row[name], row.pop(spans), described[name])
        for dicts in [name for name in row if name.startswith("/dict/")]:
            row.setdefault(dicts.removeprefix("/dict/"), row.pop(dicts))
        yield row


def by_id(dataset, renames=()):
    """The rows of `media` or `shared`, with an alias replaced by the row that it stands for."""
    found = {row["id"]: row for row in rows(dataset, {}, renames=renames)}
    return {number: found[row.get("/same_as", number)] for number, row in found.items()}


def clocks(path):
    """The name of each axis's clock."""
    marked = (
        field for field in lance.dataset(Path(path) / "episodes.lance").schema if b"rollstore.clock" in field.metadata
    )
    return {json.loads(field.metadata[b"rollstore"])["axis"]: field.name for field in marked}


def table_name(annotation):
    full = "annotation_" + re.sub(rb"[^A-Za-z0-9_]", lambda byte: b"-%02x" % byte[0][0], annotation.encode()).decode()
    return full if len(full) <= 249 else f"{full[:100]}--{hashlib.sha256(annotation.encode()).hexdigest()[:32]}"


def trim(episode, row, annotated, fields):
    """annotated: the names of the episode's annotations. fields: the Arrow field of each column."""
    start, stop = row["/trim/start"], row["/trim/stop"]
    for name in episode:
        axis = json.loads(fields[name].metadata[b"rollstore"])["axis"] if name in fields else "episode"
        if axis in ("step", "observation"):
            episode[name] = episode[name][start : stop + (axis == "observation")]
        elif axis != "episode":
            digest = hashlib.sha256(axis.encode()).hexdigest()[:16]
            episode[name] = episode[name][row.get(f"/trim/start/{digest}") : row.get(f"/trim/stop/{digest}")]
            if (fps := row.get("/trim/fps")) and b"rollstore.clock" in fields[name].metadata:
                episode[name] = shifted(episode[name], start, fps)
    episode["length"] = stop - start
    for name in ("total_reward", "terminated", "truncated"):
        if (column := f"/trim/{'annotated' if name in annotated else 'recorded'}/{name}") in row and name in episode:
            episode[name] = row[column]


def shifted(times, start, fps):
    exact = times.astype(np.float64)
    steps = np.rint(exact * fps)
    is_a_steps = np.abs(exact - steps / fps) <= np.abs(exact) * np.finfo(times.dtype).eps / 2
    return np.where(is_a_steps, (steps - start) / fps, exact - start / fps).astype(times.dtype)


def read(path, tag=None):
    """The episodes by id, and the facts."""
    path = Path(path)
    assert json.loads((path / "rollstore.json").read_text())["format_version"] in (1, 2)
    versions = dict.fromkeys(table.stem for table in path.glob("*.lance"))
    if tag:
        versions = json.loads((path / "_rollstore/tags.json").read_text())[tag]
    tables = {name: lance.dataset(path / f"{name}.lance", version) for name, version in versions.items()}
    chunks = {number: row["data"] for number, row in by_id(tables.pop("media")).items()}
    renames = json.loads((tables["episodes"].schema.metadata or {}).get(b"rollstore.renames", "[]"))
    shared = by_id(tables.pop("shared"), renames) if "shared" in tables else {}
    facts = json.loads(tables["episodes"].metadata.get("rollstore.facts" + f".{len(renames)}" * bool(renames), "{}"))
    trims = list(rows(tables.pop(table_name("/trim")), {})) if table_name("/trim") in tables else []
    others = [table for name, table in tables.items() if name != "episodes"]
    fields = {present_name(field.name, renames): field for table in others for field in table.schema}
    fields, annotated = fields | {field.name: field for field in tables["episodes"].schema}, {}
    episodes = {row["id"]: row for row in rows(tables.pop("episodes"), chunks, shared)}
    for row in (row for annotation in tables.values() for row in rows(annotation, {}, renames=renames)):
        episodes.get(row["id"], {}).update(row)
        annotated.setdefault(row["id"], set()).update(row)
    for row in (row for row in trims if row["id"] in episodes):
        trim(episodes[row["id"]], row, annotated.get(row["id"], ()), fields)
    return {
        number: row | ({"metadata": json.loads(row["metadata"])} if "metadata" in row else {})
        for number, row in episodes.items()
    }, facts
