"""`rollstore serve`"""

import logging

import rollstore as rs
from rollstore_cli.options import Host, Port, StorePath
from rollstore_cli.output import printable, say


class _Log(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(printable(f"{record.levelname.lower()}: {record.getMessage()}"))


def serve(store: StorePath, host: Host = "127.0.0.1", port: Port = 8000) -> None:
    """Be the rollout server of Atropos environments and trainers, and keep every rollout."""
    log = logging.getLogger("rollstore.serve")
    log.addHandler(_Log())
    log.setLevel(logging.INFO)
    rs.serve(store, host=host, port=port)
