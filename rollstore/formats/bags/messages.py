"""A message of any encoding as nested dicts, and those as leaves: numbers, arrays, text and lists of text."""

import base64
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rollstore.formats import files
from rollstore.formats.bags import ros
from rollstore.formats.bags.containers import Channel
from rollstore.schema.errors import InputError, require

Decoder = Callable[[bytes], dict[str, Any]]
_PROTOBUF_DTYPES = {1: "int32", 2: "int64", 3: "uint32", 4: "uint64", 5: "float64", 6: "float32", 7: "bool", 8: "int32"}
_FOXGLOVE_PICTURES = ("foxglove.CompressedImage", "foxglove.RawImage")
_TIMES = ({"sec", "nanosec"}, {"sec", "nsec"}, {"seconds", "nanos"})


class Listed(np.ndarray):
    """Numbers with one for each of a list of messages. Such a leaf is ragged, however many there happen to be."""


def decoder(channel: Channel, notes: set[str]) -> Decoder:
    if channel.encoding == "json":
        return partial(_from_json, channel.type in _FOXGLOVE_PICTURES)
    if channel.encoding == "protobuf" and channel.definition:
        return _protobuf_decoder(channel)
    if channel.encoding not in ("ros1", "cdr"):
        raise ros.Undecodable(f"its encoding is {channel.encoding!r}")
    is_ros1 = channel.encoding == "ros1"
    if is_ros1 or (channel.language == "ros2msg" and channel.definition):
        definition = channel.definition.decode(errors="replace")
    else:
        definition = ros.standard_definition(channel.type)
        notes.add("episode's bag lacks .msg definitions, so those of ROS 2 Humble were used")
    return partial(ros.decode, ros.parse(channel.type, definition, is_ros1), channel.type, is_ros1)


def _from_json(is_picture: bool, data: bytes) -> dict[str, Any]:
    message = _typed(files.parse(data.decode()))
    if is_picture:
        message["data"] = np.frombuffer(base64.b64decode(message["data"]), np.uint8)
    return message if isinstance(message, dict) else {"data": message}


def _typed(value: Any) -> Any:
    """JSON does not tell 1 from 1.0, so a number is float64 unless that would round it."""
    if isinstance(value, dict):
        return {name: _typed(each) for name, each in value.items() if each is not None}
    if isinstance(value, list):
        return [_typed(np.nan if each is None else each) for each in value]
    if isinstance(value, bool):
        return np.bool_(value)
    if isinstance(value, int | float):
        return np.int64(value) if isinstance(value, int) and abs(value) > 2**53 else np.float64(value)
    return value


def _protobuf_decoder(channel: Channel) -> Decoder:
    """The library interprets descriptors, and generates no code."""
    descriptors, pools, factory, errors = (
        require(f"google.protobuf.{name}", "ros")
        for name in ("descriptor_pb2", "descriptor_pool", "message_factory", "message")
    )
    try:
        listed = descriptors.FileDescriptorSet.FromString(channel.definition).file
        kind = factory.GetMessages(listed, pools.DescriptorPool())[channel.type]
    except (errors.DecodeError, KeyError, TypeError):
        raise ros.Undecodable(f"its descriptors do not define {channel.type}") from None

    def decode(data: bytes) -> dict[str, Any]:
        try:
            return _from_protobuf(kind.FromString(data))
        except errors.DecodeError as error:
            raise InputError(str(error)) from None

    return decode


def _from_protobuf(message: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.has_presence and not message.HasField(field.name):
            continue
        if field.message_type and field.message_type.GetOptions().map_entry:
            entry = value.GetEntryClass()
            value = [entry(key=key, value=value[key]) for key in sorted(value)]
        if field.cpp_type in _PROTOBUF_DTYPES:
            found[field.name] = np.array(value, _PROTOBUF_DTYPES[field.cpp_type])[()]
        else:
            found[field.name] = list(map(_protobuf_part, value)) if field.is_repeated else _protobuf_part(value)
    return found


def _protobuf_part(value: Any) -> Any:
    if isinstance(value, bytes):
        return np.frombuffer(value, np.uint8)
    return value if isinstance(value, str) else _from_protobuf(value)


def leaves(value: Any, name: str = "") -> dict[str, Any]:
    """A time becomes int64 nanoseconds. A list's parts are joined leaf by leaf, and those of many sizes keep them."""
    if isinstance(value, dict):
        if len(value) == 2 and value.keys() in _TIMES:
            seconds, rest = (int(value[key]) for key in sorted(value, key=lambda key: not key.startswith("sec")))
            return {name or "data": np.int64(seconds * 10**9 + rest)}
        found: dict[str, Any] = {}
        for key, part in value.items():
            path = f"{name}/{key}" if name else key
            if isinstance(part, dict | list):
                found |= leaves(part, path)
            else:
                found[path] = part
        return found
    if not isinstance(value, list) or all(isinstance(each, str) for each in value):
        return {name: value}
    if all(isinstance(each, np.generic) for each in value):
        if len(dtypes := {each.dtype.name for each in value}) > 1:
            raise InputError(f"{name!r} mixes {' and '.join(sorted(dtypes))}")
        return {name or "data": np.array(value)}
    parts = [leaves(each, name) for each in value]
    found = {}
    for leaf in dict.fromkeys(leaf for part in parts for leaf in part):
        entries = [part.get(leaf, []) for part in parts]
        groups = [each if isinstance(each, list | np.ndarray) else [each] for each in entries]
        if any(isinstance(each, list | np.ndarray) for each in entries):
            found[_free(f"{leaf}_sizes", parts)] = np.array(list(map(len, groups))).view(Listed)
        filled = [group for group in groups if len(group)]
        if len(are_text := {isinstance(group[0], str) for group in filled}) > 1:
            raise InputError(f"{leaf!r} has both text and numbers")
        if filled:
            is_text = are_text.pop()
            found[leaf] = [each for group in filled for each in group] if is_text else np.concat(filled).view(Listed)
    return found


def _free(name: str, parts: list[dict[str, Any]]) -> str:
    """Lists within lists have sizes at each level."""
    return _free(f"{name}_outer", parts) if any(name in part for part in parts) else name
