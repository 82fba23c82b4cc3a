"""An Atropos group as episodes, one for each rollout, and back again with nothing lost.

What does not fit a column is kept in `metadata` under its own key. `metadata["_atropos"]` says which of those keys
hold one rollout's part of a list. A picture is stored as an image, and a short marker takes its place in the text.
"""

import gzip
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rollstore.codecs import inline
from rollstore.formats import jsonl
from rollstore.formats.files import whole
from rollstore.formats.frames import group_id
from rollstore.formats.interface import Candidate, Episode, Export, Request, Source
from rollstore.read import groups
from rollstore.read.selection import Selection
from rollstore.schema.errors import InputError
from rollstore.schema.field import STEP
from rollstore.schema.spelling import selecting
from rollstore.schema.values import to_json

PER_TOKEN = {
    "tokens": np.int64,
    "masks": np.int64,
    "advantages": np.float64,
    "ref_logprobs": np.float64,
    "inference_logprobs": np.float64,
    "distill_token_ids": np.int64,
    "distill_logprobs": np.float64,
}
COLUMNS = (*PER_TOKEN, "loss_mask", "images", "messages", "metadata", "total_reward", "policy_version")
LAYOUT = "_atropos"
IGNORED = -100
SHARED_BYTES = 16 << 20  # a group's own keys go to each rollout, unless that would take more than this


def _numbers(value: Any, name: str, length: int | None) -> np.ndarray | None:
    """One rollout's entry of a per-token key, if an array can hold it exactly."""
    dtype, dimensions = PER_TOKEN[name], 1 + name.startswith("distill")
    if not isinstance(value, list) or length not in (None, len(value)):
        return None
    try:
        array = np.array(value) if value else np.zeros(0, dtype)
    except ValueError:
        return None
    is_float = array.dtype.kind == "f"
    is_whole = is_float and bool((abs(array) < 2**53).all() and (array % 1 == 0).all())
    is_exact = array.dtype.kind == "i" or is_whole or (is_float and dtype is np.float64)
    fits = (
        is_exact
        and array.ndim == dimensions
        and 0 not in array.shape[1:]
        and (len(value) or name in ("tokens", "masks"))
    )
    return array.astype(dtype, copy=False) if fits else None


