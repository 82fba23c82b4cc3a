import gzip
import importlib.util
import itertools
import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import lance
import numpy as np
import pytest
from torch.utils.data import DataLoader

import rollstore as rs
from rollstore.server import bodies
from rollstore.server.batching import Group, choose
from tests.formats.test_jsonl import AWKWARD
from tests.services import free_ports
from tests.support import ROOT, Server, cli, command, environment, tiny_language_model

TRAINER = {"wandb_group": "g", "wandb_project": "p", "max_token_len": 99, "checkpoint_dir": "c"}
TRAINER |= {"save_checkpoint_interval": -1, "starting_step": 5, "num_steps": 50}


@pytest.fixture
def server(store, tmp_path):
    with Server("serve", store.path, tmp_path / "log") as running:
        yield running


def start(client, batch_size):
    assert client.post("/register", json=TRAINER | {"batch_size": batch_size}).status_code == 200
    return client.get("/batch").json()["batch"]


def register(client, size, **more):
    env = {"max_token_length": 99, "desired_name": "env", "weight": 1, "group_size": size} | more
    return client.post("/register-env", json=env).json()


def scored(first, size=2, **more):
    return {"tokens": [[first, 1]] * size, "masks": [[-100, 1]] * size, "scores": [1.0] * size} | more


def served(client):
    batch = client.get("/batch").json()["batch"]
    return batch and [group["tokens"][0][0] for group in batch]


def test_a_waiting_rollout_is_served_as_it_was_trimmed(server, store):
    start(server.client, 2)
    for first in (7, 8):  # The first group makes the columns, and later ones are also kept in memory as posted.
        assert server.client.post("/scored_data", json=scored(first)).status_code == 200
        store.trim("select max(id), 0, 1 from episodes")
        (group,) = server.client.get("/batch").json()["batch"]
        assert (group["tokens"], group["masks"]) == ([[first, 1], [first]], [[-100, 1], [-100]])


