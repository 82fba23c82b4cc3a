"""The usual group, read from a body straight into columns.

A group is plain if it has no pictures, finite scores, and a number for each token under each per-token key. Its
episodes are those of `atropos.to_episodes`. All else, and every refusal, is left to that and to `bodies`.
"""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rollstore.formats import atropos
from rollstore.formats.files import parse, whole
from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE, RAW, STEP, TEXT, Spec
from rollstore.schema.layout import starts_of
from rollstore.schema.values import to_json
from rollstore.server.bodies import Scored
from rollstore.server.matrices import FLAT, Matrix, cut_out
from rollstore.write.logged import Episodes

SPECS = (
    *(Spec(name, STEP, RAW, np.dtype(dtype).name) for name, dtype in FLAT.items()),
    Spec("loss_mask", STEP, RAW, "bool"),
    Spec("messages", EPISODE, TEXT),
    Spec("env_id", EPISODE, RAW, "int64"),
)
_OVERHEAD_BYTES = 4096  # about what Python's objects take for a group


class _NotPlain(Exception):
    pass


class Plain(NamedTuple):
    """others: the group, with an empty list for each key that `episodes` has as an array. size: bytes in memory."""

    others: dict[str, Any]
    episodes: Episodes
    size: int

    def with_attributes(self, **attributes: Any) -> Episodes:
        lengths, columns = self.episodes
        given = {name: [value] * len(lengths) for name, value in attributes.items() if value is not None}
        return Episodes(lengths, columns | given)

    def to_group(self) -> dict[str, Any]:
        edges, columns = starts_of(np.array(self.episodes.lengths))[1:-1], self.episodes.columns
        arrays = {name: np.split(columns[name], edges) for name in FLAT if name in columns}
        return self.others | {name: [part.tolist() for part in parts] for name, parts in arrays.items()}


def groups(body: bytes, is_list: bool) -> list[Plain] | None:
    """None unless all are plain."""
    try:
        rest, matrices = cut_out(body)
        parsed = parse(rest.decode())
        posted = parsed if is_list else [parsed]
        if type(posted) is not list or not posted:
            return None
        found = [_plain(each, matrices, len(rest) // len(posted)) for each in posted]
    except (_NotPlain, InputError, ValueError):
        return None
    return None if matrices else found  # One that is left was cut out of some other value.


def _plain(others: Any, matrices: dict[str, Matrix], text_bytes: int) -> Plain:
    """It takes the group's own out of `matrices`."""
    if type(others) is not dict or atropos.LAYOUT in others:
        raise _NotPlain
    found = {}
    for name in FLAT:
        if type(stand_in := others.get(name)) is str and stand_in in matrices:
            found[name], others[name] = matrices.pop(stand_in), []
    if "tokens" not in found or "masks" not in found:
        raise _NotPlain
    lengths = found["tokens"].lengths
    if any(matrix.lengths != lengths for matrix in found.values()):
        raise _NotPlain
    scored = Scored.model_validate(others)
    others |= {name: getattr(scored, name) for name in ("scores", "env_id") if name in others}
    arrays = {name: values for name, (values, _) in found.items()}
    arrays["loss_mask"] = _loss_mask(arrays["tokens"], arrays["masks"])
    size = sum(values.nbytes for values in arrays.values())
    attributes = _attributes(others, len(lengths), found)
    size += 4 * text_bytes + sum(map(len, attributes["metadata"])) + _OVERHEAD_BYTES
    return Plain(others, Episodes(lengths, arrays | attributes), size)


def _loss_mask(tokens: np.ndarray, masks: np.ndarray) -> np.ndarray:
    is_binary = 0 <= masks.item(-1) <= 1 and atropos.are_binary([(tokens, masks)])  # The last entry mostly tells.
    return masks != (0 if is_binary else atropos.IGNORED)


def _attributes(group: dict[str, Any], size: int, arrays: Mapping[str, Any]) -> dict[str, list[Any]]:
    each = [name for name, value in group.items() if name in arrays or (type(value) is list and len(value) == size)]
    shared = {name: value for name, value in group.items() if name not in each}
    images, scores = group.get("images") or [], group["scores"]
    if (
        "scores" in shared
        or not all(score is not None and math.isfinite(score) for score in scores)
        or any(group.get(name) for name in atropos.PER_TOKEN)
        or any(images if "images" in each else [images])
        or shared.get("messages")
    ):
        raise _NotPlain
    columns, layout = {"total_reward": scores}, {}
    if "messages" in each:
        columns["messages"], layout = list(map(_conversation, group["messages"])), {"plain": False}
    for name in ("env_id", "policy_version"):
        if (given := group.get(name)) is not None:
            columns[name] = list(map(whole, given if name in each else [given] * size))
            if not all(type(value) is int and -(2**63) <= value < 2**63 for value in columns[name]):
                raise _NotPlain
    each.remove("tokens")
    own = [name for name in each if name not in arrays and name not in ("scores", "messages")]
    last = {atropos.LAYOUT: layout | {"each": each, "own": own}}
    common = to_json(shared | last)
    if len(common) * size > atropos.SHARED_BYTES:
        raise _NotPlain
    rollouts = (to_json(shared | {name: group[name][at] for name in own} | last) for at in range(size))
    return columns | {"metadata": list(rollouts) if own else [common] * size}


def _conversation(messages: Any) -> str:
    text = json.dumps(messages, ensure_ascii=False)
    if not messages or type(messages) is not list or ";base64," in text:
        raise _NotPlain
    text.encode()  # A lone surrogate raises, since a column cannot hold it.
    return text
