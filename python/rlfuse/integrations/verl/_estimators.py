"""verl's advantage estimators. Each returns advantages and returns, both `[B, T]`."""

import dataclasses
import shlex
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlfuse import ops

Pair = tuple[Tensor, Tensor]


def grpo(
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Any,
    epsilon: float = 1e-6,
    norm_adv_by_std_in_grpo: bool | None = None,
    config: Any = None,
    **_: Any,
) -> Pair:
    by_std = norm_adv_by_std_in_grpo
    if by_std is None:  # verl passes this argument to its own GRPO only
        by_std = config is None or config.get("norm_adv_by_std_in_grpo", True)
    estimator = "grpo" if by_std else "dr_grpo"
    advantages = _against_group(token_level_rewards, response_mask, index, estimator, epsilon)
    return advantages, advantages


def rloo(token_level_rewards: Tensor, response_mask: Tensor, index: Any, **_: Any) -> Pair:
    advantages = _against_group(token_level_rewards, response_mask, index, "rloo")
    return advantages, advantages


def reinforce_plus_plus(
    token_level_rewards: Tensor, response_mask: Tensor, config: Any, **_: Any
) -> Pair:
    returns = ops.discounted_returns(token_level_rewards, response_mask, gamma=config.gamma)
    return ops.masked_whiten(returns, response_mask), returns


def reinforce_plus_plus_baseline(
    token_level_rewards: Tensor, response_mask: Tensor, index: Any, **_: Any
) -> Pair:
    centred = _against_group(token_level_rewards, response_mask, index, "dr_grpo")
    advantages = ops.masked_whiten(centred, response_mask)
    return advantages, advantages


def adpo(
    token_level_rewards: Tensor, response_mask: Tensor, index: Any, config: Any = None, **_: Any
) -> Pair:
    """On-policy ADPO's gradient, found here since only the estimator sees whole groups."""
    rewards = _row_rewards(token_level_rewards, response_mask)
    any_logprobs = rewards.new_zeros(response_mask.shape)
    advantages, _loss = ops.adpo_advantages(
        any_logprobs, None, rewards, index, response_mask, objective=_adpo_objective(config)
    )
    return advantages, advantages


def _adpo_objective(config: Any) -> ops.ADPO:
    options = dict((None if config is None else config.get("adpo", None)) or {})
    settings = " ".join(shlex.quote(f"algorithm.{key}={x}") for key, x in options.items())
    mode = options.pop("anchor_update_mode", "on_policy")
    if mode != "on_policy":
        raise ValueError(
            f"algorithm.adpo.anchor_update_mode={mode} needs an anchor apart from the policy, and "
            "verl shows neither log-probs to an estimator nor groups to a loss. Use "
            "rlfuse.integrations.trl.ADPOTrainer or, with your model and verl's Parquet file:\n"
            f"  rlfuse train model.path=MODEL data.train=FILE algorithm.name=adpo {settings}"
        )
    if options.get("beta_anchor_kl"):
        raise ValueError("algorithm.adpo.beta_anchor_kl has no effect on-policy, so it must be 0")
    known = [field.name for field in dataclasses.fields(ops.ADPO)]
    if unknown := sorted(set(options) - set(known)):
        raise ValueError(f"algorithm.adpo takes {', '.join(known)}, got {', '.join(unknown)}")
    return ops.ADPO(**options)


def _row_rewards(token_rewards: Tensor, mask: Tensor) -> Tensor:
    """A finite reward under the mask counts: verl puts it on the last token, even a tool's."""
    wide = torch.promote_types(token_rewards.dtype, torch.float32)
    sums = token_rewards.sum(-1, dtype=wide)
    if sums.isfinite().all():  # Then so is every term.
        return sums
    return torch.where((mask != 0) | token_rewards.isfinite(), token_rewards, 0).sum(-1, dtype=wide)


def _against_group(
    token_rewards: Tensor, mask: Tensor, index: Any, estimator: str, eps: float = 0.0
) -> Tensor:
    rewards = _row_rewards(token_rewards, mask)
    ids = index.tolist() if hasattr(index, "tolist") else list(index)
    advantages = ops.group_advantages(rewards, ids, estimator=estimator, eps=eps)
    # verl measures a group of one against a mean of 0 and a deviation of 1.
    sizes = Counter(ids)
    if 1 in sizes.values():
        alone = torch.tensor([sizes[i] == 1 for i in ids], device=rewards.device)
        own = rewards / (1 + eps) if estimator == "grpo" else rewards
        advantages = torch.where(alone & rewards.isfinite(), own, advantages)
    return torch.where(mask.bool(), advantages[:, None], 0)


ESTIMATORS: dict[str, Callable[..., Pair]] = {
    "grpo": grpo,
    "rloo": rloo,
    "reinforce_plus_plus": reinforce_plus_plus,
    "reinforce_plus_plus_baseline": reinforce_plus_plus_baseline,
    "adpo": adpo,
}
