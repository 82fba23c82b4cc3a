"""Each file of a store in turn is removed, cut, flipped or made older: python -m tests.sweep FOLDER --rounds 2

What is read afterwards must be what was written, or an error that `verify` names. A repair must leave only that too.
"""

import argparse
import collections
import itertools
import os
import random
import shutil
import warnings
from pathlib import Path

import numpy as np

import rollstore as rs
from rollstore.server.exchange import Exchange
from tests.support import picture

NEW = {"observation": np.full((3, 8, 8), 77, np.uint8), "reward": [7.0, 7.0]}


def episode(rng):
    length = int(rng.integers(2, 5))
    return {
        "observation": rng.integers(4, size=(length + 1, 8, 8), dtype=np.uint8),
        "camera": rng.integers(255, size=(length, 16, 16, 3), dtype=np.uint8),
        "photos": [picture()],
        "prompt": np.arange(length),
        "action": rng.random((length, 2), np.float32),
        "reward": rng.random(length),
        "said": [f"word {rng.integers(99)}" for _ in range(length)],
        "depth": [None, *rng.integers(9000, size=(length - 1, 4, 4), dtype=np.uint16)],
        "points": [*(rng.random((rng.integers(1, 4), 3), np.float32) for _ in range(length - 1)), None],
        "imu": {"time": np.sort(rng.random(3)), "accel": [rng.random(), None, rng.random()]},
    }


def steps(store):
    """Gives a store every kind of table and state, and pauses after each change."""
    rng, fields = np.random.default_rng(0), {"camera": rs.Field(codec="video"), "photos": rs.Field(axis="photo")}
    fields |= {"depth": rs.Field(codec="lossless"), "points": rs.Field(ragged=True)}
    fields |= {"imu": rs.Field(axis="imu"), "imu/time": rs.Field(axis="imu", clock=True)}
    fields |= {"task": rs.Field(shared=True), "prompt": rs.Field(axis="prompt", shared=True)}
    for turn in range(4):
        with store.writer(fields=fields, facts={"fps": 10, f"turn{turn}": turn}) as writer:
            ids = [writer.add(episode(rng), task=f"task {turn}") for _ in range(3)]
        store.annotate("mark", {ids[0]: f"mark {turn}", 0: f"again {turn}"})
        yield
        if turn == 1:
            store.compact()
        if turn in (1, 2):
            store.tag(f"tag{turn}")
            store.delete("id = ?", [ids[1]])
            Exchange(store).close()
            yield
    for priority in (2, 3):
        sampler = rs.PrioritizedSampler(rs.Transitions(store.select(), fields=["reward"]), 1)
        sampler.update([[0, 0], [2, priority - 2]], [priority, priority])
        sampler.save()
        yield
    exchange = Exchange(store)
    exchange.reset()
    exchange.close()
    yield


def files_of(path):
    return {str(file.relative_to(path)): file.read_bytes() for file in sorted(Path(path).rglob("*")) if file.is_file()}


def build(path):
    """For each file, its older copies. A file that never changes has those of its older neighbours."""
    history = [files_of(path) for _ in steps(rs.open(path, create=True))]
    history.append(files_of(path))
    age = {name: (Path(path) / name).stat().st_mtime_ns for name in history[-1]}
    older = {}
    for name, content in history[-1].items():
        own = {files[name] for files in history if name in files} - {content}
        before = [other for other in age if os.path.dirname(other) == os.path.dirname(name) and age[other] < age[name]]
        others = {history[-1][other] for other in before} - {content}
        if "/data/" in name:  # Only its size tells a data file from another sound one, as the guarantees say.
            others = {other for other in others if len(other) != len(content)}
        older[name] = sorted(own or others)
    return older


def harm(file, kind, older, rng):
    content = bytearray(file.read_bytes())
    file.unlink()
    if kind == "flip":
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    elif kind == "truncate":
        del content[rng.choice([0, len(content) - 1, rng.randrange(len(content))]) :]
    if kind != "remove":
        file.write_bytes(rng.choice(older) if kind == "older" else content)


