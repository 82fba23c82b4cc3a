"""The requests that rollstore makes of a bucket itself. Lance makes its own, with `lance_options`."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any, NamedTuple, TypeVar

from rollstore import posix
from rollstore.schema.errors import require
from rollstore.storage.backends import s3_options, secrets

THREADS = 16
TRIES = 3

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
        self.bucket, self._options = bucket, s3_options.settled(options)
        self._connection = s3_options.connection(bucket, self._options)
        self._every = {"Bucket": bucket, **s3_options.for_requests(self._options)}
        self._writing = {**self._every, **s3_options.for_writes(self._options)}
        self.identity = bucket, self._connection, tuple(sorted(self._writing.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self.bucket, self._options)

    @property
    def lance_options(self) -> dict[str, str]:
        with self._asking("") as s3:
            endpoint, region = s3.meta.endpoint_url, s3.meta.region_name
            is_virtual = (s3.meta.config.s3 or {}).get("addressing_style") == "virtual"
        return s3_options.for_lance(self.bucket, self._options, endpoint, region, is_virtual)

    @contextmanager
    def _asking(self, key: str) -> Iterator[Any]:
        from botocore import exceptions

        try:
            with _making:
                s3 = _connect(self._connection)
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

    def _download(self, key: str, **part: str) -> tuple[bytes, dict[str, Any]]:
        """The content and the reply. botocore tries a request again only until the content begins to arrive."""
        from botocore.exceptions import BotoCoreError
        from urllib3.exceptions import HTTPError

        for _ in range(TRIES):
            with self._asking(key) as s3:
                reply = s3.get_object(Key=key, **self._every, **part)
                with suppress(BotoCoreError, HTTPError), closing(reply["Body"]) as body:
                    return body.read(), reply
        problem = f"it broke off s3://{self.bucket}/{key} {TRIES} times"
        raise ConnectionError(f"the server {s3.meta.endpoint_url} does not answer in full: {problem}")

    def get(self, key: str) -> S3Object | None:
        try:
            content, reply = self._download(key)
        except FileNotFoundError:
            return None
        now = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"]).timestamp()
        return S3Object(content, reply["ETag"], reply["LastModified"].timestamp(), now)

    def get_range(self, key: str, start: int, stop: int) -> bytes:
        return self._download(key, Range=f"bytes={start}-{stop - 1}")[0]

    def head(self, key: str) -> tuple[int, float] | None:
        """The size and the time of writing."""
        try:
            with self._asking(key) as s3:
                reply = s3.head_object(Key=key, **self._every)
        except FileNotFoundError:
            return None
        return reply["ContentLength"], reply["LastModified"].timestamp()

    def put(self, key: str, content: bytes, **condition: str) -> str:
        with self._asking(key) as s3:
            return str(s3.put_object(Key=key, Body=content, **self._writing, **condition)["ETag"])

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
            s3.delete_object(Key=key, **self._every)

    def copy(self, key: str, to: str) -> None:
        with self._asking(key) as s3:
            s3.copy_object(Key=to, CopySource={"Bucket": self.bucket, "Key": key}, **self._writing)

    def list(self, prefix: str, **options: Any) -> Iterator[tuple[str, int, float]]:
        """Keys in order, each with its size and time. With a `Delimiter`, the folders come too."""
        with self._asking(prefix) as s3:
            for page in s3.get_paginator("list_objects_v2").paginate(Prefix=prefix, **self._every, **options):
                yield from ((each["Prefix"], 0, 0.0) for each in page.get("CommonPrefixes", ()))
                for each in page.get("Contents", ()):
                    yield each["Key"], each["Size"], each["LastModified"].timestamp()


@cache
def _connect(to: s3_options.Connection) -> Any:
    import botocore.config
    import botocore.session

    config = botocore.config.Config(
        connect_timeout=5,
        read_timeout=20,
        retries={"mode": "standard", "total_max_attempts": TRIES},
        max_pool_connections=4 * THREADS,
        request_checksum_calculation="when_required",  # Many servers lack the newer checksums.
        response_checksum_validation="when_required",
        signature_version=botocore.UNSIGNED if to.is_anonymous else None,
        s3={"addressing_style": to.addressing} if to.addressing else None,
        proxies={"http": to.proxy, "https": to.proxy} if to.proxy else None,
    )
    credentials = {f"aws_{name}": value for name, value in zip(s3_options.KEYS, to.keys, strict=True)}
    return botocore.session.Session().create_client(
        "s3", to.region, endpoint_url=to.endpoint, verify=to.verify, config=config, **credentials
    )


def _after_fork() -> None:
    """A child must not share its parent's connections."""
    global _making
    _making = threading.Lock()
    _connect.cache_clear()


_making = threading.Lock()
posix.after_fork(_after_fork)
