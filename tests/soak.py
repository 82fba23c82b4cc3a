"""Writers, recorders, a compactor, a deleter and readers on one store, killed at random.

    python -m tests.soak STORE --kills 200

At the end every acknowledged episode, and every flushed step of an open one, must be there once and bit for bit,
and no process may have failed. A recorder's successor recovers its episodes, and is often killed while it does.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import time
import warnings
import zlib
from collections import Counter
from pathlib import Path

import numpy as np

import rollstore as rs
from rollstore.write import recovery

DOOMED = "source_key like '%7'"
HAS_WORKED, IS_RECOVERING = range(2)
FIELDS = {
    "depth": rs.Field(codec="lossless"),
    "points": rs.Field(ragged=True),
    "imu": rs.Field(axis="imu"),
    "imu/time": rs.Field(axis="imu", clock=True),
}
# Loading the modules would take most of a victim's life. The server that they are forked from has never used Lance.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["rollstore.store", "rollstore.query.sql", "rollstore.codecs.lossless"])


def content(key):
    rng = np.random.default_rng(zlib.crc32(key.encode()))
    length = int(rng.integers(1, 40))
    return {
        "observation": rng.integers(4, size=(length + 1, 16, 16, 3), dtype=np.uint8),
        "action": rng.random((length, 3), np.float32),
        f"extra{rng.integers(12)}": rng.integers(99, size=length),
    }


def step_of(key, step):
    rng = np.random.default_rng([zlib.crc32(key.encode()), step])
    return {
        "observation": rng.integers(4, size=(16, 16, 3), dtype=np.uint8),
        "depth": None if step % 7 == 3 else rng.integers(5000, size=(40, 40), dtype=np.uint16),
        "points": rng.random((step % 5, 3), np.float32),
        "said": f"{key} {step}",
        "reward": 1.0,
    }


def take_step(episode, key, step):
    episode.step(step_of(key, step))
    episode.extend({"imu": {"time": [step, step + 0.5], "accel": np.full((2, 3), step, np.float32)}})


def check_recording(episode):
    """A crash may fall between a step and its entries on the other axis."""
    for step in range(episode["length"]):
        for name, value in step_of(episode["run"], step).items():
            found = episode[name][step]
            is_right = np.ma.is_masked(found) if value is None else np.array_equal(found, value)
            assert is_right and np.ma.is_masked(found) == (value is None), (episode["id"], name, step)
    times = episode.get("imu/time", np.zeros(0))
    assert len(times) // 2 in (episode["length"], episode["length"] - 1)
    assert np.array_equal(times, np.arange(len(times)) / 2)
    assert not len(times) or np.array_equal(episode["imu/accel"], np.repeat(times[:, None] // 1, 3, 1))


def check(episode):
    if "run" in episode:
        return check_recording(episode)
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


def record(store, acknowledge, name):
    with store.writer(FIELDS, flush_seconds=random.choice([0.05, 5])) as writer:
        for key in (f"{name}-{turn}" for turn in itertools.count()):
            episode = writer.begin(run=key)
            for step in range(length := random.randint(1, 150)):
                take_step(episode, key, step)
                time.sleep(0.003)
                if not step or random.random() < 0.1:
                    writer.flush()
                    acknowledge([f"flushed:{key}:{step + 1}"])
            if random.random() < 0.2:
                acknowledge([f"flushed:{key}:0"])
                episode.discard()
                acknowledge([f"discarded:{key}"])
            else:
                episode.end(terminated=True)
                if random.random() < 0.5:
                    writer.flush()
                    acknowledge([f"ended:{key}:{length}"])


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


def work(job, path, log, name, state):
    """state: whether it has acknowledged anything, and whether it is storing a dead recorder's episode just now."""
    warnings.simplefilter("error", UserWarning)
    warnings.filterwarnings("ignore", "Lance is not fork-safe")  # The fork server has only imported it.
    warnings.filterwarnings("ignore", ".*a process holds the store's lock")
    random.seed(name)
    recover, file = recovery._recover, os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def flagged(*arguments):
        state[IS_RECOVERING] = True
        recover(*arguments)
        state[IS_RECOVERING] = False

    def acknowledge(words):
        os.write(file, "".join(f"{word}\n" for word in words).encode())
        state[HAS_WORKED] = True

    recovery._recover = flagged
    job(rs.open(path, create=True), acknowledge, name)


