"""A step's numbers, under the names that `metrics.jsonl` gives them."""

import math
from collections.abc import Sequence
from statistics import fmean

from rlfuse.rollout._records import Group, Trajectory
from rlfuse.train._records import Step


def step_metrics(step: Step) -> dict[str, float | str]:
    answers = _answers(step.groups)
    metrics: dict[str, float | str] = {
        "step": step.number,
        "reward/mean": mean_reward(step.groups),
        "reward/missing": sum(not math.isfinite(answer.reward) for answer in answers),
        "reward/equal_groups": equal_share(step.groups),
        "answer/tokens": fmean(sum(answer.sampled) for answer in answers),
        "answer/truncated": truncated_share(step.groups),
        "loss": step.update.loss,
        "grad_norm": step.update.grad_norm,
        **step.update.metrics,
        "time/step": sum(step.seconds.values()),
        **{f"time/{phase}": seconds for phase, seconds in step.seconds.items()},
        "backend": step.update.backend,
    }
    if step.validation is not None:
        metrics["val/reward"] = mean_reward(step.validation)
    return metrics


def mean_reward(groups: Sequence[Group]) -> float:
    """The mean of the rewards that aren't missing."""
    rewards = [reward for group in groups for reward in _rewards(group)]
    if not rewards:
        raise ValueError(
            "the reward function gave None or NaN for every answer of a batch, beginning with "
            f"{groups[0].task.origin}"
        )
    return fmean(rewards)


def equal_share(groups: Sequence[Group]) -> float:
    """The share of groups whose rewards are all equal, and so teach nothing."""
    return fmean(len(set(_rewards(group))) < 2 for group in groups)


def truncated_share(groups: Sequence[Group]) -> float:
    return fmean(answer.truncated for answer in _answers(groups))


def _answers(groups: Sequence[Group]) -> list[Trajectory]:
    return [answer for group in groups for answer in group.trajectories]


def _rewards(group: Group) -> list[float]:
    return [answer.reward for answer in group.trajectories if math.isfinite(answer.reward)]
