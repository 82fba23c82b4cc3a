"""Damage the tables that rollstore parses itself, and read the store: `python -m tests.fuzz --rounds N`.

Every read must give data of the declared shape or a `StorageError`. A round is a few cases of each kind, and follows
from its number alone, so `--first N --rounds 1` repeats one.
"""

import argparse
import faulthandler
import gc
import json
import multiprocessing
import os
import random
import resource
import shutil
import struct
import sys
import tempfile
import time
import traceback
import tracemalloc
import warnings
import zlib
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, takewhile
from pathlib import Path

import lance
import numpy as np
import zstandard

import rollstore as rs
from rollstore.codecs import container, encoded
from rollstore.read import maps
from rollstore.read.arrays import ArrayColumn
from rollstore.read.fetching import mapped_column
from rollstore.read.sparse import SparseColumn
from rollstore.storage.footer import read_columns
from tests.support import picture, ramp_frames, rewrite

SHAPE, SMALL = (16, 24, 3), (6, 10)
MEMORY = 64 << 20  # for one case, in stores of some kB
# A sound WebP file of 30 bytes can be as large as the limit for pictures, so its header has to be believed.
WEBP_MEMORY = 24 * encoded.MAX_PIXELS
PAGE_CASES, CHUNK_CASES = 8, 3  # in a round; the second for each codec

# Mutations


