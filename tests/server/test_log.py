"""The quick way of a plain group, against the general one, and what readers make of the write-ahead log."""

import asyncio
import errno
import json
import random
import shutil
import threading
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from fastapi import HTTPException

import rollstore as rs
from rollstore.server import bodies, plain, waiting
from rollstore.server.exchange import Exchange
from rollstore.storage import checksums
from rollstore.storage.records import RecordFile
from rollstore.storage.table import Table
from rollstore.write import log, segments
from tests.formats.test_jsonl import AWKWARD, PNG
from tests.server.test_server import TRAINER, scored


@pytest.fixture
def exchange(store):
    """It has the columns of `scored`, from a group that has been served."""
    with closing(Exchange(store)) as exchange:
        exchange.register_trainer(TRAINER | {"batch_size": 2})
        exchange.post([scored(0)])
        exchange.batch()
        yield exchange


@pytest.fixture
def held(monkeypatch):
    """The log commits only when it is flushed, full or awaited."""
    monkeypatch.setattr(log, "QUIET_SECONDS", 600)
    monkeypatch.setattr(log, "LAG_SECONDS", 600)


def logged(exchange, *groups):
    return asyncio.run(exchange.post_plain(plain.groups(json.dumps(groups).encode(), True)))


def firsts(store):
    return [int(episode["tokens"][0]) for episode in store.select()][::2]


def random_group(rng, oddness):
    lengths = [rng.randint(1, 4) for _ in range(rng.randint(1, 3))]

    def matrix(*values):
        return [[rng.choice(values) for _ in range(length)] for length in lengths]

    def each(*values):
        return [rng.choice(values) for _ in lengths]

    def said(text):
        return [{"role": "user", "content": text, "reward": 0.5}]

    floats = matrix(0.1, -2, 1e-300, 2**60 + 1, -0.0)
    choices = {  # for each key its plain values, and others
        "tokens": ([matrix(0, 1), matrix(7, 151_000, -3, 10**18 - 1)], [matrix(2**63 - 1), matrix(1.0), matrix("2")]),
        "masks": ([matrix(0, 1), matrix(-100, 7)], [[[1]] * 9, matrix(True), [[] for _ in lengths]]),
        "scores": ([each(0.25, -1, "3")], [each(float("nan"), None), []]),
        "advantages": ([None, [], floats], [[[0.5] * 7 for _ in lengths], matrix(float("inf"))]),
        "inference_logprobs": ([None, floats], [matrix("1.5")]),
        "distill_logprobs": ([None], [matrix([0.5, 1])]),
        "messages": ([None, [], each(said("é"), said('"tokens": [[1]]'))], [each("text", [], said("\ud800"))]),
        "images": ([None, [], each(None)], [PNG, each(PNG)]),
        "overrides": ([None, each({}, {"a": float("nan")})], [each({"tokens": [[1]]})]),
        "group_overrides": ([None, {"a": [2**70]}], [{"masks": [[1]]}]),
        "env_id": ([None, 0, 5, "0"], []),
        "policy_version": ([None, 3, 4.0, each(1, 2)], [True, "a", 2**64, each(None, 1)]),
        "length": (["a", each("b", [1]), "\ud800"], []),
    }
    keys = ["tokens", "masks", "scores", *rng.sample(list(choices)[3:], rng.randint(0, 8))]
    rng.shuffle(keys)
    return {key: rng.choice(choices[key][bool(choices[key][1]) and rng.random() < oddness]) for key in keys}


