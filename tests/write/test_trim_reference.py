"""A trimmed store reads like one that was recorded with only the kept steps."""

import pickle

import numpy as np
import pytest
from torch.utils.data import DataLoader

import rollstore as rs
from rollstore.query import scan
from rollstore.storage import cuts
from rollstore.write import trimmed_axes, trimmed_endings
from tests import streams
from tests.support import as_numpy, assert_same, picture, rewrite

FPS = 8  # Its times are exact in binary, so shifted clocks can be compared bit by bit.
FIELDS = {name: field for name, field in streams.FIELDS.items() if name != "photo"} | {
    "plan": rs.Field(axis="plan"),
    "route": rs.Field(shared=True),
}
UNTIMED = ("plan", "imu/accel", "imu/time")


def random_episode(rng):
    steps = int(rng.choice([1, 2, 5, 9, 70]))
    missing = [at for at in range(steps) if rng.random() < 0.2] if rng.random() < 0.6 else []
    fields = streams.episode(steps, *missing)
    del fields["photo"], fields["time"]
    fields["shown"] = streams.without([picture(size=(3 + at % 3, 2)) for at in range(steps)], *missing)
    if rng.random() < 0.5:
        fields = {name: value[:steps] if name.startswith("observation") else value for name, value in fields.items()}
    if rng.random() < 0.5:
        fields["time"] = 100 + np.arange(steps) / FPS
    times = np.sort(rng.integers(-4, 4 * steps + 8, 4 * steps)) / (4 * FPS)
    fields["imu/time"] = times + 100 * ("time" in fields)
    fields["reward"] = streams.without(rng.integers(-9, 9, steps).astype(np.float32), *missing[1:])
    fields |= {"plan": rng.integers(9, size=3), "route": np.arange(steps) * 3}
    return fields, {"terminated": bool(rng.random() < 0.5)}


def only(episode, start, stop):
    """The slow and obvious trim."""
    fields, attributes = episode
    length = len(fields["action"])
    kept = {
        name: value if name in UNTIMED else value[start : stop + name.startswith("observation")]
        for name, value in fields.items()
    }
    times, steps = fields["imu/time"], fields.get("time", np.arange(length) / FPS)
    first = max([0, *np.flatnonzero(times <= steps[start])]) if start else 0
    last = int((times <= steps[stop]).sum()) if stop < length else len(times)
    kept["imu/accel"] = fields["imu/accel"][first:last]
    kept["imu/time"] = times[first:last] - (0 if "time" in fields else start / FPS)
    return kept, {"terminated": False, "truncated": True} if stop < length else attributes


def record(store, episodes):
    with store.writer(FIELDS, facts={"fps": FPS}) as writer:
        for at, (fields, attributes) in enumerate(
            [(streams.episode(4, 1) | {"reward": np.ones(4, np.float32)}, {}), *episodes]
        ):
            writer.add({name: value for name, value in fields.items() if name != "photo"}, **attributes)
            if at % 4 == 3:
                writer.flush()
    return store


def trimmed_at_random(store, seed):
    """Returns the episodes as they should now read. Episode 0, which gives every field its type, stays whole."""
    rng = np.random.default_rng(seed)
    episodes = [random_episode(rng) for _ in range(9)]
    record(store, episodes)
    whole = [(0, len(fields["action"])) for fields, _ in episodes]
    ranges = list(whole)
    for _ in range(3):
        given = {}
        for at in rng.permutation(len(episodes))[:5].tolist():
            (first, last), chance = ranges[at], rng.random(3)
            start, stop = sorted(rng.choice(last - first + 1, 2, replace=False).tolist())
            start, stop = None if chance[0] < 0.2 else start, None if chance[1] < 0.2 else stop
            given[at + 1] = None if chance[2] < 0.15 else (start, stop)
            ranges[at] = (first + (start or 0), last if stop is None else first + stop) if given[at + 1] else whole[at]
        assert store.trim(given) == 5
    hidden = store.sql("select trimmed_start, trimmed_end from episodes where id > 0 order by id").to_pylist()
    assert [tuple(row.values()) for row in hidden] == [(a, n - b) for (a, b), (_, n) in zip(ranges, whole, strict=True)]
    return [only(episode, *kept) for episode, kept in zip(episodes, ranges, strict=True)]


