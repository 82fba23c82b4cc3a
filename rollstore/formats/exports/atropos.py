"""Atropos JSONL, a group a line. A name that ends in .gz is gzipped."""

import gzip
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from rollstore.formats import atropos
from rollstore.formats.exports.job import Job
from rollstore.read import groups
from rollstore.read.selection import Selection
from rollstore.schema.errors import InputError

COLUMNS = (*atropos.PER_TOKEN, "loss_mask", "images", "messages", "metadata", "total_reward", "policy_version")


def group_at(snapshot: Selection, positions: Iterable[int]) -> dict[str, Any]:
    episodes = []
    for position in positions:
        values = {name: snapshot.value(name, position, as_files=True) for name in COLUMNS}
        episodes.append({name: value for name, value in values.items() if value is not None or name in COLUMNS[-3:]})
    return atropos.to_group(episodes)


def write(job: Job) -> None:
    snapshot = job.snapshot
    lacking = snapshot.ids[snapshot.columns["tokens"].counts < 0] if "tokens" in job.specs else snapshot.ids
    if len(lacking):
        raise InputError(f"an Atropos rollout needs the field 'tokens', which episode {lacking[0]} lacks")
    job.leave_out([*COLUMNS, "group_id", "env_id"])
    labels = groups.labels(snapshot.column("group_id")) if "group_id" in job.specs else np.arange(len(snapshot))
    order = np.argsort(labels, kind="stable")
    with (gzip.open if job.out.suffix == ".gz" else open)(job.out, "wt", encoding="ascii") as file:
        for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
            file.write(json.dumps(group_at(snapshot, job.positions(members.tolist()))) + "\n")
