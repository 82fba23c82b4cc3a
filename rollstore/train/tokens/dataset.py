"""`Tokens`: rollouts as a causal language model takes them."""

from collections.abc import Iterable, Sequence

from rollstore.schema import names
from rollstore.schema.errors import InputError, one_of, whole_number
from rollstore.snapshot import Snapshot, selection_of
from rollstore.train.dataset import Dataset, Transform
from rollstore.train.images import Resize
from rollstore.train.padding import TokenForm
from rollstore.train.tokens.history import ADDED, WHOLE
from rollstore.train.tokens.reader import TokenReader


class Tokens(Dataset):
    """An item is a sequence: the fields `ids` joined, turn by turn if they are ragged. `model(**batch)` takes a batch.

    packed: `[1, T]` with `cu_seq_lens_q` and the like, in place of `[B, T]` with `attention_mask`. Call the model with
    `use_cache=False`, or the sequences attend to each other.
    multiple: T is padded up to a multiple of it.
    loss: the fields of ids that get labels, or a mask, or both. By default `loss_mask` where stored, or the last field.
    In a snapshot with `steps=`, only the selected steps get labels, and a sequence without any is no item.
    history: "whole" if a turn's first field is its entire context, and "added" if it is only what is new. The default
    is "added", with an error where a turn evidently repeats its context.
    image_id: the token that stands for a part of a picture, from which mRoPE's positions follow.
    fields: what else to read. A number comes for each token, whether it is stored by token, by turn or by rollout.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        ids: str | Sequence[str],
        packed: bool = False,
        pad_id: int = 0,
        multiple: int = 1,
        loss: str | Sequence[str] | None = None,
        *,
        history: str | None = None,
        image_id: int | None = None,
        fields: Iterable[str] | None = None,
        resize: Resize = None,
        channels_first: bool = False,
        transform: Transform = None,
    ) -> None:
        reader = TokenReader(
            _listed("ids", ids),
            TokenForm(bool(packed), whole_number("pad_id", pad_id, 0), whole_number("multiple", multiple, 1)),
            None if loss is None else _listed("loss", loss),
            None if history is None else one_of("history", history, (ADDED, WHOLE)),
            None if image_id is None else whole_number("image_id", image_id, 0),
        )
        selection = selection_of(snapshot, may_be_empty=True)
        super().__init__(snapshot, reader.over(selection, fields, resize, channels_first), transform)


def _listed(argument: str, given: str | Sequence[str]) -> list[str]:
    listed = [given] if isinstance(given, str) else given
    if not isinstance(listed, Sequence) or not listed or not all(isinstance(name, str) for name in listed):
        raise InputError(f"{argument} takes a field's name, or a list of one or more, got {given!r}")
    return [names.clean(name) for name in listed]
