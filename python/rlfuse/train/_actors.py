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

from rlfuse.rollout._records import Group, Request, RolloutWorker, Weights
from rlfuse.train._records import Learner, Update


@contextmanager
def start_actors(
    make_worker: Callable[..., RolloutWorker], make_learner: Callable[..., Learner], workers: int
) -> Iterator[tuple[RolloutWorker, Learner]]:
    """Call each `make_*(device=...)` in an actor of its own, and end the actors afterwards.

    Sampling and learning take turns, so no actor reserves a core: the workers divide their node's
    cores, and the learner uses them all.
    """
    share = gpu_share(int(ray.cluster_resources().get("GPU", 0)), workers + 1)
    host = ray.remote(_Host).options(num_cpus=0, num_gpus=share)
    actors: list[Any] = [host.remote() for _ in range(workers + 1)]
    learner, *samplers = actors
    try:
        started = [actor.start.remote(make_worker, workers) for actor in samplers]
        _get([*started, learner.start.remote(make_learner, 1)])
        yield _WorkerPool(samplers), _RemoteLearner(learner)
    finally:
        for actor in actors:
            ray.kill(actor)


def gpu_share(gpus: int, actors: int) -> float:
    """A whole GPU for each actor if there are enough, else the largest share that lets all fit."""
    # Ray counts resources in ten-thousandths.
    return 10_000 // math.ceil(actors / gpus) / 10_000 if gpus else 0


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

    def rollout(self, requests: Sequence[Request]) -> list[Group]:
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

    def update(self, groups: Sequence[Group]) -> Update:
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
