"""Announcing what a batch or a block will read."""

import itertools
import mmap
import os
import shutil
import warnings
from collections import defaultdict

import numpy as np
import pytest
import torch

import rollstore as rs
from rollstore import posix
from rollstore.read import advice, maps, memory
from rollstore.train.dataset import core_of

FIELDS = {
    "observation/camera": rs.Field(codec="jpeg"),
    "observation/points": rs.Field(ragged=True),
    "imu": rs.Field(axis="imu"),
    "imu/time": rs.Field(axis="imu", clock=True),
}
DATASETS = {
    "transitions": lambda snapshot: rs.Transitions(snapshot, n_step=3, frame_stack=2),
    "windows": lambda snapshot: rs.Windows(snapshot, [-9, -1, 0, 4]),
    "seconds": lambda snapshot: rs.Windows(snapshot, {"imu/accel": [-0.5, 0], "action": [0, 0.3]}, unit="seconds"),
    "episodes": rs.Episodes,
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    rng, store = np.random.default_rng(0), rs.open(tmp_path_factory.mktemp("announcing") / "store", create=True)
    with store.writer(FIELDS) as writer:
        for length in (1, 30, 7, 45, 20, 33):
            observation = {
                "camera": rng.integers(256, size=(length + 1, 16, 16, 3), dtype=np.uint8),
                "points": [rng.random((rng.integers(4), 3)) if step % 5 else None for step in range(length + 1)],
            }
            steps = {"action": rng.random((length, 4)), "reward": rng.random(length), "note": ["a word"] * length}
            imu = {"time": np.arange(5 * length) / 50, "accel": rng.random((5 * length, 3))}
            fields = {"observation": observation, "timestamp": np.arange(length) / 10, "imu": imu} | steps
            writer.add(fields, task="look", goal=rng.random(3))
    return store.path


@pytest.fixture
def announced(monkeypatch):
    """For each file, the bytes that have been announced."""
    found, announce = defaultdict(set), maps.Pages.announce

    def noting(pages, ranges):
        for number, position, size in ranges.tolist():
            found[pages.pages[number].path].update(range(position, position + size))
        announce(pages, ranges)

    monkeypatch.setattr(maps.Pages, "announce", noting)
    return found


def comparable(value):
    if isinstance(value, dict):
        return {name: comparable(each) for name, each in value.items()}
    return value.tolist() if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("kind", DATASETS)
@pytest.mark.parametrize("seed", range(3))
def test_items_read_nothing_but_what_was_announced(path, tmp_path, announced, kind, seed):
    data = DATASETS[kind](rs.open(shutil.copytree(path, tmp_path / "store")).select())
    (_, items, reader), rng = core_of(data), np.random.default_rng(seed)
    episodes = rng.choice(len(items.counts), 2, replace=False)
    firsts = rng.integers(items.counts[episodes])
    stops = np.minimum(firsts + rng.integers(1, 6, 2), items.counts[episodes])
    indices = np.concatenate(list(map(np.arange, items.starts[episodes] + firsts, items.starts[episodes] + stops)))
    expected = comparable(data.batch(indices))
    for need in reader.needs((episodes, firsts, stops)):
        need.announce()
    files = list((tmp_path / "store").glob("*.lance/data/*"))
    assert sum(map(len, announced.values())) < sum(file.stat().st_size for file in files) * 0.7
    for file in files:
        content, kept = np.full(file.stat().st_size, 0x55, np.uint8), sorted(announced[str(file)])
        content[kept] = np.fromfile(file, np.uint8)[kept]
        with file.open("r+b") as opened:
            opened.write(content.data)
    assert comparable(data.batch(indices)) == expected


def test_announced_bytes_come_into_memory_and_no_others(tmp_path):
    with (tmp_path / "file").open("w+b") as file:
        file.write(bytes(8 << 20))
        file.flush()
        posix.sync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
        before = posix.disk_reads()
        advice.will_need(mapped.ctypes.data + np.array([5 << 20, 100, 5 << 20]), np.array([1 << 20, 10, 4096]))
        if not (read := posix.disk_reads() - before):
            pytest.skip("the temporary folder is not on a disk")
    assert read == (1 << 20) + mmap.PAGESIZE


@pytest.fixture
def short_of_memory(monkeypatch):
    """Each batch reads 100 kB from disk, until the list is emptied."""
    rate, total = [100_000], [0]

    def disk_reads():
        total[0] += sum(rate)
        return total[0]

    monkeypatch.setattr(memory, "allowed", lambda: 250_000)
    monkeypatch.setattr(posix, "disk_reads", disk_reads)
    return rate


def test_a_random_reader_announces_and_warns_once_while_a_scan_beside_it_does_not(path, announced, short_of_memory):
    snapshot, rng = rs.open(path).select(), np.random.default_rng(0)
    scan, loop, random = (rs.Transitions(snapshot) for _ in range(3))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for batch in rs.EpisodeAwareSampler(scan, 8):
            scan.batch(batch)
        for index in range(len(loop)):
            loop[index]
    assert not announced
    with pytest.warns(UserWarning, match="memory=") as caught:
        for _ in range(20):
            announced.clear()
            random.batch(rng.integers(len(random), size=8))
            assert announced
    assert len(caught) == 1
    short_of_memory.clear()
    for _ in range(6):
        announced.clear()
        random.batch(rng.integers(len(random), size=8))
    assert not announced


def test_data_that_fits_is_never_announced(path, announced):
    data = rs.Transitions(rs.open(path).select())
    for batch in rs.EpisodeAwareSampler(data, 8, shuffle=True):
        data.batch(batch)
    assert not announced


@pytest.mark.filterwarnings("ignore:random batches")
def test_a_replay_buffer_announces_too(path, tmp_path, announced, short_of_memory, monkeypatch):
    def batches():
        with rs.ReplayBuffer(rs.open(shutil.copytree(path, tmp_path / str(next(copies)))), alpha=0.6) as replay:
            return [comparable(replay.sample(8)) for _ in range(5)]

    copies = itertools.count()
    short = batches()
    assert announced
    short_of_memory.clear()
    monkeypatch.setattr(memory, "allowed", lambda: 1 << 40)
    assert batches() == short
