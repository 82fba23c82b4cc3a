"""Each way of reading a store, compared with the model's episodes."""

import itertools

import numpy as np
import pyarrow.parquet as pq
import pytest

import rollstore as rs
from tests import reference
from tests.model.model import COLUMNS, POSITION, STATE, axis_length, column, entries_of, present, timed
from tests.support import assert_same

GAMMA = 0.5  # With whole rewards, every discounted sum is exact.
# The reference takes a field's type from any episode that has it, and this one adds no item.
BLANK = {"length": 0, "terminated": False} | {
    name: each.array([]) for name, each in COLUMNS.items() if each.axis != "episode"
}


def _values(episode, *left_out):
    return {name: value for name, value in episode.items() if value is not None and name not in left_out}


def _same_batch(batch, expected):
    assert_same(reference.without_full_masks(batch), reference.without_full_masks(expected))


def _same_rows(table, expected):
    """NaN equals NaN here, and differs from NULL."""
    np.testing.assert_equal(table.to_pylist(), expected)


def keys_of(items):
    return [tuple(item["key"].tolist()) for item in items]


def drawn_from(batch, items):
    """Each row of the batch is the item that its key names."""
    places = {key: place for place, key in enumerate(keys_of(items))}
    keys = list(map(tuple, batch["key"].tolist()))
    assert set(keys) <= places.keys()
    _same_batch(batch, reference.batch(items, [places[key] for key in keys]))


def snapshot(found, episodes):
    assert found.ids.tolist() == [episode["id"] for episode in episodes]
    for got, episode in zip(found, episodes, strict=True):
        assert_same(_values(got, "created_at"), episode, f"episode {episode['id']}")


def _select(store, names, rest):
    quoted = ", ".join(f'"{name}"' for name in names)
    return store.sql(f"select {quoted} from {rest}")


def _in_episodes_view(episode, name):
    value = episode.get(name)
    if not isinstance(value, np.ndarray):
        return value
    if column(name).is_recorded:
        return value.tolist()
    known = np.ma.masked_invalid(value).compressed()
    return known.mean() if len(known) else None


def _in_steps_view(episode, name, step):
    value = entries_of(episode[name])[step] if name in episode else None
    return None if isinstance(value, float) and np.isnan(value) else value


def sql(store, episodes):
    names = ["id", "length", "total_reward", "source_key", *present(episodes, "episode", "step", "observation")]
    expected = [{name: _in_episodes_view(episode, name) for name in names} for episode in episodes]
    _same_rows(_select(store, names, "episodes order by id"), expected)
    names = present(episodes, "step", "observation")
    expected = [
        {"episode_id": episode["id"], "step": step} | {name: _in_steps_view(episode, name, step) for name in names}
        for episode in episodes
        for step in range(episode["length"])
    ]
    _same_rows(_select(store, ["episode_id", "step", *names], "steps order by 1, 2"), expected)


def transition_items(episodes, names, n_step=1, frame_stack=1):
    """An annotation may leave out the final observation. That costs no transition: it is repeated there, and masked."""
    short = {each["id"]: each for each in episodes if 0 < len(each.get(STATE, ())) < len(each[POSITION])}
    filled = [each | {STATE: np.pad(each[STATE], (0, 1), "edge")} if each["id"] in short else each for each in episodes]
    items = reference.transitions([*filled, BLANK], names, n_step, GAMMA, frame_stack)
    for item, (id, step) in zip(items, keys_of(items), strict=True):
        if STATE in names and id in short and step + n_step >= short[id]["length"]:
            item[f"next_{STATE}_mask"] = np.False_
    return items


