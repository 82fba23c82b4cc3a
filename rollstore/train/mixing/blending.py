"""Reading a mixture's batch: each part's rows through its own transform, and all of them into one form."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from rollstore.codecs import pixels
from rollstore.schema.errors import InputError
from rollstore.schema.names import lerobot_name
from rollstore.train.dataset import Dataset, core_of, transform_of
from rollstore.train.episodes import EpisodeReader
from rollstore.train.forms import Entry, form_of, kinds_of
from rollstore.train.joining import Piece, join_pieces, stretched
from rollstore.train.mixing.alignment import check_offsets
from rollstore.train.mixing.shares import ID_STRIDE
from rollstore.train.mixing.sizing import Lengths, agreed_dims, as_given, levelled, sized, sizes_of
from rollstore.train.padding import Batch, Joining, Pad, could_mask, joining_of, masks_of, tasks_of
from rollstore.train.reader import to_tensor

_NESTED = "\x1f"  # between the names of dicts within dicts, while a transform's batch is flat


class Wanted(NamedTuple):
    """A part's items, with their importance weights and their rows in the batch."""

    part: int
    items: np.ndarray
    weights: np.ndarray | None
    rows: np.ndarray


class Part:
    def __init__(self, number: int, data: Dataset) -> None:
        self.number, self.transform = number, transform_of(data)
        self.core = core_of(data)
        self._selection, self._items, self.reader = self.core
        reader, outputs = self.reader, self.reader.outputs()
        self._is_padded = is_padded = isinstance(reader, EpisodeReader) and not reader.packed
        # For each dimension that varies: what it is the length of, the field, its mask, and which of the mask's it is.
        self._varying = [
            (each.axis, each.name, each.mask, 1) for each in outputs if is_padded and each.name in self.pads
        ]
        self._varying += [
            (_NESTED + each.name, each.name, each.mask, -1) for each in outputs if each.name in reader.joining.ragged
        ]
        images = [each.name for each in outputs if pixels.has_pixels(each.column.spec)]
        self._images = {*images, *(lerobot_name(name, True) for name in images)}

    @property
    def pads(self) -> Mapping[str, Pad]:
        return self.reader.joining.pads

    def read(self, items: np.ndarray, weights: np.ndarray | None) -> dict[str, Any]:
        return self.reader.batch(*self._items.locate(items), weights)

    def sample(self, is_weighted: bool) -> dict[str, Any]:
        """Two rows. A short episode is quick to read, but one of a single step would not show what is packed."""
        item, lengths = 0, self._selection.lengths
        if isinstance(self.reader, EpisodeReader):
            item = int(np.where(lengths > 1, lengths, np.inf).argmin())
        return self.read(np.array([item, item]), np.ones(2, np.float32) if is_weighted else None)

    def measure(self, batch: Mapping[str, Any], lengths: Lengths) -> None:
        for length, _, mask, dim in self._varying:
            lengths[length] = max(lengths.get(length, 0), batch[mask].shape[dim])

    def finished(self, batch: dict[str, Any], lengths: Lengths) -> dict[str, Any]:
        """Padding comes before the transform, which alone knows what the padding of its own entries should be."""
        for length, name, mask, dim in self._varying:
            pad = self.pads.get(name, Pad())
            side, dim = pad.side if dim == 1 else "right", dim % batch[mask].ndim
            batch[mask] = stretched(batch[mask], dim, lengths[length], Pad(0, side))
            if isinstance(batch[name], torch.Tensor):
                batch[name] = stretched(batch[name], dim, lengths[length], Pad(pad.value, side))
        if not self.transform:
            return batch
        kept = {name: batch[name].clone() for name in ("key", "weight") if name in batch}
        kept = {name: each for name, each in kept.items() if name not in self.reader.sources}
        if not isinstance(result := self.transform(batch), Mapping):
            raise self.error(f"must return a dict, got {type(result).__name__}")
        flat = _flattened(result, len(kept["key"]))
        key = flat.get("key", kept["key"])
        if not isinstance(key, torch.Tensor) or key.shape != kept["key"].shape or not (key.cpu() == kept["key"]).all():
            raise self.error("changes 'key', which must name the rows in their order; it may leave it out")
        return Batch.of(kept | flat | {"key": kept["key"]}, joining_of(result), tasks_of(result))

    def tried(self, sample: dict[str, Any], lengths: Lengths) -> dict[str, Any]:
        try:
            return self.finished(sample, lengths)
        except Exception as error:
            error.add_note(f"The mixture was trying the transform of dataset {self.number} on two items.")
            raise

    def may_have_steps(self, name: str) -> bool:
        """Whether an entry's second dimension may be that of a whole episode's steps."""
        return self._is_padded and (name in self.pads or name not in self.reader.joining.entries)

    def described(self, sample: dict[str, Any]) -> Batch:
        """A finished sample with all that can be known of it. Only names and sizes tell of a transform's entries."""
        known = self.reader.joining
        if not self.transform:
            return Batch.of(sample, known)
        masks = {mask for mask in masks_of(dict(sample)).values() if mask not in known.entries}
        inverses = {name: f"{name}_is_pad" for name in sample if could_mask(sample.get(f"{name}_is_pad"), sample[name])}
        totals = {cut: int(sample[cut][-1]) for cut in known.cuts.values() if cut in sample}
        cuts = {}
        for name, values in sample.items():
            fitting = [cut for cut, total in totals.items() if total == len(values)]
            if known.cuts.get(name) in fitting:
                cuts[name] = known.cuts[name]
            elif name not in totals and len(values) != 2:
                if not fitting:
                    raise self.error(f"makes {len(values)} rows of {name!r} from 2 items")
                cuts[name] = fitting[0]
        # A layout is known only as long as the transform has left the frames as they were.
        layouts = {name: each for name, each in joining_of(sample).channels_last.items() if name in sample}
        pads = {lerobot_name(name, name in self._images): pad for name, pad in self.pads.items()} | dict(self.pads)
        entries = frozenset(sample.keys() - masks - {*inverses.values()} - totals.keys())
        return Batch.of(sample, Joining(entries, pads, cuts, layouts, known.ragged & entries, inverses))

    def is_image(self, name: str, values: torch.Tensor) -> bool:
        if name in self.reader.joining.ragged:
            return False
        is_renamed = bool(self._images) and name not in self.reader.joining.entries and values.dtype != torch.bool
        return (
            values.ndim > 2 if name in self._images else values.ndim > 3 and (is_renamed or values.dtype == torch.uint8)
        )

    def error(self, problem: str) -> InputError:
        return InputError(f"in a mixture, the transform of dataset {self.number} {problem}")


