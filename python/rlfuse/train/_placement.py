"""Which GPUs each learner and rollout worker gets."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Layout:
    workers: int = 1
    learners: int = 1
    max_staleness: int = 0  # above 0, sampling and learning run at the same time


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
    """Hold the connected Ray cluster's resources for `layout`, which may have no learners."""
    import ray

    gpus = int(ray.cluster_resources().get("GPU", 0))
    share = gpu_share(gpus, layout.workers + layout.learners)
    seat = Seat(options={"num_cpus": 0, "num_gpus": share}, device="cuda" if gpus else "cpu")
    yield Seats(
        learners=[seat] * layout.learners, workers=[seat] * layout.workers, take_turns=0 < share < 1
    )


def gpu_share(gpus: int, actors: int) -> float:
    """A whole GPU for each actor if there are enough, else the largest share that lets all fit."""
    # Ray counts resources in ten-thousandths.
    return 10_000 // math.ceil(actors / gpus) / 10_000 if gpus else 0
