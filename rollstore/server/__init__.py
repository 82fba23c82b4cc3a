"""The rollout server for Atropos environments and trainers."""

import os

from rollstore.listening import listen
from rollstore.schema.errors import require


def serve(path: str | os.PathLike[str], *, host: str = "127.0.0.1", port: int = 8000) -> None:
    """Be the rollout server of Atropos environments and trainers, until interrupted.

    It logs to the logger `rollstore.serve`.

    Args:
        path: The store that keeps the rollouts. It is made if it is missing.
        host: The address to listen on. Whoever can reach it can read and add rollouts.
        port: The port to listen on. 0 picks a free one.
    """
    with listen(host, port, allows="read and add rollouts") as listener:
        for module in ("fastapi", "isal", "msgspec", "uvicorn"):
            require(module, "serve")
        from rollstore.server import app
        from rollstore.store import open

        app.run(open(path, create=True), listener)
