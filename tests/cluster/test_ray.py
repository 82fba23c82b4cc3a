"""A real Ray cluster of two nodes, against the same work in one process."""

import datetime
import json
import shutil
import threading
import warnings

import numpy as np
import pytest

import rollstore as rs
from tests import services, streams
from tests.support import DTYPES, ROOT, assert_same, cli, environment, picture, random_store, run_script

pytestmark = pytest.mark.xdist_group("ray")


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    return tmp_path_factory.mktemp("ray") / "killed"


@pytest.fixture(scope="module")
def address(killed):
    import ray

    variables = environment() | {"KILLED_MARK": str(killed), "ROLLSTORE_CACHE": str(killed.with_name("cache"))}
    with services.ray_cluster(variables) as address:
        ray.init(address)
        assert len(ray.nodes()) == 2
        yield address
        ray.shutdown()


def episodes(store, *without):
    return [
        {key: value for key, value in each.items() if key not in ("created_at", *without)} for each in store.select()
    ]


def test_a_killed_worker_changes_nothing(address, killed, s3_server, store):
    options = {"episodes": 30, "seed": 4, "policy": "tests.environments:lean_and_die_once"}
    bucket = rs.open(s3_server.new_uri(), create=True, storage_options=s3_server.options)
    summary = rs.ingest(bucket, "CartPole-v1", ray=address, **options)
    assert killed.exists()
    assert summary == rs.ingest(store, "CartPole-v1", **options)
    assert_same(episodes(bucket), episodes(store))
    assert bucket.verify() == [] and bucket.facts == store.facts


def test_a_number_of_steps_is_met_exactly_with_frames(address, store, tmp_path):
    cli("ingest", tmp_path / "ray", "CartPole-v1", "--steps", 333, "--seed", 1, "--pixels", "--ray", address)
    rs.ingest(store, "CartPole-v1", steps=333, seed=1, pixels=True)
    for each in (store, spread := rs.open(tmp_path / "ray")):
        rs.ingest(each, "CartPole-v1", episodes=1, seed=0)  # the ids that were not needed are given back
    assert_same(episodes(spread), episodes(store))
    assert spread.verify() == []


def test_without_an_address_the_variable_names_the_cluster(address, store, monkeypatch):
    import ray

    jobs = len(ray._private.state.jobs())
    monkeypatch.setenv("RAY_ADDRESS", address)
    assert "added 2 episodes" in cli("ingest", store.path, "CartPole-v1", "--ray", "--episodes", 2).stdout
    assert len(ray._private.state.jobs()) == jobs + 1


def test_games_are_those_of_one_process_and_ids_are_not_given_twice(address, store, tmp_path):
    source, spread = "pettingzoo:classic/tictactoe-v3", rs.open(tmp_path / "ray", create=True)
    assert rs.ingest(spread, source, steps=60, seed=1, ray=address) == rs.ingest(store, source, steps=60, seed=1)
    ours, theirs = ({(e["seed"], e["agent"]): e for e in episodes(each, "id", "group_id")} for each in (spread, store))
    assert_same(ours, theirs)
    rs.ingest(spread, source, episodes=3, seed=100)
    counts = spread.sql("select count(distinct id), count(distinct group_id), count(distinct seed) from episodes")
    ids, groups, seeds = (column[0].as_py() for column in counts.columns)
    assert ids == len(spread) and groups == seeds and spread.verify() == []


def test_a_failing_policy_is_named(address, store):
    with pytest.raises(rs.RollstoreError, match="failed at step 0 of the episode with seed 3: ValueError: no idea"):
        rs.ingest(store, "CartPole-v1", seed=3, policy="tests.environments:broken", ray=True)
    assert len(store) == 0


@pytest.mark.parametrize(("name", "message"), [("Warns-v0", "careful"), ("ClashingInfo-v0", "a/b")])
def test_the_ids_of_a_block_that_ends_in_an_error_are_not_given_again(address, store, name, message):
    with warnings.catch_warnings(), pytest.raises((UserWarning, rs.RollstoreError), match=message):
        warnings.filterwarnings("error", "careful")
        rs.ingest(store, f"tests.environments:{name}", episodes=2, infos=True, ray=True)
    with store.writer() as writer:
        writer.add({"reward": [9.0]})
    assert store.sql("select id from episodes order by id")["id"].to_pylist() == [0, 1]


def test_ray_is_let_go_when_the_work_cannot_be_sent(address, store):
    import ray

    lock = threading.Lock()
    ray.shutdown()
    try:
        with pytest.raises(TypeError, match=r"pickle|serialize"):
            rs.ingest(store, "CartPole-v1", policy=lambda _: int(lock.locked()), ray=address)
        assert not ray.is_initialized()
    finally:
        ray.init(address, ignore_reinit_error=True)


def by_key(store):
    return sorted(episodes(store, "id"), key=lambda episode: episode["source_key"])


def test_an_import_is_shared_out_and_can_be_run_again(address, store, tmp_path):
    groups = [{"tokens": [[at, 1], [2]], "masks": [[at, 1], [2]], "scores": [1.0, 0.5]} for at in range(20)]
    (path := tmp_path / "groups.jsonl").write_text("\n".join([*map(json.dumps, groups), "[]", json.dumps(groups[0])]))
    spread = rs.open(tmp_path / "ray", create=True)
    for target, ray in ((store, False), (spread, True)):
        with pytest.warns(UserWarning, match="line 21"):
            summary = rs.ingest(target, path, skip_bad=True, ray=ray)
        assert (summary.episodes, summary.notes["bad record skipped"]) == (42, 1)
    with pytest.raises(rs.InputError, match="line 21"):
        rs.ingest(spread, path, ray=True)
    assert_same(by_key(spread), by_key(store))


