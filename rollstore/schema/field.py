"""`Field`, which users declare, and `Spec`, the full description of a stored column."""

import dataclasses
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from rollstore.schema.errors import InputError, one_of, whole_number

STEP, OBSERVATION, EPISODE = "step", "observation", "episode"
RAW, TEXT = "raw", "text"
IMAGE_CODECS = ("lossless", "jpeg", "video", "encoded")
TIMESTAMP = "datetime64[us]"
_KEY = b"rollstore"
_FORMAT = "format"
# Keys of their own, since earlier releases refuse a description with anything that they do not know.
_DECLARED_KEY, _WIDENED_KEY, _CLOCK_KEY = b"rollstore.declared", b"rollstore.widened", b"rollstore.clock"
_DOCUMENT_KEY, _WRITTEN_KEY = b"rollstore.document", b"rollstore.written"
PRIVATE = "/"  # begins the names of the store's own columns and annotations, as no user's name can
SPANS, REFERENCES, DICTS = f"{PRIVATE}spans/", f"{PRIVATE}shared/", f"{PRIVATE}dict/"
TRIM = f"{PRIVATE}trim"  # the private annotation that holds the trims, and the beginning of its columns' names


def numpy_dtype(dtype: Any) -> np.dtype:
    """A numpy dtype from a name, a numpy type or a torch dtype."""
    name = str(dtype).removeprefix("torch.")
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name if str(dtype).startswith("torch.") else dtype)


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def is_storable(dtype: np.dtype) -> bool:
    return dtype.kind in "biu" or (is_float(dtype) and dtype.itemsize <= 8)


@dataclass(frozen=True, kw_only=True)
class Field:
    """How to store a field. Whatever is left out follows from its name and its values.

    Args:
        axis: What it has an entry for: each "step", each "observation", or the whole "episode". Any other name is an
            axis of its own, with any number of entries.
        codec: "lossless", "jpeg", "video" or "encoded" for images, or "raw" to keep uint8 grids as plain arrays.
            "lossless" takes any dtype, so it also suits depth, masks and point clouds.
        dtype: The stored dtype, for good. Values that it cannot hold are refused, and only Python floats are rounded.
        quality: From 1 to 100, for "jpeg" and "video".
        names: A name for each dimension of a vector.
        ragged: The first dimension of an entry varies, as that of a point cloud does.
        clock: The field is the time of its axis, in seconds that never decrease.
        shared: Equal values are stored once, as a prompt is for all of its rollouts.
    """

    axis: str | None = None
    codec: str | None = None
    dtype: Any = None
    quality: int | None = None
    names: Sequence[str] | None = None
    ragged: bool = False
    clock: bool = False
    shared: bool = False

    def __post_init__(self) -> None:
        if self.axis is not None and not (isinstance(self.axis, str) and self.axis):
            raise InputError(f"axis must be a name, got {self.axis!r}")
        if self.codec is not None:
            one_of("codec", self.codec, (*IMAGE_CODECS, RAW))
        is_lossy = self.codec in ("jpeg", "video")
        if self.quality is not None and not (is_lossy and whole_number("quality", self.quality, 1) <= 100):
            raise InputError("quality goes from 1 to 100, and needs codec='jpeg' or codec='video'")
        if self.names is not None and (isinstance(self.names, str) or not hasattr(self.names, "__len__")):
            raise InputError(f"names must be a list with a name for each dimension, got {self.names!r}")
        if self.dtype is not None:
            try:
                dtype = numpy_dtype(self.dtype)
            except (TypeError, ValueError, SyntaxError):
                raise InputError(f"{self.dtype!r} is not a dtype") from None
            if not is_storable(dtype):
                raise InputError(f"dtype {dtype} cannot be stored: use a bool, integer or float type")
            object.__setattr__(self, "dtype", dtype.name)
        self._check_kind()

    def _check_kind(self) -> None:
        for key in ("ragged", "clock", "shared"):
            if not isinstance(getattr(self, key), bool | np.bool_):
                raise InputError(f"{key} is True or False, got {getattr(self, key)!r}")
        if (self.ragged or self.clock) and self.axis == EPISODE:
            raise InputError("one value an episode is neither ragged nor a clock; give the field an axis of its own")
        if self.ragged and self.codec not in (None, RAW, "lossless"):
            raise InputError(f"a ragged field is stored as 'raw' or 'lossless', not as {self.codec!r}")
        if self.clock and (self.ragged or self.codec not in (None, RAW)):
            raise InputError("a clock has one number an entry, so it is not ragged and has no codec")
        if self.clock and self.dtype not in (None, "float32", "float64"):
            raise InputError(f"a clock counts seconds, as float64 or float32, got dtype {self.dtype}")


