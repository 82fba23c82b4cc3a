"""Frame rates. An episode's is its attribute `fps` if it has one, and else the store's fact of that name."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE, RAW, TIMESTAMP, Spec

# A writer gives it to episodes whose rate is not the store's. A column that a user made is not declared.
FPS = Spec("fps", EPISODE, RAW, "float64", is_declared=True)
FACTS_KEY = "rollstore.facts"
STATED_KEY = "rollstore.stated_rates"  # the rates under "variants" whose episodes all have the attribute


def facts_key(renames: int) -> str:
    """Where the facts are, in the metadata of a table that has had this many renames."""
    return f"{FACTS_KEY}.{renames}" if renames else FACTS_KEY


def is_rate(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def holds_rates(spec: Spec) -> bool:
    return spec.is_scalar and spec.codec == RAW and spec.dtype not in ("bool", TIMESTAMP)


def is_automatic(spec: Spec) -> bool:
    return spec == FPS and spec.is_declared


def listed_rates(facts: Any) -> set[float]:
    if not isinstance(facts, Mapping):
        return set()
    own = {facts["fps"]} if is_rate(facts.get("fps")) else set()
    return own.union(*map(listed_rates, facts.get("variants") or ()))


def default_rates(facts: Mapping[str, Any], stated: Collection[float]) -> tuple[float, ...]:
    """The rates that an episode without the attribute may have. Earlier releases could leave several."""
    return tuple(sorted(rate for rate in listed_rates(facts) if rate == facts.get("fps") or rate not in stated))


def only_rate(defaults: tuple[float, ...]) -> float:
    """NaN unless there is just one."""
    return float(defaults[0]) if len(defaults) == 1 else math.nan


def unknown_rate(episode: int, defaults: Collection[float], otherwise: str) -> InputError:
    has = f"several: {list(defaults)}" if defaults else "none (store.writer(facts={'fps': 30}).close() sets it)"
    return InputError(
        f"this needs the frame rate of episode {episode}, which does not say, and the store has {has}; "
        f"annotate fps, as by store.annotate('fps', 'select id, 30.0 from episodes where CONDITION'), or {otherwise}"
    )
