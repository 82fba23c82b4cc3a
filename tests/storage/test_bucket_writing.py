"""Writing to a real S3 server."""

import http.server
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rollstore as rs
from rollstore.storage import table
from rollstore.storage.backends import s3_locks
from rollstore.storage.backends.bucket import Bucket
from tests import services
from tests.support import Server, assert_holds, cli, environment, fill, random_store

WRITER = """
import itertools, sys, numpy as np, rollstore as rs
from rollstore.storage.backends import s3_locks
s3_locks.LOCK_SECONDS = 6
number, count = int(sys.argv[2]), int(sys.argv[3])
with rs.open(sys.argv[1], create=True).writer() as writer:
    for turn in itertools.islice(itertools.count(), count or None):
        mark = 100 * number + turn
        frames = np.random.default_rng(mark).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
        episode = writer.add({"observation": frames, "action": [mark] * 3, f"own_{number}": [1, 2, 3]}, mark=mark)
        writer.flush()
        print(episode, mark, flush=True)
"""


def start_writer(uri, number, count):
    command = [sys.executable, "-c", WRITER, uri, str(number), str(count)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment())


def check_marks(store, lines):
    episodes = {episode["id"]: episode for episode in store.select()}
    for episode, mark in (map(int, line.split()) for line in lines):
        frames = np.random.default_rng(mark).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
        assert_holds(episodes[episode], {"observation": frames, "action": np.array([mark] * 3), "mark": mark})
    assert len({episode["mark"] for episode in episodes.values()}) == len(episodes) == len(store)
    assert store.verify() == []


def freeze_while_locked(process, s3, uri):
    """Stop a process at a moment when the commit lock stays held, so that it must be the holder."""
    key = f"{uri.split('/', 3)[3]}/_rollstore/commit.lock"
    while True:
        process.send_signal(signal.SIGSTOP)
        seen = set()
        for _ in range(4):
            seen.add(s3.client.get_object(Bucket="rollouts", Key=key)["Body"].read())
            time.sleep(0.15)
        if len(seen) == 1 and seen.pop().startswith(b"held"):
            return
        process.send_signal(signal.SIGCONT)
        time.sleep(0.03)


def test_four_writers_create_and_append_at_once_and_one_is_killed(s3):
    uri = s3.new_uri()
    victim, *others = [start_writer(uri, number, 15 * bool(number)) for number in range(4)]
    lines = [victim.stdout.readline() for _ in range(2)]
    freeze_while_locked(victim, s3, uri)
    victim.kill()
    for process in (victim, *others):
        lines += process.communicate()[0].splitlines()
    assert [process.returncode for process in others] == [0, 0, 0] and len(lines) >= 47
    check_marks(rs.open(uri), lines)


def test_a_writer_that_stalls_and_loses_its_lock_loses_and_doubles_nothing(s3, monkeypatch):
    monkeypatch.setattr(s3_locks, "LOCK_SECONDS", 2)
    monkeypatch.setattr(Bucket, "replaced_seconds", -5)  # the worst case: every version it knew of is gone
    store, commit, stalls = rs.open(s3.new_uri(), create=True), table.lance.LanceDataset.commit, []

    def stalling(*arguments, **options):
        if not stalls:
            stalls.append(lock := store._database.folder._lock("commit"))
            with lock._writing:  # so that it is not renewed
                code = "import sys, rollstore as rs; from rollstore.storage.backends.bucket import Bucket\n"
                code += "from rollstore.storage.backends import s3_locks\n"
                code += "s3_locks.LOCK_SECONDS, Bucket.replaced_seconds = 2, -5; store = rs.open(sys.argv[1])\n"
                code += "for at in range(3):\n with store.writer() as writer: writer.add({'action': [at]})\n"
                subprocess.run([sys.executable, "-c", code + "store.compact()", store.path], check=True)
        return commit(*arguments, **options)

    monkeypatch.setattr(table.lance.LanceDataset, "commit", stalling)
    with store.writer() as writer:
        writer.add({"action": [7]})
        with pytest.raises(rs.StorageError, match="another took its lock"):
            writer.flush()
    assert [episode["action"].tolist() for episode in store.select()] == [[7], [0], [1], [2]]
    assert store.verify() == []


def test_ids_are_never_handed_out_twice(bucket):
    def reserve(_):
        database = rs.open(bucket.path)._database
        firsts = [database.reserve("episode", 3) for _ in range(5)]
        database.give_back("episode", range(firsts[-1] + 1, firsts[-1] + 3))
        return [first + at for first in firsts for at in range(3)][:-2]

    with ThreadPoolExecutor(6) as pool:
        ids = [each for part in pool.map(reserve, range(6)) for each in part]
    assert len(set(ids)) == len(ids) == 78


