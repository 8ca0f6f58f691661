"""Token losses and advantages."""

from functools import cache, partial
from types import SimpleNamespace as Inputs
from typing import Any

import numpy as np
import torch
from torch import Tensor

import rlfuse
from works.base import Work, ours, sized, with_one_thread

LARGE = sized(cpu=(256, 4096), gpu=(256, 4096), tiny=(16, 32))
MANY = sized(cpu=(4096, 1024), gpu=(4096, 1024), tiny=(16, 32))
SMALL = (8, 128)
GROUP = 8
PPO, KL = rlfuse.PPO(dual_clip=3.0), rlfuse.KLPenalty(coef=0.05, max_value=10.0)


def make_inputs(rows: int, length: int) -> Inputs:
    """As verl has them: an int64 mask, per-token advantages and rewards, and strings for ids."""
    logprobs = -3 * torch.rand(rows, length)
    x = Inputs(logprobs=logprobs, leaves=[logprobs], rewards=torch.randn(rows))
    x.old, x.ref, x.values = logprobs + 0.1 * torch.randn(3, rows, length)
    x.anchor = logprobs + torch.randn(rows, length) / length
    lengths = torch.randint(length // 2, length + 1, (rows, 1))
    x.mask = (torch.arange(length) < lengths).long()
    x.advantages = x.rewards[:, None] * x.mask
    x.token_rewards = x.rewards[:, None] * (torch.arange(length) == lengths - 1)
    x.ids = np.array([f"prompt-{i // GROUP}" for i in range(rows)], dtype=object)
    logprobs.requires_grad_()
    return x


def policy_loss(x: Inputs) -> Tensor:
    out = rlfuse.policy_loss(
        x.logprobs, x.old, x.advantages, x.mask, objective=PPO, ref_logprobs=x.ref, kl=KL
    )
    torch.stack(list(out.metrics.values())).tolist()  # verl hands back floats, so we do too.
    return out.loss


@cache
def _verl() -> tuple[Any, Any]:
    from verl.trainer.ppo import core_algos
    from verl.workers.config import ActorConfig

    return core_algos, ActorConfig(strategy="fsdp", rollout_n=1, use_dynamic_bsz=True)


def verl_policy_loss(x: Inputs) -> Tensor:
    algos, config = _verl()
    loss, _ = algos.compute_policy_loss_vanilla(
        x.old, x.logprobs, x.advantages, x.mask, config=config
    )
    return loss + KL.coef * algos.agg_loss(
        algos.kl_penalty(x.logprobs, x.ref, "k3"), x.mask, "token-mean"
    )


def plain_policy_loss(x: Inputs) -> Tensor:
    """No metrics, which favours it."""
    ratio, gap = (x.logprobs - x.old).exp(), x.ref - x.logprobs
    losses = torch.maximum(-x.advantages * ratio, -x.advantages * ratio.clamp(0.8, 1.2))
    losses = torch.where(x.advantages < 0, losses.minimum(-3 * x.advantages), losses)
    return ((losses + KL.coef * (gap.exp() - gap - 1)) * x.mask).sum() / x.mask.sum()


def adpo_loss(x: Inputs) -> Tensor:
    return rlfuse.adpo_loss(x.logprobs, x.anchor, x.rewards, GROUP, x.mask).loss


def reference(function: Any, x: Inputs) -> Tensor:
    with rlfuse.use_backend("reference"):
        return function(x)


def plain_adpo_loss(x: Inputs) -> Tensor:
    """Consecutive groups of one size, with no metrics and no anchor KL, which favours it."""
    u, rewards = (
        ((x.logprobs - x.anchor) * x.mask).sum(1).view(-1, GROUP),
        x.rewards.view(-1, GROUP),
    )
    q = ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-8) / 0.5).softmax(1)
    tau = 0.8 * (1 - 0.5 * torch.special.entr(q).sum(1, True) / np.log(GROUP))
    return -(q * (u / tau).log_softmax(1)).sum(1).mean()


def gae(x: Inputs) -> Tensor:
    """Whitened, as verl's is."""
    return rlfuse.masked_whiten(unwhitened_gae(x), x.mask)


def unwhitened_gae(x: Inputs) -> Tensor:
    return rlfuse.gae(x.token_rewards, x.values, x.mask, gamma=0.99, lam=0.95)[0]


def verl_gae(x: Inputs) -> Tensor:
    return _verl()[0].compute_gae_advantage_return(x.token_rewards, x.values, x.mask, 0.99, 0.95)[0]


def grpo(x: Inputs) -> Tensor:
    return verl_estimator("rlfuse_grpo", x)


def verl_estimator(name: str, x: Inputs) -> Tensor:
    estimator = _verl()[0].get_adv_estimator_fn(name)
    return estimator(
        token_level_rewards=x.token_rewards, response_mask=x.mask, index=x.ids, config=None
    )[0]


def work(title: str, shape: tuple[int, ...], contestants: dict[str, Any]) -> Work:
    return Work(f"{title}, {shape[0]:,} x {shape[1]:,}", partial(make_inputs, *shape), contestants)


def policy_contestants() -> dict[str, Any]:
    compiled = torch.compile(plain_policy_loss, dynamic=False)
    return {
        **ours(policy_loss),
        "verl": verl_policy_loss,
        "eager": plain_policy_loss,
        "torch.compile": compiled,
    }


WORKS = {
    "policy-large": work(
        "`policy_loss` with k3 and metrics",
        LARGE,
        policy_contestants() | with_one_thread(policy_loss),
    ),
    "policy-small": work("`policy_loss` with k3 and metrics", SMALL, policy_contestants()),
    "adpo": work(
        "`adpo_loss`",
        LARGE,
        {
            **ours(adpo_loss),
            "reference": partial(reference, adpo_loss),
            "eager": plain_adpo_loss,
            "torch.compile": torch.compile(plain_adpo_loss, dynamic=False),
        },
    ),
    "gae": work(
        "`gae` and `masked_whiten`",
        LARGE,
        {**ours(gae), "verl": verl_gae, "(gae alone)": unwhitened_gae},
    ),
    "grpo": work(
        "verl's GRPO estimator",
        MANY,
        {
            **ours(grpo),
            **{
                f"verl, {name}": partial(verl_estimator, name)
                for name in ("grpo", "grpo_vectorized")
            },
        },
    ),
}
