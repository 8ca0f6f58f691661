"""Records to hand a reporter."""

import math
from statistics import fmean

from rlfuse.train._job import AttemptSummary, Step, Summary, Update


def summary(*rewards, notes=(), metrics=None, prompt="[/q]", **fields):
    """One attempt at each of some tasks, or without a prompt, some episodes."""
    attempts = [
        AttemptSummary(group=group, reward=reward, prompt=prompt, **fields)
        for group, reward in enumerate(rewards)
    ]
    finite = [reward for reward in rewards if math.isfinite(reward)] or [math.nan]
    language = {"answer/tokens": 1.0} if prompt else {}
    metrics = {"reward/mean": fmean(finite), **language, **(metrics or {})}
    return Summary(metrics=metrics, attempts=attempts, notes=notes)


def step(number, rollouts, validation=None, seconds=65.0, loss=0.0):
    return Step(
        number=number,
        rollouts=rollouts,
        update=Update(loss=loss, grad_norm=math.nan, backend="cpu"),
        validation=validation,
        seconds={"rollout": seconds},
    )