def are_binary(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> bool:
    """Masks are labels (the token, or -100), unless a group's hold only 0 and 1 and are not its tokens."""
    return all(not (mask >> 1).any() for _, mask in pairs) and any((ids != mask).any() for ids, mask in pairs)


def _loss_masks(tokens: Sequence[np.ndarray], masks: Sequence[np.ndarray | None]) -> list[np.ndarray | None]:
    is_binary = are_binary([(ids, mask) for ids, mask in zip(tokens, masks, strict=True) if mask is not None])
    return [None if mask is None else mask != (0 if is_binary else IGNORED) for mask in masks]


def check_group(group: Mapping[str, Any]) -> list[np.ndarray]:
    """Each rollout's tokens. Beyond these and the two other required keys, anything can be kept."""
    for key in ("tokens", "masks", "scores"):
        if not isinstance(group.get(key), list):
            raise InputError(
                f"field {key!r}: expected a list with an entry for each rollout, got {group.get(key)!r:.40}"
            )
    tokens = [_numbers(each, "tokens", None) for each in group["tokens"]]
    for at, each in enumerate(tokens):
        if each is None:
            raise InputError(f"field 'tokens': rollout {at} is not a list of 64-bit integers")
    if not tokens:
        raise InputError("field 'tokens': the group has no rollouts")
    return [each for each in tokens if each is not None]


@dataclass
class _Rollout(Episode):
    """Its extras are its entries of the group's lists."""

    common: dict[str, Any] = field(default_factory=dict)  # the group's other keys
    layout: dict[str, Any] = field(default_factory=dict)

    def metadata(self, leftovers: dict[str, Any]) -> dict[str, Any]:
        self.notes += _kept("rollout", leftovers, ["images"])
        metadata, layout = self.common | leftovers, self.layout | {"own": list(leftovers)}
        if LAYOUT in metadata:
            layout["shadowed"] = metadata[LAYOUT]
        return metadata | {LAYOUT: layout}


def _kept(owner: str, values: Mapping[str, Any], unsaid: Sequence[str]) -> list[str]:
    names = [name for name, value in values.items() if value not in (None, []) and name not in unsaid]
    return [f"{owner} kept {name!r} in metadata" for name in names]


def detect(path: Path) -> bool:
    return path.is_file() and jsonl.kind(path) == "atropos"


def read(path: Path, request: Request) -> Source:
    return Source(jsonl.records(path, request, lambda group, key: to_episodes(group, key, source=path.name)))


def to_episodes(group: Mapping[str, Any], key: str, keyed: bool = True, **attributes: Any) -> list[Episode]:
    """key: a name that no other group has. keyed: give each episode a `source_key`."""
    tokens, pictures = check_group(group), inline.Extractor()
    size = len(tokens)
    lists = {name: value for name, value in group.items() if isinstance(value, list) and len(value) == size}
    shared = {name: value for name, value in group.items() if name not in lists}
    del lists["tokens"]
    shared_pictures: list[bytes] = []
    for name in sorted(shared.keys() & {"images", "messages"}):
        shared[name] = pictures.take(shared[name], shared_pictures, name == "images")
    arrays = {
        name: [_numbers(value, name, len(ids)) for value, ids in zip(lists[name], tokens, strict=True)]
        for name in PER_TOKEN
        if name in lists
    }
    loss_masks = _loss_masks(tokens, arrays.get("masks", [None] * size))
    is_large = len(to_json(shared)) * size > SHARED_BYTES
    episodes: list[Episode] = []
    shapes: dict[str, tuple[int, ...]] = {}  # A key's first array fixes its shape for the group.
    for at in range(size):
        rollout = _Rollout(
            {"tokens": tokens[at], "loss_mask": loss_masks[at]},
            {"group_id": group_id(key), "source_key": f"atropos:{key}:{at}" if keyed else None, **attributes},
            {name: values[at] for name, values in lists.items()},
            axes={"images": "image"},
            common={} if is_large and at else shared,
            notes=[] if at else _kept("group", shared, ["env_id", "images"]),
        )
        for name, values in arrays.items():
            if (array := values[at]) is not None and shapes.setdefault(name, array.shape[1:]) == array.shape[1:]:
                rollout.candidates.append(Candidate(name, array, replaces=name, axis=STEP))
        _add_columns(rollout, pictures, list(shared_pictures))
        for name in ("env_id", "policy_version"):
            if type(value := whole(rollout.extras.get(name, shared.get(name)))) is int:
                rollout.candidates.append(Candidate(name, value))
        rollout.layout["each"] = list(lists)
        episodes.append(rollout)
    return episodes


def _add_columns(rollout: _Rollout, pictures: inline.Extractor, found: list[bytes]) -> None:
    """Make columns of a rollout's score, pictures and messages. found: the pictures that its whole group has."""
    extras, score = rollout.extras, rollout.extras.get("scores")
    if (type(score) is float and math.isfinite(score)) or (type(score) is int and abs(score) <= 2**53):
        rollout.attributes["total_reward"] = float(extras.pop("scores"))
    if extras.get("images"):
        before = len(found)
        extras["images"] = pictures.take(extras["images"], found, True)
        if len(found) == before:
            rollout.notes.append("rollout kept an image that is no picture in metadata")
    if "messages" in extras:
        inside: list[bytes] = []
        extras["messages"] = messages = pictures.take(extras["messages"], inside, False)
        found += [picture for picture in dict.fromkeys(inside) if picture not in found]
        rollout.layout["plain"] = isinstance(messages, str)
        if messages:
            text = messages if isinstance(messages, str) else json.dumps(messages, ensure_ascii=False)
            rollout.candidates.append(Candidate("messages", text, replaces="messages"))
    rollout.fields["images"] = found or None


def write(export: Export) -> None:
    """JSONL, a group a line. A name that ends in .gz is gzipped."""
    selection = export.selection
    lacking = selection.ids[selection.columns["tokens"].counts < 0] if "tokens" in export.specs else selection.ids
    if len(lacking):
        raise InputError(f"an Atropos rollout needs the field 'tokens', which episode {lacking[0]} lacks")
    if reason := next(filter(None, map(export.unevenness, COLUMNS)), None):
        raise InputError(f"{reason}, which Atropos cannot hold; choose other episodes with {selecting()}")
    export.leave_out([*COLUMNS, "group_id", "env_id"])
    labels = groups.labels(selection.column("group_id")) if "group_id" in export.specs else np.arange(len(selection))
    order = np.argsort(labels, kind="stable")
    with (gzip.open if export.out.suffix == ".gz" else open)(export.out, "wt", encoding="ascii") as file:
        for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
            file.write(json.dumps(to_group(selection, export.positions(members.tolist()))) + "\n")


def to_group(selection: Selection, positions: Iterable[int]) -> dict[str, Any]:
    """The group that some episodes came from, or else one that is made of them."""
    episodes = [_values(selection, at) for at in positions]
    group: dict[str, Any] = {"tokens": [episode["tokens"].tolist() for episode in episodes]}
    rollouts = []
    pictures: dict[str, bytes] = {}
    for episode in episodes:
        metadata = episode["metadata"] if isinstance(episode["metadata"], dict) else {}
        pictures |= {inline.digest(picture): picture for picture in episode["images"] or ()}
        if LAYOUT not in metadata:
            rollouts.append(_native(episode))
            continue
        layout, metadata = metadata[LAYOUT], dict(metadata)
        del metadata[LAYOUT]
        if "shadowed" in layout:
            metadata[LAYOUT] = layout["shadowed"]
        rollout = {name: metadata.pop(name) for name in layout["own"]}
        for name in set(layout["each"]) - rollout.keys():
            if name != "scores" and episode.get(name) is None:  # The import left it out.
                rollout |= {name: _native(episode)[name]} if name == "masks" else {}
                continue
            value = episode["total_reward" if name == "scores" else name]
            is_json = name == "messages" and not layout["plain"]
            rollout[name] = json.loads(value) if is_json else value.tolist() if name in PER_TOKEN else value
        if episode["total_reward"] is not None and "scores" in layout["own"]:
            rollout["scores"] = episode["total_reward"]  # an annotation has scored it since
        rollouts.append({name: rollout[name] for name in layout["each"] if name in rollout})
        group |= metadata
    for name in dict.fromkeys(name for rollout in rollouts for name in rollout):
        group[name] = [rollout.get(name) for rollout in rollouts]
    return group | {
        name: inline.restored(group[name], pictures.get)
        for name in ("images", "messages")
        if pictures and name in group
    }


def _values(selection: Selection, position: int) -> dict[str, Any]:
    """The pictures inside a list of messages are data URLs, which JSON can hold."""
    values = {name: selection.value(name, position, as_files=True) for name in COLUMNS}
    if isinstance(values["messages"], list) and selection.specs["messages"].is_scalar:
        values["messages"] = json.loads(selection.value("messages", position, as_text=True))
    return values


def _native(episode: Mapping[str, Any]) -> dict[str, Any]:
    """A rollout that did not come from Atropos."""
    present = {name: value for name, value in episode.items() if value is not None}
    rollout = {"masks": np.where(present.get("loss_mask", True), present["tokens"], IGNORED).tolist()}
    rollout |= {name: present[name].tolist() for name in PER_TOKEN if name in present and name != "tokens"}
    rollout["scores"] = episode["total_reward"]
    rollout |= {name: present[name] for name in ("messages", "policy_version") if name in present}
    return rollout | ({"images": list(map(inline.placeholder, present["images"]))} if "images" in present else {})
