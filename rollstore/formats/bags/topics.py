"""A bag's topics: each one's columns, and its clock."""

import struct
import tempfile
from array import array
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cached_property

import numpy as np

from rollstore.formats.bags import messages, sensors
from rollstore.formats.bags.columns import Column
from rollstore.formats.bags.containers import Channel, Message
from rollstore.formats.bags.ros import Undecodable
from rollstore.formats.files import reading
from rollstore.schema.errors import InputError
from rollstore.schema.spelling import argument
from rollstore.storage.failures import reported

MAX_LEAVES = 1000
MAX_LAG = 5  # seconds. Stamps that are further from their log times are of another clock, or stale.
_HELD_BYTES = 4 << 20  # of a column
_STAMPS = ("header/stamp", "timestamp")


class Topic:
    def __init__(self, name: str, files: ExitStack) -> None:
        self.name, self._files = name, files
        self.columns: dict[str, Column] = {}
        self.log_times = array("q")
        self.notes: set[str] = set()  # Each completes "the topic ...".

    def __len__(self) -> int:
        return len(self.log_times)

    def add(self, message: Message, decode: messages.Decoder) -> None:
        with reading("it"):
            decoded = decode(message.data)
            sensors.interpret(message.channel.type, decoded, self.notes)
            leaves, at = messages.leaves(decoded), len(self)
            self.log_times.append(message.log_time)
        for leaf, value in leaves.items():
            if leaf in self.columns:
                if isinstance(value, list) and not value:
                    continue
            elif isinstance(value, list | np.ndarray) and not len(value):
                continue
            elif len(self.columns) == MAX_LEAVES:
                raise InputError(f"the topic has over the limit of {MAX_LEAVES:,} leaves")
            else:
                file = self._files.enter_context(tempfile.SpooledTemporaryFile(_HELD_BYTES))  # noqa: SIM115
                self.columns[leaf] = Column(file, value)
            try:
                self.columns[leaf].put(at, value)
            except InputError as error:
                raise InputError(f"{leaf!r}: {error}") from None

    @property
    def has_pictures(self) -> bool:
        return any(column.kind in (bytes, sensors.Frame) for column in self.columns.values())

    @cached_property
    def _times(self) -> np.ndarray:
        """Nanoseconds. A stamp says when something was measured, and a log time only when its message arrived."""
        logged = np.frombuffer(self.log_times, np.int64)
        column = next((self.columns[leaf] for leaf in _STAMPS if leaf in self.columns), None)
        if column is None or column.kind is not np.int64:
            return logged
        if (column.sizes == 1).all():
            stamps = column.take(np.arange(len(self))).between(0, len(self))
            is_stuck = stamps.min() == stamps.max() and (logged.min() < logged.max() or not stamps[0])
            if not is_stuck and np.abs(stamps.astype(float) - logged).max() <= MAX_LAG * 1e9:
                self.notes.add("goes by its header stamps")
                return stamps
        self.notes.add(f"goes by its log times, since its stamps are unset, stand still or are over {MAX_LAG} s off")
        return logged

    @cached_property
    def order(self) -> np.ndarray:
        """The messages' numbers, by time."""
        if (np.diff(self._times) < 0).any():
            self.notes.add("has messages out of order, which were sorted by time")
        return np.argsort(self._times, kind="stable")

    def seconds(self, zero: int) -> np.ndarray:
        return (self._times[self.order] - zero) / 1e9


class Topics:
    """Those of a bag that have messages. zero: the first log time, of whichever topic."""

    def __init__(self, found: Iterable[Message], is_unwanted: Callable[[str], bool], files: ExitStack) -> None:
        self.read: dict[str, Topic] = {}
        self.unread: set[str] = set()
        self.notes: set[str] = set()
        self.zero = 2**63 - 1
        decoders: dict[Channel, messages.Decoder | None] = {}
        with reported(f"copy a bag's messages through {tempfile.gettempdir()}"):
            for message in found:
                channel, name = message.channel, message.channel.topic
                self.zero = min(self.zero, message.log_time)
                if channel not in decoders:
                    decoders[channel] = None if is_unwanted(name) else self._decoder(channel)
                if (decode := decoders[channel]) is None:
                    self.unread.add(name)
                    continue
                if name not in self.read:
                    self.read[name] = Topic(name, files)
                number = len(self.read[name])
                try:
                    self.read[name].add(message, decode)
                except (InputError, struct.error) as error:
                    advice = f"{argument('without', name)} leaves it out"
                    raise InputError(f"message {number} of {name}: {error}; {advice}") from None
        for topic in self.read.values():
            for column in topic.columns.values():
                column.end(len(topic))

    def _decoder(self, channel: Channel) -> messages.Decoder | None:
        try:
            return messages.decoder(channel, self.notes)
        except Undecodable as error:
            self.notes.add(f"episode's topic {channel.topic} was left out, since {error}")
            return None
