"""`rollstore view`"""

import rollstore as rs
from rollstore_cli.options import Host, Port, StorePath


def view(store: StorePath, host: Host = "127.0.0.1", port: Port = 8080) -> None:
    """Browse, play and mark episodes in a web page."""
    rs.view(store, host=host, port=port)
