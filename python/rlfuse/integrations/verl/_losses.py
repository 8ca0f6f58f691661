"""verl's policy losses: its config in, its metric keys out."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlfuse import ops
from rlfuse.integrations._masked import row_mean, token_mean

_MODES = (
    "token-mean",
    "token-sum",
    "seq-mean-token-sum",
    "seq-mean-token-sum-norm",
    "seq-mean-token-mean",
)
_CLIP, _KL, _CLIP_LOWER = "actor/pg_clipfrac", "actor/ppo_kl", "actor/pg_clipfrac_lower"

Result = tuple[Tensor, dict[str, Tensor]]
LOSSES: dict[str, Callable[..., tuple[Tensor, dict[str, float]]]] = {}


@dataclasses.dataclass(frozen=True)
class _LossInputs:
    """One micro-batch, as verl hands it to a policy loss."""

    old: Tensor
    logprobs: Tensor
    advantages: Tensor
    mask: Tensor
    mode: str
    config: Any
    weights: Tensor | None

    @property
    def clips(self) -> dict[str, Any]:
        config = self.config
        sides = {"clip_low": config.clip_ratio_low, "clip_high": config.clip_ratio_high}
        return {side: config.clip_ratio if x is None else x for side, x in sides.items()}

    def run(self, objective: Any, mode: str | None = None) -> ops.Loss:
        reduction, denominator, factor = self._reduction(mode or self.mode)
        out = ops.policy_loss(
            self.logprobs,
            self.old,
            self.advantages,
            self.mask,
            objective=objective,
            token_weights=self.weights,
            reduction=reduction,
            denominator=denominator,
        )
        return out if factor == 1 else dataclasses.replace(out, loss=out.loss * factor)

    def _reduction(self, mode: str) -> tuple[str, Any, float]:
        if mode not in _MODES:
            raise ValueError(f"loss_agg_mode must be one of {_MODES}, got {mode!r}")
        info = self.config.global_batch_info
        ranks = info.get("dp_size", 1)
        if mode == "token-sum":
            return "token-mean", 1 / ranks, 1
        key = "batch_num_tokens" if mode == "token-mean" else "global_batch_size"
        count = info.get(key)
        if count is None and ranks > 1:
            raise ValueError(f"global_batch_info must hold {key} when dp_size is {ranks}")
        denominator = None if count is None else count / ranks
        if mode != "seq-mean-token-sum-norm":
            return mode, denominator, 1
        horizon = info.get("loss_scale_factor")
        horizon = self.mask.shape[-1] if horizon is None else horizon
        return "seq-mean-token-sum", denominator, 1 / horizon


def _register(name: str, default_mode: str = "token-mean") -> Callable[[Any], Any]:
    def register(compute: Callable[[_LossInputs], Result]) -> Callable[[_LossInputs], Result]:
        def policy_loss(
            old_log_prob: Tensor,
            log_prob: Tensor,
            advantages: Tensor,
            response_mask: Tensor,
            loss_agg_mode: str = default_mode,
            config: Any = None,
            rollout_is_weights: Tensor | None = None,
        ) -> tuple[Tensor, dict[str, float]]:
            if config is None:
                raise ValueError(f"config must be the actor's config for rlfuse_{name}, got None")
            tensors = old_log_prob, log_prob, advantages, response_mask
            loss, metrics = compute(
                _LossInputs(*tensors, loss_agg_mode, config, rollout_is_weights)
            )
            values = torch.stack(list(metrics.values())).tolist() if metrics else []
            return loss, dict(zip(metrics, values, strict=True))

        LOSSES[name] = policy_loss
        return compute

    return register


def _with_clip_metrics(out: ops.Loss) -> Result:
    keys = {_CLIP: "clip_fraction", _KL: "approx_kl", _CLIP_LOWER: "dual_clip_fraction"}
    return out.loss, {theirs: out.metrics[ours] for theirs, ours in keys.items()}


@_register("vanilla")
def _vanilla(call: _LossInputs) -> Result:
    dual_clip = call.config.get("clip_ratio_c", 3.0)
    return _with_clip_metrics(call.run(ops.PPO(**call.clips, dual_clip=dual_clip)))


@_register("gspo", "seq-mean-token-mean")
def _gspo(call: _LossInputs) -> Result:
    return _with_clip_metrics(call.run(ops.GSPO(**call.clips)))


@_register("cispo")
def _cispo(call: _LossInputs) -> Result:
    return _with_clip_metrics(call.run(ops.CISPO(**call.clips)))


@_register("sapo")
def _sapo(call: _LossInputs) -> Result:
    objective = ops.SAPO(tau_pos=call.config.tau_pos, tau_neg=call.config.tau_neg)
    return _with_clip_metrics(call.run(objective, "seq-mean-token-mean"))


@_register("gpg")
def _gpg(call: _LossInputs) -> Result:
    return call.run(ops.Reinforce()).loss, {}


@_register("adpo")
def _adpo(call: _LossInputs) -> Result:
    """The estimator of the same name has already divided by the batch's groups."""
    out = call.run(ops.Reinforce(), "token-sum")
    return out.loss, {_KL: out.metrics["approx_kl"]}


