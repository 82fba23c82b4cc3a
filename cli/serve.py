"""`rollstore serve`"""

import logging

import rollstore as rs
from rollstore.listening import is_loopback, listen
from rollstore.schema.errors import require
from rollstore_cli.options import Host, Port, StorePath
from rollstore_cli.output import printable, say


class _Log(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(printable(f"{record.levelname.lower()}: {record.getMessage()}"))


def serve(store: StorePath, host: Host = "127.0.0.1", port: Port = 8000) -> None:
    """Be the rollout server of Atropos environments and trainers, and keep every rollout."""
    with listen(host, port) as listener:
        if not is_loopback(listener):
            say("warning: the protocol has no authentication; whoever reaches this port can read and add rollouts")
        for module in ("fastapi", "uvicorn"):
            require(module, "serve")
        from rollstore.server import app as server

        server.log.addHandler(_Log())
        server.log.setLevel(logging.INFO)
        server.serve(rs.open(store, create=True), listener)