def test_a_merge_keeps_groups_and_annotations(address, store, tmp_path):
    with store.writer() as writer:
        for at in range(12):
            writer.add({"action": [at], "photo": [picture((at, 0, 0))]}, group_id=at // 3, source_key=str(at))
    store.annotate("label", {4: "good"})
    rs.ingest(tmp_path / "ray", store, ray=True)
    assert_same(by_key(rs.open(tmp_path / "ray")), by_key(store))


def test_to_ray_gives_every_episode(address, s3_server):
    store = rs.open(s3_server.new_uri(), create=True, storage_options=s3_server.options)
    random_store(store, 1)
    with store.writer() as writer:
        for at in range(3):
            fields = {dtype.name: np.ones((at + 1, 2), dtype) for dtype in DTYPES}
            photos = [picture(size=(5 + at, 4 + step)) for step in range(at + 1)]
            writer.add(fields | {"photo": photos}, metadata=[{"a": [1, at]}, {"b": "text"}, None][at])
    snapshot = store.select("id != 3")
    rows = sorted(snapshot.to_ray().take_all(), key=lambda row: row["id"])
    for row, episode in zip(rows, snapshot, strict=True):
        assert row.pop("created_at").replace(tzinfo=datetime.UTC) == episode.pop("created_at")
        assert json.loads(row.pop("metadata") or "null") == episode.pop("metadata")
        expected = {
            name: value.astype(np.float32) if getattr(value, "dtype", None) == DTYPES[-1] else value
            for name, value in episode.items()
            if value is not None
        }
        assert_same({name: value for name, value in row.items() if value is not None}, expected)
    assert snapshot.to_ray(["observation"]).columns() == ["id", "observation/state", "observation/camera"]


def test_ragged_and_missing_entries_are_merged_and_handed_to_ray(address, store, tmp_path):
    snapshot = streams.annotate(streams.write(store)).select()
    rs.ingest(tmp_path / "ray", store, ray=True)
    copy = rs.open(tmp_path / "ray").select()
    streams.assert_copied(copy, snapshot)
    rows = sorted(snapshot.to_ray().take_all(), key=lambda row: row["id"])
    assert rows[2]["cloud"] is None and rows[2]["cloud_mask"] is None and "action_mask" not in rows[0]
    for row, episode in ((rows[at], snapshot[at]) for at in (0, 1, 3)):
        assert_same([row["said"], row["words"]], [episode["said"], episode["words"]])
        for name in ("force", "observation/depth", "imu/accel"):
            assert_same(row[name][row[f"{name}_mask"]], streams.existing(episode[name]))
        for name in ("cloud", "observation/points"):
            for padded, mask, entry in zip(row[name], row[f"{name}_mask"], episode[name], strict=True):
                assert_same(padded[mask], padded[:0] if entry is None else entry)


def test_trimmed_episodes_are_merged_and_handed_to_ray(address, store, tmp_path):
    with store.writer() as writer:
        writer.add({"action": np.arange(5), "force": [1.0, None, 3.0, None, 5.0]})
    store.annotate("phase", {0: "lift"}, steps=(3, 5))
    store.trim({0: (2, 4)})
    rs.ingest(tmp_path / "ray", store, ray=True)
    (row,), (copy,) = store.select().to_ray().take_all(), rs.open(tmp_path / "ray").select()
    assert (row["action"].tolist(), row["force_mask"].tolist(), row["phase"]) == ([2, 3], [True, False], [None, "lift"])
    assert (copy["action"].tolist(), copy["force"].tolist(), copy["phase"]) == ([2, 3], [3, None], [None, "lift"])


def test_episodes_keep_their_frame_rate(address, store, tmp_path):
    target = rs.open(tmp_path / "ray", create=True)
    for each, fps in ((store, 30), (target, 10)):
        with each.writer(facts={"fps": fps}) as writer:
            writer.add({"reward": [1.0]})
    rs.ingest(store, "CartPole-v1", episodes=4, seed=0, ray=True)
    rs.ingest(target, store, ray=True)
    assert target.sql("select fps from episodes order by fps")["fps"].to_pylist() == [10, 30, 50, 50, 50, 50]


def test_to_ray_gives_every_episode_the_stores_own_attributes(address, tmp_path):
    store = rs.open(shutil.copytree(ROOT / "tests/format/store-2", tmp_path / "store"))
    for where in ("true", "id = 0"):
        rows = store.select(where).to_ray(["interrupted", "fps"]).take_all()
        expected = store.sql(f"select id, interrupted, fps from episodes where {where} order by id").to_pylist()
        assert sorted(rows, key=lambda row: row["id"]) == expected


def test_the_relabelling_example(address, store):
    rs.ingest(store, "CartPole-v1", episodes=8, seed=0)
    run_script(ROOT / "examples/relabel_with_ray.py", store.path, address)
    for episode in store.select():
        np.testing.assert_allclose(episode["reward"], np.clip(1 - abs(episode["observation"][1:, 2]) / 0.21, 0, 1))


def test_without_an_address_a_local_cluster_starts(store):
    assert "added 3 episodes" in cli("ingest", "--ray", store.path, "CartPole-v1", "--episodes", 3).stdout
    assert store.select().ids.tolist() == [0, 1, 2]


def test_a_workers_notes_name_flags_only_for_a_command(address, store, tmp_path):
    np.savez(path := tmp_path / "steps.npz", observations=np.zeros((3, 2)), actions=np.zeros(3))
    assert "--map episode=NAME" in cli("ingest", tmp_path / "other", path, "--ray", address).stdout
    assert "map={'episode': 'NAME'}" in " ".join(rs.ingest(store, path, ray=address).notes)
