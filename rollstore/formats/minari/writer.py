"""A Minari dataset in HDF5. Frames are written as they decode, never as JPEG."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollstore.envs.spaces import in_full, is_fixed, leaf_spaces, parts_of
from rollstore.formats.interface import Export
from rollstore.formats.minari.identity import dataset_id, env_spec
from rollstore.read.columns import Column
from rollstore.schema.errors import InputError, require
from rollstore.schema.field import TEXT, Spec, is_float
from rollstore.schema.names import clean
from rollstore.schema.spelling import argument, selecting
from rollstore.schema.values import widened

_OWN = ("id", "length", "terminated", "truncated", "total_reward", "created_at", "source_key")


def _space(export: Export, root: str) -> dict[str, Any]:
    """The recorded space if the fields still fit it, and otherwise one made from them."""
    specs = {name: spec for name, spec in export.specs.items() if name.partition("/")[0] == root and spec.is_timed}
    if not specs:
        raise InputError(f"a Minari dataset needs the field {root!r}, which no selected episode has")
    reason = export.unevenness(next(iter(specs)))
    if not (specs := {name: spec for name, spec in specs.items() if not export.unevenness(name)}):
        raise _cannot_hold(reason)
    facts = export.selection.facts
    if (space := facts.get(f"{root}_space")) and not any(f"{root}_space" in each for each in facts.get("variants", ())):
        leaves = leaf_spaces(root, space).items()
        if is_fixed(space) and all(name in specs and _fits(specs[name], leaf) for name, leaf in leaves):
            return _standard(export, root, space, specs)
    return _made_space(export, root, specs)


def _standard(export: Export, name: str, space: Mapping[str, Any], specs: Mapping[str, Spec]) -> dict[str, Any]:
    """A recorded space in which the custom parts, which Minari cannot make again, are made from their values."""
    if (parts := parts_of(space)) is None:
        return _made_space(export, name, specs) if space["type"] == "Custom" else dict(space)
    made = {key: _standard(export, f"{name}/{clean(key)}", part, specs) for key, part in parts.items()}
    return {**space, "subspaces": made if space["type"] == "Dict" else list(made.values())}


def _fits(spec: Spec, leaf: Mapping[str, Any]) -> bool:
    if leaf["type"] == "Custom":
        return True
    has_fractions = spec.codec != TEXT and is_float(spec.numpy)
    return list(spec.shape) == leaf.get("shape", []) and not (has_fractions and leaf["type"] == "Discrete")


def _made_space(export: Export, name: str, specs: Mapping[str, Spec]) -> dict[str, Any]:
    if name not in specs:
        keys = dict.fromkeys(
            other[len(name) + 1 :].partition("/")[0] for other in specs if other.startswith(f"{name}/")
        )
        return {"type": "Dict", "subspaces": {key: _made_space(export, f"{name}/{key}", specs) for key in keys}}
    spec = specs[name]
    if spec.codec == TEXT:
        letters, longest = set[str](), 1
        for position in range(len(export.selection)):
            for text in export.selection.value(name, position, as_text=True) or ():
                letters, longest = letters.union(text), max(longest, len(text))
        return {"type": "Text", "max_length": longest, "min_length": 0, "charset": "".join(sorted(letters))}
    if spec.codec == "encoded" and not spec.shape:
        raise InputError(f"{spec.label} holds pictures of varying size, which no Gymnasium space describes")
    dtype = widened(np.zeros(0, spec.numpy)).dtype
    if dtype.kind in "iu":
        bounds: tuple[float, float] = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        bounds = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return {"type": "Box", "dtype": dtype.name, "shape": list(spec.shape), "low": bounds[0], "high": bounds[1]}


def _paths(name: str, path: str, space: Mapping[str, Any]) -> dict[str, str]:
    """Where each field of a space goes in an episode's group."""
    parts = space.get("subspaces")
    if parts is None:
        return {name: path}
    paths: dict[str, str] = {}
    for key in parts if isinstance(parts, Mapping) else range(len(parts)):
        inner = key if isinstance(parts, Mapping) else f"_index_{key}"
        paths |= _paths(f"{name}/{str(key).replace('.', '/')}", f"{path}/{inner}", parts[key])
    return paths


