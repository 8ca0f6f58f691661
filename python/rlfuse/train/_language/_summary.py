"""What a batch of groups says, as metrics and as attempts to read."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from rlfuse.rollout import Group
from rlfuse.train._records import Attempt, Summary


def summarize(groups: Sequence[Group]) -> Summary:
    """Raise if every reward is missing."""
    answers = [answer for group in groups for answer in group.trajectories]
    rewards = [reward for group in groups for reward in _rewards(group)]
    attempts = [
        Attempt(
            group=number,
            reward=answer.reward,
            truncated=answer.truncated,
            prompt=str(group.task.prompt[-1]["content"]) if group.task.prompt else "",
            answer=answer.text,
            origin=group.task.origin,
            error=answer.error,
            transcript=answer.transcript,
        )
        for number, group in enumerate(groups)
        for answer in group.trajectories
    ]
    failed = [attempt for attempt in attempts if attempt.error]
    first_error = f"{failed[0].origin}: {failed[0].error}" if failed else None
    if not rewards:
        cause = first_error or f"{groups[0].task.origin}: the reward was None or NaN"
        raise ValueError(f"every reward of a batch is missing, beginning with {cause}")

    extra = defaultdict(list)
    for answer in answers:
        for name, value in answer.metrics.items():
            extra[name].append(value)
    metrics = {
        **{name: fmean(values) for name, values in extra.items()},
        "reward/mean": fmean(rewards),
        "reward/missing": len(answers) - len(rewards),
        "reward/equal_groups": fmean(not has_contrast(group) for group in groups),
        "answer/tokens": fmean(sum(sum(s.sampled) for s in one.segments) for one in answers),
        "answer/truncated": fmean(answer.truncated for answer in answers),
        "answer/errors": len(failed),
    }
    notes = [f"{len(failed)} of {len(answers)} attempts failed, first {first_error}"]
    return Summary(metrics=metrics, attempts=attempts, notes=notes if failed else ())


def has_reward(group: Group) -> bool:
    return bool(_rewards(group))


def has_contrast(group: Group) -> bool:
    """Whether its rewards differ. A group whose rewards don't has no advantages."""
    return len(set(_rewards(group))) > 1


def _rewards(group: Group) -> list[float]:
    return [answer.reward for answer in group.trajectories if math.isfinite(answer.reward)]
