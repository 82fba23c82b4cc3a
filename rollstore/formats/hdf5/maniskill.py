"""ManiSkill's trajectories: groups `traj_N`, and a JSON file beside them."""

from pathlib import Path

from rollstore.formats.files import inside, read_json
from rollstore.formats.hdf5.file import Node
from rollstore.formats.hdf5.groups import Layout, found_in, left_out, numbered_records
from rollstore.formats.interface import Request
from rollstore.formats.progress import NOT_FOUND
from rollstore.formats.rollout import Rollout, count_of
from rollstore.schema.errors import InputError

# They come from each step's info, which leaves their names to the episode's own outcome.
_NAMES = {"success": "info/success", "fail": "info/fail"}


def recognise(path: Path, root: Node, request: Request) -> Layout | None:
    if not (keys := root.numbered("traj_")):
        return None
    beside = path.with_suffix(".json")
    described = read_json(inside(path.parent, beside.name)) if beside.exists() else {}
    episodes = described.pop("episodes", [])
    if not isinstance(episodes, list) or not all(type(found_in(each, "episode_id")) is int for each in episodes):
        raise InputError(f"{beside} needs a list of episodes, each with its episode_id")
    listed = {each.pop("episode_id"): each for each in episodes}

    def amend(rollout: Rollout, _: str) -> None:
        own = dict(listed.get(rollout.label, {}))
        steps = count_of(rollout.columns["actions"]) if "actions" in rollout.columns else None
        if own.get("elapsed_steps", steps) == steps:
            own.pop("elapsed_steps", None)
        elif steps is not None:
            raise InputError(f"{beside.name} says {own['elapsed_steps']} steps, but it has {steps} actions")
        own["seed"] = own.pop("episode_seed", None)
        own["env_id"] = found_in(described, "env_info", "env_id")
        rollout.extras |= {name: value for name, value in own.items() if value not in (None, {})}
        rollout.names = _NAMES

    notes = left_out(root, list(keys.values())) + [NOT_FOUND] * len(listed.keys() - keys.keys())
    if not beside.exists():
        notes.append(f"source has no {beside.name} beside it, so its seeds and its environment are not known")
    facts = {"maniskill": described} if described else {}
    return Layout("ManiSkill", numbered_records(path, root, keys, request, amend), facts, notes)