class Blend:
    """Every batch gets one form, whichever parts it draws from. Samples of all parts show what that has to be."""

    def __init__(self, parts: Sequence[Part], is_weighted: bool) -> None:
        self._parts, read = parts, [part.sample(is_weighted) for part in parts]
        lengths: Lengths = {}
        for part, batch in zip(parts, read, strict=True):
            part.measure(batch, lengths)
        samples = longer = [part.tried(each.copy(), lengths) for part, each in zip(parts, read, strict=True)]
        # Each varying length grows by an amount of its own, which shows the dimensions that follow it.
        by_growth = dict(enumerate(lengths, 1))
        if lengths:
            grown = {length: lengths[length] + growth for growth, length in by_growth.items()}
            longer = [part.tried(part.sample(is_weighted), grown) for part in parts]
        described = [part.described(sample) for part, sample in zip(parts, samples, strict=True)]
        _check(parts, described)
        check_offsets([part.core for part in parts], read, samples)
        self._pads = [sample.joining.pads for sample in described]
        self._kinds = [_kinds(sample) for sample in samples]
        self._cuts = [sample.joining.cuts for sample in described]
        form = form_of(described, is_mixture=True)
        self.joining = replace(form.joining, entries=form.joining.entries | {"dataset"})
        self._form = form._replace(joining=self.joining, is_evident=self.joining.is_evident)
        self._sizes = [sizes_of(entry, samples, longer, lengths, by_growth) for entry in form.entries]
        # For the entries that come out of a transform: the dimensions that go by its output, and if one is the steps.
        self._open: dict[int, tuple[set[int], bool]] = {}
        for at, entry in enumerate(form.entries if lengths else ()):
            having = [parts[source] for source in entry.sources]
            if entry.shape and any(part.transform for part in having):
                has_steps = any(part.may_have_steps(entry.name) for part in having)
                self._open[at] = agreed_dims(entry, samples, longer) | ({0} if has_steps else set()), has_steps
        self._is_nested = any(_NESTED in name for name in self.joining.entries)
        # The joiner pads as well as a part does, unless the part has a transform or padding of its own.
        self._is_ready = [
            not (each.transform or self._open) and each.pads.items() <= self.joining.pads.items() for each in parts
        ]

    def batch(self, wanted: Sequence[Wanted], numbers: np.ndarray) -> dict[str, Any]:
        """numbers: the part of each row."""
        pieces = [Piece(part, self._parts[part].read(items, weights), rows) for part, items, weights, rows in wanted]
        lengths: Lengths = {}
        for part, batch, _ in pieces:
            self._parts[part].measure(batch, lengths)
        pieces = [each if self._is_ready[each.source] else self._finished(each, lengths) for each in pieces]
        form = self._form
        if self._open or any(self._sizes):
            form = form._replace(entries=self._entries(pieces, lengths))
        joined = join_pieces(form, pieces, len(numbers))
        joined["key"].numpy()[:, 0] += numbers * ID_STRIDE
        joined["dataset"] = torch.from_numpy(numbers)
        return _nested(joined) if self._is_nested else joined

    def _entries(self, pieces: Sequence[Piece], lengths: Lengths) -> list[Entry]:
        known = zip(self._form.entries, self._sizes, strict=True)
        entries = [sized(entry, sizes, lengths) if sizes else entry for entry, sizes in known]
        for at, (dims, has_steps) in self._open.items():
            entries[at] = as_given(entries[at], dims, pieces)
            if has_steps and entries[at].dtype is not None:
                entries[at] = levelled(entries[at], pieces, self._pads)
        return entries

    def _finished(self, piece: Piece, lengths: Lengths) -> Piece:
        number, part = piece.source, self._parts[piece.source]
        batch = part.finished(piece.batch, lengths)  # type: ignore[arg-type]
        if (kinds := _kinds(batch)) != self._kinds[number]:
            name = min(name for name, _ in kinds.items() ^ self._kinds[number].items())
            raise part.error(f"must give the same entries and dtypes for every batch, and does not for {name!r}")
        for name, values in batch.items():
            cut, count = self._cuts[number].get(name), len(batch["key"])
            if len(values) != (batch[cut][-1] if cut else count + (name in self._cuts[number].values())):
                raise part.error(f"makes {len(values)} rows of {name!r} from {count} items")
        return piece._replace(batch=batch)


