"""An Atropos group as episodes, one for each rollout, and back again with nothing lost.

What does not fit a column is kept in `metadata` under its own key. `metadata["_atropos"]` says which of those keys
hold one rollout's part of a list. A picture is stored as an image, and a short marker takes its place in the text.
"""

import base64
import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollstore.codecs import encoded
from rollstore.formats.imports.intake import Intake
from rollstore.schema.errors import InputError
from rollstore.schema.values import to_json
from rollstore.write.builder import EpisodeBuilder

PER_TOKEN = {
    "tokens": np.int64,
    "masks": np.int64,
    "advantages": np.float64,
    "ref_logprobs": np.float64,
    "inference_logprobs": np.float64,
    "distill_token_ids": np.int64,
    "distill_logprobs": np.float64,
}
LAYOUT = "_atropos"
IGNORED = -100
_SHARED_BYTES = 16 << 20  # a group's own keys go to each rollout, unless that would take more than this
_DATA_URL = re.compile(r"(?<=;base64,)[A-Za-z0-9+/]{32,}={0,2}")
_MARKER = re.compile(r"<image [0-9a-f]{24}>")


def _marker(picture: bytes) -> str:
    return f"<image {hashlib.sha256(picture).hexdigest()[:24]}>"


class _Pictures:
    """Takes the pictures out of a group's values. Each distinct text is decoded once."""

    def __init__(self) -> None:
        self._known: dict[str, bytes | None] = {}

    def _picture(self, text: str) -> bytes | None:
        if text not in self._known:
            try:
                self._known[text] = picture = encoded.to_bytes(text)
                encoded.check(picture)
            except InputError:
                self._known[text] = None
        return self._known[text]

    def _marked(self, text: str, found: list[bytes]) -> str:
        if (picture := self._picture(text)) is None:
            return text
        found.append(picture)
        # Base64 with line breaks could not be written again from the picture, so it stays too.
        return _marker(picture) if len(text) == -(-len(picture) // 3) * 4 and _base64(picture) == text else text

    def take(self, value: Any, found: list[bytes], bare: bool) -> Any:
        """bare: whether a text may be base64 without being a data URL."""
        if isinstance(value, list):
            return [self.take(part, found, bare) for part in value]
        if isinstance(value, dict):
            return {key: self.take(part, found, bare) for key, part in value.items()}
        if isinstance(value, str) and ";base64," in value:
            return _DATA_URL.sub(lambda match: self._marked(match[0], found), value)
        return self._marked(value, found) if bare and isinstance(value, str) and len(value) >= 32 else value


def _base64(picture: bytes) -> str:
    return base64.b64encode(picture).decode()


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


def _loss_masks(tokens: Sequence[np.ndarray], masks: Sequence[np.ndarray | None]) -> list[np.ndarray | None]:
    """Masks are labels (the token, or -100), unless a group's hold only 0 and 1 and are not its tokens."""
    pairs = [(ids, mask) for ids, mask in zip(tokens, masks, strict=True) if mask is not None]
    is_binary = all(not (mask >> 1).any() for _, mask in pairs) and any((ids != mask).any() for ids, mask in pairs)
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


def drafts(
    intake: Intake, group: Mapping[str, Any], key: str, keyed: bool = True, **attributes: Any
) -> list[EpisodeBuilder]:
    """The episodes of one group. key: a name that no other group has. keyed: give each a `source_key`."""
    tokens, pictures = check_group(group), _Pictures()
    size = len(tokens)
    each = {name: value for name, value in group.items() if isinstance(value, list) and len(value) == size}
    shared = {name: value for name, value in group.items() if name not in each}
    everyones: list[bytes] = []
    for name in shared.keys() & {"images", "messages"}:
        shared[name] = pictures.take(shared[name], everyones, name == "images")
    for name, value in shared.items():
        intake.note(f"group kept {name!r} in metadata", value not in (None, []) and name not in ("env_id", "images"))
    arrays = {
        name: [_numbers(value, name, len(ids)) for value, ids in zip(each[name], tokens, strict=True)]
        for name in PER_TOKEN
        if name in each and name != "tokens"
    }
    loss_masks = _loss_masks(tokens, arrays.get("masks", [None] * size))
    is_large = len(to_json(shared)) * size > _SHARED_BYTES
    intake.sink.catalog.suggest("images", "image")
    found = []
    shapes: dict[str, tuple[int, ...]] = {}
    for at in range(size):
        draft = intake.draft(
            {"tokens": tokens[at], "loss_mask": loss_masks[at]},
            group_id=intake.group_id(key),
            source_key=f"atropos:{key}:{at}" if keyed else None,
            **attributes,
        )
        own = {name: values[at] for name, values in each.items() if name != "tokens"}
        for name, values in arrays.items():
            if (array := values[at]) is not None and shapes.setdefault(name, array.shape[1:]) == array.shape[1:]:
                try:
                    draft.set({name: array}, {})
                    del own[name]
                except InputError:
                    pass  # the store's column is of another shape
        layout = _finish(intake, draft, own, pictures, list(everyones))
        for name in ("env_id", "policy_version"):
            if type(value := own.get(name, shared.get(name))) is int:
                intake.offer(draft, name, value)
        for name in own.keys() - {"images"}:
            intake.note(f"rollout kept {name!r} in metadata", own[name] not in (None, []))
        metadata = ({} if is_large and at else shared) | own
        layout |= {"each": [name for name in each if name != "tokens"], "own": list(own)}
        if LAYOUT in metadata:
            layout["shadowed"] = metadata[LAYOUT]
        draft.set({}, {"metadata": metadata | {LAYOUT: layout}})
        found.append(draft)
    return found


def _finish(
    intake: Intake, draft: EpisodeBuilder, own: dict[str, Any], pictures: _Pictures, found: list[bytes]
) -> dict[str, Any]:
    """Move a rollout's score, pictures and messages from `own` into columns, where they fit."""
    layout, score = {}, own.get("scores")
    is_score = (type(score) is float and math.isfinite(score)) or (type(score) is int and abs(score) <= 2**53)
    if is_score and intake.offer(draft, "total_reward", float(score)):  # type: ignore[arg-type]
        del own["scores"]
    if own.get("images"):
        before = len(found)
        own["images"] = pictures.take(own["images"], found, True)
        intake.note("rollout kept an image that is no picture in metadata", len(found) == before)
    if "messages" in own:
        inline: list[bytes] = []
        own["messages"] = messages = pictures.take(own["messages"], inline, False)
        found += [picture for picture in dict.fromkeys(inline) if picture not in found]
        layout["plain"] = isinstance(messages, str)
        text = messages if layout["plain"] else json.dumps(messages, ensure_ascii=False)
        if messages and intake.offer(draft, "messages", text):
            del own["messages"]
    if found:
        draft.set({"images": found}, {})
    return layout


def to_group(episodes: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """episodes: as a snapshot gives them, but with `images` as picture files."""
    group: dict[str, Any] = {"tokens": [episode["tokens"].tolist() for episode in episodes]}
    rollouts = []
    pictures: dict[str, bytes] = {}
    for episode in episodes:
        metadata = episode["metadata"] if isinstance(episode["metadata"], dict) else {}
        pictures |= {_marker(picture): picture for picture in episode.get("images", ())}
        if LAYOUT not in metadata:
            rollouts.append(_native(episode))
            continue
        layout, metadata = metadata[LAYOUT], dict(metadata)
        del metadata[LAYOUT]
        if "shadowed" in layout:
            metadata[LAYOUT] = layout["shadowed"]
        rollout = {name: metadata.pop(name) for name in layout["own"]}
        for name in set(layout["each"]) - rollout.keys():
            value = episode["total_reward" if name == "scores" else name]
            is_json = name == "messages" and not layout["plain"]
            rollout[name] = json.loads(value) if is_json else value.tolist() if name in PER_TOKEN else value
        if episode["total_reward"] is not None and "scores" in layout["own"]:
            rollout["scores"] = episode["total_reward"]  # an annotation has scored it since
        rollouts.append({name: rollout[name] for name in layout["each"]})
        group |= metadata
    for name in dict.fromkeys(name for rollout in rollouts for name in rollout):
        group[name] = [rollout.get(name) for rollout in rollouts]
    texts = {marker: _base64(picture) for marker, picture in pictures.items()}
    return group | {
        name: _with_pictures(group[name], texts) for name in ("images", "messages") if texts and name in group
    }


def _native(episode: Mapping[str, Any]) -> dict[str, Any]:
    """A rollout that did not come from Atropos."""
    rollout = {"masks": np.where(episode.get("loss_mask", True), episode["tokens"], IGNORED).tolist()}
    rollout |= {name: episode[name].tolist() for name in PER_TOKEN if name in episode and name != "tokens"}
    rollout["scores"] = episode["total_reward"]
    rollout |= {name: episode[name] for name in ("messages", "policy_version") if episode.get(name) is not None}
    return rollout | ({"images": list(map(_marker, episode["images"]))} if "images" in episode else {})


def _with_pictures(value: Any, texts: Mapping[str, str]) -> Any:
    if isinstance(value, list):
        return [_with_pictures(part, texts) for part in value]
    if isinstance(value, dict):
        return {key: _with_pictures(part, texts) for key, part in value.items()}
    return _MARKER.sub(lambda match: texts.get(match[0], match[0]), value) if isinstance(value, str) else value
