"""A real S3 server and a real Ray cluster, on loopback."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import botocore.config
import botocore.session

ROOT = Path(__file__).parents[1]
KEY, SECRET, READER = "testkey7d1f", "testsecret93c0a5e2", "readerkey41b8"


def find_weed():
    return shutil.which("weed", path=f"{ROOT / '.tools/seaweedfs/bin'}:{os.environ['PATH']}")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class S3:
    """SeaweedFS, with the bucket `rollouts`. The key `READER` may only read."""

    def __init__(self, folder):
        self.folder = Path(folder)
        identities = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
            for key, actions in ((KEY, ["Admin", "Read", "Write", "List"]), (READER, ["Read", "List"]))
        ]
        (self.folder / "s3.json").write_text(json.dumps({"identities": identities}))
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        self._ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port = self._ports["s3.port"]
        self.options = {
            "endpoint": f"http://127.0.0.1:{self.port}",
            "region": "us-east-1",
            "access_key_id": KEY,
            "secret_access_key": SECRET,
        }
        self.variables = {f"AWS_{name.upper()}": value for name, value in self.options.items() if name != "endpoint"}
        self.variables |= {"AWS_ENDPOINT_URL": self.options["endpoint"], "AWS_EC2_METADATA_DISABLED": "true"}
        self.client = botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=self.options["endpoint"],
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=botocore.config.Config(retries={"total_max_attempts": 1}, read_timeout=60, proxies={}),
        )
        self.start()

    def start(self):
        flags = {
            "dir": self.folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "s3": "true",
            "s3.config": self.folder / "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": f"/tmp/weed-s3-{self.port}.sock",
            "filer.localSocket": f"/tmp/weed-filer-{self.port}.sock",
            "master.telemetry": "false",
            "master.raftHashicorp": "true",
            "master.electionTimeout": "1s",
            "master.volumeSizeLimitMB": 1000,
            "volume.max": 100,
            "volume.preStopSeconds": 0,
        }
        command = [find_weed(), "server", *(f"-{name}={value}" for name, value in (flags | self._ports).items())]
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder)
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(Exception):
                if not self.client.list_buckets()["Buckets"]:
                    self.client.create_bucket(Bucket="rollouts")
                return self.client.put_object(Bucket="rollouts", Key="ready", Body=os.urandom(5000))
            time.sleep(0.1)
        self.kill()
        raise AssertionError((self.folder / "log").read_text()[-3000:])

    def kill(self):
        self.process.kill()
        self.process.wait()

    def new_uri(self):
        return f"s3://rollouts/{uuid.uuid4().hex[:8]}/store"

    def objects(self, uri):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket="rollouts", Prefix=uri.split("/", 3)[3])
        return {each["Key"]: each["Size"] for page in pages for each in page.get("Contents", ())}


_CLUSTER = """
import sys
from unittest import mock
import ray
from ray.cluster_utils import Cluster

with mock.patch.object(ray._private.node.Node, "start_api_server"):  # which would ask the clouds' metadata services
    cluster = Cluster()
    for _ in range(2):
        cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
cluster.wait_for_nodes()
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@contextlib.contextmanager
def ray_cluster(variables):
    """Yields the address of two nodes with one CPU each."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", _CLUSTER], env=variables, text=True, cwd=ROOT, **pipes) as process:
        address = process.stdout.readline().strip()
        assert address.startswith("127.0.0.1:"), address
        yield address
