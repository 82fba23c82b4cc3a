"""The requests that rollstore makes of a bucket itself. Lance makes its own, with `lance_options`."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from rollstore import posix
from rollstore.schema.errors import InputError, require
from rollstore.storage.backends import secrets

THREADS = 16
_ALIASES = {"endpoint_url": "endpoint", "default_region": "region", "token": "session_token"}
_KEYS = ("access_key_id", "secret_access_key", "session_token")
_PATIENCE = {"client_max_retries": "3", "client_retry_timeout": "20", "connect_timeout": "5s"}

Item = TypeVar("Item")
Result = TypeVar("Result")


class S3Object(NamedTuple):
    """Both times are by the server's clock, so that the machines' clocks need not agree."""

    content: bytes
    etag: str
    modified: float
    now: float


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    if len(items := list(items)) < 2 or not threading.main_thread().is_alive():  # At exit, pools refuse work.
        return [work(item) for item in items]
    with ThreadPoolExecutor(min(THREADS, len(items)), "rollstore_request") as pool:
        return list(pool.map(work, items))


class Client:
    """options: as Lance names them, with or without `aws_` in front. Failures are `OSError`s."""

    def __init__(self, bucket: str, options: Mapping[str, Any]) -> None:
        require("botocore", "s3")
        if not isinstance(options, Mapping):
            raise InputError(f"storage_options must be a dict, got {type(options).__name__}")
        given = {str(key).lower().removeprefix("aws_"): value for key, value in options.items() if value is not None}
        self.bucket = bucket
        self._options = {
            _ALIASES.get(key, key): str(value).lower() if isinstance(value, bool) else str(value)
            for key, value in given.items()
        }
        for key, names in (("endpoint", "ENDPOINT_URL_S3 ENDPOINT_URL ENDPOINT"), ("region", "REGION DEFAULT_REGION")):
            if value := next(filter(None, (os.environ.get(f"AWS_{name}") for name in names.split())), None):
                self._options.setdefault(key, value)
        secrets.remember(*map(self._options.get, _KEYS))
        endpoint = self._options.get("endpoint")
        if endpoint and not re.fullmatch(r"https?://[^@\s?]+", endpoint):
            raise InputError("the S3 endpoint must be a URL such as http://localhost:9000, without credentials in it")
        self._settings = tuple(self._options.get(key) for key in ("endpoint", "region", "skip_signature", *_KEYS))
        self.identity = bucket, self._settings

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self.bucket, self._options)

    @property
    def endpoint(self) -> str:
        with self._asking("") as s3:
            return str(s3.meta.endpoint_url)

    @property
    def lance_options(self) -> dict[str, str]:
        options = _PATIENCE | self._options
        if not (urlsplit(self.endpoint).hostname or "").endswith("amazonaws.com"):  # It may come from a profile.
            options = {"endpoint": self.endpoint, "region": "us-east-1"} | options
        if self.endpoint.startswith("http:"):
            options.setdefault("allow_http", "true")
        return {f"aws_{key}" if key in ("endpoint", "region", *_KEYS) else key: value for key, value in options.items()}

    @contextmanager
    def _asking(self, key: str) -> Iterator[Any]:
        from botocore import exceptions

        try:
            with _making:
                s3 = _connect(*self._settings)
            yield s3
        except exceptions.ClientError as error:
            code, status = error.response["Error"].get("Code"), error.response["ResponseMetadata"]["HTTPStatusCode"]
            if code == "NoSuchBucket":
                raise OSError(f"there is no bucket {self.bucket}") from None
            if status in (409, 412):
                raise FileExistsError(f"another process is changing s3://{self.bucket}/{key}") from None
            kind = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}.get(status, OSError)
            advice = "; check the credentials" if kind is PermissionError else ""
            raise kind(f"the server answers {code} for s3://{self.bucket}/{key}{advice}") from None
        except exceptions.NoCredentialsError:
            raise OSError("no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY") from None
        except (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError):
            raise ConnectionError(f"the server {s3.meta.endpoint_url} does not answer") from None
        except (exceptions.BotoCoreError, ValueError) as error:
            raise OSError(secrets.hidden(str(error))) from None

    def get(self, key: str) -> S3Object | None:
        try:
            with self._asking(key) as s3:
                reply = s3.get_object(Bucket=self.bucket, Key=key)
                now = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"]).timestamp()
                return S3Object(reply["Body"].read(), reply["ETag"], reply["LastModified"].timestamp(), now)
        except FileNotFoundError:
            return None

    def get_range(self, key: str, start: int, stop: int) -> bytes:
        with self._asking(key) as s3:
            return bytes(s3.get_object(Bucket=self.bucket, Key=key, Range=f"bytes={start}-{stop - 1}")["Body"].read())

    def head(self, key: str) -> tuple[int, float] | None:
        """The size and the time of writing."""
        try:
            with self._asking(key) as s3:
                reply = s3.head_object(Bucket=self.bucket, Key=key)
        except FileNotFoundError:
            return None
        return reply["ContentLength"], reply["LastModified"].timestamp()

    def put(self, key: str, content: bytes, **condition: str) -> str:
        with self._asking(key) as s3:
            return str(s3.put_object(Bucket=self.bucket, Key=key, Body=content, **condition)["ETag"])

    def swap(self, key: str, content: bytes, etag: str | None) -> str | None:
        """Write only over the content that has `etag`, or only where there is none. Returns the new one if it did.

        A request that is sent again can fail because its first try worked, so contents must never repeat.
        """
        try:
            return self.put(key, content, **({"IfMatch": etag} if etag else {"IfNoneMatch": "*"}))
        except (FileExistsError, FileNotFoundError):
            return None

    def delete(self, key: str) -> None:
        with self._asking(key) as s3:
            s3.delete_object(Bucket=self.bucket, Key=key)

    def copy(self, key: str, to: str) -> None:
        with self._asking(key) as s3:
            s3.copy_object(Bucket=self.bucket, Key=to, CopySource={"Bucket": self.bucket, "Key": key})

    def list(self, prefix: str, **options: Any) -> Iterator[tuple[str, int, float]]:
        """Keys in order, each with its size and time. With a `Delimiter`, the folders come too."""
        with self._asking(prefix) as s3:
            for page in s3.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix, **options):
                yield from ((each["Prefix"], 0, 0.0) for each in page.get("CommonPrefixes", ()))
                for each in page.get("Contents", ()):
                    yield each["Key"], each["Size"], each["LastModified"].timestamp()


@cache
def _connect(endpoint: str | None, region: str | None, is_anonymous: str | None, *keys: str | None) -> Any:
    import botocore.config
    import botocore.session

    config = botocore.config.Config(
        connect_timeout=5,
        read_timeout=20,
        retries={"mode": "standard", "total_max_attempts": 3},
        max_pool_connections=4 * THREADS,
        request_checksum_calculation="when_required",  # Many servers lack the newer checksums.
        response_checksum_validation="when_required",
        signature_version=botocore.UNSIGNED if is_anonymous == "true" else None,
    )
    credentials = {f"aws_{name}": value for name, value in zip(_KEYS, keys, strict=True)}
    return botocore.session.Session().create_client("s3", region, endpoint_url=endpoint, config=config, **credentials)


def _after_fork() -> None:
    """A child must not share its parent's connections."""
    global _making
    _making = threading.Lock()
    _connect.cache_clear()


_making = threading.Lock()
posix.after_fork(_after_fork)