def test_plain_groups_are_stored_and_served_as_any_other(tmp_path):
    rng = random.Random(0)
    usual = [random_group(rng, 0) for _ in range(30)]
    assert plain.groups(json.dumps(usual).encode(), True)
    odd = [*AWKWARD, *(random_group(rng, 0.3) for _ in range(100))]
    posted = usual + [group for group in odd if plain.groups(json.dumps(group).encode(), False)]
    general, results = [bodies.group(json.loads(json.dumps(group))) for group in posted], []
    for is_quick in (False, True):
        store = rs.open(tmp_path / str(is_quick), create=True)
        with closing(Exchange(store)) as exchange:
            exchange.register_trainer(TRAINER | {"batch_size": sum(len(group["tokens"]) for group in posted)})
            exchange.post(general)
            exchange.register_env({"desired_name": "a", "group_size": 2, "min_batch_allocation": None})
            exchange.batch()
            assert logged(exchange, *posted) if is_quick else exchange.post(general)
            batch = json.dumps(exchange.batch(), sort_keys=True)
        assert store.info()["format_version"] == 1
        rows = store.table().to_arrow().sort_by("id")
        assert len(set(rows["group_id"].to_pylist())) == 2 * len(posted) and store.verify() == []
        rows = rows.drop_columns(["created_at", "group_id", "server_run", "checksum"])
        results.append((json.loads(batch, parse_constant=str), repr(rows.to_pylist()), rows.schema))
    assert results[0] == results[1]


def test_a_garbled_body_is_plain_only_if_it_is_valid_and_then_means_the_same():
    rng, taken = random.Random(0), 0
    for _ in range(4000):
        group = {"tokens": [[10, -2], [0]], "masks": [[1, 20], [3]], "scores": [1, 2], "advantages": [[0.5, 1], [2]]}
        body = bytearray(json.dumps(group, separators=rng.choice([None, (",", ":")])).encode())
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(body))
            body[at : at + rng.randint(0, 2)] = bytes(rng.choices(b'[],-0019 .e"\xff', k=rng.randint(0, 2)))
        if found := plain.groups(bytes(body), False):
            try:
                assert found[0].to_group() == bodies.group(bodies.parsed(bytes(body))), body
            except HTTPException:
                pytest.fail(f"{body} is taken")
            taken += 1
    assert taken > 300


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "float32", "int64", "datetime64[us]"])
def test_checksums_of_many_numbers_are_those_of_each(dtype):
    values = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 60_000, 300).astype(dtype)
    expected = [zlib.crc32(values[at : at + 1].tobytes(), 7) for at in range(5, 300)]
    assert list(checksums._crcs(pa.array(values)[5:], 7)) == expected


def test_a_reader_sees_every_answered_post_and_mark(held, exchange, store):
    for number in range(1, 4):
        assert logged(exchange, scored(number))
        assert len(store) == 2 * number + 2
        exchange.batch()
        assert store.episode(2 * number)["served_step"] == 5 + number


def test_a_replay_buffer_that_is_refreshed_sees_every_answered_post(held, exchange, store):
    with closing(rs.ReplayBuffer(store, 100, fields=["tokens"])) as buffer:
        assert logged(exchange, scored(1)) and buffer.refresh() == 2


@pytest.mark.parametrize("kept_bytes", [0, waiting.KEPT_BYTES])
def test_a_batch_follows_deletions_and_annotations(held, exchange, store, monkeypatch, kept_bytes):
    monkeypatch.setattr(waiting, "KEPT_BYTES", kept_bytes)
    logged(exchange, *map(scored, range(1, 5)))
    assert exchange.batch() == [scored(1)]
    assert len(store._database.episodes.latest().index.ids) == (2 if kept_bytes else 10)
    exchange._log.flush()
    store.delete("id = 5")
    store.annotate("total_reward", {6: 0.5})
    assert [exchange.batch() for _ in range(3)] == [[scored(3, scores=[0.5, 1.0])], [scored(4)], None]


def test_a_dead_servers_log_is_stored_once_and_as_far_as_it_is_whole(held, exchange, store, tmp_path):
    logged(exchange, scored(1))
    exchange.batch()
    logged(exchange, scored(2))
    (segment,) = Path(store.path, "_rollstore/log").glob("*.log")
    content = segment.read_bytes()

    def crashed(name, content):
        copy = shutil.copytree(store.path, tmp_path / name)
        (copy / segment.relative_to(store.path)).write_bytes(content)
        opened = rs.open(copy)
        assert not list(copy.rglob("*.log")) and opened.episode(2)["served_step"] == 6
        return firsts(opened)

    assert crashed("whole", content) == [0, 1, 2] and crashed("cut", content[:-9]) == [0, 1]
    with pytest.warns(UserWarning, match="is damaged at byte .* only the posts before that"):
        assert crashed("flipped", content[:-1] + b"x") == [0, 1]
    exchange._log.flush()
    assert crashed("committed", content) == [0, 1, 2]


