"""The one training loop."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, nullcontext
from typing import Any

from rlfuse.rollout import RolloutWorker
from rlfuse.train._checkpoints import Checkpoints, Progress
from rlfuse.train._feed import Feed
from rlfuse.train._records import Job, Learner, Reporter, Step, Summary


def run_loop(
    job: Job[Any, Any],
    workers: RolloutWorker[Any, Any],
    learner: Learner[Any],
    reporters: Sequence[Reporter],
    *,
    checkpoints: Checkpoints | None = None,
    background: Executor | None = None,
    health: Callable[[], Mapping[str, float]] = dict,
) -> tuple[Summary, Summary]:
    """Train from the last checkpoint on, and return the validations from before and after."""
    config = job.config.train
    start = checkpoints.restore(job.plan) if checkpoints else None
    done = start.step if start else 0
    feed = Feed(job, workers, done, background)
    feed.publish(learner.weights(), done)
    baseline = start.baseline if start else feed.validate()
    for reporter in reporters:
        reporter.begin(baseline, done)

    validation = None
    for number in range(done + 1, config.steps + 1):
        seconds: dict[str, float] = {}
        with _timed(seconds, "rollout"):
            batch = feed.take(number)
        with checkpoints.whole_step() if checkpoints else nullcontext():
            with _timed(seconds, "update"):
                update = learner.update(batch.experience)
            with _timed(seconds, "sync"):
                feed.publish(learner.weights(), number)
            validation = None
            if config.is_due(config.val_every, number):
                with _timed(seconds, "val"):
                    validation = feed.validate()

            age = {"staleness": number - 1 - batch.sampled_after}
            step = Step(
                number=number,
                rollouts=batch.summary,
                update=update,
                validation=validation,
                seconds=seconds,
                system={**health(), **(age if job.layout.max_staleness else {})},
            )
            for reporter in reporters:
                reporter.step(step)
            if checkpoints:
                checkpoints.reach(Progress(step=number, plan=batch.plan_state, baseline=baseline))
    return baseline, validation or feed.validate()


@contextmanager
def _timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[phase] = time.perf_counter() - start
