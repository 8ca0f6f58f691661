"""Start a job's rollout workers and learners as Ray actors, and end them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from rlfuse.train._placement import Seats
from rlfuse.train._records import Job
from rlfuse.train._remote._actor import ActorLostError
from rlfuse.train._remote._learners import LearnerGroup
from rlfuse.train._remote._workers import WorkerPool


@dataclass(frozen=True)
class Team:
    workers: WorkerPool
    learners: LearnerGroup

    def peak_memory(self) -> dict[str, float]:
        """The most that any one process of each role has held, in GiB."""
        peaks = {}
        for role, side in (("worker", self.workers), ("learner", self.learners)):
            peaks[f"memory/{role}"] = max(actor.peak.host for actor in side.actors)
            peaks[f"memory/{role}_gpu"] = max(actor.peak.gpu for actor in side.actors)
        return {name: size / 2**30 for name, size in peaks.items() if size}


@contextmanager
def start_workers(job: Job[Any, Any], seats: Seats) -> Iterator[WorkerPool]:
    """Rollout workers alone, for evaluation."""
    say = partial(print, file=sys.stderr)
    with closing(WorkerPool(job, seats.workers, len(seats.workers), say)) as workers:
        with _starting():
            workers.wait_until_started()
        yield workers


@contextmanager
def start_team(job: Job[Any, Any], seats: Seats, say: Callable[[str], None]) -> Iterator[Team]:
    """No actor reserves a core. Those that compute at the same time divide their node's cores."""
    sampling, learning = len(seats.workers), len(seats.learners)
    if job.layout.max_staleness:
        sampling = learning = sampling + learning
    with closing(WorkerPool(job, seats.workers, sampling, say)) as workers:
        take_turn = workers.sleep if seats.take_turns else None
        with closing(LearnerGroup(job, seats.learners, take_turn)) as learners:
            with _starting():
                if seats.take_turns:  # the samplers size their caches on empty GPUs
                    workers.wait_until_started()
                    workers.sleep()
                learners.start(learning)
                workers.wait_until_started()
            yield Team(workers, learners)


@contextmanager
def _starting() -> Iterator[None]:
    """What fails as it starts would fail again."""
    try:
        yield
    except ActorLostError as error:
        raise ChildProcessError(f"{error}, while starting") from error
