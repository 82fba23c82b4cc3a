"""The messages of an MCAP file, a ROS 1 bag or a rosbag2 database, in the order in which they were written.

Files are read from front to back, so no index is trusted, and every declared size is checked before it is read.
"""

import io
import sqlite3
import struct
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa

from rollstore.formats.files import reading
from rollstore.schema.errors import InputError

MCAP, ROS1, SQLITE, ZSTD = b"\x89MCAP0\r\n", b"#ROSBAG V2.0\n", b"SQLite format 3\0", b"\x28\xb5\x2f\xfd"
MAX_RECORD = 512 << 20
MAX_EXPANSION = 1000  # of a file that is compressed as a whole
_FOOTER, _SCHEMA, _CHANNEL, _MESSAGE, _CHUNK, _ATTACHMENT, _METADATA = 2, 3, 4, 5, 6, 9, 12
_ROS1_MESSAGE, _ROS1_HEADER, _ROS1_CHUNK, _ROS1_CONNECTION = b"\2", b"\3", b"\5", b"\7"


class Channel(NamedTuple):
    """encoding: that of the messages, in MCAP's words. language: that of the definition, which may be empty."""

    topic: str
    type: str
    encoding: str
    language: str
    definition: bytes


class Message(NamedTuple):
    channel: Channel
    log_time: int  # nanoseconds
    data: bytes


class Contents:
    """Reads a bag's files, and gathers what they have beside messages."""

    def __init__(self, has_compressed_messages: bool = False) -> None:
        self.topics: set[str] = set()
        self.metadata: dict[str, Any] = {}
        self.attachments: list[str] = []
        self._has_compressed_messages = has_compressed_messages

    def messages(self, path: Path) -> Iterator[Message]:
        try:
            with reading(path.name), path.open("rb") as file:
                is_compressed = file.peek(4).startswith(ZSTD)
                for message in self._unpacked(path) if is_compressed else self._plain(path):
                    if self._has_compressed_messages:
                        message = message._replace(data=_expanded(message.data, "zstd"))
                    yield message
        except (struct.error, sqlite3.Error) as error:
            raise InputError(f"{path.name} is damaged: {error}") from None

    def _unpacked(self, path: Path) -> Iterator[Message]:
        with tempfile.TemporaryDirectory() as folder:
            copy, limit = Path(folder, path.stem), MAX_EXPANSION * path.stat().st_size
            with pa.input_stream(path, "zstd") as source, copy.open("wb") as out:
                while block := source.read(1 << 20):
                    if out.write(block) and out.tell() > limit:
                        raise InputError(f"{path.name} expands more than {MAX_EXPANSION:,} times; unpack it with zstd")
            yield from self._plain(copy)

    def _plain(self, path: Path) -> Iterator[Message]:
        with path.open("rb") as file:
            head = file.peek(len(SQLITE))
            if head.startswith(SQLITE):
                yield from self._database(path)
                return
            if not head.startswith((MCAP, ROS1)):
                raise InputError(f"{path.name} is no MCAP file, ROS 1 bag of version 2.0 or rosbag2 database")
            try:
                yield from self._mcap(file) if head.startswith(MCAP) else self._ros1(file, path.stat().st_size)
            except (InputError, struct.error, KeyError, ValueError, OSError) as error:
                cause = f"a record refers to {error}, which is not there" if isinstance(error, KeyError) else error
                repair = "mcap recover" if head.startswith(MCAP) else "rosbag reindex"
                raise InputError(
                    f"cannot read {path.name} at byte {file.tell():,}: {cause}; `{repair}` may save the rest"
                ) from None

    def _mcap(self, file: IO[bytes]) -> Iterator[Message]:
        schemas: dict[int, tuple[str, str, bytes]] = {0: ("", "", b"")}
        channels: dict[int, Channel] = {}
        file.seek(len(MCAP))
        for kind, content in _mcap_records(file):
            if kind == _MESSAGE:
                number, _, log_time = struct.unpack_from("<HIQ", content)
                yield Message(channels[number], log_time, content[22:])
                continue
            record = io.BytesIO(content)
            if kind == _SCHEMA:
                (number,) = struct.unpack("<H", record.read(2))
                schemas[number] = _text(record), _text(record), _sized(record)
            elif kind == _CHANNEL:
                number, schema = struct.unpack("<HH", record.read(4))
                name, language, definition = schemas[schema]
                channels[number] = Channel(_text(record), name, _text(record), language, definition)
                self.topics.add(channels[number].topic)
            elif kind == _ATTACHMENT:
                record.seek(16)
                self.attachments.append(_text(record))
            elif kind == _METADATA:
                name, texts = _text(record), [each.decode() for each in _all_sized(_sized(record))]
                self.metadata[name] = dict(zip(texts[::2], texts[1::2], strict=True))
            elif kind == _FOOTER:
                return
        raise InputError("it is cut short")

    def _ros1(self, file: IO[bytes], size: int) -> Iterator[Message]:
        channels: dict[bytes, Channel] = {}
        file.seek(len(ROS1))
        for header, data in _ros1_records(file):
            if header["op"] == _ROS1_MESSAGE:
                seconds, nanoseconds = struct.unpack("<II", header["time"])
                yield Message(channels[header["conn"]], seconds * 10**9 + nanoseconds, data)
            elif header["op"] == _ROS1_CONNECTION:
                about, topic = _pairs(data), header["topic"].decode()
                definition = about["message_definition"]
                channels[header["conn"]] = Channel(topic, about["type"].decode(), "ros1", "ros1msg", definition)
                self.topics.add(topic)
            elif header["op"] == _ROS1_HEADER and not 0 < int.from_bytes(header["index_pos"], "little") <= size:
                raise InputError("it is cut short, or was never closed")

    def _database(self, path: Path) -> Iterator[Message]:
        # SQLite would otherwise make files beside the source. A log that a recorder left behind must still be read.
        log = path.with_name(f"{path.name}-wal")
        mode = "mode=ro" if log.exists() and log.stat().st_size else "immutable=1"
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", uri=True)) as database:
            database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_RECORD)
            database.execute("PRAGMA trusted_schema = OFF")
            # A view is a program of the file's, so only tables count.
            tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
            if not {"topics", "messages"} <= tables:
                raise InputError(f"{path.name} is no rosbag2 database: its tables are {sorted(tables)}")
            definitions = {}
            if "message_definitions" in tables:
                query = "SELECT topic_type, encoding, encoded_message_definition FROM message_definitions"
                definitions = {name: (language, text.encode()) for name, language, text in database.execute(query)}
            listed = database.execute("SELECT id, name, type, serialization_format FROM topics")
            channels = {
                number: Channel(topic, name, encoding, *definitions.get(name, ("", b"")))
                for number, topic, name, encoding in listed
            }
            self.topics |= {channel.topic for channel in channels.values()}
            for number, log_time, data in database.execute("SELECT topic_id, timestamp, data FROM messages"):
                yield Message(channels[number], int(log_time), data)