@_register("dro")
def _dro(call: _LossInputs) -> Result:
    beta = call.config.policy_loss.dro_beta
    if beta is None or beta <= 0:
        raise ValueError(f"policy_loss.dro_beta must be above 0 for rlfuse_dro, got {beta}")
    out = call.run(ops.DRO(beta=beta))
    return out.loss, {_KL: out.metrics["approx_kl"]}


@_register("dppo_tv")
def _dppo(call: _LossInputs, divergence: str = "tv") -> Result:
    cap = call.config.get("clip_ratio_c", 20.0)
    objective = ops.DPPO(divergence=divergence, **call.clips, max_ratio=cap)
    # verl's metrics count an advantage of 0 as negative, so the size moves into the weights.
    signs, sizes = torch.where(call.advantages > 0, 1.0, -1.0), call.advantages.abs()
    weights = sizes if call.weights is None else sizes * call.weights
    out = dataclasses.replace(call, advantages=signs, weights=weights).run(objective)
    loss, metrics = _with_clip_metrics(out)

    logprobs = call.logprobs.detach()
    capped = (call.mask != 0) & (logprobs - call.old > math.log(cap))
    among = ops.policy_loss(logprobs, call.old, signs, capped, objective=objective).metrics
    kept = among["live_tokens"] * (1 - among["clip_fraction"])
    return loss, {**metrics, _CLIP_LOWER: kept / out.metrics["live_tokens"].clamp(min=1)}


@_register("dppo_kl")
def _dppo_kl(call: _LossInputs) -> Result:
    return _dppo(call, "kl")


@_register("geo_mean")
def _geo_mean(call: _LossInputs) -> Result:
    """verl clips by each token's sign, but scales by the row's mean advantage."""
    live, advantages, clips = call.mask != 0, call.advantages, call.clips
    scale = row_mean(advantages, live)
    if call.weights is not None:
        scale = scale * row_mean((call.weights + 1e-10).log(), live).exp()
    signs = torch.where(advantages < 0, -1.0, 1.0)
    log_ratio = call.logprobs.float() - call.old.detach()
    out = ops.policy_loss(
        log_ratio * (advantages != 0),
        torch.zeros_like(log_ratio),
        signs,
        live,
        objective=ops.GMPO(**clips),
        token_weights=signs * scale,
        reduction="seq-mean-token-mean",
        denominator=len(live),
    )
    outside = (log_ratio < -clips["clip_low"]) | (log_ratio > clips["clip_high"])
    return out.loss, {
        _CLIP: token_mean(outside & (advantages > 0), live),
        _KL: token_mean(-log_ratio.detach(), live),
        _CLIP_LOWER: token_mean(outside & (advantages < 0), live),
    }
