"""Joining a Ray cluster, or starting one on this machine."""

import logging
import os
from types import ModuleType

from rollstore.schema.errors import RollstoreError, require

# Without the second, Ray listens on this machine's outward address.
LOCAL_VARIABLES = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def connect(address: bool | str) -> tuple[ModuleType, bool]:
    """Ray, and whether it was not connected before.

    address: a cluster's, or True for the one that is connected, else that of `RAY_ADDRESS`, else a new local one.
    """
    ray = require("ray", "ray")
    if ray.is_initialized():
        return ray, False
    if address is True:
        address = os.environ.get("RAY_ADDRESS") or "local"
    try:
        if address == "local":
            start_local(ray)
        else:
            ray.init(address, logging_level=logging.WARNING)
    except (OSError, ValueError, RuntimeError) as error:
        place = "this machine" if address == "local" else address
        raise RollstoreError(f"cannot reach Ray at {place}: {error}") from None
    return ray, True


def cpus(ray: ModuleType) -> int:
    return max(int(ray.cluster_resources().get("CPU", 1)), 1)


def start_local(ray: ModuleType) -> None:
    """Start Ray on loopback alone, and keep it from asking the clouds' metadata services who hosts this machine.

    Ray has no option for either. It reads the loopback variable only when it is imported, which the user may have
    done already. And it starts the dashboard's process, which does the asking, even with the dashboard and the
    usage statistics turned off.
    """
    from unittest import mock  # It loads asyncio, which every other program is spared.

    from ray._private import node, ray_constants

    os.environ.update(LOCAL_VARIABLES)  # for good, since Ray Data looks at them whenever it runs
    with (
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(node.Node, "start_api_server"),
    ):
        ray.init("local", include_dashboard=False, logging_level=logging.WARNING)
