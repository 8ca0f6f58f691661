"""TRL's advantages from our op, which gives equal rewards exactly 0."""

import torch
from torch import Tensor

from rlfuse.ops import group_advantages

_EPS = 1e-4


def weighted_sum(per_function: Tensor, weights: Tensor) -> Tensor:
    """`[B, functions]` to `[B]`. A row that no function scored stays NaN."""
    total = (per_function * weights.to(per_function.device)).nansum(1)
    return total.masked_fill(per_function.isnan().all(1), torch.nan)


def advantages(
    per_function: Tensor, weights: Tensor, size: int, aggregation: str, scale: str
) -> Tensor:
    if aggregation == "normalize_then_sum":
        columns = [group_advantages(column, size, eps=_EPS) for column in per_function.unbind(1)]
        normalized = torch.stack(columns, 1).masked_fill(per_function.isnan(), torch.nan)
        return group_advantages(weighted_sum(normalized, weights), len(normalized), eps=_EPS)
    rewards = weighted_sum(per_function, weights)
    if scale == "group":
        return group_advantages(rewards, size, eps=_EPS)
    centred = group_advantages(rewards, size, estimator="dr_grpo")
    if scale == "none":
        return centred
    spread = group_advantages(rewards, len(rewards), estimator="dr_grpo").square().sum()
    return centred / ((spread / (rewards.isfinite().sum() - 1).clamp(min=1)).sqrt() + _EPS)
