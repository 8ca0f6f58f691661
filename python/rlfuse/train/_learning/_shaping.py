"""What any algorithm may add: KL in the reward, weights on tokens, and the sampler's metrics."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rlfuse import ops
from rlfuse.config import AlgorithmSection
from rlfuse.rollout import Group
from rlfuse.train._learning._batches import Batch
from rlfuse.train._learning._lesson import Lesson


def with_kl_in_rewards(batch: Batch, own: Tensor, reference: Tensor, kl: ops.KLPenalty) -> Batch:
    penalty = ops.kl_penalized_rewards(torch.zeros_like(own), own, reference, batch.live, kl=kl)
    # A NaN here would pass for a missing reward. Without it, the NaN reaches the gradient.
    rewards = batch.rewards + batch.totals(penalty).nan_to_num()
    return replace(batch, rewards=rewards, token_rewards=batch.token_rewards + penalty)


def robust_weights(
    lesson: Lesson, rewards: Tensor, groups: Sequence[Group], config: AlgorithmSection
) -> Tensor:
    """Return `[N]` weights. `rewards` are the tasks' own, without a KL penalty."""
    numbers: dict[str, int] = {}
    ids = [numbers.setdefault(config.domain(group.task), len(numbers)) for group in groups]
    known = rewards.isfinite()
    rewards, domains = rewards[known], torch.tensor(ids).long()[lesson.batch.groups[known]]
    weights = torch.zeros(len(known), dtype=torch.float64)
    weights[known] = ops.robust_weights(rewards, domains, robustness_coef=config.robustness_coef)
    means = [float(rewards[domains == domain].mean()) for domain in domains.unique()]
    lesson.metrics["robust/domains"] = len(means)
    if means:
        lesson.metrics["robust/worst_reward"] = min(means)
    if len(numbers) == 1:
        lesson.notes.append(
            f"all tasks of a step have the same {config.group_key}, so none is the worst; "
            "algorithm.group_key names the column to compare by"
        )
    return weights.float()[lesson.batch.owner]


def importance_weights(lesson: Lesson, useful: Batch, cap: float) -> Tensor:
    """Return `[N]` weights that lead from the sampler's policy to the learner's."""
    result = ops.importance_weights(
        lesson.start.of(useful), useful.sampler_logprobs, useful.live, max_ratio=cap
    )
    if useful.rows:
        for name in ("mean_weight", "clip_fraction"):
            lesson.metrics[f"importance/{name}"] = float(result.metrics[name])
    return result.weights


def start_metrics(lesson: Lesson) -> dict[str, float]:
    """Where the learner ran no pass, minus the sampler's log-prob estimates the entropy."""
    batch, start = lesson.batch, lesson.start
    given = batch.sampled & ~batch.sampler_logprobs.isnan()
    entropy = torch.where(start.known, start.entropy, -batch.sampler_logprobs)
    metrics = {
        "entropy": float(entropy[start.known | given].double().mean()),
        "logprobs_missing": int((batch.sampled & ~given).sum()),
    }
    gaps = (start.logprobs - batch.sampler_logprobs)[start.known & given].abs()
    if len(gaps):
        metrics |= {"logprob_gap": float(gaps.max()), "logprob_gap_mean": float(gaps.mean())}
    return metrics