def assert_same_episodes(ours, theirs):
    for got, expected in zip(ours, theirs, strict=True):
        streams.assert_alike(got | {"created_at": None}, expected | {"created_at": None})


def plain(column):
    """Chunks have other ids in each store, so clips become whether each of their frames exists."""
    if "first_frame" not in str(column.type):
        return column.to_pylist()
    return [[clip["chunk"] is not None for clip in row for _ in range(clip["frames"])] for row in column.to_pylist()]


def assert_same_sql(store, reference):
    columns = ", ".join(f'"{name}"' for name in reference.sql("from episodes").column_names if name != "created_at")
    views = ["steps", "entries('imu')", "entries('observation')", "entries('plan')"]
    for query in [
        f"select {columns} from episodes order by id",
        *(f"select * from {each} order by 1, 2" for each in views),
    ]:
        ours, theirs = store.sql(query), reference.sql(query)
        for name in theirs.column_names:
            assert plain(ours[name]) == plain(theirs[name]), (query, name)


def datasets(snapshot):
    fixed = ["observation/state", "observation/wrist", "observation/depth", "action", "reward", "force", "route"]
    yield rs.Transitions(snapshot, fields=[*fixed, "observation/points"])
    yield rs.Episodes(snapshot, fields=[*fixed, "cloud", "imu/accel"])
    seconds = {"imu/accel": [-0.1, 0.0], "imu/time": [0.0], "action": [0.0, 1 / FPS]}
    yield rs.Windows(snapshot, seconds, unit="seconds", match="before", fields=["force", *seconds])


def assert_same_batches(snapshot, reference):
    for ours, theirs in zip(datasets(snapshot), datasets(reference), strict=True):
        assert len(ours) == len(theirs)
        everything = list(range(len(ours)))
        assert_same(dict(pickle.loads(pickle.dumps(ours)).batch(everything)), dict(theirs.batch(everything)))


@pytest.mark.parametrize("seed, layout", [(0, None), (1, None), (3, "2.0"), (4, "2.1")])
@pytest.mark.filterwarnings("ignore:.*is not stored as plain arrays")
def test_a_trimmed_store_equals_one_recorded_with_only_those_steps(store, tmp_path, monkeypatch, seed, layout):
    if seed % 2:  # Everything is then done in parts, as it is for many or long episodes.
        for module in (cuts, trimmed_axes, trimmed_endings):
            monkeypatch.setattr(module, "_AT_ONCE", 40)
        monkeypatch.setattr(scan, "_BATCH_BYTES", 1 << 12)
    reference = record(rs.open(tmp_path / "reference", create=True), trimmed_at_random(store, seed))
    if layout:
        rewrite(store, layout)
    store = rs.open(store.path, check=True)
    assert_same_episodes(store.select(), reference.select())
    assert_same_episodes([store.episode(3)], [reference.episode(3)])
    assert_same_sql(store, reference)
    assert_same_batches(store.select(), reference.select())
    for name in ("reward", "observation/state", "observation/points", "imu/time"):
        ours, theirs = store.select().stats(name), reference.select().stats(name)
        assert_same([ours.count, ours.min, ours.max], [theirs.count, theirs.min, theirs.max])
    keys = ("name", "entries", "missing")
    ours, theirs = (
        sorted([field[key] for key in keys] for field in each.info()["fields"]) for each in (store, reference)
    )
    assert ours == theirs
    store.compact()
    assert store.verify() == []
    assert_same_episodes(store.select(), reference.select())


def test_in_a_bucket(bucket, tmp_path):
    reference = record(rs.open(tmp_path / "reference", create=True), trimmed_at_random(bucket, 5))
    assert_same_batches(bucket.select(), reference.select())
    assert_same_episodes(bucket.select(), reference.select())


def test_in_workers(store, tmp_path):
    reference = record(rs.open(tmp_path / "reference", create=True), trimmed_at_random(store, 6))
    for ours, theirs in zip(datasets(store.select()), datasets(reference.select()), strict=True):
        (batch,) = DataLoader(ours, len(ours), num_workers=1)
        assert_same(dict(batch), {name: as_numpy(value) for name, value in theirs.batch(range(len(theirs))).items()})
