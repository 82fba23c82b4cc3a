"""One set of storage options for two clients, botocore and Lance, which name them differently.

An option that decides where a request goes, who makes it or how an object is kept reaches both, or the user is told.
"""

import os
import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from rollstore.schema.errors import InputError, one_of, suggest
from rollstore.storage.backends import secrets

KEYS = ("access_key_id", "secret_access_key", "session_token")
_VIRTUAL = "virtual_hosted_style_request"
_ENCRYPTION = {  # with botocore's names
    "server_side_encryption": "ServerSideEncryption",
    "sse_kms_key_id": "SSEKMSKeyId",
    "sse_bucket_key_enabled": "BucketKeyEnabled",
}
_CLIENT_SWITCHES = ("allow_http", "allow_invalid_certificates")
_SWITCHES = ("skip_signature", "request_payer", "sse_bucket_key_enabled", _VIRTUAL, *_CLIENT_SWITCHES)
_SHARED = {"endpoint", "region", "proxy_url", *KEYS, *_ENCRYPTION, *_SWITCHES}
_ALIASES = {
    "endpoint_url": "endpoint",
    "endpoint_url_s3": "endpoint",
    "default_region": "region",
    "token": "session_token",
}
# Lance reads these variables by itself. Credentials and proxies are left out, since options are pickled.
_VARIABLES = {key: (key,) for key in (*_ENCRYPTION, *_SWITCHES)} | {
    "endpoint": ("endpoint_url_s3", "endpoint_url", "endpoint"),
    "region": ("region", "default_region"),
}
# These change only how Lance goes about its own requests.
_TUNING = re.compile(
    r"(\w+_)?timeout|client_max_retries|download_retry_count|(pool|http1|http2|lance_aimd)_\w+|user_agent|s3_express"
    r"|unsigned_payload|checksum_algorithm|disable_(tagging|bulk_delete)|conditional_put|copy_if_not_exists"
    r"|default_content_type|randomize_addresses"
)
_PATIENCE = {"client_max_retries": "3", "client_retry_timeout": "20", "connect_timeout": "5s"}
_TRUE, _FALSE = ("true", "1", "on", "yes", "y"), ("false", "0", "off", "no", "n")
_AMAZON = re.compile(r"https://s3(\.[a-z0-9-]+)?\.amazonaws\.com")


class Connection(NamedTuple):
    """What a botocore client is made from. Whatever is None comes from the profile."""

    endpoint: str | None
    region: str | None
    keys: tuple[str | None, ...]
    is_anonymous: bool
    addressing: str | None
    verify: bool | None
    proxy: str | None


def settled(given: Mapping[str, Any]) -> dict[str, str]:
    """The options and the AWS variables, checked, under Lance's names without `aws_`."""
    if not isinstance(given, Mapping):
        raise InputError(f"storage_options must be a dict, got {type(given).__name__}")
    named = {
        str(key).lower().removeprefix("aws_"): str(value).lower() if isinstance(value, bool) else str(value)
        for key, value in given.items()
        if value is not None
    }
    options = {_ALIASES[key]: value for key, value in named.items() if key in _ALIASES}
    options |= {key: value for key, value in named.items() if key not in _ALIASES}
    for key, names in _VARIABLES.items():
        if value := next(filter(None, (os.environ.get(f"AWS_{name.upper()}") for name in names)), None):
            options.setdefault(key, value)
    secrets.remember(*map(options.get, KEYS), _proxy(options))
    for key, value in options.items():
        if key in _SWITCHES:
            options[key] = "true" if one_of(key, value.lower(), _TRUE + _FALSE) in _TRUE else "false"
        elif key not in _SHARED and not _TUNING.fullmatch(key):
            advice = suggest(key, _SHARED)
            warnings.warn(f"the storage option {key!r} is not supported, and only Lance gets it{advice}", stacklevel=2)
    if "server_side_encryption" in options:
        one_of("server_side_encryption", options["server_side_encryption"], ("AES256", "aws:kms", "aws:kms:dsse"))
    elif options.keys() & _ENCRYPTION:
        raise InputError(f"{min(options.keys() & _ENCRYPTION)} needs server_side_encryption")
    _check_endpoint(options)
    return options


def _check_endpoint(options: Mapping[str, str]) -> None:
    if not (endpoint := options.get("endpoint")):
        return
    if not re.fullmatch(r"https?://[^@\s?]+", endpoint):
        raise InputError("the S3 endpoint must be a URL such as http://localhost:9000, without credentials in it")
    if endpoint.startswith("http:") and options.get("allow_http") == "false":
        raise InputError(f"allow_http is false, and the S3 endpoint is {endpoint}")
    if options.get(_VIRTUAL) == "true" and _is_address(endpoint):
        raise InputError(f"{_VIRTUAL} needs an endpoint with a host name, got {endpoint}")


def _is_address(endpoint: str) -> bool:
    return re.fullmatch(r"[\d.]+|.*:.*", urlsplit(endpoint).hostname or "") is not None


def _proxy(options: Mapping[str, str]) -> str | None:
    return options.get("proxy_url") or os.environ.get("AWS_PROXY_URL")


def connection(bucket: str, options: Mapping[str, str]) -> Connection:
    endpoint, addressing = options.get("endpoint"), {"true": "virtual", "false": "path"}.get(options.get(_VIRTUAL, ""))
    if endpoint and addressing == "virtual":  # Lance wants the bucket in the host's name, and botocore puts it there.
        endpoint = endpoint.replace(f"://{bucket}.", "://", 1)
    return Connection(
        endpoint,
        options.get("region"),
        tuple(map(options.get, KEYS)),
        options.get("skip_signature") == "true",
        addressing,
        False if options.get("allow_invalid_certificates") == "true" else None,
        _proxy(options),
    )


def for_requests(options: Mapping[str, str]) -> dict[str, str]:
    """botocore's arguments for every request."""
    return {"RequestPayer": "requester"} if options.get("request_payer") == "true" else {}


def for_writes(options: Mapping[str, str]) -> dict[str, str | bool]:
    """botocore's further arguments for a request that makes an object."""
    given = options.keys() & _ENCRYPTION
    return {_ENCRYPTION[key]: options[key] == "true" if key in _SWITCHES else options[key] for key in given}


def for_lance(bucket: str, options: Mapping[str, str], endpoint: str, region: str, is_virtual: bool) -> dict[str, str]:
    """The last three are as botocore has worked them out, perhaps from a profile."""
    result = _PATIENCE | dict(options)
    # At Amazon's usual address, both clients ask for the bucket's own region, which a profile's need not be.
    if "endpoint" in options or not _AMAZON.fullmatch(endpoint):
        if is_virtual := is_virtual and not _is_address(endpoint):
            endpoint = endpoint.replace("://", f"://{bucket}.", 1)
        # Newer releases of Lance put the variable AWS_ENDPOINT_URL_S3 before the option `endpoint`.
        result |= {"endpoint": endpoint, "endpoint_url_s3": endpoint, _VIRTUAL: str(is_virtual).lower()}
        result["region"] = "us-east-1" if region == "aws-global" else region
    if endpoint.startswith("http:"):
        result.setdefault("allow_http", "true")
    if "access_key_id" in options and os.environ.get("AWS_SESSION_TOKEN"):
        result.setdefault("session_token", "")  # Lance would send the variable's token with these other keys.
    # Only under its full name does an option come before a variable.
    prefixed = (_SHARED | {"endpoint_url_s3"}) - {"proxy_url", *_CLIENT_SWITCHES}
    return {f"aws_{key}" if key in prefixed else key: value for key, value in result.items()}