def transitions(found, episodes, n_step, frame_stack):
    items = transition_items(episodes, timed(episodes), n_step, frame_stack)
    if not items:
        with pytest.raises(rs.InputError, match="no transitions"):
            rs.Transitions(found)
        return
    data = rs.Transitions(found, n_step, GAMMA, frame_stack, fields=timed(episodes))
    assert len(data) == len(items)
    _same_batch(data.batch(range(len(data))), reference.batch(items, range(len(items))))

    indices = next(iter(rs.EpisodeAwareSampler(data, 2, shuffle=True)))
    indices += [0, len(data) - 1]
    _same_batch(data.batch(indices), reference.batch(items, list(indices)))
    _same_batch(data.at(keys_of(items)[::-1]), reference.batch(items, range(len(items))[::-1]))

    numbers = [name for name in timed(episodes) if name in ("reward", POSITION)]  # These are read several at a time.
    data = rs.Transitions(found, n_step, GAMMA, frame_stack, fields=numbers)
    items = transition_items(episodes, numbers, n_step, frame_stack)
    for draw in rs.EpisodeAwareSampler(data, len(data) // 4 + 1, shuffle=True):
        _same_batch(data.batch(draw), reference.batch(items, list(draw)))


def selected_steps(store, episodes, name, modulus):
    """The items are those at which the condition is true, and their windows still reach the other steps."""
    found = store.select(steps=f'"{name}"::bigint % {modulus} > 0')
    values = {
        (each["id"], step): _in_steps_view(each, name, step) for each in episodes for step in range(each["length"])
    }
    items = reference.windows(episodes, {"reward": [-1, 0, 1]}, pad=True)
    items = [item for item, key in zip(items, keys_of(items), strict=True) if (values[key] or 0) % modulus]
    if not items:
        with pytest.raises(rs.InputError):
            rs.Windows(found, [0], fields=["reward"])
        return
    data = rs.Windows(found, [-1, 0, 1], fields=["reward"])
    _same_batch(data.batch(range(len(data))), reference.batch(items, range(len(items))))


def windows(found, episodes, offsets):
    items = reference.windows(episodes, dict.fromkeys(timed(episodes), offsets), pad=True)
    data = rs.Windows(found, offsets, fields=timed(episodes))
    assert len(data) == len(items)
    _same_batch(data.batch(range(len(data))), reference.batch(items, range(len(items))))

    (drawn,) = rs.EpisodeAwareSampler(data, len(data), shuffle=True, memory=1e6)
    assert sorted(drawn) == list(range(len(data)))
    _same_batch(data.batch(drawn), reference.batch(items, list(drawn)))


def mixture(views, weights):
    """Of the numbers that go by steps in each view, which may be of different times and so have different fields."""
    names = [[name for name in timed(episodes) if column(name).kind is not str] for _, episodes in views]
    parts = [rs.Windows(found, [0, 1], fields=own) for (found, _), own in zip(views, names, strict=True)]
    items = [
        reference.windows(episodes, dict.fromkeys(own, (0, 1)), pad=True)
        for (_, episodes), own in zip(views, names, strict=True)
    ]
    data = rs.Mixture(parts, weights)
    places = {
        (number * 10**12 + id, step): (number, place)
        for number, own in enumerate(items)
        for place, (id, step) in enumerate(keys_of(own))
    }
    batch = data.batch(range(len(data))[::-1])
    keys = list(map(tuple, batch["key"].tolist()))
    assert set(keys) == places.keys()
    assert np.bincount(batch["dataset"]) / len(data) == pytest.approx(
        np.divide(weights, sum(weights)), abs=1 / len(data)
    )
    _same_batch(batch, reference.mixed(items, *zip(*map(places.get, keys), strict=True)))
    assert_same(data.at(keys), batch)


def clips(found, episodes):
    size = min(2, max(episode["length"] for episode in episodes))
    items = reference.windows(episodes, dict.fromkeys(timed(episodes), range(size)), pad=False)
    stream = rs.ClipStream(found, size, fields=timed(episodes))
    drawn_from(rs.collate(list(itertools.islice(stream, 16))), items)


def whole_episodes(found, episodes):
    padded = rs.Episodes(found).batch(range(len(episodes)))
    packed = rs.Episodes(found, packed=True).batch(range(len(episodes)))
    for name in timed(episodes):
        lengths = [axis_length(episode, name) for episode in episodes]
        rows, mask = reference.padded(episodes, episodes, name, max(lengths))
        assert_same([padded[name], padded[f"{name}_mask"]], [rows, mask], name)
        if column(name).kind is str:
            joined = [text for row, length in zip(rows, lengths, strict=True) for text in row or [None] * length]
        else:
            joined = np.concatenate([row[:length] for row, length in zip(rows, lengths, strict=True)])
        assert_same(packed[name], joined, name)
    for name, batch in itertools.product(present(episodes, "episode"), (padded, packed)):
        absent = None if column(name).kind is str else 0
        assert list(batch[name]) == [episode.get(name, absent) for episode in episodes], name
        assert list(batch.get(f"{name}_mask", [True] * len(episodes))) == [name in each for each in episodes], name


def exported_store(found, episodes, path):
    """A copy has ids of its own, and gives a `source_key` to each episode that had none."""
    rs.export(found, path, "rollstore")
    for got, episode in zip(rs.open(path).select(), episodes, strict=True):
        made = () if "source_key" in episode else ("source_key",)
        assert_same(_values(got, "id", "created_at", *made), _values(episode, "id"), f"episode {episode['id']}")


def exported_parquet(found, episodes, path):
    rs.export(found, path, "parquet")
    attributes, fields = present(episodes, "episode"), timed(episodes)
    finals = [name for name in fields if any(len(each.get(name, ())) > each["length"] for each in episodes)]
    expected = []
    for episode in episodes:
        for step in range(episode["length"]):
            row = {"episode_id": episode["id"], "step": step} | {name: episode.get(name) for name in attributes}
            row |= {name: episode[name][step] if name in episode else None for name in fields}
            for name in finals:
                is_final = step + 1 == episode["length"] < len(episode.get(name, ()))
                row[f"final_{name}"] = episode[name][-1] if is_final else None
            expected.append(row)
    _same_rows(pq.read_table(path).select(list(expected[0])), expected)


def priorities(found, episodes, stored):
    """With these settings, an item's weight is the least priority in its batch over its own."""
    keys = keys_of(transition_items(episodes, []))
    default = max((stored[key] for key in keys if key in stored), default=1.0)
    data = rs.Transitions(found, fields=["reward"])
    sampler = rs.PrioritizedSampler(data, 256, alpha=1, beta=1, eps=0, num_samples_per_epoch=256)
    batch = data.batch(next(iter(sampler)))
    expected = np.array([stored.get(tuple(key), default) for key in batch["key"].tolist()])
    np.testing.assert_allclose(batch["weight"], expected.min() / expected, rtol=1e-5)
