"""Training from a bucket, against the same store in a folder."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

import rollstore as rs
from rollstore.storage.backends import mirror
from rollstore.storage.backends.s3 import Client
from tests.support import assert_same, environment, random_store

ROW = 101 * 256 * 4  # an episode's observations


def upload(s3, store):
    uri = s3.new_uri()
    for path in filter(Path.is_file, Path(store.path).rglob("*")):
        key = f"{uri.split('/', 3)[3]}/{path.relative_to(store.path)}"
        if path.suffix != ".lock":  # empty, which older versions of botocore cannot send to this server
            s3.client.put_object(Bucket="rollouts", Key=key, Body=path.read_bytes())
    return rs.open(uri)


def wide(store, episodes=40, every=1000):
    """Episode e holds the number e throughout, and noise as frames."""
    rng = np.random.default_rng(0)
    with store.writer() as writer:
        for episode in range(episodes):
            values = np.full((101, 256), episode, np.float32)
            frames = rng.integers(256, size=(100, 16, 16, 3), dtype=np.uint8)
            writer.add({"observation": values, "action": values[1:], "camera": frames}, terminated=True)
            if episode % every == every - 1:
                writer.flush()
    return store


def used(cache):
    return sum(path.stat().st_blocks * 512 for path in cache.iterdir())


@pytest.fixture
def fetched(monkeypatch):
    sizes, get_range = [], Client.get_range

    def counting(self, key, start, stop):
        sizes.append(stop - start)
        return get_range(self, key, start, stop)

    monkeypatch.setattr(Client, "get_range", counting)
    return sizes


def datasets(snapshot):
    return rs.Transitions(snapshot, 3, 0.9, 2), rs.Windows(snapshot, [-2, 0, 1]), rs.Episodes(snapshot)


@pytest.mark.filterwarnings("ignore:random reads from a bucket")
@pytest.mark.parametrize("gigabytes", ["1", "0.00001"])
def test_batches_equal_those_of_a_folder(s3, store, read_path, gigabytes, monkeypatch):
    monkeypatch.setenv("ROLLSTORE_CACHE_GB", gigabytes)
    random_store(store, 3)
    store.annotate("reward", {1: np.zeros(store.select().lengths[1], np.float32)})
    store = read_path(store)
    local, remote, rng = store.select("id != 2"), upload(s3, store).select("id != 2"), np.random.default_rng(0)
    for here, there in zip(datasets(local), datasets(remote), strict=True):
        for size in (1, 2, 9, 9):
            indices = rng.integers(len(here), size=size)
            assert_same(there.batch(indices), here.batch(indices))
    assert_same(list(remote), list(local))
    assert np.array_equal(remote.stats("action").mean, local.stats("action").mean)


def test_only_selected_fields_and_episodes_are_fetched_and_only_once(bucket, fetched):
    data = rs.Transitions(wide(bucket).select("id % 4 = 0"), fields=["observation"])
    assert sum(fetched) < ROW / 2
    for batch in DataLoader(data, 64, shuffle=True):
        assert (batch["observation"] == batch["key"][:, :1]).all()
    assert 10 * ROW < sum(fetched) < 11.5 * ROW
    fetched.clear()
    for again in (data, rs.Transitions(rs.open(bucket.path).select("id % 4 = 0"), fields=["observation"])):
        assert len(list(DataLoader(again, 64, shuffle=True))) == 16
    assert not fetched


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_fetch_for_themselves(s3_server, start):
    store = wide(rs.open(s3_server.new_uri(), create=True, storage_options=s3_server.options), 4)
    data = rs.Episodes(store.select())
    batches = list(DataLoader(data, 1, num_workers=2, multiprocessing_context=start))
    assert_same(batches, [data.batch([at]) for at in range(4)])


@pytest.mark.filterwarnings("ignore:random reads from a bucket")
def test_the_cache_stays_within_its_size_under_several_readers(bucket, cache, monkeypatch):
    wide(bucket, 42, 6)
    monkeypatch.setenv("ROLLSTORE_CACHE_GB", "0.003")  # a quarter of the store
    data, sizes = rs.Transitions(bucket.select()), []

    def check(batch):
        assert (batch["observation"] == batch["key"][:, :1]).all() and (batch["action"] == batch["key"][:, :1]).all()
        assert batch["camera"].flatten(1).float().std(1).min() > 50

    def read(seed):
        for indices in np.random.default_rng(seed).integers(len(data), size=(30, 2)):
            check(data.batch(indices))

    for indices in np.random.default_rng(0).integers(len(data), size=(40, 2)):
        check(data.batch(indices))
        sizes.append(used(cache))
    assert 2e6 < max(sizes) < 3.3e6
    assert Path("/proc/self/maps").read_text().count(".blocks (deleted)") <= 4
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(read, range(3)))
    for batch, _ in zip(DataLoader(data, 2, shuffle=True, num_workers=2), range(60), strict=False):
        check(batch)
    shutil.rmtree(cache)
    read(4)


def test_a_long_fetch_shows_progress(bucket, monkeypatch, capfd):
    monkeypatch.setattr(mirror, "PROGRESS_SECONDS", 0)
    wide(bucket, 2).episode(1)
    assert f"rollstore: fetching from {bucket.path} into" in capfd.readouterr().err


def test_the_replay_buffer_runs_on_a_bucket(bucket):
    wide(bucket, 2)
    with rs.ReplayBuffer(bucket, 1000, alpha=0.5) as replay:
        values = np.full(256, 2, np.float32)
        replay.add(values, values, 0.0, values, True, camera=np.zeros((16, 16, 3), np.uint8))
        replay.flush()
        batch = replay.sample(2000)
        replay.update(batch["key"], batch["key"][:, 0] + 1.0)
        assert (batch["observation"] == batch["key"][:, :1]).all() and len(batch["key"][:, 0].unique()) == 3
    assert bucket.sql("select priority from episodes order by id")["priority"].to_pylist() == [1, 2, 3]


RANK = """
import json, sys, torch, rollstore as rs
from torch.utils.data import DataLoader
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[3]), world_size=2)
data = rs.Episodes(rs.open(sys.argv[1]).select(), fields=["observation"])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 1))
optimiser, seen = torch.optim.Adam(model.parameters()), []
for batch in DataLoader(data, batch_sampler=rs.EpisodeAwareSampler(data, 4, shuffle=True)):
    optimiser.zero_grad()
    model(batch["observation"]).square().mean().backward()
    optimiser.step()
    seen += batch["observation"][:, -1, -1].tolist()
print(json.dumps([seen, model.module.bias.item()]))
torch.distributed.destroy_process_group()
"""


def test_two_ranks_train_and_each_fetches_its_shard(bucket, tmp_path):
    wide(bucket)
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, bucket.path, tmp_path / "meeting", str(rank)],
            env=environment() | {"ROLLSTORE_CACHE": str(tmp_path / str(rank)), "GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    (first, bias), (second, other_bias) = (json.loads(rank.communicate(timeout=200)[0]) for rank in ranks)
    assert sorted(first + second) == list(range(40)) and bias == other_bias
    assert all(20 * ROW < used(tmp_path / str(rank)) < 23 * ROW for rank in range(2))