def _exactly(file: IO[bytes], size: int) -> bytes:
    if size > MAX_RECORD:
        raise InputError(f"a record claims {size:,} bytes, over the limit of {MAX_RECORD:,}")
    if len(data := file.read(size)) < size:
        raise InputError("it is cut short")
    return data


def _sized(file: IO[bytes], width: int = 4) -> bytes:
    return _exactly(file, int.from_bytes(_exactly(file, width), "little"))


def _text(file: IO[bytes]) -> str:
    return _sized(file).decode()


def _all_sized(data: bytes) -> Iterator[bytes]:
    file = io.BytesIO(data)
    while file.tell() < len(data):
        yield _sized(file)


def _expanded(data: bytes, compression: str, size: int | None = None) -> bytes:
    """size: the declared one, if there is any."""
    if compression in ("", "none"):
        return data
    if compression not in ("zstd", "lz4", "bz2"):
        raise InputError(f"a chunk has the unknown compression {compression!r}")
    with pa.CompressedInputStream(pa.BufferReader(data), compression) as stream:
        if size is not None:
            return _exactly(stream, size)
        whole = bytearray()
        while len(whole) <= MAX_RECORD and (block := stream.read(1 << 18)):
            whole += block
    if len(whole) > MAX_RECORD:
        raise InputError(f"a message expands to over the limit of {MAX_RECORD:,} bytes")
    return bytes(whole)


def _mcap_records(file: IO[bytes], is_chunk: bool = False) -> Iterator[tuple[int, bytes]]:
    while kind := file.read(1):
        content = _sized(file, 8)
        if kind[0] != _CHUNK or is_chunk:
            yield kind[0], content
            continue
        chunk = io.BytesIO(content)
        size, checksum = struct.unpack("<16xQI", chunk.read(28))
        compression = _text(chunk)
        records = _expanded(_sized(chunk, 8), compression, size)
        if checksum and zlib.crc32(records) != checksum:
            raise InputError("a chunk does not match its checksum")
        yield from _mcap_records(io.BytesIO(records), is_chunk=True)


def _pairs(header: bytes) -> dict[str, bytes]:
    return {name.decode(): value for name, _, value in (pair.partition(b"=") for pair in _all_sized(header))}


def _ros1_records(file: IO[bytes], is_chunk: bool = False) -> Iterator[tuple[dict[str, bytes], bytes]]:
    while size := file.read(4):
        header, data = _pairs(_exactly(file, int.from_bytes(size, "little"))), _sized(file)
        if header["op"] != _ROS1_CHUNK or is_chunk:
            yield header, data
        else:
            records = _expanded(data, header["compression"].decode(), int.from_bytes(header["size"], "little"))
            yield from _ros1_records(io.BytesIO(records), is_chunk=True)
