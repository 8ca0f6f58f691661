"""The loop's side of the rollout workers: weights go in, and each step's experience comes out."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any, TypeVar

from rlfuse.rollout import RolloutWorker, Weights
from rlfuse.train._records import Job, State, Summary

_Result = TypeVar("_Result")


@dataclass(frozen=True, kw_only=True)
class Batch:
    experience: list[Any]
    summary: Summary
    plan_state: State  # just after it was collected
    sampled_after: int  # the step whose weights sampled it


class Feed:
    """Keeps `max_staleness` batches on order beyond the one that is being learned from.

    All work goes through one queue, in order. So the weights that sample a batch don't depend on
    timing, and are never older than the bound. Without `background`, work is done when it is asked.
    """

    def __init__(
        self,
        job: Job[Any, Any],
        workers: RolloutWorker[Any, Any],
        done: int,
        background: Executor | None,
    ) -> None:
        self._job, self._workers = job, workers
        self._background = background if job.layout.max_staleness else None
        self._ordered = self._published = done
        self._batches: deque[Future[Batch]] = deque()
        self._loaded: Future[None] | None = None

    def publish(self, weights: Weights, step: int) -> None:
        self._published = step
        self._loaded = self._submit(self._workers.load_weights, weights)

    def take(self, step: int) -> Batch:
        horizon = min(step + self._job.layout.max_staleness, self._job.config.train.steps)
        for _ in range(self._ordered, horizon):
            self._batches.append(self._submit(self._collect, self._loaded, self._published))
        self._ordered = horizon
        return self._batches.popleft().result()

    def validate(self) -> Summary:
        """Validate the weights that were last published."""
        return self._submit(self._validate, self._loaded).result()

    def _collect(self, loaded: Future[None], version: int) -> Batch:
        loaded.result()  # raises if the workers didn't get these weights
        experience, summary = self._job.plan.collect(self._workers.rollout)
        state = self._job.plan.state_dict()
        return Batch(
            experience=experience, summary=summary, plan_state=state, sampled_after=version
        )

    def _validate(self, loaded: Future[None]) -> Summary:
        loaded.result()
        return self._job.plan.validate(self._workers.rollout)

    def _submit(self, work: Callable[..., _Result], *args: Any) -> Future[_Result]:
        if self._background:
            return self._background.submit(work, *args)
        future: Future[_Result] = Future()
        future.set_result(work(*args))
        return future