def plain(value):
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, list):  # The text of a ragged entry would round its numbers.
        return list(map(plain, value))
    return repr(value.tolist() if hasattr(value, "tolist") else value)


def episodes(store):
    return {each["id"]: plain(each) for each in store.select()}


def transitions(store):
    data = rs.Transitions(store.select(), fields=["observation", "action", "priority"])
    return plain(dict(data.batch(range(len(data)))))


def server_run(store):
    exchange = Exchange(store)
    exchange.close()
    return exchange.run


QUERY = """select reward, said, points, (select max(task) from episodes) as task, "imu/accel"
    from steps s left join entries('imu') i
    on s.episode_id = i.episode_id and step = entry order by 1"""
READS = {
    "episodes": lambda path, check: episodes(rs.open(path, check=check)),
    "transitions": lambda path, check: transitions(rs.open(path, check=check)),
    "sql": lambda path, check: rs.open(path, check=check).sql(QUERY).to_pylist(),
    "facts": lambda path, check: rs.open(path, check=check).facts,
    "tags": lambda path, check: rs.open(path, check=check).tags,
    "tagged": lambda path, check: episodes(rs.open(path, version="tag1", check=check)),
    "server": lambda path, check: server_run(rs.open(path, check=check)),
}


def attempt(call, *arguments):
    try:
        return call(*arguments)
    except rs.StorageError as error:
        return error


def examine(path, expected):
    """Returns the outcome in a word."""
    opened = attempt(rs.open, path)
    if isinstance(opened, rs.StorageError):
        assert "rollstore.json" in str(opened), opened
        return "refused"
    damage = opened.verify()
    for (name, read), check in itertools.product(READS.items(), (True, False) if damage else (False,)):
        found = attempt(read, path, check)
        is_excused = damage and (isinstance(found, rs.StorageError) or not check)
        assert found == expected[name] or is_excused, (name, check, damage, found)
    if damage:
        attempt(opened.compact)
        opened.verify(repair=True)
    assert all(each.problem.startswith("tag ") for each in opened.verify()), opened.verify()
    with opened.writer() as writer:
        new = writer.add(NEW)
    attempt(opened.compact) if damage else opened.compact()
    left = episodes(opened)
    assert new not in expected["episodes"] and left.pop(new)["observation"] == plain(NEW["observation"])
    check_what_is_left(left, expected["episodes"], damage)
    return "harmless" if not damage else "restored" if left == expected["episodes"] else "set aside"


def check_what_is_left(left, written, damage):
    """Only episodes that were named are gone, and annotations only if one was named."""
    assert written.keys() - left.keys() <= {id for each in damage for id in each.episodes}, damage
    spared = ("mark", "priority") if any("annotation" in each.problem for each in damage) else ()
    for id, found in left.items():
        wrong = [name for name in written[id] if found.get(name) != written[id][name] and name not in spared]
        assert not wrong, (id, wrong, damage)


def sweep(folder, rounds=1, seed=0, limit=None):
    """limit: try only so many cases, from all kinds of files and faults in turn."""
    source, rng, outcomes = Path(folder) / "source", random.Random(seed), collections.Counter()
    older = build(source)
    expected = {name: read(source, True) for name, read in READS.items()}
    kinds = ["remove", *["truncate", "flip", "flip", "older"] * rounds]
    cases = [(name, kind) for name in older for kind in kinds if (source / name).stat().st_size]
    cases = [(name, kind) for name, kind in cases if kind != "older" or older[name]]
    for number, (name, kind) in enumerate(_spread(cases, rng)[:limit]):
        path = shutil.copytree(source, Path(folder) / str(number))
        harm(path / name, kind, older[name], rng)
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                outcomes[examine(path, expected)] += 1
        except BaseException as error:
            error.add_note(f"after: {kind} {path / name}")
            raise
        shutil.rmtree(path)
    return dict(outcomes)


def _spread(cases, rng):
    """In a random order, in which each folder has a turn before any has its next."""
    rng.shuffle(cases)
    turns = collections.defaultdict(itertools.count)
    return sorted(cases, key=lambda case: next(turns[os.path.dirname(case[0])]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(sweep(arguments.folder, arguments.rounds, arguments.seed))