def test_upstreams_own_tests_pass(store, tmp_path):
    """They run from the installed wheel, with a plugin that redirects only the launch command and the port."""
    (tmp_path / "redirect.py").write_text(f"""
import subprocess, requests
launch, send = subprocess.Popen.__init__, requests.Session.request
def redirected(self, arguments, *more, **options):
    is_theirs = "atroposlib.cli.run_api" in arguments
    launch(self, {command("serve", store.path, "--port", (port := free_ports(1)[0]))!r} if is_theirs else arguments, *more, **options)
subprocess.Popen.__init__ = redirected
requests.Session.request = lambda self, method, url, **options: send(self, method, url.replace("localhost:8000", "127.0.0.1:{port}"), **options)
""")  # noqa: E501
    theirs, passed = Path(importlib.util.find_spec("atroposlib").origin).parent / "tests", 0
    for name in ("legacy", "compression", "messages_handling"):  # one by one, since they share the port
        arguments = [sys.executable, "-m", "pytest", "-q", "-p", "redirect", "-p", "no:cacheprovider", "-c", os.devnull]
        result = subprocess.run(
            [*arguments, theirs / f"test_api_{name}.py"], cwd=tmp_path, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout[-3000:]
        passed += int(result.stdout.split(" passed")[0].split()[-1])
    assert passed == 36 and len(store) > 100


def test_replies_equal_upstreams(server):
    from atroposlib.api.server import app
    from fastapi.testclient import TestClient

    clients, rng = (server.client, TestClient(app)), np.random.default_rng(0)

    def both(method, route, body=None):
        ours, theirs = (client.request(method, route, json=body) for client in clients)
        assert ours.status_code == theirs.status_code, route
        assert route == "/register" or ours.status_code != 200 or ours.json() == theirs.json(), route

    def look():
        for route in ("/", "/info", "/wandb_info", "/status", "/latest_example"):
            both("GET", route)

    envs = [(4, 1.0, 100, None), (2, 3.0, 50, 0.25), (8, 0.001, 10, 0.5)]
    envs = [
        dict(zip(("group_size", "weight", "max_token_length", "min_batch_allocation"), env, strict=True))
        for env in envs
    ]
    look()
    both("GET", "/batch")
    both("POST", "/register-env", envs[0] | {"desired_name": "a"})
    both("POST", "/register", TRAINER)
    both("POST", "/register", TRAINER | {"batch_size": 16})
    both("GET", "/batch")
    for env in envs:
        both("POST", "/register-env", env | {"desired_name": "a"})
    for number in range(20):
        env = int(rng.integers(3))
        both("POST", "/scored_data", scored(number, envs[env]["group_size"], env_id=env, images=["a"]))
        both("GET", "/status-env", {"env_id": int(rng.integers(3))})
        if number == 12:
            both("POST", "/disconnect-env", {"env_id": 1})
    look()
    both("POST", "/scored_data", scored(0, 3, env_id=0))
    both("POST", "/scored_data_list", [scored(0, 4, env_id=0), scored(0, 2, env_id=0), scored(0, 1, env_id=0)])
    for wrong in ({"tokens": [["a"]]}, {"scores": None}, {"messages": [[{"role": "user"}]]}, {"env_id": "x"}):
        both("POST", "/scored_data", scored(0) | wrong)


@pytest.mark.parametrize("seed", range(5))
def test_batches_are_upstreams_where_it_finds_one(seed):
    from atroposlib.api.utils import grab_batch_with_minimum_allocations

    rng, compared = np.random.default_rng(seed), 0
    for _ in range(200):
        size, envs = int(rng.choice([1, 2, 4])), rng.integers(3, size=rng.integers(1, 20)).tolist()
        shares = {env: float(rng.choice([0.1, 0.25, 0.5, 0.9])) for env in range(3) if rng.random() < 0.5}
        configs = [
            {"registered_id": env, "connected": True, "min_batch_allocation": share} for env, share in shares.items()
        ]
        queue = [{"tokens": [[at]] * size, "env_id": env} for at, env in enumerate(envs)]
        theirs, _ = grab_batch_with_minimum_allocations(queue, 16, configs)
        ours = choose([Group((at,) * size, env) for at, env in enumerate(envs)], 16, shares)
        assert (ours and [group.ids[0] for group in ours]) == (
            theirs and sorted(each["tokens"][0][0] for each in theirs)
        )
        compared += bool(theirs)
    assert compared > 30


def test_odd_groups_are_served_oldest_first_and_an_impossible_batch_is_logged(server):
    start(server.client, 8)
    register(server.client, 3)
    for number, size in enumerate([3, 3, 3, 9]):
        server.client.post("/scored_data", json=scored(number, size, env_id=0))
    assert served(server.client) is None
    log = server.log.read_text()
    assert "a batch of 8 can never be filled" in log and "groups of 9 are stored but never served" in log
    server.client.post("/scored_data_list", json=[scored(4, 5, env_id=0), scored(5, 2, env_id=0)])
    assert (served(server.client), served(server.client)) == ([0, 1, 5], [2, 4])


def test_a_batch_is_what_was_posted_whatever_its_numbers(server):
    posted = [AWKWARD[at] for at in (0, 2, 3, 4, 6)] + [scored(0, scores=[float("inf"), -float("inf")])]
    posted[1] = posted[1] | {"messages": [posted[1]["messages"][0], "plain"]}
    for group in posted:  # before any trainer has registered
        assert server.client.post("/scored_data", content=json.dumps(group)).status_code == 200
    server.client.post("/register", json=TRAINER | {"batch_size": 12})
    batch = json.loads(server.client.get("/batch").text, parse_constant=str)["batch"]
    assert batch == [
        dict.fromkeys(bodies.Scored.model_fields) | json.loads(json.dumps(each), parse_constant=str) for each in posted
    ]


def test_everything_outlives_a_kill_and_a_reset_deletes_nothing(server, store):
    client = server.client
    start(client, 4)
    register(client, 2)
    for number in range(7):
        client.post("/scored_data", json=scored(number, env_id=0, policy_version=number))
    assert served(client) == [0, 1]
    store.delete("policy_version = 3")
    server.kill_and_restart()
    assert client.request("GET", "/status-env", json={"env_id": 0}).json()["self_queue_size"] == 4
    assert client.get("/latest_example").json()["policy_version"] == 6
    assert register(client, 2)["wandb_name"] == "env_1"
    store.delete("policy_version = 4")
    assert (served(client), client.get("/status").json()) == ([2, 5], {"current_step": 7, "queue_size": 1})
    assert "already serving" in cli("serve", store.path, "--port", 0, code=1).stderr
    client.get("/reset_data")
    server.kill_and_restart()
    assert start(client, 2) is None
    rows = store.sql("select distinct policy_version, source, trainer_step, served_step from episodes order by 1")
    expected = [(number, "env_0", 5, step) for number, step in ((0, 5), (1, 5), (2, 6), (5, 6), (6, None))]
    assert [tuple(row.values()) for row in rows.to_pylist()] == expected


def test_concurrent_posts_share_commits_and_status_needs_no_disk(server, store):
    start(server.client, 2)
    register(server.client, 2)
    with ThreadPoolExecutor(16) as pool:
        replies = pool.map(
            lambda number: server.client.post("/scored_data", json=scored(number)).status_code, range(160)
        )
        assert set(replies) == {200}
    assert len(store) == 320 and lance.dataset(f"{store.path}/episodes.lance").version < 120
    with store._database.folder.lock("upkeep"):  # a compaction that is under way would make the folder again
        os.rename(store.path, f"{store.path}.away")
        assert server.client.request("GET", "/status-env", json={"env_id": 0}).json()["queue_size"] == 160
        os.rename(f"{store.path}.away", store.path)


def test_bad_requests_are_refused_with_their_cause(server, store):
    def refusal(content, route="/scored_data", **headers):
        reply = server.client.post(
            route, content=content, headers={key.replace("_", "-"): value for key, value in headers.items()}
        )
        return f"{reply.status_code} {reply.text}"

    packed = {"content_encoding": "gzip"}
    assert refusal(gzip.compress(bytes(1 << 20)) * 200, **packed).startswith("413")
    assert refusal(gzip.compress(json.dumps(scored(0)).encode())[:-9], **packed).startswith("400")
    assert refusal(b"plain", **packed).startswith("400")
    assert refusal(b"{").startswith("422") and "nested more than" in refusal(b"[" * 9000)
    assert '"tokens",0,0' in refusal(json.dumps(scored(2**70)))
    assert '1,"tokens"' in refusal(json.dumps([scored(0), scored("a")]), "/scored_data_list")
    assert "has no rollouts" in refusal(json.dumps(scored(0, 0)))
    assert refusal(json.dumps(scored(0)), origin="https://example.org").startswith("403")
    assert refusal(json.dumps(scored(0)), host="example.org").startswith("403")
    assert server.client.request("GET", "/status-env", json={"env_id": 3}).status_code == 404
    with socket.create_connection(("127.0.0.1", server.port)) as connection:  # refused before the body is sent
        connection.sendall(b"POST /scored_data HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999999\r\n\r\n")
        assert b"413" in connection.recv(100)
    assert not len(store)


def test_an_empty_group_in_a_list_does_not_lose_the_rest(server, store):
    start(server.client, 4)
    body = json.dumps([scored(0), scored(1, 0), scored(2)]).encode()
    packed = gzip.compress(body[:9]) + gzip.compress(body[9:])
    reply = server.client.post("/scored_data_list", content=packed, headers={"content-encoding": "gzip"})
    assert reply.json() == {"status": "received", "groups_processed": 3}
    assert served(server.client) == [0, 2] and len(store) == 4
    assert "1 of a list's 3 groups had no rollouts" in server.log.read_text()


def test_another_experiment_begins_a_new_run_and_a_restarted_trainer_resumes(server, store):
    client = server.client

    def register_trainer(**changes):
        client.post("/register", json=TRAINER | {"batch_size": 2} | changes).raise_for_status()
        return served(client)

    register_trainer()
    register(client, 2)
    for number in range(5):
        client.post("/scored_data", json=scored(number, env_id=0))
    assert [register_trainer(), register_trainer(starting_step=0)] == [[0], [1]]
    assert [register_trainer(starting_step=7, num_steps=80) for _ in range(2)] == [[2], [3]]
    assert register(client, 2).items() >= {"env_id": 1, "starting_step": 9, "num_steps": 80}.items()
    assert "new run" not in server.log.read_text()
    for other in ({"wandb_group": "h", "starting_step": 100}, {"wandb_group": "h", "starting_step": 0, "num_steps": 7}):
        assert register_trainer(**other) is None
        expected = {"env_id": 0, "starting_step": other["starting_step"], "num_steps": other.get("num_steps", 50)}
        assert register(client, 2).items() >= expected.items()
        client.post("/scored_data", json=scored(9, env_id=0))
    log = server.log.read_text()
    assert log.count("the new run") == 2 and "wandb_group is 'h', not 'g'" in log and "1 waiting groups" in log
    runs = store.sql("select count(*) as n from episodes group by server_run order by server_run")
    assert runs["n"].to_pylist() == [10, 2, 2]


def test_a_trainer_with_a_new_group_resumes_from_a_checkpoint_and_old_environments_stay_out_of_a_new_run(server, store):
    client = server.client
    start(client, 2)
    register(client, 2)
    for number in range(3):
        client.post("/scored_data", json=scored(number, env_id=0))
    assert served(client) == [0]
    client.post("/register", json=TRAINER | {"batch_size": 2, "wandb_group": "drawn", "starting_step": 6})
    assert served(client) == [1]
    client.post("/register", json=TRAINER | {"batch_size": 2, "wandb_group": "again"})
    client.post("/scored_data", json=scored(3, env_id=0))
    client.post("/scored_data_list", json=[scored(4, env_id=0, images=["no picture"] * 2), scored(5)])
    assert [served(client), served(client)] == [[5], None]
    register(client, 2)
    client.post("/scored_data", json=scored(6, env_id=0))
    assert served(client) == [6] and "still posts" in server.log.read_text()
    runs = store.sql("select count(*) as n from episodes group by server_run order by server_run")
    assert runs["n"].to_pylist() == [10, 4]


def test_a_kill_under_load_loses_no_answered_post_and_serves_none_twice(server, store):
    start(server.client, 2)
    answered, fetched = [], []

    def post(first):
        with suppress(httpx.TransportError):
            for number in itertools.count(first, 4):
                server.client.post("/scored_data", json=scored(number)).raise_for_status()
                answered.append(number)

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(post, first) for first in range(4)]
        try:
            while len(fetched) < 20 and not any(client.done() for client in clients):
                fetched += served(server.client) or []
        finally:
            server.process.kill()
    server.process.wait()
    assert [client.result() for client in clients] == [None] * 4
    rows = store.sql("select tokens[1] as n, count(*) as size, count(served_step) as served from episodes group by 1")
    stored = {row["n"]: (row["size"], row["served"]) for row in rows.to_pylist()}  # through a store opened before
    assert stored.keys() >= set(answered) and store.verify() == []
    assert stored == {number: (2, 2 * (number in fetched)) for number in stored}
    server.kill_and_restart()
    assert server.client.get("/status").json() == {"current_step": 25, "queue_size": len(stored) - 20}
    assert served(server.client)[0] not in fetched