@dataclass(frozen=True)
class Spec:
    """A column. An attribute is a column on the episode axis.

    `shape` is that of one entry. It is empty for scalars, text, and pictures of varying size.
    The shape of a `ragged` entry lacks the first dimension, which the field's `spans` give.
    `is_declared` says that a user chose the dtype, so the column is never widened.
    `is_document` says that a text column was made for lists and dicts.
    `widened_from` is the dtype that a stored column had before, if any.
    `is_written` says that a replay buffer's `write` made the annotation, so buffers draw it unasked.
    `is_shared` says that the store keeps equal values once. It follows from the column `references`.
    """

    name: str
    axis: str
    codec: str = RAW
    dtype: str = ""
    shape: tuple[int, ...] = ()
    names: tuple[str, ...] | None = None
    ragged: bool = False
    is_spans: bool = False
    is_clock: bool = dataclasses.field(default=False, compare=False)
    is_declared: bool = dataclasses.field(default=False, compare=False)
    is_document: bool = dataclasses.field(default=False, compare=False)
    widened_from: str = dataclasses.field(default="", compare=False)
    is_shared: bool = dataclasses.field(default=False, compare=False)
    is_written: bool = dataclasses.field(default=False, compare=False)

    @cached_property
    def numpy(self) -> np.dtype:
        return numpy_dtype(self.dtype)

    @cached_property
    def itemsize(self) -> int:
        """Bytes in one entry, decoded."""
        return self.numpy.itemsize * math.prod(self.shape)

    @cached_property
    def is_image(self) -> bool:
        return self.codec in IMAGE_CODECS

    @property
    def has_rows(self) -> bool:
        """Whether the column holds the rows of ragged entries, and not whole entries."""
        return self.ragged and not self.is_image

    @cached_property
    def spans(self) -> "Spec":
        """The column that says where each entry lies in this one, if some are ragged or missing."""
        return Spec(SPANS + self.name, self.axis, RAW, "int64", (2,), is_spans=True)

    @cached_property
    def references(self) -> "Spec":
        """The column that names each episode's value among the shared ones, if the field is shared."""
        return Spec(REFERENCES + self.name, EPISODE, RAW, "int64")

    @property
    def is_private(self) -> bool:
        return self.name.startswith(PRIVATE)

    @property
    def format_version(self) -> int:
        """The first format that can hold the column."""
        has_plain_frames = self.codec != "lossless" or (self.dtype == "uint8" and len(self.shape) > 1)
        is_new = self.ragged or self.is_spans or self.name.startswith((REFERENCES, TRIM))
        return 1 if has_plain_frames and not is_new else 2

    @property
    def is_timed(self) -> bool:
        """Whether a step number picks an entry."""
        return self.axis in (STEP, OBSERVATION)

    @cached_property
    def is_scalar(self) -> bool:
        """Whether the column holds one plain value a row, and not a list."""
        return self.axis == EPISODE and not self.shape and not self.is_image

    @property
    def label(self) -> str:
        return f"{'attribute' if self.axis == EPISODE else 'field'} {self.name.removeprefix(SPANS)!r}"

    def describe(self) -> str:
        kind = "text" if self.codec == TEXT else f"{self.dtype} {self.shape}"
        kind = f"ragged rows of {kind}" if self.ragged else kind
        return f"{kind}{f' as {self.codec}' if self.is_image else ''} on the {self.axis} axis"

    def same_type(self, other: "Spec") -> bool:
        own = self.axis, self.codec, self.dtype, self.shape, self.ragged
        return own == (other.axis, other.codec, other.dtype, other.shape, other.ragged)

    @property
    def entry_type(self) -> pa.DataType:
        """The Arrow type of one stored entry. In lists, bool is a byte so that it can be mapped."""
        if self.codec == TEXT:
            return pa.large_string()
        if self.is_image:
            return pa.list_(pa.int64(), 3)  # chunk, first frame, count
        if self.dtype == TIMESTAMP:
            return pa.timestamp("us", "UTC")
        stored = {"bfloat16": "uint16", "bool": "bool" if self.is_scalar else "uint8"}.get(self.dtype, self.dtype)
        leaf = pa.from_numpy_dtype(np.dtype(stored))
        return pa.list_(leaf, math.prod(self.shape)) if self.shape else leaf

    def fits(self, kind: pa.DataType) -> bool:
        """Whether a column of this Arrow type can have this description."""
        is_known = self.codec in (RAW, TEXT, *IMAGE_CODECS)
        return is_known and (kind == pa.large_binary() or kind == self.to_arrow().type)

    def to_arrow(self) -> pa.Field:
        apart = ("name", "is_clock", "is_declared", "is_document", "widened_from", "is_shared", "is_written")
        described = {key: value for key, value in asdict(self).items() if key not in apart and value}
        kind = self.entry_type if self.is_scalar else pa.large_list(self.entry_type)
        declared = {_DECLARED_KEY: "dtype"} if self.is_declared else {}
        widened = {_WIDENED_KEY: self.widened_from} if self.widened_from else {}
        clock = {_CLOCK_KEY: "seconds"} if self.is_clock else {}
        document = {_DOCUMENT_KEY: "json"} if self.is_document else {}
        marks = document | declared | widened | clock | ({_WRITTEN_KEY: "replay"} if self.is_written else {})
        return pa.field(self.name, kind, metadata={_KEY: json.dumps(described)} | marks)

    @staticmethod
    def from_arrow(field: pa.Field) -> "Spec | None":
        """The spec of a column. One that another tool added is an attribute if it is a number or text."""
        if is_described(field):
            described = json.loads(field.metadata[_KEY])
            described.pop(_FORMAT, None)
            lists = {key: tuple(value) for key, value in described.items() if isinstance(value, list)}
            is_declared, before = _DECLARED_KEY in field.metadata, field.metadata.get(_WIDENED_KEY, b"").decode()
            apart = {"is_clock": _CLOCK_KEY in field.metadata, "is_declared": is_declared, "widened_from": before}
            apart["is_document"] = _DOCUMENT_KEY in field.metadata
            apart["is_written"] = _WRITTEN_KEY in field.metadata
            return Spec(field.name, **described | lists | apart)
        if pa.types.is_string(field.type) or pa.types.is_large_string(field.type):
            return Spec(field.name, EPISODE, TEXT)
        if pa.types.is_integer(field.type) or pa.types.is_floating(field.type) or pa.types.is_boolean(field.type):
            return Spec(field.name, EPISODE, RAW, np.dtype(field.type.to_pandas_dtype()).name)
        return None


