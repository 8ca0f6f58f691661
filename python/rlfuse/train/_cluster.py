"""Connect to Ray, which is slow to import and so imported late, and hold its GPUs for a job."""

import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from rlfuse.train._interrupts import hangups_blocked
from rlfuse.train._job import ActorLayout
from rlfuse.train._placement import Location, Node, arrange

# Ray options that reserve no core. An actor that asks for nothing at all goes to a random node,
# whatever its soft affinity or spreading says, so it asks for a byte.
NO_CORES = {"num_cpus": 0, "memory": 1}
_DEVICES = Path("/dev")
_SETTLE_SECONDS = 3.0  # Ray reports a job's GPUs as free a moment after it ends
_RESERVE_SECONDS = 120.0  # with the start of a Python process on each node


@contextmanager
def ray_cluster(num_gpus: int | None = None) -> Iterator[None]:
    """Be connected to Ray. A connection that the caller made is used, and left open.

    A private Ray has `num_gpus`, by default those that torch can use: Ray would count others too.
    """
    import ray

    if ray.is_initialized():
        yield
        return
    # Or Ray prints a traceback for each unread result of a failed call, beside our own message.
    os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")
    try:
        if address := os.environ.get("RAY_ADDRESS"):
            ray.init(address=address, logging_level=logging.WARNING)
        else:
            # Ray makes its workers so nice that any other busy process all but stops them.
            environment = {"RAY_worker_niceness": "0", **os.environ}
            # Under `uv run` it would upload this folder and build the environment again for them.
            uv = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
            rebuild = environment.setdefault(uv, "0").lower() in ("1", "true")
            with (
                patch.dict(os.environ, environment),
                patch(f"ray._private.ray_constants.{uv}", rebuild),  # it was read at import
                loopback_only(),
                hangups_blocked(),
            ):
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


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where one actor goes. An actor that replaces it takes the same placement."""

    options: Mapping[str, Any]  # for `ActorClass.options`
    environment: Mapping[str, str] = field(default_factory=dict)  # set before it touches a GPU
    device: str = "cpu"


@dataclass(frozen=True, kw_only=True)
class Placements:
    learners: list[Placement]
    workers: list[Placement]
    sharing: Sequence[int] = ()  # the ranks whose GPU a worker has too; the sides take turns


@contextmanager
def reserve(layout: ActorLayout) -> Iterator[Placements]:
    """Hold the connected Ray cluster's resources for `layout`, which may have no learners.

    The actors themselves ask Ray for no GPUs. It can't give one actor parts of several GPUs, as
    a tensor-parallel worker beside learners needs, and a replacement has no release to wait for.
    """
    nodes = survey(layout)
    arrangement = arrange(layout, list(nodes.values()))
    node_ids = list(nodes)
    counts = {node_id: arrangement.gpus_on(index) for index, node_id in enumerate(node_ids)}
    with _hold({node_id: count for node_id, count in counts.items() if count}) as gpu_ids:

        def placements(locations: Sequence[Location]) -> list[Placement]:
            nodes = [(node_ids[location.node], location.gpus) for location in locations]
            return [_placement(node, [gpu_ids[node][gpu] for gpu in gpus]) for node, gpus in nodes]

        yield Placements(
            learners=placements(arrangement.learners),
            workers=placements(arrangement.workers),
            sharing=arrangement.sharing,
        )


def unseen_gpu() -> str | None:
    """Say why torch has no GPU, where this machine has one and the user hasn't hidden it."""
    files = [*_DEVICES.glob("nvidia[0-9]*"), *_DEVICES.glob("kfd")]
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not files or torch.cuda.is_available():
        return None
    if toolkit := torch.version.cuda or torch.version.hip:
        return f"the driver may be too old for torch {torch.__version__}, built for {toolkit}"
    return f"torch {torch.__version__} is a build for CPUs"


def survey(layout: ActorLayout) -> dict[str, Node]:
    """Return the connected cluster's nodes by id, ours first, with the GPUs that are free."""
    import ray

    here = ray.get_runtime_context().get_node_id()
    alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    wanted = layout.workers * layout.worker_gpus + layout.learners * layout.learner_gpus
    total = int(sum(resources.get("GPU", 0) for resources in alive.values()))
    free = _free_gpus(total) if wanted and total else {}
    if wanted and total and not any(free.values()):
        raise ValueError(f"other jobs hold all of the Ray cluster's GPUs, which number {total}")
    return {
        node_id: Node(cpus=alive[node_id].get("CPU", 0), gpus=free.get(node_id, 0))
        for node_id in sorted(alive, key=lambda node_id: (node_id != here, node_id))
    }


def _free_gpus(total: int) -> dict[str, int]:
    from ray._private.state import available_resources_per_node

    deadline = time.monotonic() + _SETTLE_SECONDS
    while True:
        nodes = available_resources_per_node()
        free = {node_id: int(resources.get("GPU", 0)) for node_id, resources in nodes.items()}
        if sum(free.values()) >= total or time.monotonic() > deadline:
            return free
        time.sleep(0.1)


@contextmanager
def _hold(counts: Mapping[str, int]) -> Iterator[dict[str, list[str]]]:
    """Keep so many of each node's GPUs from other jobs, and give their ids."""
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    if not counts:
        yield {}
        return
    group = ray.util.placement_group(
        [{"GPU": count} for count in counts.values()],
        bundle_label_selector=[{"ray.io/node-id": node_id} for node_id in counts],
    )
    try:
        ask = ray.remote(lambda: [str(gpu) for gpu in ray.get_gpu_ids()])
        answers = [
            ask.options(
                num_cpus=0,
                num_gpus=count,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
            ).remote()
            for bundle, count in enumerate(counts.values())
        ]
        try:
            gpu_ids = ray.get(answers, timeout=_RESERVE_SECONDS)
        except ray.exceptions.GetTimeoutError:
            raise ValueError("Ray didn't hand over its free GPUs; did another job start?") from None
        yield dict(zip(counts, gpu_ids, strict=True))
    finally:
        ray.util.remove_placement_group(group)


def _placement(node_id: str, gpu_ids: Sequence[str]) -> Placement:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # If the node dies, an actor without GPUs can go to another.
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=not gpu_ids)
    options = {**NO_CORES, "scheduling_strategy": strategy}
    if not gpu_ids:
        return Placement(options=options)
    environment = {"CUDA_VISIBLE_DEVICES": ",".join(gpu_ids)}
    return Placement(options=options, environment=environment, device="cuda")
