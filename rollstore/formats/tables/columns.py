"""Which columns of a step table tell episodes and steps, and which make each field."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa

from rollstore.formats.files import in_order
from rollstore.formats.mapping import FieldMap, aside, matching
from rollstore.formats.recognition import IMPORTABLE
from rollstore.formats.rollout import ENDS, NEXT, usual_name
from rollstore.formats.tables.file import is_number
from rollstore.schema.errors import InputError
from rollstore.schema.field import Spec
from rollstore.schema.spelling import argument

_EPISODES = [
    f"{noun}{suffix}"
    for noun in ("episode", "ep", "eps", "trajectory", "traj", "rollout")
    for suffix in ("_id", "_index", "_idx", "", "_number", "_num", "id")
]
_STEPS = ["step", "step_index", "step_id", "timestep", "time_step", "frame_index", "t", "iteration"]
_VECTORS = ("observation", NEXT, "action")
MAIN = (*_VECTORS, "reward", *ENDS)
_STATES = {"state": "observation", "states": "observation", "next_state": NEXT, "next_states": NEXT}
_SYNONYMS = {"is_terminal": "terminated", "is_done": "terminated", "next.reward": "reward", "next.done": "terminated"}


class Plan(NamedTuple):
    """episode, step: the columns that tell them, if any. fields: each one's columns. usual: each column's field."""

    episode: list[str]
    step: list[str]
    fields: dict[str, list[str]]
    usual: dict[str, str]


def root_of(name: str) -> str:
    return name.partition("/")[0]


@lru_cache(4096)
def spelt(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip().lower())


def plan_of(types: Mapping[str, pa.DataType], field_map: FieldMap, notes: list[str]) -> Plan:
    episode, step = episode_columns(types, field_map), _role("step", _STEPS, types, field_map)
    usual = _usual_names([column for column in types if column not in episode])
    # A column that only its own name would find has been chosen by the user.
    planned = field_map.plan(usual, [*episode, *_vectors(list(usual), usual.values())])
    chosen = {name: found for name, found in planned.items() if name not in (usual[found[0]], aside(found[0]))}
    chosen |= {name: found for name, found in planned.items() if len(found) > 1}
    free = {found[0]: name for name, found in planned.items() if name not in chosen}
    step = [column for column in step if field_map.role("step") or is_number(types[column])]
    numbers = [column for column in free if is_number(types[column]) and column not in step]
    fields = dict(planned)
    for name, columns in _vectors(numbers, planned).items():
        fields = {own: found for own, found in fields.items() if found[0] not in columns}
        usual |= dict.fromkeys(columns, name)
        if not field_map.leaves_out(name):
            fields[name] = columns
            notes.append(f"table's {name!r} is taken to be {', '.join(columns):.200}")
    if not (episode or chosen or any(root_of(name) in MAIN for name in usual.values())):
        raise InputError(
            "it is not a TRL dump (prompt, completion), and no column tells an episode, an observation, an action or "
            f"a reward: its columns are {', '.join(types):.300}. If it has a row for each step, name them, as by "
            f"{argument('map', {'episode': 'run', 'observation': 'x,y', 'action': 'u'})}; {IMPORTABLE}"
        )
    return Plan(episode, step, fields, usual)


def episode_columns(columns: Collection[str], field_map: FieldMap) -> list[str]:
    return _role("episode", _EPISODES, columns, field_map)


def aligned(fields: Mapping[str, list[str]], stored: Mapping[str, Spec], notes: list[str]) -> dict[str, list[str]]:
    """A vector's columns in the order that the store has, and a next observation's in that of the observation."""
    found = dict(fields)
    for name in sorted(fields, key=lambda name: root_of(name) == NEXT):
        if root_of(name) == NEXT:
            order = [f"next_{spelt(column)}" for column in found.get(name.removeprefix("next_"), ())]
        else:
            order = list(stored[name].names or ()) if name in stored else []
        own = list(map(spelt, fields[name]))
        if own != order and sorted(own) == sorted(order):
            found[name] = sorted(fields[name], key=lambda column: order.index(spelt(column)))
            notes.append(f"table's {name!r} is put in the order {', '.join(found[name]):.200}")
    return found


def _role(role: str, usual: list[str], columns: Collection[str], field_map: FieldMap) -> list[str]:
    if pattern := field_map.role(role):
        if not (found := matching(pattern, columns)):
            raise InputError(
                f"{argument('map', {role: pattern})} finds nothing (the table has {', '.join(columns):.300})"
            )
        return list(found)
    taken = {column for pattern in field_map.patterns for column in matching(pattern, columns)}
    return [column for name in usual for column in columns if spelt(column) == name and column not in taken][:1]


def _usual_names(columns: list[str]) -> dict[str, str]:
    usual = {column: usual_name(spelt(column)) for column in columns}
    for column in columns:
        name = (_STATES | _SYNONYMS).get(spelt(column))
        if name and not any(_family(other) == name for other in usual.values() if root_of(other) not in _STATES):
            usual[column] = name
    for column, name in usual.items():
        # Beside a column called `terminated`, `done` means any end.
        if name == "episode_index" or (name != spelt(column) and name in map(spelt, columns)):
            usual[column] = aside(spelt(column))
    return usual


def _family(name: str) -> str | None:
    """`observation` for `obs`, `obs/x` and `obs_x`."""
    found = re.match(r"(next_)?[a-z]+(?=$|[_/\[\d])", name)
    return usual_name(found[0]) if found else None


def _vectors(columns: list[str], taken: Collection[str]) -> dict[str, list[str]]:
    """Columns that are numbered, or that begin as `state_x` and `action_x` do, by the field that they make."""
    numbered: dict[str, dict[str, int]] = {}
    families: dict[str, list[str]] = {}
    for column in columns:
        if found := re.fullmatch(r"(.*?[^\d_./\[])[_./\[]?(\d+)\]?", spelt(column)):
            numbered.setdefault(found[1], {})[column] = int(found[2])
        if found := re.match(r"((?:next_)?[a-z]+)_.", spelt(column)):
            families.setdefault(found[1], []).append(column)
    stems = sorted({*numbered, *families}, key=lambda stem: (stem in _STATES, stem))
    roots, vectors = set(map(root_of, taken)), dict[str, list[str]]()
    for stem in stems:
        name = _STATES.get(stem) or usual_name(stem)
        if name in _VECTORS and name not in roots and name not in vectors:
            vectors[name] = in_order(numbered[stem]) if stem in numbered else families[stem]
    used = {column for found in vectors.values() for column in found}
    for stem, numbers in numbered.items():
        name, first = usual_name(stem), min(numbers.values())
        is_run = first <= 1 and sorted(numbers.values()) == list(range(first, first + len(numbers)))
        if is_run and len(numbers) > 1 and used.isdisjoint(numbers) and name not in (*MAIN, *taken, *vectors):
            vectors[name] = in_order(numbers)
    return vectors
