"""Padding and packing: what they add to a batch, and under which names."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from rollstore.schema.errors import one_of
from rollstore.schema.field import STEP
from rollstore.schema.layout import starts_of

IGNORED = -100  # the label of a token that is not in the loss
# A batch of `Tokens` cannot have an entry `key`, since a model would hand it to its attention function.
SEQUENCE_KEY, LENGTHS = "sequence_key", "seq_lengths"
BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


@dataclass(frozen=True)
class Pad:
    """How `Episodes` pads a field.

    Args:
        value: The number to pad with.
        side: "right" pads after the data, and "left" before it.
    """

    value: float = 0
    side: str = "right"

    def __post_init__(self) -> None:
        one_of("side", self.side, ("left", "right"))


class TokenForm(NamedTuple):
    """How `Tokens` lays sequences out."""

    packed: bool = False
    pad_id: int = 0
    multiple: int = 1

    def rounded(self, tokens: Any) -> Any:
        return -(-tokens // self.multiple) * self.multiple

    def lay_out(self, lengths: np.ndarray) -> tuple[tuple[int, int], np.ndarray]:
        """The batch's shape, and where each sequence begins if its rows are taken end to end."""
        if self.packed:
            starts = starts_of(lengths)
            return (1, self.rounded(int(starts[-1]))), starts[:-1]
        width = self.rounded(int(lengths.max()))
        return (len(lengths), width), np.arange(len(lengths)) * width

    def boundaries(self, lengths: np.ndarray, device: torch.device | None = None) -> dict[str, Any]:
        """What flash attention takes of a packed batch. Padding is one more sequence."""
        if padding := -int(lengths.sum()) % self.multiple:
            lengths = np.append(lengths, padding)
        edges, longest = torch.as_tensor(starts_of(lengths).astype(np.int32), device=device), int(lengths.max())
        return dict(zip(BOUNDARIES, (edges, edges, longest, longest), strict=True))


def counts_name(name: str) -> str:
    """Where a batch of `Tokens` says how many rows of an entry each sequence has."""
    return f"{name}_counts"


def packing_keys(axis: str) -> tuple[str, str]:
    """The names of an axis's cumulative lengths and positions in a packed batch."""
    prefix = "" if axis == STEP else f"{axis}_"
    return f"{prefix}cu_seqlens", f"{prefix}position_ids"


def mask_name(name: str, entries: Container[str]) -> str:
    """Where an entry's padding mask goes. It makes way for a field that has the usual name."""
    return f"{name}_valid_mask" if f"{name}_mask" in entries else f"{name}_mask"


# The cuts that this process has seen an entry have (None: a row an episode), by all of a batch's cuts and its name.
# A batch that was rebuilt as a plain dict has only its names and sizes left, and sizes can coincide.
_known_cuts: defaultdict[tuple[frozenset[str], str], set[str | None]] = defaultdict(set)


@dataclass(frozen=True)
class Joining:
    """What joining, splitting and converting batches need to know about their entries.

    entries: the names of those that hold the store's values, as opposed to padding masks.
    pads: for the entries of varying length.
    cuts: in a packed batch, for each entry that is concatenated, the entry with its cumulative lengths.
    channels_last: for the images whose shape in the batch would mislead, and all that are not uint8.
        None: it has no dimension for channels.
    ragged: the entries whose mask also covers a dimension that varies from one step to the next, or among the parts of
        a mixture.
    inverses: in a mixture, the masks that are true for padding, by the name of their entry.
    tokens: the layout, if the batch is one of `Tokens`.
    """

    entries: frozenset[str] = frozenset()
    pads: Mapping[str, Pad] = field(default_factory=dict)
    cuts: Mapping[str, str] = field(default_factory=dict)
    channels_last: Mapping[str, bool | None] = field(default_factory=dict)
    ragged: frozenset[str] = frozenset()
    inverses: Mapping[str, str] = field(default_factory=dict)
    tokens: TokenForm | None = None

    def __post_init__(self) -> None:
        if self.cuts:
            boundaries, masks = frozenset(self.cuts.values()), [mask_name(name, self.entries) for name in self.entries]
            cuts = {mask: self.cuts.get(name) for name, mask in zip(self.entries, masks, strict=True)}
            for name, cut in (cuts | dict.fromkeys(["key", "weight", *self.entries]) | dict(self.cuts)).items():
                _known_cuts[boundaries, name].add(cut)

    def __reduce__(self) -> tuple[Any, ...]:
        return Joining, (
            self.entries,
            self.pads,
            self.cuts,
            self.channels_last,
            self.ragged,
            self.inverses,
            self.tokens,
        )

    def is_packed(self, key: str) -> bool:
        return key in self.cuts or key in self.cuts.values()

    @property
    def is_evident(self) -> bool:
        """Whether a batch's names and shapes tell all that there is to know."""
        has_stored_mask = any(f"{name}_mask" in self.entries for name in self.entries)
        return not (self.cuts or self.channels_last or self.ragged or has_stored_mask)


def known_cuts(boundaries: Iterable[str], name: str) -> set[str | None]:
    return _known_cuts.get((frozenset(boundaries), name), set())


class Batch(dict[str, Any]):
    """A batch of which more is known than it shows. tasks: that of each item's own step, where tasks go by steps."""

    joining = Joining()
    tasks: list[str | None] | None = None

    @classmethod
    def of(cls, entries: Mapping[str, Any], joining: Joining, tasks: list[str | None] | None = None) -> Self:
        batch = cls(entries)
        batch.joining, batch.tasks = joining, tasks
        return batch

    def __missing__(self, name: str) -> Any:
        if name == "key" and SEQUENCE_KEY in self:
            return self[SEQUENCE_KEY]
        raise KeyError(name)

    def copy(self) -> Self:
        return self.of(self, self.joining, self.tasks)


class Item(Batch):
    """One item, which knows how to be joined with others."""


def joining_of(batch: object) -> Joining:
    return batch.joining if isinstance(batch, Batch) else Batch.joining


def tasks_of(batch: object) -> list[str | None] | None:
    return batch.tasks if isinstance(batch, Batch) else None


def masks_of(batch: Mapping[str, Any]) -> dict[str, str]:
    """For each entry that has a padding mask, its name. In a plain dict, a mask is told by its type and shape."""
    entries, masks = joining_of(batch).entries, {}
    for name, values in batch.items():
        usual = f"{name}_mask"
        for mask in (mask_name(name, batch), usual) if usual in batch else ():
            if mask in batch and (mask not in entries if entries else could_mask(batch[mask], values)):
                masks[name] = mask
                break
    return masks


def could_mask(mask: Any, values: Any) -> bool:
    if not isinstance(mask, torch.Tensor) or mask.dtype != torch.bool:
        return False
    return not isinstance(values, torch.Tensor) or values.shape[: mask.ndim] == mask.shape
