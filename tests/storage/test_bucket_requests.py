"""What botocore and Lance send to a real server, seen and disturbed by a proxy on loopback."""

import http.client
import http.server
import pickle
import re
import shutil
import socket
import struct
import threading
from collections import Counter
from contextlib import closing, suppress
from urllib.parse import urlsplit

import lance
import pyarrow as pa
import pytest

import rollstore as rs
from rollstore.storage.backends import s3 as requests
from rollstore.storage.backends.s3 import Client
from tests.support import assert_same, fill


class Relay(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        proxy, target = self.server, urlsplit(self.path)._replace(scheme="", netloc="").geturl()
        client = "botocore" if "Botocore" in self.headers["User-Agent"] else "lance"
        proxy.seen.append((client, self.command, self.headers))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with closing(http.client.HTTPConnection("127.0.0.1", proxy.upstream)) as server:
            server.request(self.command, target, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            content = (reply := server.getresponse()).read()
        self.send_response_only(reply.status)
        length = reply.headers.get("Content-Length", 0) if self.command == "HEAD" else len(content)
        for name, value in (dict(reply.headers) | {"Content-Length": length, "Connection": "close"}).items():
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        self.end_headers()
        request = client, target, self.headers["Range"]
        if self.command == "GET" and reply.status < 300 and content and proxy.broken[request] < proxy.breaks:
            proxy.broken[request] += 1
            self.wfile.write(content[: len(content) // 2])
            if proxy.resets:
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self.rfile.close()
                self.connection.close()
        else:
            self.wfile.write(content)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass


class Proxy(http.server.ThreadingHTTPServer):
    """breaks: how many times the answer to each GET stops half way. resets: whether with a reset."""

    request_queue_size = 64

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), Relay)
        self.upstream, self.url = server.port, f"http://127.0.0.1:{self.server_port}"
        self.options = server.options | {"endpoint": self.url}
        self.seen, self.broken, self.breaks, self.resets = [], Counter(), 0, False

    def handle_error(self, *_):
        """A lease may be released while the server is being stopped."""

    def sent(self, header, method=None):
        """Each client's values of a header."""
        return {(client, headers[header]) for client, verb, headers in list(self.seen) if method in (None, verb)}


@pytest.fixture
def proxy(s3_server):
    requests._connect.cache_clear()  # A client reads the profile once.
    with Proxy(s3_server) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def both(value):
    return {("botocore", value), ("lance", value)}


def write_and_read(uri, options):
    store = rs.open(uri, create=True, storage_options=options)
    assert fill(store, [3, 4])[1]["action"].tolist() == [10, 11, 12, 13]
    return store


@pytest.mark.parametrize("resets", [False, True])
def test_an_answer_that_breaks_off_is_asked_for_again(s3_server, proxy, store, cache, resets):
    fill(rs.open(uri := s3_server.new_uri(), create=True, storage_options=s3_server.options), [3, 4])
    shutil.rmtree(cache)
    proxy.breaks, proxy.resets = 1, resets
    snapshot = rs.open(uri, storage_options=proxy.options).select()
    assert_same(rs.Transitions(snapshot).batch(range(7)), rs.Transitions(fill(store, [3, 4])).batch(range(7)))
    assert {client for client, _, part in proxy.broken if part} == {"botocore", "lance"}


def test_the_tries_are_bounded_and_leave_nothing_wrong_in_the_cache(s3_server, proxy):
    remote = rs.open(s3_server.new_uri(), create=True, storage_options=proxy.options)._database.folder.remote("a", 9)
    remote.client.put(remote.key, b"123456789")
    proxy.breaks = 100
    with pytest.raises(rs.StorageError, match=r"does not answer in full: it broke off s3://.*/a 3 times"):
        remote.read(2, 5)
    assert [count for (_, target, _), count in proxy.broken.items() if target.endswith("/a")] == [3]
    proxy.breaks = 0
    assert remote.read(2, 5) == b"345"


@pytest.mark.parametrize("profile", ["default", "work"])
def test_a_profile_gives_both_clients_its_region_and_endpoint(s3_server, proxy, tmp_path, monkeypatch, profile):
    section = "default" if profile == "default" else f"profile {profile}"
    (tmp_path / "config").write_text(f"[{section}]\nregion = eu-north-1\nendpoint_url = {proxy.url}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    if profile != "default":
        monkeypatch.setenv("AWS_PROFILE", profile)
    keys = {name: value for name, value in proxy.options.items() if "key" in name}
    assert Client("rollouts", keys).lance_options["aws_endpoint"] == proxy.url  # before anything is sent
    write_and_read(s3_server.new_uri(), keys)
    assert {(client, re.search(r"/([\w-]+)/s3/", each)[1]) for client, each in proxy.sent("Authorization")} == both(
        "eu-north-1"
    )


@pytest.mark.parametrize("is_variable", [False, True])
def test_every_object_is_encrypted(s3_server, proxy, monkeypatch, is_variable):
    if is_variable:
        monkeypatch.setenv("AWS_SERVER_SIDE_ENCRYPTION", "AES256")
    options = proxy.options | ({} if is_variable else {"aws_server_side_encryption": "AES256"})
    store = pickle.loads(pickle.dumps(write_and_read(uri := s3_server.new_uri(), options)))
    store.tag("one")
    store._database.folder.copy("rollstore.json", "copy.json")
    assert proxy.sent("x-amz-server-side-encryption", "PUT") == both("AES256")
    for key in (key for key in s3_server.objects(uri) if "leases" not in key):
        assert s3_server.client.head_object(Bucket="rollouts", Key=key)["ServerSideEncryption"] == "AES256", key


def test_both_clients_name_the_kms_key(s3_server, proxy):
    kms = {"server_side_encryption": "aws:kms", "sse_kms_key_id": "mine", "sse_bucket_key_enabled": True}
    client = Client("rollouts", proxy.options | kms | {"client_max_retries": 0})
    with suppress(OSError):  # The server has no key service.
        client.put("kms", b"1")
    with suppress(OSError):
        lance.write_dataset(pa.table({"id": [1]}), s3_server.new_uri(), storage_options=client.lance_options)
    for suffix, value in (("", "aws:kms"), ("-aws-kms-key-id", "mine"), ("-bucket-key-enabled", "true")):
        assert proxy.sent(f"x-amz-server-side-encryption{suffix}", "PUT") == both(value)


def test_both_clients_use_the_proxy_and_agree_to_pay(s3_server, proxy):
    write_and_read(s3_server.new_uri(), s3_server.options | {"proxy_url": proxy.url, "aws_request_payer": "yes"})
    assert proxy.sent("x-amz-request-payer") == both("requester")


def test_options_come_before_variables_for_both_clients(s3_server, proxy, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3_server.options["endpoint"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", "tokenofotherkeys")
    monkeypatch.setenv("AWS_REQUEST_PAYER", "true")
    write_and_read(s3_server.new_uri(), proxy.options | {"request_payer": False})
    assert proxy.sent("x-amz-request-payer") == both(None)
    assert not any(token for _, token in proxy.sent("x-amz-security-token"))


@pytest.mark.parametrize("host", ["localhost:9", "rollouts.localhost:9"])
def test_both_clients_put_the_bucket_in_the_host_name_once(s3_server, host):
    """Nothing is sent."""
    given = {"endpoint": f"https://{host}", "virtual_hosted_style_request": True, "allow_invalid_certificates": True}
    client = Client("rollouts", s3_server.options | given)
    with client._asking("") as s3:
        url = s3.generate_presigned_url("get_object", {"Bucket": "rollouts", "Key": "a"})
        assert s3._endpoint.http_session._verify is False
    assert url.startswith("https://rollouts.localhost:9/a?")
    assert client.lance_options["aws_endpoint"] == "https://rollouts.localhost:9"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"server_side_encryption": "sse-c"}, "must be one of 'AES256'"),
        ({"sse_kms_key_id": "mine"}, "needs server_side_encryption"),
        ({"skip_signature": "perhaps"}, "skip_signature must be one of"),
        ({"allow_http": False}, "allow_http is false"),
        ({"virtual_hosted_style_request": True}, "needs an endpoint with a host name"),
    ],
)
def test_what_cannot_reach_both_clients_is_refused_before_any_request(s3_server, proxy, options, message):
    with pytest.raises(rs.InputError, match=message):
        rs.open(s3_server.new_uri(), create=True, storage_options=proxy.options | options)
    assert not proxy.seen


def test_an_unknown_option_is_named_and_stops_nothing(s3_server, proxy):
    options = proxy.options | {"aws_server_side_encription": "AES256"}
    with pytest.warns(UserWarning, match="not supported.*did you mean 'server_side_encryption'"):
        assert len(rs.open(s3_server.new_uri(), create=True, storage_options=options)) == 0