def test_a_real_environment_with_pictures_runs_through_a_kill(server, store, tmp_path):
    start(server.client, 16)
    arguments = ["--url", server.url, "--tokenizer", tiny_language_model(tmp_path / "model"), "--steps", "30"]
    with open(tmp_path / "said", "w") as said:
        script = [sys.executable, ROOT / "examples/counting_environment.py", *arguments]
        env, batches = subprocess.Popen(script, env=environment(), stdout=said, stderr=said), []
    try:
        while env.poll() is None:
            time.sleep(0.05)
            if batch := server.client.get("/batch").json()["batch"]:
                batches.append(batch)
                if len(batches) == 8:
                    server.kill_and_restart(overlap=2)
    finally:
        env.kill()
    assert env.returncode == 0 and len(batches) > 20, (tmp_path / "said").read_text()
    said = (tmp_path / "said").read_text().splitlines()
    acknowledged = {int(line.split()[-1]) for line in said if line.startswith("acknowledged")}
    snapshot = store.select()
    assert len(acknowledged) > 40 and acknowledged <= {episode["metadata"]["scene"] for episode in snapshot}
    assert len(store._database.version().media.index.ids) <= len(snapshot) // 8
    data = rs.Episodes(snapshot, {"masks": -100}, resize=(60, 80))
    for batch in DataLoader(data, batch_sampler=rs.EpisodeAwareSampler(data, 16, by="group_id")):
        assert batch["images"].shape[1:] == (1, 60, 80, 3) and batch["images_mask"].all()
        assert (batch["loss_mask"] == (batch["masks"] != -100)).all() and set(batch["total_reward"].tolist()) <= {1, -1}
