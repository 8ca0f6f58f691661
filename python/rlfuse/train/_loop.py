"""The one training loop, and its side of the rollout workers."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from rlfuse.rollout import RolloutWorker, Weights
from rlfuse.train._checkpoint import Checkpoints, Progress
from rlfuse.train._interrupts import Interrupts
from rlfuse.train._job import Actors, Job, Reporter, State, Step, Summary

_Result = TypeVar("_Result")


def run_loop(
    job: Job[Any, Any],
    actors: Actors,
    reporters: Sequence[Reporter],
    checkpoints: Checkpoints,
    interrupts: Interrupts,
    background: Executor,
) -> Summary:
    """Train from the last checkpoint on, and return the last validation."""
    config, learner = job.config.train, actors.learner
    start = checkpoints.restore(job.plan)
    done = start.step if start else 0
    queue = RolloutQueue(job, actors.workers, done, background)
    queue.publish(learner.weights(), done)
    baseline = start.baseline if start else queue.validate()

    def validate(step: Step) -> Step:
        if not config.is_due(config.val_every, step.number):
            return step
        with _timed(step.seconds, "val"):
            return replace(step, validation=queue.validate())

    def report(step: Step) -> None:
        for reporter in reporters:
            reporter.step(step)

    step = validate(start.unvalidated) if start and start.unvalidated else None
    for reporter in reporters:
        reporter.begin(baseline, done - 1 if step else done)
    if step:
        report(step)

    skipped = 0
    for number in range(done + 1, config.steps + 1):
        seconds: dict[str, float] = {}
        with _timed(seconds, "rollout"):
            batch = queue.take(number)
        with interrupts.deferred():
            checkpoints.unsaved = None
            with _timed(seconds, "update"):
                update = learner.update(batch.experience)
            if not math.isfinite(update.grad_norm):
                skipped += 1
            elif update.grad_norm:  # a step with nothing to learn shows neither
                skipped = 0
                checkpoints.trust_newest()
            step = Step(number=number, rollouts=batch.summary, update=update, seconds=seconds)
            progress = Progress(step=number, plan=batch.plan_state, baseline=baseline)
            age = {"staleness": number - 1 - batch.sampled_after}
            try:
                with _timed(seconds, "sync"):
                    queue.publish(learner.weights(), number)
                step, failure = validate(step), None
            except Exception as error:  # the update is whole, so it is logged and can be saved
                failure = error
            system = actors.health() | (age if job.layout.max_staleness else {})
            step = replace(step, system=system)
            report(step)
            if skipped >= config.max_skipped_steps:
                checkpoints.go_back()
                raise ValueError(
                    f"training has diverged: by step {number}, {skipped} steps in a row had a "
                    "gradient that wasn't finite (train.max_skipped_steps); go on with a lower "
                    "train.lr"
                )
            checkpoints.unsaved = replace(progress, unvalidated=step if failure else None)
            if failure:
                raise failure
            if config.is_due(config.checkpoint_every, number):
                checkpoints.save()
    if not skipped:
        checkpoints.trust_newest()
    return (step and step.validation) or queue.validate()


@contextmanager
def _timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[phase] = time.perf_counter() - start


@dataclass(frozen=True, kw_only=True)
class CollectedBatch:
    experience: list[Any]
    summary: Summary
    plan_state: State  # just after it was collected
    sampled_after: int  # the step whose weights sampled it


class RolloutQueue:
    """Keeps `max_staleness` batches queued beyond the one that is being learned from.

    All work goes through one queue, in order. So the weights that sample a batch don't depend on
    timing, and are never older than the bound. With a bound of 0, work is done when asked for.
    """

    def __init__(
        self,
        job: Job[Any, Any],
        workers: RolloutWorker[Any, Any],
        done: int,
        background: Executor,
    ) -> None:
        self._job, self._workers = job, workers
        self._background = background if job.layout.max_staleness else None
        self._ordered = self._published = done
        self._batches: deque[Future[CollectedBatch]] = deque()
        self._loaded: Future[None] | None = None

    def publish(self, weights: Weights, step: int) -> None:
        self._published = step
        self._loaded = self._submit(self._workers.load_weights, weights)

    def take(self, step: int) -> CollectedBatch:
        horizon = min(step + self._job.layout.max_staleness, self._job.config.train.steps)
        for _ in range(self._ordered, horizon):
            self._batches.append(self._submit(self._collect, self._loaded, self._published))
        self._ordered = horizon
        return self._batches.popleft().result()

    def validate(self) -> Summary:
        """Validate the weights that were last published."""
        return self._submit(self._validate, self._loaded).result()

    def _collect(self, loaded: Future[None], version: int) -> CollectedBatch:
        loaded.result()  # raises if the workers didn't get these weights
        experience, summary = self._job.plan.collect(self._workers.rollout)
        state = self._job.plan.state_dict()
        return CollectedBatch(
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
