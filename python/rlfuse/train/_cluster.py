"""Start a private Ray on this machine, or join the one that is named."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import ray
import torch


@contextmanager
def ray_cluster(num_gpus: int | None = None) -> Iterator[None]:
    """Be connected to Ray. A connection that the caller made is used, and left open.

    A private Ray has `num_gpus`, by default those that torch can use: Ray would count others too.
    """
    if ray.is_initialized():
        yield
        return
    try:
        if address := os.environ.get("RAY_ADDRESS"):
            ray.init(address=address, logging_level=logging.WARNING)
        else:
            # Ray makes its workers so nice that any other busy process all but stops them.
            environment = {"RAY_worker_niceness": "0", **os.environ}
            with patch.dict(os.environ, environment), loopback_only():
                ray.init(
                    address="local",
                    include_dashboard=False,
                    num_gpus=torch.cuda.device_count() if num_gpus is None else num_gpus,
                    logging_level=logging.WARNING,
                )
        yield
    finally:
        ray.shutdown()


@contextmanager
def loopback_only() -> Iterator[None]:
    """Ray nodes started within listen on loopback only and contact nothing. Ray has no such flag.

    Ray's single-machine mode is an environment variable for its child processes, but this process
    read it at import. And even with the dashboard and usage reports off, Ray starts an API server
    whose only remaining work is to ask the cloud providers' metadata addresses where it runs.
    """
    environment = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        patch.dict(os.environ, environment),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.services.start_api_server", return_value=(None, None)),
    ):
        yield