def test_the_server_going_away_is_a_clear_error_that_loses_nothing(s3, bucket):
    acknowledged, killer = [], threading.Timer(0.5, s3.kill)
    writer = bucket.writer()
    try:
        with pytest.raises(rs.StorageError, match=f"the server {s3.options['endpoint']} does not answer"):
            for number in range(10_000):
                writer.add({"observation": np.full((3, 8, 8, 3), number % 256, np.uint8), "action": [number] * 2})
                writer.flush()
                acknowledged.append(number)
                if number == 3:
                    killer.start()
        assert "does not answer" in cli("query", bucket.path, code=1).stderr
    finally:
        s3.kill()
        s3.start()
    writer.close()  # it still has whatever it took
    numbers = [episode["action"][0] for episode in bucket.select()]
    assert numbers in (acknowledged, [*acknowledged, len(acknowledged)])
    assert bucket.verify() == []


def test_clean_up_waits_for_the_age_floor_and_spares_tags_and_snapshots(s3, bucket, monkeypatch):
    given = random_store(bucket, 0)
    bucket.tag("all")
    bucket.delete("id < 4")
    held = bucket.select()
    bucket.delete("id < 9")
    before = s3.objects(bucket.path + "/episodes.lance")
    bucket.compact()
    assert before.keys() <= s3.objects(bucket.path + "/episodes.lance").keys()

    monkeypatch.setattr(Bucket, "replaced_seconds", -5)
    assert bucket.compact() > 0
    for snapshot, first in ((rs.open(bucket.path, version="all").select(), 0), (held, 4), (bucket.select(), 9)):
        for episode, expected in zip(snapshot, given[first:], strict=True):
            assert_holds(episode, expected)

    bucket.untag("all")
    s3.client.put_object(Bucket="rollouts", Key=bucket.path.split("/", 3)[3] + "/media.lance/data/x.lance", Body=b"x")
    monkeypatch.setattr(s3_locks, "LEASE_SECONDS", -5)  # as if the readers had died long ago
    bucket.compact()
    assert len([key for key in s3.objects(bucket.path) if "/data/" in key]) == 3
    monkeypatch.setattr(Bucket, "orphan_seconds", -5)
    bucket.compact()
    assert len([key for key in s3.objects(bucket.path) if "/data/" in key or "/_versions/" in key]) == 4
    assert bucket.verify() == [] and len(bucket) == 5


def test_writers_clean_up_on_their_own(s3, bucket, monkeypatch):
    monkeypatch.setattr(Bucket, "replaced_seconds", -5)
    monkeypatch.setattr(table, "_CLEAN_EVERY", 8)
    with bucket.writer() as writer:
        for number in range(50):
            writer.add({"action": [number]})
            writer.flush()
    assert len(s3.objects(bucket.path + "/episodes.lance/_versions")) < 32
    assert [episode["action"][0] for episode in bucket.select()] == list(range(50))


def test_a_writer_whose_lease_has_lapsed_does_not_commit(s3, bucket, monkeypatch):
    writer = bucket.writer()
    with monkeypatch.context() as patch:
        patch.setattr(s3_locks, "LEASE_SECONDS", -5)
        bucket.compact()
        writer.add({"action": [1]})
        with pytest.raises(rs.StorageError, match="lease has lapsed"):
            writer.flush()
        assert len(bucket) == 0
    writer.close()


def test_every_command_works(s3, tmp_path):
    uri, copy = s3.new_uri(), s3.new_uri()
    cli("ingest", uri, "CartPole-v1", "--episodes", 6, "--seed", 0, "--workers", 2, "--pixels")
    cli("annotate", uri, "task", "balance the pole", "--where", "seed < 2")
    cli("tag", uri, "six")
    cli("delete", uri, "--where", "seed = 5", "--yes")
    assert "ten minutes" in cli("compact", uri).stdout
    assert [row["seed"] for row in json.loads(cli("query", uri, "--order-by", "seed", "--format", "json").stdout)] == [
        0,
        1,
        2,
        3,
        4,
    ]
    assert "5 episodes" in cli("info", uri, "--stats").stdout and "no damage" in cli("verify", uri).stdout
    assert len(json.loads(cli("search", uri, "pole", "--format", "json").stdout)) == 2
    cli("show", uri, rs.open(uri).select().ids[0], "--out", tmp_path / "sheet.png")
    cli("export", uri, tmp_path / "out", "--to", "rollstore")
    cli("ingest", copy, uri)
    assert len(rs.open(tmp_path / "out")) == rs.open(copy).table().count_rows() == 5
    with Server("view", uri, tmp_path / "log") as viewer:
        assert viewer.client.get("/api/version").json()["path"] == uri
    with Server("serve", s3.new_uri(), tmp_path / "log") as server:
        trainer = {"wandb_group": "", "wandb_project": "", "checkpoint_dir": "", "save_checkpoint_interval": 1}
        trainer |= {"batch_size": 2, "max_token_len": 9, "starting_step": 0, "num_steps": 9}
        server.client.post("/register", json=trainer).raise_for_status()
        group = {"tokens": [[1, 2], [3]], "masks": [[1, 2], [3]], "scores": [1.0, 0.0]}
        server.client.post("/scored_data", json=group).raise_for_status()
        assert server.client.get("/batch").json()["batch"][0]["tokens"] == group["tokens"]


