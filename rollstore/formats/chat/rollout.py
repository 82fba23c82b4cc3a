"""What the readers of all these logs share: a rollout's reward, its group and its other values."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rollstore.formats.chat.pictures import is_exact, is_picture
from rollstore.formats.frames import digest, group_id
from rollstore.formats.interface import Candidate, Episode
from rollstore.formats.mapping import aside
from rollstore.formats.rewards import Total
from rollstore.schema import names
from rollstore.schema.documents import PICTURES
from rollstore.schema.errors import InputError, suggest
from rollstore.schema.field import EPISODE, RAW, STEP, TEXT, Spec
from rollstore.schema.messages import RESTART, ROLES, STEP_MESSAGES
from rollstore.schema.sparse import Sparse
from rollstore.schema.spelling import argument

REWARDS = ("reward", "score", "total_reward")
SHARED = ("prompt", "tools", "prompt_ids")
_PARTS = ("metrics", "rewards", "reward_components", "reward")  # dicts whose numbers get a column each
_RENAMED = {"step": "trainer_step", "reward": "dump_reward"}  # as for verl's and TRL's logs
# A log's values of these names do not mean what the store's do.
_TAKEN = {*names.RESERVED, *ROLES, RESTART, "source", "created_at", "total_reward", "interrupted", "fps", "action"}
_TAKEN |= {"observation", "prompt_ids", "completion_ids", "logprobs", "images", "tools", "discount", PICTURES.name}


@dataclass
class Logged(Episode):
    """A rollout. derived: the columns that were worked out, and are no key of the record."""

    derived: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.shared = SHARED

    def score(self, row: Mapping[str, Any], total: Total | None) -> str | None:
        """Set `total_reward`. Returns the key that it stands for, if it is exactly that key's value."""
        key = next((name for name in REWARDS if row.get(name) is not None), None)
        value = row[key] if key else None
        if total:
            values = {name: each for name, each in row.items() if not isinstance(each, dict)} | _parts(row)
            if unknown := [name for name in total.weights if name not in values]:
                raise InputError(
                    f"{argument('rewards')} is wrong: there is no field {unknown[0]!r}{suggest(unknown[0], values)}"
                )
            key, value = None, total.of(values)
            self.notes.append(total.note)
        elif key is None:
            return None
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(number := float(value)):  # type: ignore[arg-type]
                self.attributes["total_reward"] = number
                if key and number == value:
                    return key
        self.derived.append("total_reward")
        if "total_reward" not in self.attributes:
            self.notes.append("episode has no finite score, so its total_reward is NULL")
        return None

    def group(self, *identity: Any) -> None:
        self.attributes["group_id"] = group_id(digest(in_any_order(identity)))
        self.derived.append("group_id")

    def keep(self, values: Mapping[str, Any]) -> None:
        """Each number, flag and text gets a column if it can, and all else goes to `metadata`."""
        self.extras |= values
        for name, value in values.items():
            if is_picture(value) and not is_exact(value):
                self.candidates.append(Candidate(column_for(name), value))
                self.derived.append(column_for(name))
            elif isinstance(value, bool | int | float | str):
                self.candidates.append(Candidate(column_for(name), value, replaces=name))
        for name, value in _parts(values).items():
            if values.get(name.partition("/")[2]) != value:  # verifiers has each part twice.
                self.candidates.append(Candidate(name, value))
                self.derived.append(names.clean(name))

    def fit(self, known: Mapping[str, Spec]) -> None:
        def is_on(name: str, axis: str) -> bool:
            return name in known and known[name].axis == axis

        label = self.attributes.get("group_id")
        if isinstance(label, str) and "group_id" in known and known["group_id"].codec != TEXT:
            # The store numbers its groups, so the name goes beside a number that follows from it.
            self.group(label)
            self.keep({"group_id": label})
        if is_on("messages", STEP) and STEP_MESSAGES in self.fields:
            self.fields["messages"] = self.fields.pop(STEP_MESSAGES)
        elif is_on("messages", STEP) and "messages" in self.attributes:
            self.fields["messages"] = [self.attributes.pop("messages")]
        elif is_on("messages", EPISODE) and "messages" in self.fields:
            self.fields[STEP_MESSAGES] = self.fields.pop("messages")
        # Plain entries do not fit a column that has a list for each step.
        self.candidates = [
            each
            for each in self.candidates
            if each.column not in known or (is_on(each.column, EPISODE) == (each.axis == EPISODE))
            if each.column not in known or known[each.column].ragged == isinstance(each.value, Sparse)
        ]
        for name, value in self.fields.items():
            if not isinstance(value, Sparse):
                continue
            if name in known and not known[name].ragged:
                raise InputError(
                    f"it has a list of {name!r} for each turn, and the store's field of that name is not ragged; "
                    f"import it into another store, or give it another name with "
                    + argument("map", {f"turn_{name}": name})
                )
            # Only now is the name final, since the user's map may have changed it.
            self.specs.append(Spec(name, self.axes.get(name, STEP), RAW, value.values.dtype.name, ragged=True))


def column_for(key: str) -> str:
    is_taken = key.lower() in _TAKEN or key == "group_id"
    return _RENAMED.get(key) or (aside(key) if is_taken else names.clean(key))


def _parts(row: Mapping[str, Any]) -> dict[str, float]:
    """Their columns are never under `reward`, which is a field of steps."""
    return {
        f"{'rewards' if key == 'reward' else key}/{name}": float(value)
        for key in _PARTS
        if isinstance(row.get(key), dict)
        for name, value in row[key].items()
        if isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**53)
    }


def in_any_order(value: Any) -> Any:
    """For a key that stays the same when a tool sorts a file's keys, drops its nulls or writes 1 as 1.0."""
    if isinstance(value, dict):
        return {key: in_any_order(value[key]) for key in sorted(value) if value[key] is not None}
    if isinstance(value, list | tuple):
        return value if set(map(type, value)) == {int} else list(map(in_any_order, value))
    return int(value) if type(value) is float and value.is_integer() else value


def present(values: Mapping[str, Any], *but: str) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None and name not in but}


def expected(value: Any, kind: type, name: str) -> Any:
    """A dict, or a list of dicts. None is an empty one."""
    if value is None:
        return kind()
    if not isinstance(value, kind) or (kind is list and not all(isinstance(each, dict) for each in value)):  # type: ignore[attr-defined]
        wanted = "a list of objects" if kind is list else "an object"
        raise InputError(f"field {name!r}: expected {wanted}, got {value!r:.40}")
    return value
