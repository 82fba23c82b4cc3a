"""Matching an observation, as an environment gives it, to the tracks of an open episode."""

from collections.abc import Mapping
from typing import Any

from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.write.fields import Tracks, matched


def by_column(tracks: Tracks, observation: Any) -> dict[str, Any]:
    """observation: the observation itself, or a dict of all fields on the observation axis."""
    nested = names.flatten({"observation": observation})
    if isinstance(observation, Mapping) and not nested.keys() <= tracks.keys():
        by_name = names.flatten(observation)
        return by_name if by_name.keys() <= tracks.keys() else nested
    return nested


def is_held(tracks: Tracks, ahead: frozenset[str], at: int, observation: dict[str, Any]) -> bool:
    """Whether a flat observation is entry `at` of its tracks. ahead: those that have such an entry."""
    try:
        for name, value in observation.items():
            if not tracks[name].holds(at, value):
                return False
    except KeyError:
        whole = matched(tracks, observation, ahead)[1]
        return whole.keys() <= tracks.keys() and is_held(tracks, ahead, at, whole)
    except InputError:
        return False
    return True