def soak(path, kills, seed=0, pace=800):
    """pace: the most bytes of acknowledgements between two kills."""
    rng, log = random.Random(seed), Path(f"{path}.acknowledged")
    jobs = [write] * 8 + [compact, delete, read, read] + [record] * 3
    weights = [{record: 8, compact: 3}.get(job, 1) for job in jobs]  # These have the most ways to do harm.
    names, done = (f"{seed}.{number}" for number in itertools.count()), Counter()

    def start(job):
        state = CONTEXT.RawArray("b", 2)
        process = CONTEXT.Process(target=work, args=(job, path, log, next(names), state))
        process.state = state
        process.start()
        return process

    def replace(victim):
        process = processes[victim]
        process.kill()
        process.join()
        assert process.exitcode == -9, "a process failed"
        done.update(
            {"kills": 1, f"kills in {'recovery' if process.state[IS_RECOVERING] else jobs[victim].__name__}": 1}
        )
        processes[victim] = start(jobs[victim])

    def wait_for_progress(size):
        """Kills are paced by work done, so that they hit working processes on a machine of any speed."""
        goal, deadline = (log.stat().st_size if log.exists() else 0) + size, time.monotonic() + 200
        while not log.exists() or log.stat().st_size < goal:
            assert all(process.is_alive() for process in processes), "a process failed"
            assert time.monotonic() < deadline, "nothing moves"
            time.sleep(0.02)
            for victim, process in enumerate(processes):
                if process.state[IS_RECOVERING] and rng.random() < 0.03 and done["kills"] < kills:
                    replace(victim)

    processes = [start(job) for job in jobs]
    try:
        wait_for_progress(2000)
        while done["kills"] < kills:
            wait_for_progress(rng.randint(1, pace))
            # One that is still starting is seldom hit.
            odds = [weight * (0.02 + each.state[HAS_WORKED]) for weight, each in zip(weights, processes, strict=True)]
            if done["kills"] < kills:
                replace(rng.choices(range(len(jobs)), odds)[0])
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
        key = episode.get("run") or episode["source_key"]
        assert key not in found, "an episode is there twice"
        found[key] = {name: episode.get(name) for name in ("mark", "length", "terminated", "interrupted")}
    done.update(check_recordings(found, [line.split(":") for line in lines]))
    acknowledged = {line for line in lines if ":" not in line and not line.endswith("7")}
    assert acknowledged <= found.keys(), f"lost: {acknowledged - found.keys()}"
    assert all(found[line[5:]].get("mark") for line in lines if line.startswith("mark:"))
    assert store.verify() == []
    done.update({job: lines.count(f"done:{job}") for job in ("compaction", "delete", "read")})
    return {"acknowledged": len(acknowledged), **done}


def check_recordings(found, said):
    flushed = {words[1]: int(words[2]) for words in said if words[0] in ("flushed", "ended")}
    for key, steps in flushed.items():
        assert not steps or (key in found and found[key]["length"] >= steps), f"{key} lost flushed steps"
        assert key not in found or found[key]["terminated"] != bool(found[key]["interrupted"]), key
    assert all(found[words[1]]["terminated"] for words in said if words[0] == "ended")
    assert not any(words[1] in found for words in said if words[0] == "discarded")
    interrupted = sum(bool(episode["interrupted"]) for episode in found.values())
    return {"flushed steps": sum(flushed.values()), "interrupted": interrupted}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("store")
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pace", type=int, default=800)
    arguments = parser.parse_args()
    print(soak(arguments.store, arguments.kills, arguments.seed, arguments.pace))
