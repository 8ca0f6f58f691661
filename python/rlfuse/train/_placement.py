"""Decide which node and GPUs each learner and rollout worker gets. Nothing here touches Ray."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from rlfuse.train._job import ActorLayout


@dataclass(frozen=True, kw_only=True)
class Node:
    cpus: float
    gpus: int


@dataclass(frozen=True)
class Location:
    node: int
    gpus: tuple[int, ...] = ()  # counted from 0 among those that the job takes on the node


@dataclass(frozen=True, kw_only=True)
class Arrangement:
    learners: list[Location]
    workers: list[Location]

    @property
    def sharing(self) -> list[int]:
        """The learners whose GPU a worker has too."""
        sampling = _gpus_of(self.workers)
        return [rank for rank, one in enumerate(self.learners) if _gpus_of([one]) & sampling]

    def gpus_on(self, node: int) -> int:
        return sum(where == node for where, _ in _gpus_of([*self.learners, *self.workers]))


def arrange(layout: ActorLayout, nodes: Sequence[Node]) -> Arrangement:
    """Earlier nodes fill first, and learners come before workers."""
    on_cpus = _spread(layout.learners + layout.workers, nodes)
    learners, workers = on_cpus[: layout.learners], on_cpus[layout.learners :]
    gpus = [node.gpus for node in nodes]
    if any(gpus):
        on_gpus = _on_gpus(layout, gpus)
        learners, workers = on_gpus.learners or learners, on_gpus.workers or workers
    elif layout.placement != "auto":
        raise ValueError(f"rollout.placement={layout.placement} needs GPUs, and there are none")
    return Arrangement(learners=learners, workers=workers)


def _spread(count: int, nodes: Sequence[Node]) -> list[Location]:
    """Share actors out by cores. A node that offers none, as a head node often does, gets none."""
    load = {index: 0 for index, node in enumerate(nodes) if node.cpus} or {0: 0}
    locations = []
    for _ in range(count):
        node = min(load, key=lambda index: load[index] / (nodes[index].cpus or 1))
        load[node] += 1
        locations.append(Location(node))
    return locations


def _on_gpus(layout: ActorLayout, gpus: Sequence[int]) -> Arrangement:
    """Arrange the actors that ask for GPUs, given each node's number."""
    learners = layout.learners if layout.learner_gpus else 0
    workers, size = (layout.workers, layout.worker_gpus) if layout.worker_gpus else (0, 1)
    if learners > sum(gpus):
        raise ValueError(f"train.learners={learners} needs a GPU for each, and {_supply(gpus)}")

    shared = _blocks(gpus, size)[:workers]
    fit_apart = min(len(shared), (sum(gpus) - learners) // size)
    separate = layout.placement == "separate" or layout.max_staleness > 0
    separate |= layout.placement == "auto" and fit_apart == workers
    fit = fit_apart if separate else len(shared)
    if fit < (min(workers, 1) if layout.stack_workers else workers):
        raise ValueError(_no_room(layout, gpus, separate))

    if separate:
        for_learners, for_workers = _apart(gpus, learners, fit, size)
    else:
        for_learners, for_workers = _blocks(gpus, 1)[:learners], shared
    return Arrangement(learners=for_learners, workers=list(islice(cycle(for_workers), workers)))


def _apart(
    gpus: Sequence[int], learners: int, workers: int, size: int
) -> tuple[list[Location], list[Location]]:
    """Give learners the earliest GPUs that leave whole blocks for the workers."""
    taken = [0] * len(gpus)
    spare_blocks = len(_blocks(gpus, size)) - workers
    for node, count in enumerate(gpus):
        room = min(count, count % size + spare_blocks * size)
        taken[node] = min(room, learners - sum(taken))
        spare_blocks -= count // size - (count - taken[node]) // size
    return _blocks(taken, 1), _blocks(gpus, size, after=taken)[:workers]


def _blocks(gpus: Sequence[int], size: int, after: Sequence[int] = ()) -> list[Location]:
    """Cut each node's GPUs, less its first `after`, into runs of `size`."""
    return [
        Location(node, tuple(range(first, first + size)))
        for node, count in enumerate(gpus)
        for first in range(after[node] if after else 0, count - size + 1, size)
    ]


def _gpus_of(locations: Sequence[Location]) -> set[tuple[int, int]]:
    return {(location.node, gpu) for location in locations for gpu in location.gpus}


def _no_room(layout: ActorLayout, gpus: Sequence[int], separate: bool) -> str:
    need = f"rollout.workers={layout.workers} needs "
    if layout.worker_gpus > 1:
        need += f"rollout.tensor_parallel_size={layout.worker_gpus} GPUs of one node for each"
    else:
        need += "a GPU" if layout.stack_workers else "a GPU for each"
    if separate and layout.learners:
        why = "train.max_staleness" if layout.max_staleness else "rollout.placement"
        need += f", which {why} keeps apart from those of train.learners={layout.learners}"
    return f"{need}, and {_supply(gpus)}"


def _supply(gpus: Sequence[int]) -> str:
    counts = [count for count in gpus if count]
    nodes = f" on {len(counts)} nodes, at most {max(counts)} on one" if len(counts) > 1 else ""
    return f"the free GPUs number {sum(counts)}{nodes}"
