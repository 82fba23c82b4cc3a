"""A server's socket, and who may talk to it."""

import errno
import functools
import ipaddress
import socket
import time
import warnings
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import urlsplit

from rollstore.schema.errors import InputError, RollstoreError, require, whole_number

_PORT_WAIT_SECONDS = 5  # for a predecessor that is still shutting down
_GUARDING = {name.encode(): name for name in ("host", "origin", "sec-fetch-dest", "sec-fetch-site")}
App = Callable[[Any, Any, Any], Awaitable[None]]


def listen(host: str, port: int, allows: str) -> socket.socket:
    """Call before anything slow is imported: from then on, clients of a restarting server wait and do not fail.

    allows: what a client can do, for the warning about an address that other machines reach.
    """
    if whole_number("port", port, 0) > 65535:
        raise InputError(f"port must be at most 65535, got {port}")
    deadline = time.monotonic() + _PORT_WAIT_SECONDS
    while True:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, backlog=2048)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if not is_loopback(listener):
                warnings.warn(f"there is no authentication; whoever reaches this port can {allows}", stacklevel=3)
            return listener
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                raise RollstoreError(f"cannot listen on {host}:{port}: {error.strerror}") from None
            time.sleep(0.005)


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def _is_own_name(host: str, names: set[str]) -> bool:
    """An address is: only a name can be pointed at this machine by another site."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name in names or ipaddress.ip_address(name) is not None
    except ValueError:
        return False


def guarded(app: App, names: set[str] | None) -> App:
    """Refuse what a browser sends for another site, and any host name but `names` (None: any name will do)."""
    is_own_name = functools.lru_cache(64)(lambda host: names is None or _is_own_name(host, names))

    async def guard(scope: Any, receive: Any, send: Any) -> None:
        headers = {_GUARDING[key]: value.decode("latin-1") for key, value in scope["headers"] if key in _GUARDING}
        host = headers.get("host", "")
        is_link = scope["path"] == "/" and headers.get("sec-fetch-dest") == "document"
        if not is_own_name(host):
            reason = b"this server does not answer to that host name"
        elif headers.get("origin", f"http://{host}").partition("://")[2] != host or not (
            headers.get("sec-fetch-site", "none") in ("none", "same-origin") or is_link
        ):
            reason = b"other sites may not use this server"
        else:
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": 403, "headers": [(b"content-type", b"text/plain")]})
        await send({"type": "http.response.body", "body": reason})

    return guard


def run(app: App, listener: socket.socket) -> None:
    uvicorn = require("uvicorn", "serve")
    unused = {"access_log": False, "proxy_headers": False, "lifespan": "off", "ws": "none"}
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=10, **unused)
    uvicorn.Server(config).run([listener])