Row = dict[str, tuple[Spec, Any]]  # an episode on its way into the table: each column's spec and value


def is_described(field: pa.Field) -> bool:
    """Whether rollstore made this column."""
    return bool(field.metadata) and _KEY in field.metadata


def closed_to_format_1(schema: pa.Schema) -> pa.Schema:
    """For a table that a release of format 1 could still read, and would get wrong.

    Such a release reads a store's format only when it opens it. But it fails at a description with an unknown key.
    """
    field = schema.field(ID.name)
    described = json.dumps(json.loads(field.metadata[_KEY]) | {_FORMAT: 2})
    return schema.set(schema.get_field_index(ID.name), field.with_metadata(field.metadata | {_KEY: described}))


ID = Spec("id", EPISODE, RAW, "int64")
CHECKSUM = Spec("checksum", EPISODE, RAW, "uint32")
# Only an episode that was recovered after a crash has it. A column that a user made under this name is not declared.
INTERRUPTED = Spec("interrupted", EPISODE, RAW, "bool", is_declared=True)

# What every episode has. `group_id` is a number until a store is given one that is text.
BUILTIN = {
    spec.name: spec
    for spec in (
        ID,
        Spec("length", EPISODE, RAW, "int64"),
        Spec("total_reward", EPISODE, RAW, "float64"),
        Spec("terminated", EPISODE, RAW, "bool"),
        Spec("truncated", EPISODE, RAW, "bool"),
        Spec("group_id", EPISODE, RAW, "int64"),
        Spec("policy_version", EPISODE, RAW, "int64"),
        Spec("source", EPISODE, TEXT),
        Spec("created_at", EPISODE, RAW, TIMESTAMP),
        Spec("source_key", EPISODE, TEXT),
        Spec("metadata", EPISODE, TEXT),
    )
}


def is_interrupted(spec: Spec) -> bool:
    """Whether a column is the store's own mark of recovered episodes, and not one that a user gave that name."""
    return spec == INTERRUPTED and spec.is_declared