def _check(parts: Sequence[Part], samples: Sequence[Batch]) -> None:
    """Refuse what no padding can make one batch of."""
    for part, sample in zip(parts, samples, strict=True):
        if "dataset" in sample:
            part.reader.check_keys(["dataset"])
            raise part.error("makes 'dataset', which clashes with the mixture's entry of that name")
    for name in dict.fromkeys(name for sample in samples for name in sample.joining.entries):
        having = [(part, each) for part, each in zip(parts, samples, strict=True) if name in each.joining.entries]
        if len(cuts := {each.joining.cuts.get(name) for _, each in having}) > 1:
            ways = " and by ".join(sorted(cut or "episode" for cut in cuts))
            raise InputError(f"cannot pack {name!r}, which goes by {ways}; read the same axes of each with fields=")
        tensors = [(part, each[name]) for part, each in having if isinstance(each[name], torch.Tensor)]
        kinds = {(values.shape[1:][-3:], values.dtype) for _, values in tensors}
        if len(kinds) > 1 and any(part.is_image(name, values) for part, values in tensors):
            found = kinds_of([values for _, values in tensors])
            raise InputError(
                f"cannot put the frames of {name!r} in one batch: they come as {found}. "
                "Give the datasets the same resize= and channels_first=, or keep them apart with fields={...}"
            )


def _kinds(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {name: (each.dtype, each.ndim) if isinstance(each, torch.Tensor) else None for name, each in batch.items()}


def _flattened(batch: Mapping[str, Any], count: int, prefix: str = "") -> dict[str, Any]:
    """Tensors and lists alone. A single value stands for each of the `count` rows."""
    flat: dict[str, Any] = {}
    for name, values in batch.items():
        if isinstance(values, Mapping):
            flat |= _flattened(values, count, f"{prefix}{name}{_NESTED}")
            continue
        if isinstance(values, np.ndarray | np.generic | int | float):
            array = np.array(values)
            values = array.tolist() if array.dtype.kind in "USO" else to_tensor(array)
        if isinstance(values, torch.Tensor):
            flat[f"{prefix}{name}"] = values if values.ndim else values.repeat(count)
        else:
            flat[f"{prefix}{name}"] = list(values) if isinstance(values, list | tuple) else [values] * count
    return flat


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    for name in [name for name in flat if _NESTED in name]:
        *path, last = name.split(_NESTED)
        inner = flat
        for step in path:
            inner = inner.setdefault(step, {})
        inner[last] = flat.pop(name)
    return flat
