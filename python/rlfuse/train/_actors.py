"""A job's rollout workers and learners as Ray actors, behind the interfaces of local ones."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any, cast

import numpy as np
import ray
from ray.exceptions import RayError, RayTaskError

from rlfuse.rollout import RolloutWorker, Weights, buckets
from rlfuse.train._cluster import Placement, Placements, ray_cluster, reserve, unseen_gpu
from rlfuse.train._job import ActorLostError, Actors, Job, Learner, Update
from rlfuse.train._remote import (
    START_SECONDS,
    RemoteActor,
    RemoteCall,
    Rendezvous,
    fetch,
    finish,
    have_ended,
    outcomes,
)

_CLOSE_SECONDS = 10.0


@contextmanager
def on_ray(
    job: Job[Any, Any], say: Callable[[str], None]
) -> Iterator[Callable[[], AbstractContextManager[Actors]]]:
    """Hold the job's share of a cluster, and give a function that starts its actors there."""
    try:
        with ray_cluster(), reserve(job.layout) as placements:
            yield partial(_start_actors, job, placements, say)
    except RayTaskError:
        raise  # a fault in an actor's code, which needs its traceback
    except RayError as error:
        raise ChildProcessError(f"Ray failed: {str(error).partition(chr(10))[0]}") from error


@contextmanager
def workers_on_ray(job: Job[Any, Any]) -> Iterator[RolloutWorker[Any, Any]]:
    """Rollout workers alone, for evaluation."""
    say = partial(print, file=sys.stderr)
    with (
        ray_cluster(),
        reserve(replace(job.layout, learners=0, max_staleness=0)) as placements,
        closing(WorkerPool(job, placements.workers, len(placements.workers), say)) as workers,
    ):
        with _starting():
            workers.wait_until_started()
            _warn_of_cpus(job, workers.actors, say)
        yield workers


@contextmanager
def _start_actors(
    job: Job[Any, Any], placements: Placements, say: Callable[[str], None]
) -> Iterator[Actors]:
    """No actor reserves a core. Those that compute at the same time divide their node's cores."""
    sampling, learning = len(placements.workers), len(placements.learners)
    if job.layout.max_staleness:
        sampling = learning = sampling + learning
    with (
        closing(WorkerPool(job, placements.workers, sampling, say)) as workers,
        closing(LearnerGroup(job, placements.learners, placements.sharing)) as learners,
    ):
        with _starting():
            if placements.sharing:  # the samplers size their caches on empty GPUs
                workers.make_room, learners.make_room = learners.sleep, workers.sleep
                workers.wait_until_started()
                workers.sleep()
            learners.start(learning)
            workers.wait_until_started()
            _warn_of_cpus(job, [*learners.actors, *workers.actors], say)
        yield Actors(
            workers=workers,
            learner=cast(Learner[Any], learners),
            on_learners=learners.apply,
            health=partial(_health, workers, learners),
        )


def _warn_of_cpus(
    job: Job[Any, Any], actors: Sequence[RemoteActor], say: Callable[[str], None]
) -> None:
    if blind := [actor.name for actor in actors if actor.misses_its_gpu()]:
        say(f"RUNNING ON THE CPU: torch can't see the GPU that Ray has for {', '.join(blind)}")
    wanted = job.layout.learner_gpus or job.layout.worker_gpus
    if wanted and all(x.placement.device == "cpu" for x in actors) and (cause := unseen_gpu()):
        say(f"RUNNING ON THE CPU: this machine has a GPU that torch can't see, as {cause}")


def _health(workers: "WorkerPool", learners: "LearnerGroup") -> dict[str, float]:
    """Memory is the most that any one process of each role has held, in GiB."""
    peaks = {}
    for role, side in (("worker", workers), ("learner", learners)):
        peaks[f"memory/{role}"] = max(actor.peak.host for actor in side.actors)
        peaks[f"memory/{role}_gpu"] = max(actor.peak.gpu for actor in side.actors)
    memory = {name: size / 2**30 for name, size in peaks.items() if size}
    return {**memory, "restarts": workers.replaced}


