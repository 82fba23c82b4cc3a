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
    """A dataset whose item is a sequence of tokens. A causal model of transformers takes a batch as `model(**batch)`.

    Args:
        snapshot: The episodes to read. If it was selected with `steps`, only those steps get labels, and a sequence
            without any is no item.
        ids: The field of token ids, or several to join in this order. Ragged ones are joined turn by turn.
        packed: Give `[1, T]` with `cu_seq_lens_q` and the like, in place of `[B, T]` with `attention_mask`. Call the
            model with `use_cache=False`, or the sequences attend to each other.
        pad_id: The token that fills the padding of `input_ids`.
        multiple: T is padded up to a multiple of this.
        loss: The fields of ids that get labels, or a mask, or both. The default is a stored `loss_mask`, or else stored
            `labels` with -100 in them, or else the last field of `ids`.
        history: "whole" if a turn's first field is its entire context, and "added" if it is only what is new. The
            default is "added", with an error where a turn evidently repeats its context.
        image_id: The token that stands for a part of a picture, from which mRoPE's positions follow.
        fields: What else to read, as a list or as `{name in the batch: stored name}`. A number comes for each token,
            whether it is stored by token, by turn or by rollout.
        resize: `(height, width)` for all frames, or a dict with a size for each camera.
        channels_first: Give frames as `[..., channels, height, width]`.
        transform: A function that gets each whole batch, and returns what is handed out in its place.

    Attributes:
        snapshot: The snapshot that it reads.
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
