"""`rollstore view`"""

import rollstore as rs
from rollstore.listening import is_loopback, listen, url_of
from rollstore.schema.errors import require
from rollstore_cli.options import Host, Port, StorePath
from rollstore_cli.output import say


def view(store: StorePath, host: Host = "127.0.0.1", port: Port = 8080) -> None:
    """Browse, play and mark episodes in a web page."""
    for module in ("fastapi", "uvicorn", "plotly"):
        require(module, "view")
    from rollstore.viewer import app as viewer

    opened = rs.open(store)
    with listen(host, port) as listener:
        if not is_loopback(listener):
            say("warning: the viewer has no authentication; whoever reaches this port can read and mark episodes")
        print(f"open {url_of(listener)} in a browser; Ctrl-C stops", flush=True)
        viewer.view(opened, listener, host)
