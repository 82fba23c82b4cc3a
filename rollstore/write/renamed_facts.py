"""What a rename or drop does to the facts that describe fields by name."""

import copy
from collections.abc import Mapping
from typing import Any

from rollstore.codecs.pixels import has_pixels
from rollstore.schema.names import lerobot_name
from rollstore.schema.renames import is_dropped
from rollstore.storage.version import Version


def facts_after(version: Version, edit: dict[str, str]) -> tuple[dict[str, Any], list[str]]:
    """The store's facts, and what the user should know of their change."""
    facts, removed = copy.deepcopy(version.facts), set[str]()
    variants = facts.get("variants")
    for each in (facts, *(variants if isinstance(variants, list) else ())):
        if isinstance(each, dict):
            _move_features(each, version, edit)
            for name in _taken_over(version, edit):
                if (key := f"{name.partition('/')[0]}_space") in ("observation_space", "action_space") and key in each:
                    removed.add(key)
                    del each[key]
    return facts, [f"the fact {key!r} was removed, since it described another field" for key in sorted(removed)]


def _taken_over(version: Version, edit: dict[str, str]) -> list[str]:
    """The names that pass from one column to another.

    The spaces describe the environment, so they stay as they are, and an export notices if the fields no longer fit
    them. But it could not notice another field of the same name and shape.
    """
    renames = version.episodes.renames.plus(edit)
    freed = {name for each in renames.edits for name in each}
    return [name for name in edit.values() if name in freed and renames.stored(name) != name]


def _move_features(facts: dict[str, Any], version: Version, edit: Mapping[str, str]) -> None:
    """An imported LeRobot dataset's description of a feature, such as the unit of a depth, goes with its field."""
    features = facts["lerobot"].get("features") if isinstance(facts.get("lerobot"), dict) else None
    if not isinstance(features, dict):
        return
    moved = {}
    for old, new in edit.items():
        is_image = old in version.specs and has_pixels(version.specs[old])
        moved[None if is_dropped(new) else lerobot_name(new, is_image)] = features.pop(
            lerobot_name(old, is_image), None
        )
    for key in filter(None, moved):
        features.pop(key, None)
        if moved[key] is not None:
            features[key] = moved[key]
