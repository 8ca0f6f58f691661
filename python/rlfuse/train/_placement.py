"""Hold a Ray cluster's GPUs for a job, and seat its learners and rollout workers."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from rlfuse.train._layout import WEIGHTLESS, Layout, Node, Spot, arrange

_SETTLE_SECONDS = 3.0  # Ray reports a job's GPUs as free a moment after it ends
_RESERVE_SECONDS = 120.0  # with the start of a Python process on each node


@dataclass(frozen=True, kw_only=True)
class Seat:
    """Where one actor goes. An actor that replaces it takes the same seat."""

    options: Mapping[str, Any]  # for `ActorClass.options`
    environment: Mapping[str, str] = field(default_factory=dict)  # set before it touches a GPU
    device: str = "cpu"


@dataclass(frozen=True, kw_only=True)
class Seats:
    learners: list[Seat]
    workers: list[Seat]
    take_turns: bool  # they share GPUs, so each side sleeps while the other works


@contextmanager
def reserve(layout: Layout) -> Iterator[Seats]:
    """Hold the connected Ray cluster's resources for `layout`, which may have no learners.

    The actors themselves ask Ray for no GPUs. It can't give one actor parts of several GPUs, as
    a tensor-parallel worker beside learners needs, and a replacement has no release to wait for.
    """
    nodes = survey(layout)
    arrangement = arrange(layout, list(nodes.values()))
    node_ids = list(nodes)
    counts = {node_id: arrangement.gpus_on(index) for index, node_id in enumerate(node_ids)}
    with _hold({node_id: count for node_id, count in counts.items() if count}) as gpu_ids:

        def seats(spots: Sequence[Spot]) -> list[Seat]:
            homes = [(node_ids[spot.node], spot.gpus) for spot in spots]
            return [_seat(home, [gpu_ids[home][gpu] for gpu in gpus]) for home, gpus in homes]

        yield Seats(
            learners=seats(arrangement.learners),
            workers=seats(arrangement.workers),
            take_turns=arrangement.take_turns,
        )


def survey(layout: Layout) -> dict[str, Node]:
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


def _seat(node_id: str, gpu_ids: Sequence[str]) -> Seat:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # If the node dies, an actor without GPUs can go to another.
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=not gpu_ids)
    options = {**WEIGHTLESS, "scheduling_strategy": strategy}
    if not gpu_ids:
        return Seat(options=options)
    environment = {"CUDA_VISIBLE_DEVICES": ",".join(gpu_ids)}
    return Seat(options=options, environment=environment, device="cuda")
