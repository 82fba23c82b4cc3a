"""Flat arrays with flags that end the episodes, as D4RL has them."""

import math
from pathlib import Path

from rollstore.formats.flat import Flat
from rollstore.formats.hdf5.file import Node, unpacked
from rollstore.formats.hdf5.groups import Layout, Skipped
from rollstore.formats.interface import Request

MAX_FACT = 1024  # values. Larger arrays, such as a policy's weights, would be loaded whenever the store is opened.


def read(path: Path, root: Node, request: Request) -> Layout:
    skipped, described = Skipped(request.field_map), root.attributes()
    members = root.walk(skipped.accepts)
    arrays = {name: each for name, each in members.items() if not each.is_group}
    columns = {name: each.rows() for name, each in arrays.items() if each.shape and 0 not in each.shape[1:]}
    flat = Flat(columns, request.field_map, [*skipped, *arrays.keys() - columns.keys()])
    described |= {f"{name}/{key}": value for name, each in members.items() for key, value in each.attributes().items()}
    notes = [note for name, array in arrays.items() for note in array.unwritten(name)]
    for name, array in arrays.items():
        if (name in columns and name not in flat.others) or skipped.accepts(name):
            continue
        if math.prod(array.shape) <= MAX_FACT:
            described[name] = array.whole()
            notes.append(f"source's {name!r} has not one entry a step, so it is kept among the store's facts")
        else:
            notes.append(f"source's {name!r} has not one entry a step, and is left out")
    facts = {"hdf5": {name: unpacked(value) for name, value in described.items()}} if described else {}
    layout = "D4RL" if {"observations", "actions", "terminals"} <= set(root.members()) else "flat arrays"
    return Layout(layout, flat.records("d4rl", path, request), facts, notes)