@contextmanager
def _starting() -> Iterator[None]:
    """What fails as it starts would fail again."""
    try:
        yield
    except ActorLostError as error:
        raise ChildProcessError(f"{error}, while starting") from error


class WorkerPool:
    """Many rollout workers as one. One that is lost is replaced, and its requests are redone."""

    def __init__(
        self,
        job: Job[Any, Any],
        placements: Sequence[Placement],
        peers: int,
        say: Callable[[str], None],
    ) -> None:
        self._make, self._config = job.make_worker, job.config.train
        self._peers, self._say = peers, say
        self._weights: Weights = None
        self._asleep = self._closed = False
        self.replaced = 0
        self.make_room: Callable[[], None] = lambda: None  # on GPUs that the learners have too
        self._new = partial(RemoteActor, "Worker", memory_advice=job.worker_memory_advice)
        self.actors = [self._new(n, placement) for n, placement in enumerate(placements)]
        self._starting = [actor.start(self._make, peers) for actor in self.actors]

    def wait_until_started(self) -> None:
        finish(self._starting, max(self._config.timeout, START_SECONDS))

    def rollout(self, requests: Sequence[Any]) -> list[Any]:
        if self._asleep:
            self._send_weights()
        size = max(math.ceil(len(requests) / len(self.actors)), 1)
        shares = [requests[start : start + size] for start in range(0, len(requests), size)]
        results = self._each(_rollout, {n: (share,) for n, share in enumerate(shares)})
        return [result for n in range(len(shares)) for result in results[n]]

    def load_weights(self, weights: Weights) -> None:
        """Workers that are asleep get them when there is work, as a checkpoint may come first."""
        self._weights = weights
        if not self._asleep:
            self._send_weights()

    def _send_weights(self) -> None:
        self.make_room()
        self._asleep = False
        self._each(_load_weights, dict.fromkeys(range(len(self.actors)), (self._weights,)))

    def sleep(self) -> None:
        if not (self._asleep or self._closed):
            self._each(methodcaller("sleep"), dict.fromkeys(range(len(self.actors)), ()))
            self._asleep = True

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            with suppress(Exception):  # a dead or busy worker's children end with it
                finish([actor.call(methodcaller("close")) for actor in self.actors], _CLOSE_SECONDS)
        finally:
            for actor in self.actors:
                actor.kill()

    def _each(
        self, function: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]]
    ) -> dict[int, Any]:
        """Call `function` on the workers with these numbers, until each has answered."""
        results: dict[int, Any] = {}
        lost: dict[int, ActorLostError] = {}
        for _ in range(self._config.max_restarts + 1):
            for number, cause in list(lost.items()):
                if self._closed:
                    raise cause
                self._say(f"Replacing a worker and redoing its tasks: {cause}")
                try:
                    self._replace(number)
                    del lost[number]
                except ActorLostError as failure:
                    lost[number] = failure
            todo = {self.actors[n]: n for n in arguments if n not in results and n not in lost}
            calls = [actor.call(function, *arguments[n]) for actor, n in todo.items()]
            for call, error in outcomes(calls, self._config.timeout):
                try:
                    if error:
                        raise error
                    results[todo[call.actor]] = fetch(call, self._config.timeout)
                except ActorLostError as failure:
                    lost[todo[call.actor]] = failure
            if not lost:
                return results
        raise next(iter(lost.values())).after(self._config.max_restarts)

    def _replace(self, number: int) -> None:
        old = self.actors[number]
        old.kill()
        new = self.actors[number] = self._new(number, old.placement)
        self.replaced += 1
        finish([new.start(self._make, self._peers)], max(self._config.timeout, START_SECONDS))
        if self._weights is not None:
            finish([new.call(_load_weights, self._weights)], self._config.timeout)


def _rollout(worker: RolloutWorker[Any, Any], requests: Sequence[Any]) -> list[Any]:
    return worker.rollout(requests)


def _load_weights(worker: RolloutWorker[Any, Any], weights: Weights) -> None:
    worker.load_weights(weights)


