"""How large a mixture's entries are in one batch, where that differs from batch to batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rollstore.schema.errors import InputError
from rollstore.train.forms import Entry, Mask
from rollstore.train.joining import Piece, stretched
from rollstore.train.padding import Pad

Lengths = dict[str, int]  # of the dimensions that vary from batch to batch: an axis's, or a ragged field's
# For each dimension, the varying lengths that it follows, and by how much it differs.
Sizes = list[set[tuple[str, int]]]


def sizes_of(
    entry: Entry,
    samples: Sequence[Mapping[str, Any]],
    longer: Sequence[Mapping[str, Any]],
    lengths: Lengths,
    by_growth: Mapping[int, str],
) -> Sizes:
    """Empty where the entry is always of one size. A fixed size follows the length "", which is always 0."""
    sizes: Sizes = [set() for _ in entry.shape]
    for source, mask in entry.sources.items():
        sample, grown = samples[source], longer[source]
        name = mask.name if mask and entry.dtype is None else entry.name
        if isinstance(sample.get(name), torch.Tensor):
            for known, size, later in zip(sizes, sample[name].shape[1:], grown[name].shape[1:], strict=False):
                length = by_growth.get(later - size, "")
                known.add((length, size - lengths.get(length, 0) if length or later == size else 0))
    return sizes if any(length for known in sizes for length, _ in known) else []


def sized(entry: Entry, sizes: Sizes, lengths: Lengths) -> Entry:
    shape = [max(0, *(lengths.get(length, 0) + more for length, more in known)) for known in sizes]
    return entry._replace(shape=tuple(shape))


def agreed_dims(entry: Entry, *probes: Sequence[Mapping[str, Any]]) -> set[int]:
    """The dimensions of a row in which no part is narrower than another, in any of these sets of samples."""
    dims = set(range(len(entry.shape)))
    for samples in probes:
        shapes = [_shape(entry, source, samples[source]) for source in entry.sources]
        dims = {dim for dim in dims if len({shape[dim] for shape in shapes if dim < len(shape)}) == 1}
    return dims


def as_given(entry: Entry, dims: set[int], pieces: Sequence[Piece]) -> Entry:
    """In `dims`, just as large as the pieces have it. No sample shows where a transform will cut or pad."""
    shapes = [_shape(entry, source, batch) for source, batch, _ in pieces if source in entry.sources]
    shape = list(entry.shape)
    for dim in dims:
        shape[dim] = max((each[dim] for each in shapes if dim < len(each)), default=shape[dim])
    return entry._replace(shape=tuple(shape))


def levelled(entry: Entry, pieces: Sequence[Piece], pads: Sequence[Mapping[str, Pad]]) -> Entry:
    """Pad the pieces' entry along the steps, in place, each as its own part does. pads: those of each part."""
    name, length, sources = entry.name, entry.shape[0], dict(entry.sources)
    for source, batch, _ in pieces:
        if source not in sources or (own := batch[name].shape[1]) == length:
            continue
        if (pad := pads[source].get(name)) is None:
            raise InputError(
                f"in a mixture, the transform of dataset {source} makes {name!r} of length {own} where another "
                f"dataset has {length}, and what to pad it with is unknown. Make the lengths equal in the transforms, "
                f"or make {name!r} from the mixture's batch"
            )
        assert isinstance(batch, dict)
        if (mask := sources[source]) is None:
            sources[source] = mask = Mask(f"{name}\0", 2)  # No entry has such a name.
            batch[mask.name] = torch.ones(batch[name].shape[:2], dtype=torch.bool)
        if mask.rank > 1:
            batch[mask.name] = stretched(batch[mask.name], 1, length, Pad(mask.is_inverse, pad.side))
        batch[name] = stretched(batch[name], 1, length, pad)
    return entry._replace(sources=sources)


def _shape(entry: Entry, source: int, batch: Mapping[str, Any]) -> tuple[int, ...]:
    """That of a row, or for a list of its mask's."""
    mask = entry.sources[source]
    values = batch[mask.name if mask and entry.dtype is None else entry.name]
    return tuple(values.shape[1:]) if isinstance(values, torch.Tensor) else ()
