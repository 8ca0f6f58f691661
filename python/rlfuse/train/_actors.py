"""Rollout workers and a learner as Ray actors, behind the interfaces of local ones."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
import torch
from ray.exceptions import RayTaskError
from transformers.utils.logging import disable_progress_bar

from rlfuse.rollout._records import RolloutWorker, Weights
from rlfuse.train._placement import Seat, Seats
from rlfuse.train._records import Job, Learner, Update


@contextmanager
def start_workers(job: Job[Any, Any], seats: Seats) -> Iterator[RolloutWorker[Any, Any]]:
    with _actors(job.make_worker, seats.workers) as actors:
        pool: Any = _WorkerPool(actors)
        yield pool
        _get([actor.call.remote("close") for actor in actors])


@contextmanager
def start_learners(job: Job[Any, Any], seats: Seats) -> Iterator[Learner[Any]]:
    with _actors(job.make_learner, seats.learners) as actors:
        learner: Any = _RemoteLearner(actors[0])
        yield learner


@contextmanager
def _actors(make: Callable[..., Any], seats: Sequence[Seat]) -> Iterator[list[Any]]:
    actors: list[Any] = [ray.remote(_Host).options(**seat.options).remote() for seat in seats]
    try:
        _get([actor.start.remote(make, len(seats)) for actor in actors])
        yield actors
    finally:
        for actor in actors:
            ray.kill(actor)


class _Host:
    def start(self, make: Callable[..., Any], peers: int) -> None:
        """Not in `__init__`, where Ray would bury an error in a report of the actor's death."""
        disable_progress_bar()
        node_id = ray.get_runtime_context().get_node_id()
        node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
        torch.set_num_threads(max(int(node["Resources"].get("CPU", 1)) // peers, 1))
        on_gpu = bool(ray.get_gpu_ids()) and torch.cuda.is_available()
        self._inner = make(device="cuda" if on_gpu else "cpu")

    def call(self, method: str, *args: Any) -> Any:
        result = getattr(self._inner, method)(*args)
        torch.cuda.empty_cache()  # the next turn on this GPU may be another actor's
        return result


class _WorkerPool:
    def __init__(self, actors: Sequence[Any]) -> None:
        self._actors = actors

    def rollout(self, requests: Sequence[Any]) -> list[Any]:
        size = math.ceil(len(requests) / len(self._actors))
        shares = [requests[start : start + size] for start in range(0, len(requests), size)]
        pairs = zip(self._actors, shares, strict=False)
        results = _get([actor.call.remote("rollout", share) for actor, share in pairs])
        return [group for groups in results for group in groups]

    def load_weights(self, weights: Weights) -> None:
        _get([actor.call.remote("load_weights", weights) for actor in self._actors])


class _RemoteLearner:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def update(self, groups: Sequence[Any]) -> Update:
        update: Update = _get(self._actor.call.remote("update", groups))
        return update

    def weights(self) -> Weights:
        """Return a reference, so that the weights never pass through the driver."""
        return self._actor.call.remote("weights")

    def save(self, folder: Path) -> None:
        _get(self._actor.call.remote("save", folder))


def _get(references: Any) -> Any:
    try:
        return ray.get(references)
    except RayTaskError as error:
        if isinstance(error.cause, ValueError):  # a message for the user; Ray's adds a traceback
            raise ValueError(str(error.cause)) from error
        raise
