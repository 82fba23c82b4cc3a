"""The web page for browsing, playing and marking episodes."""

import os

from rollstore.listening import listen, url_of
from rollstore.schema.errors import require
from rollstore.store import open


def view(path: str | os.PathLike[str], *, host: str = "127.0.0.1", port: int = 8080) -> None:
    """Serve the viewer's web page until interrupted, and print its address.

    Args:
        path: The store's folder, or `s3://bucket/prefix`.
        host: The address to listen on. Whoever can reach it can read and mark episodes.
        port: The port to listen on. 0 picks a free one.
    """
    for module in ("fastapi", "uvicorn"):
        require(module, "view")
    from rollstore.viewer import app

    store = open(path)
    with listen(host, port, allows="read, mark, trim and label episodes") as listener:
        print(f"open {url_of(listener)} in a browser; Ctrl-C stops", flush=True)
        app.run(store, listener, host)
