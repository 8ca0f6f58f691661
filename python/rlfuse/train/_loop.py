"""The one training loop."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rlfuse.rollout._records import Group, RolloutWorker
from rlfuse.train._plan import Plan
from rlfuse.train._records import Learner, Reporter, Step


def run_loop(
    plan: Plan, workers: RolloutWorker, learner: Learner, reporters: Sequence[Reporter]
) -> tuple[list[Group], list[Group]]:
    """Train, and return the validation groups from before and after."""
    workers.load_weights(learner.weights())
    before = after = workers.rollout(plan.validation())
    for reporter in reporters:
        reporter.baseline(before)

    for number in range(1, plan.steps + 1):
        seconds: dict[str, float] = {}
        with _timed(seconds, "rollout"):
            groups = workers.rollout(plan.requests(number))
        with _timed(seconds, "update"):
            update = learner.update(groups)
        with _timed(seconds, "sync"):
            workers.load_weights(learner.weights())
        validation = None
        if number == plan.steps:
            with _timed(seconds, "val"):
                validation = after = workers.rollout(plan.validation())

        step = Step(
            number=number, groups=groups, update=update, validation=validation, seconds=seconds
        )
        for reporter in reporters:
            reporter.step(step)
    return before, after


@contextmanager
def _timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[phase] = time.perf_counter() - start
