"""Finding the fields that `achieved` and `desired` stand for, and pairing them."""

from typing import NamedTuple

from rollstore.codecs import pixels
from rollstore.read.columns import ImageOptions
from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE, OBSERVATION, TEXT, Spec
from rollstore.train.fields import BatchField
from rollstore.train.goals.options import Goals
from rollstore.train.images import Resize, hidden_layouts, image_options
from rollstore.train.reader import Reader


class Leaf(NamedTuple):
    """One field of a goal.

    path: what follows the goal's name in its own, such as "/position". It is empty unless the goal is nested.
    is_read: whether the batch has `achieved` too. desired: the batch's fields that it replaces.
    layout: as in `Joining.channels_last`, by its name.
    """

    path: str
    achieved: BatchField
    is_read: bool
    desired: list[BatchField]
    layout: dict[str, bool | None]


def leaves_of(goals: Goals, reader: Reader, resize: Resize, channels_first: bool) -> list[Leaf]:
    achieved = _stored(reader, "achieved", goals.achieved)
    desired = {} if goals.desired is None else _stored(reader, "desired", goals.desired)
    if desired and desired.keys() != achieved.keys():
        raise InputError(
            f"achieved and desired must be nested alike, got {sorted(achieved.values())} and {sorted(desired.values())}"
        )
    if both := set(achieved.values()) & set(desired.values()):
        raise InputError(f"achieved and desired are both {min(both)!r}; for a goal in batch['goal'], leave desired out")
    leaves = []
    for path, stored in achieved.items():
        spec = _checked(reader.episodes.specs[stored])
        if spec.axis != OBSERVATION:
            raise InputError(
                f"achieved must be an observation, but {spec.label} lies on the {spec.axis} axis; "
                f"record it under 'observation/', or with fields={{{stored!r}: Field(axis='observation')}}"
            )
        read = _read_as(reader, stored)
        name = read[0].name if read else stored
        images = image_options({name: spec}, resize, channels_first, reader.meant_by)
        column = read[0].column if read else reader.episodes.column(stored).viewed(images.get(name, ImageOptions()))
        field = BatchField(name, column, reader.episodes.lacks(stored), "")
        replaced = _desired(reader, desired[path], spec) if desired else []
        leaves.append(Leaf(path, field, bool(read), replaced, hidden_layouts({name: spec}, images)))
    return leaves


def _stored(reader: Reader, argument: str, name: str) -> dict[str, str]:
    """The stored names by their path. A name is one in the batch, or else one in the store."""
    try:
        found = {each: reader.sources[each] for each in names.expand(name, reader.sources)}
    except InputError:
        try:
            found = {each: each for each in names.expand(name, reader.episodes.specs)}
        except InputError as error:
            raise InputError(f"{argument} of the goals: {error}") from None
    if made := set(found.values()) - reader.episodes.specs.keys():
        raise InputError(f"{argument} of the goals must be a stored field, and {min(made)!r} is not")
    return {each[len(name) :]: stored for each, stored in found.items()}


def _read_as(reader: Reader, stored: str) -> list[BatchField]:
    return [field for field in reader.fields if reader.sources[field.name] == stored]


def _checked(spec: Spec) -> Spec:
    if spec.ragged or spec.is_document:
        raise InputError(f"{spec.label} cannot be a goal, since it is {'ragged' if spec.ragged else 'a document'}")
    return spec


def _desired(reader: Reader, stored: str, achieved: Spec) -> list[BatchField]:
    spec = _checked(reader.episodes.specs[stored])
    if not (fields := _read_as(reader, stored)):
        raise InputError(f"goals replace {stored!r}, which the batch does not have; name it in fields=")
    if not spec.is_timed and spec.axis != EPISODE:
        raise InputError(f"goals cannot replace {spec.label}, which lies on the {spec.axis} axis")
    may_be_resized = pixels.has_pixels(spec) or pixels.has_pixels(achieved)
    if (spec.codec == TEXT) != (achieved.codec == TEXT) or (spec.shape != achieved.shape and not may_be_resized):
        raise InputError(
            f"{achieved.label} cannot replace {spec.label} as a goal: "
            f"one is {achieved.describe()}, and the other {spec.describe()}"
        )
    return fields