@pytest.mark.parametrize("call", ["append", "sync"])
def test_a_post_that_a_full_disk_refuses_is_not_stored_after_a_crash(
    held, exchange, store, tmp_path, monkeypatch, call
):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    logged(exchange, scored(1))
    with monkeypatch.context() as patch:
        patch.setattr(log, "_RETRY_SECONDS", 0.01)
        patch.setattr(segments, "commit", lambda *_, **__: full())
        patch.setattr(RecordFile, call, full)
        with pytest.raises(rs.StorageError, match="log: the disk is full"):
            logged(exchange, scored(2))
        shutil.copytree(store.path, tmp_path / "crashed")
    assert firsts(rs.open(tmp_path / "crashed")) == [0, 1]
    assert logged(exchange, scored(2)) and firsts(store) == [0, 1, 2]


def test_failing_commits_lose_nothing_and_bound_the_backlog(exchange, store, monkeypatch):
    commit, is_mended = Table.commit, threading.Event()

    def seems_to_fail(*arguments, **options):
        commit(*arguments, **options)
        raise rs.StorageError("the disk is full")

    def failing(*arguments, **options):
        if not is_mended.is_set():
            raise rs.StorageError("the disk is full")
        real(*arguments, **options)

    real = segments.commit
    with monkeypatch.context() as patch:
        patch.setattr(log, "_RETRY_SECONDS", 0.01)
        patch.setattr(segments, "commit", failing)
        assert logged(exchange, scored(1))
        patch.setattr(log, "BACKLOG_BYTES", 1)
        with pytest.raises(rs.StorageError, match="the disk is full"):
            logged(exchange, scored(2))
        patch.setattr(segments, "PATIENCE_SECONDS", 0.01)
        with pytest.warns(UserWarning, match="are not seen yet"):
            assert len(store) == 2
        patch.setattr(segments, "PATIENCE_SECONDS", 60)
        patch.setattr(Table, "commit", seems_to_fail)
        is_mended.set()
        assert firsts(store) == [0, 1]
    assert logged(exchange, scored(3)) and firsts(store) == [0, 1, 3]


@pytest.mark.filterwarnings("ignore:group_id is given both")
def test_columns_that_are_widened_meanwhile_take_the_logged_rollouts(held, exchange, store):
    with store.writer() as writer:
        logged(exchange, scored(1), scored(2**55 + 1), scored(2))
        writer.add({"tokens": np.array([0.5])}, group_id="named")
    with pytest.warns(UserWarning, match="was not stored, since another writer has widened"):
        exchange._log.flush()
    assert firsts(store) == [0, 1, 2, 0] and store.verify() == []
    assert logged(exchange, scored(3)) is None


def test_columns_are_renamed_only_between_servers_and_then_take_logged_rollouts(held, store):
    with closing(Exchange(store)) as exchange:
        exchange.post([scored(0)])
        with pytest.raises(rs.StorageError, match="close or stop that first"):
            store.drop("tokens")
    store.drop("tokens")
    store.annotate("ids", "select episode_id, step, 5::bigint from steps")
    store.rename("ids", "tokens")
    store.rename("loss_mask", "kept")
    with closing(Exchange(store)) as exchange:
        exchange.post([scored(1)])
    store.rename("loss_mask", "other")
    store.rename("kept", "loss_mask")
    with closing(Exchange(store)) as exchange:
        exchange.register_trainer(TRAINER | {"batch_size": 2})
        exchange.post([scored(2)])
        assert logged(exchange, scored(3))
    assert firsts(store) == [5, 1, 2, 3] and store.verify() == []


def test_a_column_that_comes_to_be_shared_is_left_to_the_general_way(exchange, store):
    with store.writer({"tokens": rs.Field(shared=True)}) as writer:
        writer.add({"tokens": np.array([1, 1])})
    exchange.post([scored(2)])
    assert logged(exchange, scored(3)) is None and exchange.batch() == [scored(2)]