class LearnerGroup:
    """The ranks of a learner as one. Any call raises `ActorLostError` if a rank is lost."""

    def __init__(
        self, job: Job[Any, Any], placements: Sequence[Placement], sharing: Sequence[int]
    ) -> None:
        self._make, self._timeout = job.make_learner, job.config.train.timeout
        self._sharing, self._sharded_weights = sharing, job.sharded_weights
        self._usable, self._asleep = True, False
        self._buckets: list[list[str]] = []
        self.make_room: Callable[[], None] = lambda: None  # on GPUs that the workers have too
        self.actors = [
            RemoteActor("Learner", rank, placement, job.learner_memory_advice)
            for rank, placement in enumerate(placements)
        ]

    def start(self, peers: int) -> None:
        size, patience = len(self.actors), max(self._timeout, START_SECONDS)
        groups: list[Rendezvous | None] = [None]
        if size > 1:
            address = self.actors[0].listen()
            groups = [
                Rendezvous(address=address, rank=rank, size=size, timeout=patience)
                for rank in range(size)
            ]
        pairs = zip(self.actors, groups, strict=True)
        finish([actor.start(self._make, peers, group) for actor, group in pairs], patience)

    def update(self, experience: Sequence[Any]) -> Update:
        update: Update = fetch(self._call(_update, experience)[0], self._timeout)
        return update

    def weights(self) -> Weights:
        """Return references, so that the weights never pass through the driver."""
        if not self._sharded_weights:
            return self.apply(methodcaller("weights"))
        if not self._buckets:
            self._buckets = fetch(self._call(_bucket_names)[0], self._timeout)
        parts = [[call.result for call in self._call(_bucket, names)] for names in self._buckets]
        return StoredWeights(self._buckets, parts)

    def save(self, folder: Path) -> None:
        self.apply(methodcaller("save", folder))

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function(learner, *args)` on each rank, for a reference to the first's result."""
        return self._call(function, *args)[0].result

    def sleep(self) -> None:
        if not self._asleep:
            sharing = [self.actors[rank] for rank in self._sharing]
            self._finish([actor.call(methodcaller("sleep")) for actor in sharing])
            self._asleep = True

    def close(self) -> None:
        for actor in self.actors:
            actor.kill()

    def _call(self, function: Callable[..., Any], *args: Any) -> list[RemoteCall]:
        if not self._usable:
            raise ActorLostError("the learners didn't finish their last call")
        self.make_room()
        self._asleep = False
        return self._finish([actor.call(function, *args) for actor in self.actors])

    def _finish(self, calls: list[RemoteCall]) -> list[RemoteCall]:
        try:
            finish(calls, self._timeout)
        except Exception as error:
            # After one rank's failure the others may be inside a collective, which the next
            # call's would be matched with. They can go on once every rank has answered.
            if len(calls) == 1:
                self._usable = have_ended(calls, 0)
            else:
                is_lost = isinstance(error, ActorLostError)
                self._usable = not is_lost and have_ended(calls, _CLOSE_SECONDS)
            raise
        return calls


def _update(learner: Learner[Any], experience: Sequence[Any]) -> Update:
    return learner.update(experience)


def _bucket_names(learner: Learner[Any]) -> list[list[str]]:
    return [list(bucket) for bucket in buckets(learner.weights().tensors.items())]


def _bucket(learner: Learner[Any], names: Sequence[str]) -> dict[str, np.ndarray]:
    weights = learner.weights()
    return {name: weights[name] for name in names}


class StoredWeights(Mapping[str, np.ndarray]):
    """Weights in Ray's store, as each rank's rows of each bucket. Read them in their order."""

    def __init__(self, names: Sequence[Sequence[str]], parts: Sequence[list[Any]]) -> None:
        self._numbers = {name: number for number, bucket in enumerate(names) for name in bucket}
        self._parts = parts
        self._fetched: dict[int, list[dict[str, np.ndarray]]] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if (number := self._numbers[name]) not in self._fetched:
            self._fetched = {number: ray.get(self._parts[number])}
        rows = [part[name] for part in self._fetched[number]]
        return np.concatenate(rows) if len(rows) > 1 else rows[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)
