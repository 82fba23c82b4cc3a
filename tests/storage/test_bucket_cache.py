"""How much is asked of a bucket, and how much disk the cache takes."""

import os
import pickle
import re
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

import rollstore as rs
from rollstore import posix
from rollstore.read import demand, frames, kernels, threads
from rollstore.read import pictures as bulk
from rollstore.read.remote_pages import Copies
from rollstore.snapshot import selection_of
from rollstore.storage import cache as caching
from rollstore.storage.backends import mirror
from rollstore.storage.backends.s3 import Client
from rollstore.train.pressure import Pressure
from tests.storage.test_bucket_reading import upload
from tests.support import assert_same

EPISODES, STEPS, WIDTH = 8, 1000, 256
SIZE = EPISODES * STEPS * WIDTH * 4  # of a field


@pytest.fixture(scope="module")
def long_episodes(s3_server, tmp_path_factory):
    """One data file, in which each value is its step's index plus 1, so that a hole shows."""
    store = rs.open(s3_server.new_uri(), create=True, storage_options=s3_server.options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLLSTORE_CACHE", str(tmp_path_factory.mktemp("cache")))
        with store.writer(flush_seconds=600) as writer:
            for numbers in np.arange(1, EPISODES * STEPS + 1, dtype=np.float32).reshape(EPISODES, STEPS, 1):
                values = numbers.repeat(WIDTH, 1)
                writer.add({"action": values, "unread": -values, "reward": numbers[:, 0]}, terminated=True)
    assert sum("episodes.lance/data/" in key for key in s3_server.objects(store.path)) == 1
    return store


@pytest.fixture
def snapshot(long_episodes):
    demand.warn_of_thrashing.cache_clear()
    return long_episodes.select()


@pytest.fixture
def data(snapshot):
    return rs.Windows(snapshot, [0], fields=["action", "reward"])


@pytest.fixture
def fetched(snapshot, tmp_path, monkeypatch):
    """Gives the sizes of the requests since it was last called, those of forked workers too."""
    log, get_range = tmp_path / "requests", Client.get_range

    def counting(self, key, start, stop):
        with open(log, "a") as file:
            file.write(f"{stop - start}\n")
        return get_range(self, key, start, stop)

    def since():
        sizes = list(map(int, log.read_text().split()))
        log.write_text("")
        return sizes

    log.touch()
    monkeypatch.setattr(Client, "get_range", counting)
    return since


def check(batch):
    numbers = (batch["key"][:, 0] * STEPS + batch["key"][:, 1] + 1)[:, None]
    assert (batch["action"][:, 0] == numbers).all() and (batch["reward"] == numbers).all()
    return numbers.flatten().tolist()


def used(cache):
    """No file may have been removed while this process has it mapped, since that would hide its space."""
    assert not re.search(rf"{cache}/.*deleted", Path("/proc/self/maps").read_text())
    return sum(path.stat().st_blocks * 512 for path in cache.iterdir())


def limit_to(monkeypatch, size):
    monkeypatch.setenv("ROLLSTORE_CACHE_GB", str(size / 1e9))


def evict_all():
    caching.make_room(caching.limit())


@pytest.mark.parametrize("workers", [0, 2])
def test_a_full_shuffle_fetches_its_fields_once_and_in_few_requests(data, fetched, workers):
    loader = DataLoader(data, batch_sampler=rs.EpisodeAwareSampler(data, 256, shuffle=True), num_workers=workers)
    assert sorted(number for batch in loader for number in check(batch)) == list(range(1, len(data) + 1))
    sizes = fetched()
    assert len(sizes) < 20 and SIZE < sum(sizes) < 1.05 * SIZE
    assert sum(len(check(batch)) for batch in loader) == len(data) and not fetched()
    evict_all()
    check(data.batch([4321]))
    assert fetched()


def test_so_does_one_whose_batches_announce_themselves_for_lack_of_memory(data, fetched, monkeypatch):
    monkeypatch.setattr(Pressure, "is_worth_announcing", lambda *_: True)
    for indices in np.random.default_rng(0).integers(len(data), size=(3, 256)):
        check(data.batch(indices))
    assert len(sizes := fetched()) < 20 and sum(sizes) > SIZE


def test_a_few_steps_or_half_of_the_episodes_fetch_no_more(data, fetched):
    check(data.batch([5, 2500, 7999]))
    assert sum(fetched()) < SIZE / 50
    for batch in DataLoader(data, batch_sampler=rs.EpisodeAwareSampler(data, 256, shuffle=True, episodes=[0, 2, 4, 7])):
        check(batch)
    assert 0.48 * SIZE < sum(fetched()) < 0.52 * SIZE


def test_what_was_announced_is_there_for_another_process_and_the_rest_is_no_hole(snapshot, data, fetched):
    runs = np.array([1, 1, 6]), np.array([100, 150, 900]), np.array([200, 300, 1000])
    for name in ("action", "reward"):
        selection_of(snapshot).column(name).announce(*runs)
    sizes = fetched()
    assert len(sizes) == 4 and 300 * WIDTH * 4 < sum(sizes) < 330 * WIDTH * 4
    within = [*range(1100, 1300), *range(6900, 7000)]
    for batch in DataLoader(pickle.loads(pickle.dumps(data)), batch_sampler=[within], num_workers=1):
        check(batch)
    check(data.batch(within))
    assert not fetched()
    for index in (*range(1099, 1060, -1), *range(1300, 1340)):
        check(data.batch([index]))


def test_an_eviction_in_the_middle_of_a_read_gives_no_zeros(snapshot, data, fetched, monkeypatch):
    def after_eviction(read):
        def reading(*arguments):
            if armed:
                armed.clear()
                evict_all()
            return read(*arguments)

        return reading

    column, armed = selection_of(snapshot).column("action"), []
    monkeypatch.setattr(kernels, "gather_windows", after_eviction(kernels.gather_windows))
    monkeypatch.setattr(Copies, "slices", after_eviction(Copies.slices))
    for read in (lambda: data.batch([3000])["action"].numpy(), lambda: column.run(3, 0, 1)):
        read(), fetched()
        armed.append(True)
        assert (read() == 3001).all() and fetched() and not armed


@pytest.mark.parametrize("codec", ["lossless", "lossless in bulk", "jpeg", "video"])
def test_nor_does_it_spoil_frames(s3, store, codec, monkeypatch):
    def decoding(*arguments, **keywords):
        if armed:
            armed.clear()
            evict_all()
        return decode(*arguments, **keywords)

    codec, is_bulk = codec.split()[0], "bulk" in codec
    decoder = (bulk, "decode") if is_bulk else (frames, "_decode")
    monkeypatch.setattr(frames.FrameColumn, "_is_exact_picture", property(lambda _: is_bulk))
    pictures = np.random.default_rng(0).integers(256, size=(8, 64, 64, 3), dtype=np.uint8)
    with store.writer(fields={"camera": rs.Field(codec=codec)}) as writer:
        writer.add({"camera": pictures, "reward": np.zeros(8)})
    here, there = (rs.Windows(each.select(), [0], fields=["camera"]) for each in (store, upload(s3, store)))
    expected, decode, armed = here.batch([1, 5]), getattr(*decoder), []
    monkeypatch.setattr(*decoder, decoding)
    there.batch([1, 5])
    armed.append(True)
    assert_same(there.batch([1, 5]), expected)
    assert not armed


def test_random_readers_keep_the_bound_with_a_file_of_twenty_times_it_and_warn_once(data, cache, monkeypatch):
    limit_to(monkeypatch, SIZE // 10)
    sizes, lock = [], threading.Lock()

    def read(seed):
        for indices in np.random.default_rng(seed).integers(len(data), size=(8, 16)):
            check(data.batch(indices))
            with lock:
                sizes.append(used(cache))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        read(0)
        read(1)
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(read, [2, 3]))
    (message,) = (str(each.message) for each in caught if "bucket" in str(each.message))
    assert "EpisodeAwareSampler a memory=" in message and "ROLLSTORE_CACHE_GB" in message
    assert SIZE / 20 < max(sizes) <= SIZE / 10


def test_a_file_system_without_holes_loses_whole_files(data, cache, monkeypatch):
    def refuse(*_):
        raise OSError

    monkeypatch.setattr(posix, "punch_hole", refuse)
    check(data.batch([1, 5000]))
    evict_all()
    assert not list(cache.glob(f"*{caching.MIRROR}"))
    check(data.batch([1, 5000, 7000]))


def test_a_released_version_s_copies_get_no_holes(data, cache, monkeypatch):
    (cache / "old.mirror").write_bytes(content := os.urandom(SIZE // 10))
    limit_to(monkeypatch, SIZE // 10)
    with open(cache / "old.mirror", "rb") as file:
        check(data.batch([5000]))
        assert not (cache / "old.mirror").exists() and file.read() == content


def remove_within_the_next_fetch(monkeypatch, cache, pattern):
    def removing(runs):
        monkeypatch.setattr(mirror, "_bridged", bridged)
        for path in cache.glob(pattern):
            path.unlink()
        return bridged(runs)

    bridged = mirror._bridged
    monkeypatch.setattr(mirror, "_bridged", removing)


def test_a_copy_that_is_removed_within_a_fetch_gives_no_zeros(snapshot, cache, monkeypatch):
    column, expected = selection_of(snapshot).column("action"), np.arange(1, 101)[:, None]
    column.run(0, 0, 8)
    remove_within_the_next_fetch(monkeypatch, cache, "*.mirror")  # as the released version does, without a lock
    assert (column.run(0, 0, 40) == expected[:40]).all()
    remove_within_the_next_fetch(monkeypatch, cache, f"*{caching.MIRROR}")
    with pytest.raises(rs.StorageError, match="into the cache"):
        column.run(0, 0, 100)
    assert (column.run(0, 0, 100) == expected).all()


KILLED_WITH_A_CHILD = """
import os, threading
from rollstore.storage import cache

def hold():
    with cache.held(lambda: 1, 1):
        holding.set()
        threading.Event().wait()

holding = threading.Event()
threading.Thread(target=hold).start()
holding.wait()
if os.fork():
    os.kill(os.getpid(), 9)
print(flush=True)
os.read(0, 1)
os._exit(0)
"""


def test_the_child_of_a_killed_reader_does_not_keep_its_lock(cache):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", KILLED_WITH_A_CHILD], **pipes) as parent:
        assert parent.stdout.readline() and parent.wait() == -9
        home = os.open(cache, os.O_RDONLY)
        is_free = posix.lock(home, wait=False)
        os.close(home)
    assert is_free


def test_no_thread_still_decodes_when_a_failure_is_raised(monkeypatch):
    """A read that has met a hole is done again into the same batch."""

    def task():
        together.wait()
        if threading.current_thread().name.endswith("_0"):
            raise ValueError
        if threading.current_thread().name.endswith("_1"):
            raised.wait(0.2)
            late.append(raised.is_set())

    together, raised, late = threading.Barrier(3), threading.Event(), []
    with ThreadPoolExecutor(2) as pool:
        monkeypatch.setattr(threads, "_cores", lambda: 3)
        monkeypatch.setattr(threads, "_pool", lambda: pool)
        with pytest.raises(ValueError):
            threads.run_all([task] * 3, True)
        raised.set()
    assert late == [False]


def test_a_replay_buffer_and_clocks_outlast_evictions(bucket, store):
    for each in (bucket, store):
        with each.writer() as writer:
            for steps in (3000, 2000):
                values = np.arange(1, steps + 1, dtype=np.float32)
                writer.add({"observation": values, "action": values, "timestamp": values / 8.0}, terminated=True)
    here, there = (
        rs.Windows(each.select(), [-0.5, 0.0], unit="seconds", fields=["action"]) for each in (store, bucket)
    )
    with rs.ReplayBuffer(bucket, 10_000) as replay:
        for _ in range(2):
            assert_same(there.batch([9, 2900, 4000]), here.batch([9, 2900, 4000]))
            batch = replay.sample(64)
            assert (batch["action"] == batch["key"][:, 1] + 1).all()
            evict_all()


def blocks(data, **options):
    return rs.EpisodeAwareSampler(data, 64, shuffle=True, memory=SIZE // 20, **options)


@pytest.mark.filterwarnings("error:random reads")
def test_an_epoch_within_memory_fetches_each_byte_about_once(data, cache, fetched, monkeypatch):
    limit_to(monkeypatch, SIZE // 10)
    seen, sizes = [], []
    for batch in DataLoader(data, batch_sampler=blocks(data), num_workers=2):
        seen += check(batch)
        sizes.append(used(cache))
    assert sorted(seen) == list(range(1, len(data) + 1)) and SIZE / 20 < max(sizes) <= SIZE / 10
    assert SIZE < sum(fetched()) < 1.3 * SIZE


def test_a_rank_fetches_its_own_blocks_and_a_single_one_all_in_few_requests(data, fetched):
    for batch in DataLoader(data, batch_sampler=blocks(data, rank=1, world_size=4)):
        check(batch)
    assert SIZE / 4 < sum(fetched()) < 1.3 * SIZE / 4
    evict_all()
    for batch in DataLoader(data, batch_sampler=blocks(data)):
        check(batch)
    assert len(sizes := fetched()) < 20 and sum(sizes) < 1.05 * SIZE


def test_a_rank_does_not_fetch_what_lies_between_distant_offsets(snapshot, fetched):
    data = rs.Windows(snapshot, [0, 500, -1], fields=["action", "reward"])
    for indices in blocks(data, rank=1, world_size=16):
        batch = data.batch(indices)
        episodes, steps = batch["key"].numpy().T[:, :, None]
        numbers = episodes * STEPS + np.clip(steps + np.array([0, 500, -1]), 0, STEPS - 1) + 1
        assert (batch["action"].numpy() == numbers[..., None]).all() and (batch["reward"].numpy() == numbers).all()
    assert SIZE / 16 < sum(fetched()) < 3 * SIZE / 16


def test_frames_and_ragged_fields_are_fetched_ahead_without_the_other_camera(s3, store, fetched):
    rng = np.random.default_rng(0)
    with store.writer(fields={"points": rs.Field(ragged=True)}) as writer:
        for cameras in rng.integers(256, size=(8, 2, 256, 32, 32, 3), dtype=np.uint8):
            points = [rng.random((size, 3), np.float32) for size in rng.integers(1, 9, 256)]
            writer.add({"left": cameras[0], "right": cameras[1], "points": points, "reward": np.zeros(256)})
    here, there = (rs.Windows(each.select(), [0], fields=["left", "points"]) for each in (store, upload(s3, store)))
    camera = 8 * 256 * 32 * 32 * 3

    fetched()
    batches = iter(rs.EpisodeAwareSampler(there, 16, shuffle=True))
    for indices, _ in zip(batches, range(12), strict=False):
        assert_same(there.batch(indices), here.batch(indices))
    assert camera < sum(fetched()) < 1.25 * camera
    assert_same(there.batch(range(len(there))), here.batch(range(len(here))))
    assert not fetched()

    evict_all()
    batches = list(rs.EpisodeAwareSampler(there, 64, shuffle=True, memory=camera // 2, rank=0, world_size=2))
    assert camera / 2 < sum(fetched()) < 1.25 * camera
    for indices in batches:
        assert_same(there.batch(list(indices)), here.batch(list(indices)))
    assert not fetched()
