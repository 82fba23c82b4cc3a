"""Demonstrations in `data/demo_N`, as robomimic, robosuite, LIBERO and Isaac Lab write them."""

from pathlib import Path
from typing import Any

from rollstore.formats.hdf5.file import Node, unpacked
from rollstore.formats.hdf5.groups import Layout, found_in, left_out, numbered_records
from rollstore.formats.interface import Request
from rollstore.formats.progress import ANEW
from rollstore.formats.rollout import Rollout, count_of
from rollstore.schema.errors import InputError
from rollstore.schema.rates import is_rate
from rollstore.schema.spelling import argument

_SPLITS = ("train", "valid", "test")
_INITIAL = "initial_state"
_DONES = "source's last 'dones' is taken for a termination, though it may only mark where a demonstration stops"


def recognise(path: Path, root: Node, request: Request) -> Layout | None:
    if "data" not in root.members() or not (keys := (data := root.child("data")).numbered("demo_")):
        return None
    described = {name: unpacked(value) for name, value in (root.attributes() | data.attributes()).items()}
    masks, task = _masks(root), found_in(described, "problem_info", "language_instruction")
    has_dones = False

    def amend(rollout: Rollout, key: str) -> None:
        nonlocal has_dones
        columns, extras = rollout.columns, rollout.extras
        steps = count_of(columns["actions"]) if "actions" in columns else None
        if extras.get("num_samples") == steps:
            extras.pop("num_samples", None)
        if text := _text(found_in(unpacked(extras.get("ep_meta")), "lang") or task):
            rollout.attributes["task"] = text
        extras |= {f"mask/{name}": key in members for name, members in masks.items()}
        if len(splits := [name for name in _SPLITS if key in masks.get(name, ())]) == 1:
            rollout.attributes["split"] = splits[0]
        rollout.axes = {column: _INITIAL for column in columns if column.startswith(f"{_INITIAL}/")}
        is_observed = any(column.partition("/")[0] == "obs" for column in columns)
        if "states" in columns and not is_observed and not request.field_map:
            remedy = argument("map", {"observation": "states"})
            rollout.notes.append(f"episode has no observations; {remedy} takes the simulator's states{ANEW}")
        if "dones" in columns and not has_dones and not request.field_map and request.is_mine(0):
            has_dones = True
            request.progress.note(f"{_DONES}; {argument('map', {'truncated': 'dones'})} says so{ANEW}")

    notes = left_out(root, ["data", "mask"]) + left_out(data, list(keys.values()))
    if (name := _writer(described)) == "LIBERO":
        notes.append(
            "source is LIBERO's, which records each observation after its step's action; rows stay as they are"
        )
        if described.get("macros_image_convention", "opengl") == "opengl":
            notes.append("source is LIBERO's, whose pictures are upside down; they are kept so")
    facts = {"hdf5": described} | ({"fps": rate} if is_rate(rate := _rate(described)) else {})
    return Layout(name, numbered_records(path, data, keys, request, amend), facts, notes)


def _writer(described: dict[str, Any]) -> str:
    if "problem_info" in described and "env_args" in described:
        return "LIBERO"
    if found_in(described, "env_args", "sim_args"):
        return "Isaac Lab"
    return "robosuite" if "env" in described and "env_args" not in described else "robomimic"


def _rate(described: dict[str, Any]) -> Any:
    """Steps a second, if the file says."""
    seconds, repeats = (found_in(described, "env_args", "sim_args", key) for key in ("dt", "decimation"))
    if is_rate(seconds) and is_rate(repeats):
        return round(1 / (seconds * repeats), 9)
    options = found_in(described, "env_args", "env_kwargs") or described.get("env_info")
    return found_in(options, "control_freq")


def _text(instruction: Any) -> str | None:
    """LIBERO keeps the quotes in which an instruction was typed, and some of its files a list of its parts."""
    if isinstance(instruction, list) and all(isinstance(part, str) for part in instruction):
        instruction = "".join(instruction)
    if not isinstance(instruction, str):
        return None
    return instruction[1:-1] if instruction.startswith('"') and instruction.endswith('"') else instruction


def _masks(root: Node) -> dict[str, set[str]]:
    """The demonstrations of each filter key."""
    masks: dict[str, set[str]] = {}
    for name, member in root.child("mask").walk().items() if "mask" in root.members() else ():
        if member.is_group:
            continue
        if len(member.shape) != 1 or (member.shape[0] and not member.is_text):
            raise InputError(f"{member.place} is not a list of demonstrations' names")
        masks[name] = set(member.whole()) if member.shape[0] else set()
    return masks
