"""The one training loop."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rlfuse.rollout._records import RolloutWorker
from rlfuse.train._records import Job, Learner, Reporter, Step, Summary


def run_loop(
    job: Job[Any, Any],
    workers: RolloutWorker[Any, Any],
    learner: Learner[Any],
    reporters: Sequence[Reporter],
) -> tuple[Summary, Summary]:
    """Train, and return the validations from before and after."""
    config, plan = job.config.train, job.plan
    workers.load_weights(learner.weights())
    before = after = plan.validate(workers.rollout)
    for reporter in reporters:
        reporter.begin(before, 0)

    for number in range(1, config.steps + 1):
        seconds: dict[str, float] = {}
        with _timed(seconds, "rollout"):
            experience, rollouts = plan.collect(workers.rollout)
        with _timed(seconds, "update"):
            update = learner.update(experience)
        with _timed(seconds, "sync"):
            workers.load_weights(learner.weights())
        validation = None
        if number == config.steps or (config.val_every and number % config.val_every == 0):
            with _timed(seconds, "val"):
                validation = after = plan.validate(workers.rollout)

        step = Step(
            number=number, rollouts=rollouts, update=update, validation=validation, seconds=seconds
        )
        for reporter in reporters:
            reporter.step(step)
    return before, after


@contextmanager
def _timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[phase] = time.perf_counter() - start
