"""Reading a batch of a mixture of `Tokens`, whose parts' sequences are laid out anew."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rollstore.schema.errors import InputError
from rollstore.train import token_batches
from rollstore.train.mixing.blending import Part, Wanted
from rollstore.train.mixing.shares import ID_STRIDE
from rollstore.train.padding import Joining, TokenForm


class TokenBlend:
    def __init__(self, parts: Sequence[Part], is_weighted: bool) -> None:
        self._parts, forms = parts, [part.reader.joining.tokens or TokenForm() for part in parts]
        self._form, self.joining = forms[0], Joining(tokens=forms[0])
        for part, form in zip(parts, forms, strict=True):
            part.reader.check_keys(["dataset"])
            if form != forms[0]:
                raise InputError(
                    "a mixture's Tokens must have the same packed=, pad_id= and multiple=, "
                    f"but dataset 0 has {tuple(forms[0])} and dataset {part.number} has {tuple(form)}"
                )
        weights = np.ones(2, np.float32) if is_weighted else None
        samples = [self._read(part, np.zeros(2, np.int64), weights) for part in parts if part.core.items.total]
        self._kinds = token_batches.merged([token_batches.kinds_of(sample) for sample in samples])

    def _read(self, part: Part, items: np.ndarray, weights: np.ndarray | None) -> Mapping[str, Any]:
        batch = part.read(items, weights)
        if not part.transform:
            return batch
        kept = {name: batch[name] for name in (token_batches.SEQUENCE_KEY, token_batches.LENGTHS)}
        if not isinstance(result := part.transform(batch), Mapping) or not token_batches.is_tokens(kept | dict(result)):
            raise part.error("must return a dict that has 'input_ids'")
        return kept | dict(result)

    def batch(self, wanted: Sequence[Wanted], numbers: np.ndarray) -> dict[str, Any]:
        """numbers: the part of each row."""
        sequences: list[Any] = [None] * len(numbers)
        for part, items, weights, rows in wanted:
            found = token_batches.split(self._read(self._parts[part], items, weights), self._form)
            for row, sequence in zip(rows.tolist(), found, strict=True):
                sequences[row] = sequence
        batch = token_batches.assemble(sequences, self._form, self._kinds)
        batch["dataset"] = torch.from_numpy(numbers)
        batch["key"][:, 0] += (batch["dataset"] * ID_STRIDE).to(batch["key"].device)
        return batch
