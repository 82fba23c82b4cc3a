"""`hf://` sources, against a server of the test's own. The library reads its variables once, so imports run apart."""

import hashlib
import json
import multiprocessing
import os
import shutil
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

import rollstore as rs
from rollstore.formats import hub as hub_format
from rollstore.formats.interface import Shard
from rollstore.formats.progress import Progress
from rollstore.jobs.tasks import Import
from tests.formats.test_lerobot import CAMERA, assert_counts_up, dataset
from tests.formats.test_lerobot_lance import as_lance
from tests.support import fill

GROUP = json.dumps({"tokens": [[1, 2]], "masks": [[-100, 2]], "scores": [1]}).encode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, [unquote(part) for part in urlsplit(self.path).path.split("/")[1:]]
        is_api = parts[0] == "api"
        _, _, name, *rest = parts[is_api:]
        hub.tokens += filter(None, [self.headers["Authorization"]])
        if name == "silent":
            return
        if name not in hub.refs:
            return self.answer(401, **{"X-Error-Code": "RepoNotFound"})
        revision = rest[1] if rest else "main"
        if (files := hub.commits.get(commit := hub.refs[name].get(revision, revision))) is None:
            return self.answer(404, **{"X-Error-Code": "RevisionNotFound"})
        if is_api:
            tree = [{"type": "file", "path": path, "size": len(data), "oid": "0"} for path, data in files.items()]
            return self.answer(200, json.dumps(tree if "tree" in rest else {"id": name, "sha": commit}).encode())
        if name == "gated":
            return self.answer(401, **{"X-Error-Code": "GatedRepo"})
        data = files[path := "/".join(rest[2:])]
        hub.fetched += [path] * (self.command == "GET")
        self.answer(200, data, **{"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'})

    do_HEAD = do_GET

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    request_queue_size = 32

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refs, self.commits, self.fetched, self.tokens = {}, {}, [], []

    def publish(self, name, files, revision="main"):
        if not isinstance(files, dict):
            files = {str(path.relative_to(files)): path.read_bytes() for path in files.rglob("*") if path.is_file()}
        self.refs.setdefault(name, {})[revision] = commit = f"{len(self.commits):040x}"
        self.commits[commit] = files
        return f"hf://datasets/me/{name}"

    def news(self):
        """What has been fetched since the last call, other than LeRobot's metadata."""
        fetched, self.fetched = self.fetched, []
        return sorted(path for path in fetched if "meta/" not in path)


@contextmanager
def machine(hub, home):
    """Yields a function that makes a call in a process which knows only this Hub, and has its own cache."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with pytest.MonkeyPatch.context() as patch:
            for name in list(os.environ):
                if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")) or name.lower().endswith("_proxy"):
                    patch.delenv(name)
            for name in ("TELEMETRY", "IMPLICIT_TOKEN", "XET", "UPDATE_CHECK"):
                patch.setenv(f"HF_HUB_DISABLE_{name}", "1")
            patch.setenv("HF_ENDPOINT", hub.url)
            patch.setenv("HF_HOME", str(home))
            assert process.submit(eval, "__import__('huggingface_hub').HfApi().endpoint").result() == hub.url
        yield lambda function, *arguments, **options: process.submit(function, *arguments, **options).result()


@pytest.fixture(scope="module")
def server():
    with Hub() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
    assert not server.tokens


@pytest.fixture
def hub(server):
    server.news()
    return server


@pytest.fixture(scope="module")
def call(server, tmp_path_factory):
    with machine(server, tmp_path_factory.mktemp("home")) as call:
        yield call


pytestmark = pytest.mark.xdist_group("hub")


def test_only_what_is_needed_is_fetched(hub, call, store, tmp_path):
    address = hub.publish("arm", root := dataset(tmp_path / "source", [4, 5, 6], "v2.1"))
    with pytest.raises(rs.InputError, match="finds nothing"):
        call(rs.ingest, store, address, only=[1], without="observation.imgs")
    planned = call(rs.ingest, store, address, only=[1], without="observation.images", dry_run=True)
    assert (planned.steps, planned.layouts, hub.news()) == (5, ["LeRobot v2.1"], ["data/000/000001.parquet"])
    assert call(rs.ingest, store, address, only=[0]).episodes == 1
    assert hub.news() == ["data/000/000000.parquet", f"videos/{CAMERA}/0.mp4"]
    assert call(rs.ingest, store, address + "/").episodes == 2 and len(hub.news()) == 3
    assert_counts_up(store, [4, 5, 6])
    assert store.episode(2)["source"] == "me/arm" and rs.ingest(store, root).episodes == 0


def test_rows_are_searched_for_if_the_metadata_names_the_wrong_file(hub, call, store, tmp_path):
    address = hub.publish("wrong", dataset(tmp_path / "source", [4, 5], **{"data/file_index": [0, 7]}))
    assert call(rs.ingest, store, address, only=[1]).steps == 5


def test_the_lance_layout_without_its_videos_and_with_them(hub, call, store, tmp_path):
    address = hub.publish("lance", as_lance(dataset(tmp_path / "source", [4, 5])))
    assert call(rs.ingest, tmp_path / "blind", address, without=CAMERA).steps == 9
    assert {path.split("/")[0] for path in hub.news()} == {"frames.lance"}
    call(rs.ingest, store, address)
    assert_counts_up(store, [4, 5])


def test_revisions_paths_and_other_formats(hub, call, store, tmp_path):
    fill(other := rs.open(tmp_path / "all/store", create=True), [2, 3])
    rs.export(other.select(), tmp_path / "all/count-v0", "minari")
    address = hub.publish("mixed", tmp_path / "all")
    hub.publish("mixed", {"logs/a b.jsonl": GROUP, "logs/c.jsonl": GROUP.replace(b"2", b"3")}, "refs/pr/1")
    assert call(rs.ingest, store, f"{address}@refs/pr/1/logs/a b.jsonl").episodes == 1
    assert hub.news() == ["logs/a b.jsonl"]
    assert call(rs.ingest, store, f"{address}@refs%2Fpr%2F1/logs").episodes == 1
    assert [each["source"] for each in store.select()] == ["me/mixed/logs/a b.jsonl", "me/mixed/logs/c.jsonl"]
    for path in ("store", "count-v0", "count-v0/data/main_data.hdf5"):
        assert call(rs.ingest, target := tmp_path / "into" / path[-4:], f"{address}@main/{path}").steps == 5
        assert rs.open(target).episode(1)["action"].tolist() == [10, 11, 12]


def test_a_worker_fetches_its_own_share_of_the_same_commit(hub, call, store, tmp_path):
    job = Import(call(hub_format.find, hub.publish("moving", dataset(tmp_path / "source", [4, 5, 6], "v2.1"))))
    hub.publish("moving", {"README.md": b"All is gone."})
    with machine(hub, tmp_path / "home") as worker:
        worker(job.run, store, Progress(), Shard(1, 2))
        assert hub.news() == ["data/000/000001.parquet", f"videos/{CAMERA}/1.mp4"]
    call(job.run, store, Progress(), Shard(0, 2))
    assert [each["length"] for each in store.select()] == [5, 4, 6]


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("datasets/me/unknown", "has no such dataset. If it is private, log in"),
        ("datasets/me/gated", "is gated: ask for access"),
        ("datasets/me/silent", r"http://127.0.0.1:\d+ does not answer"),
        ("datasets/me/logs@v9", "no such branch, tag or commit"),
        ("datasets/me/logs/../a.jsonl", "has no file or folder '../a.jsonl'"),
        ("datasets/me/logs@up", "'../a.jsonl', which leads outside"),
        ("datasets/me/logs@root", "'/a.jsonl', which leads outside"),
        ("datasets/me/logs@nested", "add the path of one, such as /left"),
        ("datasets/me/no name", "hf://datasets/me/no name: Repo id must"),
        ("me/logs", "expected hf://datasets/OWNER/NAME"),
    ],
)
def test_what_cannot_be_fetched_is_explained(hub, call, tmp_path, address, message):
    hub.publish("gated", {"a.jsonl": GROUP})
    names = {"main": "a.jsonl", "up": "../a.jsonl", "root": "/a.jsonl", "nested": "left/meta/info.json"}
    for revision, name in names.items():
        hub.publish("logs", {name: GROUP}, revision)
    with pytest.raises(rs.RollstoreError, match=message):
        call(rs.ingest, tmp_path / "store", f"hf://{address}")
    assert not hub.fetched and not (tmp_path / "store").exists()


def test_a_cache_may_share_blobs_among_its_datasets(store, tmp_path):
    root = dataset(tmp_path / "datasets--me--arm/snapshots/0", [4], "v2.1")
    (tmp_path / "blobs/ab").mkdir(parents=True)
    (video := root / f"videos/{CAMERA}/0.mp4").symlink_to(shutil.move(video, tmp_path / "blobs/ab/abcd"))
    rs.ingest(store, root)
    assert_counts_up(store, [4])