def write(export: Export) -> None:
    h5py, selection, specs = require("h5py", "minari"), export.selection, export.specs
    identifier = dataset_id(export)
    if reason := export.unevenness("reward"):
        filling = export.filling("reward")
        raise _cannot_hold(reason, filling)
    spaces = {root: _space(export, root) for root in ("observation", "action")}
    paths = {field: path for root, space in spaces.items() for field, path in _paths(root, f"{root}s", space).items()}
    for name in paths:
        if (lacking := selection.ids[selection.columns[name].counts < 0]).size:
            raise InputError(
                f"episode {lacking[0]} lacks the field {name!r}; choose those that have it with {selecting()}"
            )
    lacks_final = selection.columns[next(iter(paths))].counts == selection.lengths
    export.progress.note("episode has no final observation, so it has as many observations as steps", lacks_final.sum())
    rewarded = selection.columns["reward"].counts >= 0 if "reward" in specs else np.zeros(len(selection), bool)
    export.progress.note("episode has no rewards, so zeros were written", (~rewarded).sum())
    for name, spec in specs.items():
        if reason := export.unevenness(name):
            export.progress.note(f"field was left out of every episode, since {reason}")
        elif name not in paths and spec.is_timed and (spec.shape or spec.codec != "encoded"):
            path = "rewards" if name == "reward" else f"infos/{name.removeprefix('info/')}"
            # HDF5 cannot have two things at one path, or one inside an array.
            if not any(f"{path}/".startswith(f"{other}/") or other.startswith(f"{path}/") for other in paths.values()):
                paths[name] = path
    attributes = [name for name, spec in specs.items() if spec.is_scalar and name not in (*_OWN, "total_steps")]
    # Readers that join the episodes, such as d3rlpy, find their ends by these flags alone.
    ends = {"terminations": selection.terminated, "truncations": selection.scalars("truncated") | ~selection.terminated}
    is_open = ends["truncations"] & ~selection.scalars("truncated")
    export.progress.note("episode is neither terminated nor truncated, so it was written as truncated", is_open.sum())
    export.leave_out([*paths, *attributes, *_OWN])
    export.note_documents([*paths, *attributes])
    (export.out / "data").mkdir(parents=True)
    with h5py.File(export.out / "data/main_data.hdf5", "w", track_order=True) as file:
        for position in export.positions():
            group, length = file.create_group(f"episode_{position}"), int(selection.lengths[position])
            for name, path in paths.items():
                if (count := int(selection.columns[name].counts[position])) >= 0 and specs[name].codec == TEXT:
                    texts = np.array(selection.value(name, position, as_text=True), object)
                    group.create_dataset(path, data=texts, dtype=h5py.string_dtype())
                elif count >= 0:
                    _write_field(group, path, selection.columns[name], position, count)
            if not rewarded[position]:
                group["rewards"] = np.zeros(length)
            if (total := selection.value("total_reward", position)) is not None:
                is_lost = not np.isclose(total, np.sum(group["rewards"], dtype=float), equal_nan=True)
                export.progress.note("episode loses its total_reward, which is not the sum of its rewards", is_lost)
            for path, flags in ends.items():
                group[path] = (np.arange(length) == length - 1) & flags[position]
            group.attrs.update({"id": position, "total_steps": length})
            for name in attributes:
                if (value := export.selection.value(name, position, as_text=True)) is not None:
                    group.attrs[name] = json.dumps(value) if name == "metadata" else value
    _write_metadata(export, identifier, spaces)


def _version(spaces: Mapping[str, Any]) -> str:
    """The Minari from which on all can read the dataset. 0.5.3 takes every picture for a JPEG file."""
    for root, space in spaces.items():
        for leaf in leaf_spaces(root, space).values():
            shape = leaf.get("shape", [])
            if leaf.get("dtype") == "uint8" and len(shape) in (2, 3) and min(shape[:2]) >= 32:
                return "0.5.4"
    return "0.5.0"


def _write_metadata(export: Export, identifier: str, spaces: Mapping[str, Any]) -> None:
    selection = export.selection
    described = dict(selection.facts.get("minari", {}))
    if spec := env_spec(export, spaces):
        described["env_spec"] = spec
    else:
        described = {key: value for key, value in described.items() if not key.endswith("env_spec")}
    described |= {
        "dataset_id": identifier,
        "minari_version": _version(spaces),
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": len(selection),
        "total_steps": int(selection.lengths.sum()),
        "dataset_size": round((export.out / "data/main_data.hdf5").stat().st_size / 1e6, 1),
        **{f"{root}_space": json.dumps(in_full(space)) for root, space in spaces.items()},
    }
    (export.out / "data/metadata.json").write_text(json.dumps(described))


def _write_field(group: Any, path: str, column: Column, position: int, count: int) -> None:
    spec = column.spec
    if spec.is_image and count:
        dtype = widened(np.zeros(0, spec.numpy)).dtype
        target = group.create_dataset(path, (count, *spec.shape), dtype, chunks=(1, *spec.shape), compression=1)
        for start in range(0, count, 64):
            target[start : start + 64] = widened(column.run(position, start, min(start + 64, count)))
    else:
        group.create_dataset(path, data=widened(column.run(position, 0, count)))
    column.check()


def _cannot_hold(reason: str | None, advice: str = "") -> InputError:
    advice = advice or f"choose other episodes with {selecting()}, or use {argument('to', 'parquet')}"
    return InputError(f"{reason}, which Minari cannot hold; {advice}")
