"""What a rename or drop does to the facts that describe fields by name."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from rollstore.codecs.pixels import has_pixels
from rollstore.schema.names import lerobot_name
from rollstore.schema.renames import is_dropped
from rollstore.storage.version import Version


def facts_after(version: Version, edit: dict[str, str]) -> tuple[dict[str, Any], list[str]]:
    """The store's facts, and what the user should know of their change."""
    facts, removed = copy.deepcopy(version.facts), set[str]()
    variants, outdated = facts.get("variants"), list(_outdated_spaces(version, edit))
    for each in (facts, *(variants if isinstance(variants, list) else ())):
        if isinstance(each, dict):
            _move_features(each, version, edit)
            removed |= {key for key in outdated if each.pop(key, None) is not None}
    return facts, [
        f"the fact {key!r} was removed, since it no longer describes those fields" for key in sorted(removed)
    ]


def _outdated_spaces(version: Version, edit: dict[str, str]) -> Iterator[str]:
    """The spaces describe the environment, so they stay as they are, and an export notices if the fields do not fit.

    But it could not notice another field of the same name and shape. So a space goes when one of its names passes to
    another column, and when all of its fields are dropped.
    """
    renames = version.episodes.renames.plus(edit)
    freed = {name for each in renames.edits for name in each}
    taken_over = [name for name in edit.values() if name in freed and renames.stored(name) != name]
    for root in ("observation", "action"):
        fields = [name for name in version.specs if name.partition("/")[0] == root]
        is_gone = fields and all(is_dropped(edit.get(name, name)) for name in fields)
        if is_gone or any(name.partition("/")[0] == root for name in taken_over):
            yield f"{root}_space"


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
