"""A store of very many short episodes, laid out in Arrow, since a writer takes minutes for a million."""

import numpy as np
import pyarrow as pa

from rollstore.storage.checksums import with_checksums
from rollstore.store import database_of

TASKS = [f"{verb} the {thing}" for verb in ("lift", "push", "stack", "drop") for thing in ("cube", "cup", "pen")]


def fill_many(store, returns, files=8):
    """Episode e of an empty store has one step, whose reward is `returns[e]`, and the tasks take turns."""
    returns = np.asarray(returns, np.float32)
    with store.writer() as writer:
        writer.add({"action": [0], "reward": returns[:1]}, task=TASKS[0])
    database = database_of(store)
    first = database.episodes.latest().dataset.to_table().drop_columns("checksum")
    assert database.reserve("episode", len(returns) - 1) == 1
    for ids in np.array_split(np.arange(1, len(returns)), files):
        rewards = pa.LargeListArray.from_arrays(np.arange(len(ids) + 1), returns[ids])
        own = {
            "id": ids,
            "total_reward": returns[ids],
            "reward": rewards,
            "task": pa.array(TASKS).take(ids % len(TASKS)),
        }
        same = first.take(np.zeros(len(ids), np.int64))
        columns = [
            pa.array(own[field.name]).cast(field.type) if field.name in own else same[field.name]
            for field in first.schema
        ]
        database.episodes.commit(database.episodes.stage(with_checksums(pa.table(columns, schema=first.schema))))
