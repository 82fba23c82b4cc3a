"""Writers, a compactor, a deleter and readers on one store, killed at random: python -m tests.soak STORE --kills 200

At the end every acknowledged episode must be there exactly once and bit for bit, and no process may have failed.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import time
import warnings
import zlib
from pathlib import Path

import numpy as np

import rollstore as rs

DOOMED = "source_key like '%7'"


def content(key):
    rng = np.random.default_rng(zlib.crc32(key.encode()))
    length = int(rng.integers(1, 40))
    return {
        "observation": rng.integers(4, size=(length + 1, 16, 16, 3), dtype=np.uint8),
        "action": rng.random((length, 3), np.float32),
        f"extra{rng.integers(12)}": rng.integers(99, size=length),
    }


def check(episode):
    for name, values in content(episode["source_key"]).items():
        assert np.array_equal(episode[name], values), (episode["id"], name)
    assert episode.get("mark") in (None, episode["source_key"])


def write(store, acknowledge, name):
    with store.writer(flush_seconds=0.2) as writer:
        for turn in itertools.count():
            keys = [f"{name}-{turn}-{number}" for number in random.sample(range(10), random.randint(1, 4))]
            ids = {writer.add(content(key), source_key=key): key for key in keys}
            writer.flush()
            acknowledge(keys)
            if random.random() < 0.3:
                marks = {episode: key for episode, key in ids.items() if not key.endswith("7")}
                store.annotate("mark", marks)
                acknowledge(f"mark:{key}" for key in marks.values())
            time.sleep(random.random() * 0.3)


def compact(store, acknowledge, name):
    while True:
        store.compact()
        acknowledge(["done:compaction"])
        time.sleep(random.random())


def delete(store, acknowledge, name):
    while True:
        acknowledge(["done:delete"] * store.delete(DOOMED))
        time.sleep(random.random())


def read(store, acknowledge, name):
    while True:
        snapshot = store.select(random.choice([None, "length > 3"]))
        time.sleep(random.random())  # its files are mapped only after compactions have had their chance
        for position in random.sample(range(len(snapshot)), min(len(snapshot), 20)):
            check(snapshot[position])
        acknowledge(["done:read"])


def work(job, path, log, name):
    warnings.simplefilter("error", UserWarning)
    random.seed(name)
    file = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    job(rs.open(path, create=True), lambda words: os.write(file, "".join(f"{word}\n" for word in words).encode()), name)


def soak(path, kills, seed=0):
    context, rng, log = multiprocessing.get_context("spawn"), random.Random(seed), Path(f"{path}.acknowledged")
    jobs, names = [write] * 8 + [compact, delete, read, read], (f"{seed}.{number}" for number in itertools.count())

    def start(job):
        process = context.Process(target=work, args=(job, path, log, next(names)))
        process.start()
        return process

    def wait_for_progress(size):
        """Kills are paced by work done, so that they hit working processes on a machine of any speed."""
        goal, deadline = (log.stat().st_size if log.exists() else 0) + size, time.monotonic() + 200
        while not log.exists() or log.stat().st_size < goal:
            assert all(process.is_alive() for process in processes), "a process failed"
            assert time.monotonic() < deadline, "nothing moves"
            time.sleep(0.02)

    processes = [start(job) for job in jobs]
    try:
        wait_for_progress(2000)
        for _ in range(kills):
            wait_for_progress(rng.randint(1, 800))
            victim = rng.choice([*range(len(jobs)), 8, 8])  # the compactor has the most ways to do harm
            processes[victim].kill()
            processes[victim].join()
            assert processes[victim].exitcode == -9, "a process failed"
            processes[victim] = start(jobs[victim])
    finally:
        for process in processes:
            process.kill()
            process.join()

    store, lines = rs.open(path), log.read_text().split()
    assert store.verify() == []
    store.compact()
    found = {}
    for episode in store.select():
        check(episode)
        assert found.setdefault(episode["source_key"], episode) is episode, "an episode is there twice"
    acknowledged = {line for line in lines if ":" not in line and not line.endswith("7")}
    assert acknowledged <= found.keys(), f"lost: {acknowledged - found.keys()}"
    assert all(found[line[5:]].get("mark") for line in lines if line.startswith("mark:"))
    assert store.verify() == []
    done = {job: lines.count(f"done:{job}") for job in ("compaction", "delete", "read")}
    return {"kills": kills, "acknowledged": len(acknowledged), **done}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("store")
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(soak(arguments.store, arguments.kills, arguments.seed))
