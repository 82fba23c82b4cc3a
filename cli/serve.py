"""`rollstore serve`"""

import rollstore as rs
from rollstore_cli.options import Host, Port, StorePath
from rollstore_cli.output import print_log


def serve(store: StorePath, host: Host = "127.0.0.1", port: Port = 8000) -> None:
    """Be the rollout server of Atropos environments and trainers, and keep every rollout."""
    print_log("rollstore.serve")
    rs.serve(store, host=host, port=port)