def test_damage_is_found_and_set_aside(s3, bucket):
    fill(bucket, [3])
    first = max(key for key in s3.objects(bucket.path) if "episodes.lance/data/" in key)
    fill(bucket, [4])
    s3.client.put_object(Bucket="rollouts", Key=first, Body=b"cut")
    assert [damage.episodes for damage in rs.open(bucket.path).verify(repair=True)] == [[0]]
    assert bucket.verify() == [] and bucket.select().lengths.tolist() == [4]


def test_credentials_reach_neither_the_store_nor_an_error(s3_server, capfd):
    uri, secrets = s3_server.new_uri(), (services.KEY, services.SECRET, "wrongsecret55", "wrongtoken66")
    store = rs.open(uri, create=True, storage_options=s3_server.options)
    snapshot = fill(store, [3, 4])
    store.tag("one")
    said = [repr(store), repr(snapshot), str(rs.EpisodeAwareSampler(rs.Transitions(snapshot), 2).state_dict())]
    said += [
        str(s3_server.client.get_object(Bucket="rollouts", Key=key)["Body"].read())
        for key in s3_server.objects(uri)
        if "leases" not in key
    ]
    assert len(pickle.loads(pickle.dumps(store))) == 2

    wrong = s3_server.options | {"secret_access_key": "wrongsecret55", "session_token": "wrongtoken66"}
    revoked = rs.open(uri, storage_options=s3_server.options)
    revoked._database.folder.options |= {"aws_secret_access_key": "wrongsecret55"}  # so that Lance is refused
    for attempt, message in (
        (lambda: rs.open(uri, storage_options=wrong), "check the credentials"),
        (revoked.select, "cannot open"),
        (lambda: rs.open(f"s3://{services.KEY}:{services.SECRET}@rollouts/x"), "credentials go in"),
        (lambda: rs.open(uri, storage_options={"endpoint": f"http://a:{services.SECRET}@127.0.0.1:1"}), "without cred"),
    ):
        with pytest.raises(rs.RollstoreError, match=message) as caught:
            attempt()
        said += traceback.format_exception(caught.value)
    said += capfd.readouterr()
    assert not [secret for secret in secrets if secret in "".join(said)]


def test_a_key_that_may_only_read_reads(s3, bucket):
    fill(bucket, [3, 4])
    store = rs.open(bucket.path, storage_options=s3.options | {"access_key_id": services.READER})
    assert store.episode(1)["action"].tolist() == [10, 11, 12, 13]
    with pytest.raises(rs.StorageError, match="AccessDenied"):
        store.writer()


def test_wrong_addresses_are_named(s3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    s3.client.put_object(Bucket="rollouts", Key="photos/cat.png", Body=b"x")
    for address, message in (
        ("s3://no-such-bucket/store", "no bucket no-such-bucket"),
        ("s3://rollouts/photos", "not a rollstore store"),
        ("gs://rollouts/store", "expected a folder or s3://"),
        (Path("s3://rollouts/store"), "as text"),
    ):
        with pytest.raises(rs.RollstoreError, match=message):
            rs.open(address, create=True)
    with pytest.raises(rs.StorageError, match="there is no store"):
        rs.open(s3.new_uri())
    assert not os.listdir(tmp_path)


def test_a_server_that_ignores_conditions_is_refused():
    class Careless(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(*((200, b"<ListBucketResult/>") if "list-type" in self.path else (404, b"")))

        def do_PUT(self):
            self.reply(200, b"")

        def reply(self, status, body):
            self.send_response(status)
            self.send_header("ETag", '"1"')
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Careless) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        options = {
            "endpoint": f"http://127.0.0.1:{server.server_port}",
            "access_key_id": "k3",
            "secret_access_key": "s4",
        }
        with pytest.raises(rs.StorageError, match="ignores conditional writes"):
            rs.open("s3://rollouts/store", create=True, storage_options=options | {"region": "us-east-1"})
        server.shutdown()