def odd_number(rng, old, bits):
    """A number near `old` or near a limit, as an unsigned word."""
    power = 1 << rng.choice([each for each in (7, 8, 15, 16, 20, 24, 28, 31, 32, 40, 62, 63) if each < bits])
    near = [old + 1, old - 1, old + 8, old - 8, old * 2, old // 2, old ^ 1 << rng.randrange(bits), -old]
    return rng.choice([*near, 0, 1, -1, power, power - 1, old + power, rng.randrange(256)]) % (1 << bits)


def odd_bytes(rng, data):
    """Flipped, overwritten, cut or lengthened. Headers come first, so the beginning is hit most."""
    data, at = bytearray(data or b"\0"), int(len(data) * rng.random() ** 2)
    match rng.randrange(6):
        case 0:
            del data[at:]
        case 1:
            data[at : at + 4] = rng.randbytes(4)
        case 2:
            data[at:at] = rng.randbytes(rng.choice([1, 8]))
        case _:
            data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


def odd_words(rng, data, dtype):
    """A table of numbers with one changed, two exchanged, or all shifted."""
    words = np.frombuffer(data, dtype).copy()
    one, other, choice = rng.randrange(len(words)), rng.randrange(len(words)), rng.random()
    if choice < 0.15:
        words[[one, other]] = words[[other, one]]
    elif choice < 0.25:
        words[one:] += words.dtype.type(odd_number(rng, 0, 8 * words.itemsize))
    else:
        words[one] = odd_number(rng, int(words[one]), 8 * words.itemsize)
    return words.tobytes()


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def take_varint(data):
    size = next(at for at, byte in enumerate(data, 1) if byte < 128)
    return sum((byte & 127) << 7 * at for at, byte in enumerate(data[:size])), data[size:]


def parse_message(data, path=()):
    """A column's protobuf message as `[tag, value]` pairs. A value is a number, bytes, or a list of such pairs."""
    fields = []
    while data:
        tag, data = take_varint(data)
        value, data = take_varint(data)
        if tag & 7 == 2:
            value, data, here = data[:value], data[value:], (*path, tag >> 3)
            if here in ((2, 1), (2, 2)):  # A page's positions and sizes are packed numbers, which have no tags.
                packed, value = value, []
                while packed:
                    number, packed = take_varint(packed)
                    value.append([None, number])
            elif not value.startswith(b"/lance"):
                value = parse_message(value, here)
        fields.append([tag, value])
    return fields


def build_message(fields):
    data = b""
    for tag, value in fields:
        content = build_message(value) if isinstance(value, list) else value
        data += b"" if tag is None else varint(tag)
        data += varint(content) if isinstance(content, int) else varint(len(content)) + content
    return data


def places_in(fields):
    for at, (_, value) in enumerate(fields):
        yield fields, at
        yield from places_in(value) if isinstance(value, list) else ()


def odd_message(rng, data):
    """A well-formed message with a number changed, or with a field dropped, doubled or renumbered."""
    places = list(places_in(message := parse_message(data)))
    numbers = [(fields, at) for fields, at in places if isinstance(fields[at][1], int)]
    if numbers and rng.random() < 0.7:
        fields, at = rng.choice(numbers)
        fields[at][1] = odd_number(rng, fields[at][1], 64)
    else:
        fields, at = rng.choice(places)
        tag, value = fields[at]
        fields[at : at + 1] = rng.choice(
            [[], [[tag, value]] * 2, [[tag and rng.randrange(1, 8) << 3 | tag & 7, value]]]
        )
    return build_message(message)


def spliced(data, position, new):
    return data[:position] + new + data[position + len(new) :]


def columns_of(data):
    (count,) = struct.unpack("<I", data[-12:-8])
    return read_columns(lambda at, size: data[at : at + size], len(data), range(count))


def odd_footer(rng, data):
    first, table, buffers, _, count = struct.unpack("<QQQII", data[-40:-8])
    choice = rng.random()
    if choice < 0.05:
        return data[: rng.randrange(len(data))]
    if choice < 0.15:
        return data[:-40] + odd_words(rng, data[-40:], rng.choice(["<u4", "<u8"]))
    if choice < 0.25:
        return spliced(data, table, odd_words(rng, data[table:buffers], "<u8"))
    extents = list(struct.iter_unpack("<QQ", data[table:buffers]))
    messages, at = [data[start : start + size] for start, size in extents], rng.randrange(count)
    messages[at] = odd_bytes(rng, messages[at]) if choice < 0.35 else odd_message(rng, messages[at])
    head, entries = data[:first], b""
    for message in messages:
        head, entries = head + message, entries + struct.pack("<QQ", len(head), len(message))
    return head + entries + data[buffers:-32] + struct.pack("<QQ", len(head), len(head + entries)) + data[-16:]


def odd_offsets(rng, data):
    """The end offsets of lists, texts and chunks."""
    pages = [page for column in columns_of(data) for page in column if page.encoding.kind in ("list", "binary")]
    position, size = rng.choice(pages).buffers[0]
    return spliced(data, position, odd_words(rng, data[position : position + size], "<u8"))


def odd_references(rng, data):
    """Ids, lengths, clips and spans. The first two are a table's first columns, and the others 24 and 16 bytes wide."""
    columns = columns_of(data)
    clips = [page for column in columns for page in column if page.encoding.width in (16, 24)]
    position, size = rng.choice([*columns[0], *columns[1], *clips, *clips]).buffers[0]
    return spliced(data, position, odd_words(rng, data[position : position + size], "<u8"))


def odd_lossless(rng, part):
    if rng.random() < 0.3:
        return odd_bytes(rng, part)
    content = zstandard.decompress(part)
    content = rng.choice([odd_bytes(rng, content)] * 6 + [content[:8], content[:-8], content * 2, b""])
    return zstandard.ZstdCompressor(write_content_size=rng.random() < 0.9).compress(content)


def odd_picture(rng, file):
    """Often with another size in a header that is otherwise right."""
    if rng.random() < 0.6 or file.startswith(b"RIFF"):
        return odd_bytes(rng, file)
    size = [rng.choice([0, 1, 15, 17, 300, 7900, 65535]) for _ in range(2)]
    if file.startswith(b"\xff\xd8"):
        return spliced(file, file.index(b"\xff\xc0") + 5, struct.pack(">HH", *size))
    header = b"IHDR" + struct.pack(">IIB", *size, rng.choice([8, 8, 16])) + file[25:29]
    return spliced(file, 12, header + struct.pack(">I", zlib.crc32(header)))


def odd_video_header(rng, part):
    if rng.random() < 0.2:
        return odd_bytes(rng, part)
    header = json.loads(part)
    key = rng.choice([*header, "extradata"])
    if key == "extradata":
        header[key] = odd_bytes(rng, bytes.fromhex(header[key])).hex()
    elif key == "codec":
        header[key] = rng.choice(["av1", "hevc", "vp9", "mpeg4", "gif", None])
    else:
        header[key] = rng.choice([odd_number(rng, header[key], 32)] * 4 + [-1, 2**70, 0.5, "1", None])
    return json.dumps(header).encode()


def odd_packet(rng, table, file):
    position, size = rng.choice(np.frombuffer(table, "<u4").reshape(-1, 4)[:, :2].tolist())
    return spliced(file, position, odd_bytes(rng, file[position : position + size]))


def odd_chunk(rng, codec, chunk):
    if codec == "encoded":
        return odd_picture(rng, chunk)
    parts = [bytes(container.part(memoryview(chunk), at)) for at in range(container.count(memoryview(chunk)))]
    at, choice = rng.randrange(len(parts)), rng.random()
    if choice < 0.1:
        return odd_bytes(rng, chunk)
    if choice < 0.25:
        return spliced(chunk, 0, odd_words(rng, chunk[: 4 * len(parts) + 4], "<u4"))
    if choice < 0.3:
        parts[at : at + 1] = rng.choice([[], [b""], [parts[at]] * 2, [parts[-1]]])
    elif codec == "video":
        table = partial(odd_words, dtype="<u4") if rng.random() < 0.8 else odd_bytes
        parts[at] = [odd_video_header, table, lambda rng, file: odd_packet(rng, parts[1], file)][at](rng, parts[at])
    else:
        parts[at] = (odd_lossless if codec == "lossless" else odd_picture)(rng, parts[at])
    return container.pack(parts)


# Stores


def sparse_frames(count):
    """Most differ from the first in a few words, and the last in all."""
    frames = np.tile(np.random.default_rng(0).integers(256, size=SHAPE, dtype=np.uint8), (count, 1, 1, 1))
    frames[np.arange(count), np.arange(count) % SHAPE[0], :4] = 0
    frames[-1] += 1
    return frames


def one_picture(format, number):
    return [picture((60 * number, 30, 30), SHAPE[1::-1], format)]


def forget_sizes(store):
    """Take the files' sizes out of the manifests, so that a file of another size gets as far as the parsers."""
    for path in Path(store.path).glob("*.lance"):
        table = lance.dataset(path)
        fragments = [fragment.metadata for fragment in table.get_fragments()]
        for file in (file for fragment in fragments for file in fragment.files):
            file.file_size_bytes = None
        merge = lance.LanceOperation.Merge(fragments, table.lance_schema)
        lance.LanceDataset.commit(table, merge, read_version=table.version)


def mixed_store(path, has_tiny_pages):
    """Every kind of column."""
    store = rs.open(path, create=True)
    fields = {"prompt": rs.Field(axis="prompt"), "views": rs.Field(axis="view", codec="lossless")}
    fields |= {"points": rs.Field(ragged=True), "time": rs.Field(clock=True), "depth": rs.Field(codec="lossless")}
    with store.writer(fields=fields) as writer:
        for length in (3, 1, 7, 4):
            steps = {"observation": sparse_frames(length + 1), "action": np.ones((length, 5), np.float32)}
            steps |= {"note": ["é" * step for step in range(length)], "prompt": np.arange(length - 1)}
            steps |= {"reward": np.ones(length), "views": sparse_frames(2)} if length > 1 else {}
            steps |= {
                "time": np.arange(length) / 10,
                "points": [np.ones((step % 3, 2), np.float32) for step in range(length)],
            }
            steps["depth"] = [None if step == 1 else np.full(SHAPE[:2], 900, np.uint16) for step in range(length)]
            writer.add(steps, task=f"task {length}", terminated=True)
    if has_tiny_pages:
        rewrite(store, "2.0")
    forget_sizes(store)
    return Path(path)


def data_files(path, table):
    found = lance.dataset(path / table).get_fragments()
    return [path / table / "data" / file.path for fragment in found for file in fragment.metadata.files]


class Chunk:
    """A store whose first chunk is changed under its readers, which is far quicker than opening it for each case."""

    def __init__(self, path, codec, make):
        self.codec, self.store = codec, rs.open(path, create=True)
        with self.store.writer(fields={"camera": rs.Field(codec=codec)}) as writer:
            for frames in map(make, range(4)):  # The middle chunks are room for a first one that grows.
                writer.add({"camera": frames, "action": np.arange(len(frames))}, terminated=True)
        (self.file,) = data_files(path, "media.lance")
        self.content = self.file.read_bytes()
        (page,) = columns_of(self.content)[2]
        (self.ends, _), (self.position, self.room) = page.buffers
        self.chunk = self.content[self.position :][: struct.unpack_from("<Q", self.content, self.ends)[0]]
        snapshot, self.last = self.store.select("id = 0"), self.store.select("id = 3")
        self.expected = self.last[0]["camera"]
        self.reads = [partial(read_episode, snapshot), partial(read_files, snapshot), *batch_reads(snapshot)]

    def put(self, chunk):
        chunk = chunk[: self.room // 2]
        with open(self.file, "r+b") as file:
            file.write(spliced(spliced(self.content, self.position, chunk), self.ends, struct.pack("<Q", len(chunk))))


@contextmanager
def replaced(path, content):
    original = path.read_bytes()
    try:
        path.write_bytes(content)
        yield
    finally:
        path.write_bytes(original)
        maps._files.clear()  # A real data file never changes its size, so maps are shared by path.
        shutil.rmtree(os.environ["ROLLSTORE_CACHE"], ignore_errors=True)


# Reads, each of which checks what it gets


def check_episode(episode, specs):
    for name, value in episode.items():
        spec = specs[name]
        if spec.is_timed:
            assert len(value) - episode["length"] in ((0, 1) if spec.axis == "observation" else (0,)), name
        if isinstance(value, np.ndarray):
            assert (value.shape[1:], value.dtype) == (spec.shape, spec.numpy), name
        for entry in value if spec.ragged else ():
            assert entry is None or (entry.shape[1:], entry.dtype) == (spec.shape, spec.numpy), name


def read_episode(snapshot):
    for episode in snapshot:
        check_episode(episode, snapshot._selection.specs)


def read_files(snapshot):
    """As the exports do."""
    selection = snapshot._selection
    for name in (name for name, column in selection.columns.items() if column.spec.is_image):
        for at, count in enumerate(selection.columns[name].counts.tolist()):
            assert count < 0 or len(selection.value(name, at, as_files=True)) == count


def read_batch(data, specs, size=None, channels_first=False):
    batch = data.batch(range(len(data)))
    for name, values in batch.items():
        spec = specs.get(name.removeprefix("next_"))
        if spec and spec.shape:
            shape = (*size, *spec.shape[2:]) if spec.is_image and size else spec.shape
            shape = (*shape[2:], *shape[:2]) if spec.is_image and channels_first else shape
            assert values.shape[-len(shape) :] == shape, name
    return batch


def batch_reads(snapshot):
    specs, reads = snapshot._selection.specs, []
    for make, size, first in (
        (partial(rs.Transitions, n_step=1), None, False),
        (partial(rs.Windows, offsets=[-1, 0, 2]), SMALL, True),
        (rs.Episodes, None, True),
    ):
        reads.append(partial(read_batch, make(snapshot, resize=size, channels_first=first), specs, size, first))
    return reads


def check_addresses(columns):
    """What the kernels are given lies inside the maps, and they copy what plain slicing gives."""
    parts = ([each.values, each.spans] if isinstance(each, SparseColumn) else [each] for each in columns)
    for column in chain(*parts):
        if isinstance(column, ArrayColumn):
            for (address, entries), page in zip(column.table.tolist(), column.pages.pages, strict=True):
                mapped = column.pages.files[page.path].bytes
                assert 0 <= address - mapped.ctypes.data <= len(mapped) - entries * column.spec.itemsize
            for at in np.flatnonzero(column.counts > 0):
                count = int(column.counts[at])
                expected = column.run(at, 0, count).tobytes()
                assert column.spread(np.array([at]), np.array([0]), count).tobytes() == expected
                assert column.at(np.full(count, at), np.arange(count)).tobytes() == expected


def read_pages(rows):
    """The first data file without Lance, which is far quicker than through a store."""
    for name, spec in rows.specs.items():
        is_mapped = not spec.is_image and (spec.codec == "text" or not spec.is_scalar)
        if is_mapped and (layout := rows._map(min(rows.fragments), rows.schema.field(name))):
            check_addresses([column := mapped_column(spec, layout)])
            for at, count in enumerate(column.counts.tolist()):
                assert count < 0 or column.run(at, 0, count).shape == (count, *spec.shape)


def read_store(store):
    with suppress(rs.StorageError, rs.InputError):  # A changed id is an episode that is not there.
        check_episode(store.episode(2), store.select()._selection.specs)
    snapshot = store.select()
    check_addresses(snapshot._selection.columns.values())
    if len(snapshot):
        outcomes = [attempt(read) for read in [partial(read_episode, snapshot), *batch_reads(snapshot)]]
        if "refused" in outcomes:
            raise rs.StorageError("some read was refused")


def attempt(read):
    try:
        read()
    except rs.StorageError:
        return "refused"
    return "read"


# The program


class Fuzzer:
    def __init__(self, folder):
        self.stores = [mixed_store(folder / f"mixed{tiny}", tiny) for tiny in (False, True)]
        self.files = {
            path: [data_files(path, f"{name}.lance") for name in ("episodes", "media")] for path in self.stores
        }
        self.rows = {path: rs.open(path)._database.episodes.latest() for path in self.stores}
        self.chunks = {
            "lossless": Chunk(folder / "lossless", "lossless", lambda number: sparse_frames(5) + number),
            "jpeg": Chunk(folder / "jpeg", "jpeg", lambda number: sparse_frames(3) + 9 * number),
            "video": Chunk(folder / "video", "video", partial(ramp_frames, 8, SHAPE)),
        }
        for format in ("PNG", "JPEG", "WEBP"):
            self.chunks[f"encoded {format}"] = Chunk(folder / format, "encoded", partial(one_picture, format))
        for path in self.stores:
            read_store(rs.open(path))
        for read in (read for chunk in self.chunks.values() for read in chunk.reads):
            read()

    def cases(self, number):
        """The kind of each case in a round, and a function that runs it and says "read" or "refused"."""
        for mutate in (odd_footer, odd_offsets, odd_references):
            kind = mutate.__name__.removeprefix("odd_")
            yield kind, partial(self.file_case, random.Random(f"{number} {kind}"), mutate)
        for turn in range(PAGE_CASES):
            yield "pages", partial(self.page_case, random.Random(f"{number} pages {turn}"))
        for kind, chunk in self.chunks.items():
            for turn in range(CHUNK_CASES):
                yield kind, partial(self.chunk_case, random.Random(f"{number} {kind} {turn}"), chunk)

    def file_case(self, rng, mutate):
        path = rng.choice(self.stores)
        file, store = rng.choice(self.files[path][rng.random() < 0.25]), rs.open(path)
        if rng.random() < 0.5:  # Lance keeps the footers that it has read, and so does not refuse the file first.
            store.select()
        with replaced(file, mutate(rng, file.read_bytes())):
            return attempt(partial(read_store, store))

    def page_case(self, rng):
        path = rng.choice(self.stores)
        file, mutate = self.files[path][0][0], rng.choice([odd_footer, odd_footer, odd_offsets])
        with replaced(file, mutate(rng, file.read_bytes())):
            return attempt(partial(read_pages, self.rows[path]))

    def chunk_case(self, rng, chunk):
        chunk.put(odd_chunk(rng, chunk.codec, chunk.chunk))
        outcomes = [attempt(read) for read in chunk.reads]
        assert np.array_equal(chunk.last[0]["camera"], chunk.expected), "the damage has spread to another chunk"
        return max(outcomes)


def run_case(kind, case):
    """How it ended: "read", "refused", or else what went wrong."""
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    tracemalloc.start()  # It sees numpy's arrays even if they are never touched, and the other count sees decoders.
    try:
        with warnings.catch_warnings(action="ignore"):
            outcome = case()
        grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - resident) * 1024
        taken = max(tracemalloc.get_traced_memory()[1], grown)
        return outcome if taken < (WEBP_MEMORY if "WEBP" in kind else MEMORY) else f"it took {taken >> 20} MB"
    except Exception:
        return traceback.format_exc(-3, chain=False)
    finally:
        tracemalloc.stop()


def run_rounds(folder, rounds, kinds, deadline, report, current):
    """In a process of its own, so that a crash or a hang is reported and the next round still runs."""
    os.environ["ROLLSTORE_CACHE"] = str(folder / "cache")
    with warnings.catch_warnings(action="ignore"):
        fuzzer = Fuzzer(folder)
    gc.freeze()
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    for current.value in takewhile(lambda _: time.time() < deadline, rounds):
        for kind, case in fuzzer.cases(current.value):
            if kinds and kind not in kinds:
                continue
            faulthandler.dump_traceback_later(30, exit=True)
            with suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")  # Linux then forgets the peak of resident memory.
            report.send((current.value, kind, run_case(kind, case)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="begin no round after this long")
    parser.add_argument("--kinds", nargs="+", help="only these kinds of case, as the summary names them")
    arguments, context, counts = parser.parse_args(), multiprocessing.get_context("spawn"), Counter()
    rounds = range(arguments.first, arguments.first + arguments.rounds)
    deadline = time.time() + arguments.seconds
    with tempfile.TemporaryDirectory() as folder:
        # Kernels from numba's usual cache would be without the checks.
        os.environ.update(NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=f"{folder}/numba")
        while rounds and time.time() < deadline:
            (results, report), current = context.Pipe(duplex=False), context.Value("q", -1)
            child = context.Process(
                target=run_rounds,
                args=(Path(tempfile.mkdtemp(dir=folder)), rounds, arguments.kinds, deadline, report, current),
            )
            child.start()
            report.close()
            with suppress(EOFError):
                while True:
                    number, kind, outcome = results.recv()
                    counts[kind, outcome if outcome in ("read", "refused") else "failed"] += 1
                    if outcome not in ("read", "refused"):
                        print(f"round {number}, {kind}: {outcome}", flush=True)
            child.join()
            if current.value < 0:
                sys.exit("the undamaged stores could not be made or read")
            if child.exitcode:
                counts["process", "failed"] += 1
                print(f"round {current.value}: the process ended with {child.exitcode}", flush=True)
            rounds = range(current.value + 1, rounds.stop)
    for kind in dict.fromkeys(kind for kind, _ in counts):
        print(f"{kind}:", ", ".join(f"{counts[kind, end]:,} {end}" for end in ("read", "refused", "failed")))
    failed = sum(count for (_, end), count in counts.items() if end == "failed")
    print(f"{counts.total():,} cases, {failed:,} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
