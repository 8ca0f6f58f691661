"""TRL's metrics, combined over ranks with one collective and one sync, and its vLLM correction."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlfuse import ops
from rlfuse.integrations._loss_types import CLIPPED, LossType
from rlfuse.integrations._masked import row_mean, row_sum
from rlfuse.integrations.trl._batch import Inputs, live_tokens, row_advantages

_MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")


class RankMetrics:
    """Each entry is a pair of numbers per rank, and a rule that combines the ranks' pairs."""

    def __init__(self, live: Tensor) -> None:
        self._live = live
        self._entries: dict[str, tuple[Tensor, Callable[[Tensor, Tensor], Tensor]]] = {}

    def mean(self, name: str, x: Tensor) -> None:
        """Over all ranks' live tokens, or over their rows if `x` is `[B, 1]`."""
        self._add(name, *self._sum_and_count(x, self._counted(x)), _pooled)

    def mean_of_ranks(self, name: str, x: Tensor, counted: Tensor | None = None) -> None:
        counted = self._counted(x) if counted is None else counted
        self._add(name, *self._sum_and_count(x, counted), _averaged)

    def extreme(self, name: str, x: Tensor, sign: int, counted: Tensor | None = None) -> None:
        """The largest for `sign` 1 and the least for -1. It is 0 where nothing counts."""
        counted = self._counted(x) if counted is None else counted
        best = torch.where(counted, sign * x, -torch.inf).amax()

        def combine(bests: Tensor, counts: Tensor) -> Tensor:
            return torch.where(counts.sum() > 0, sign * bests.amax(), 0)

        self._add(name, best, counted.sum(), combine)

    def read(self, accelerator: Any) -> dict[str, float]:
        pairs = torch.stack([pair for pair, _ in self._entries.values()])
        ranks = accelerator.gather(pairs[None]).cpu()
        return {
            name: combine(*ranks[:, i].unbind(1)).item()
            for i, (name, (_, combine)) in enumerate(self._entries.items())
        }

    def _counted(self, x: Tensor) -> Tensor:
        return torch.ones_like(x, dtype=torch.bool) if x.shape[1] == 1 else self._live

    def _sum_and_count(self, x: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
        return torch.where(counted, x, 0).sum(), counted.sum()

    def _add(
        self, name: str, value: Tensor, count: Tensor, combine: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        self._entries[name] = torch.stack([value.detach().float(), count.float()]), combine


def _pooled(sums: Tensor, counts: Tensor) -> Tensor:
    return sums.sum() / counts.sum().clamp(min=1)


def _averaged(sums: Tensor, counts: Tensor) -> Tensor:
    return (sums / counts.clamp(min=1)).mean()


def sampler_ratio(
    trainer: Any, old: Tensor, inputs: Inputs, metrics: RankMetrics | None = None
) -> Tensor:
    """Weights for the gap between vLLM's log-probs and the learner's, `[B, T]` or `[B, 1]`."""
    mode = trainer.vllm_importance_sampling_mode
    if mode not in _MODES:
        raise ValueError(f"vllm_importance_sampling_mode must be one of {_MODES}, got {mode!r}")
    low, high = trainer.vllm_importance_sampling_clip_min, trainer.vllm_importance_sampling_clip_max
    low, high = 0.0 if low is None else low, math.inf if high is None else high

    sampled, live = inputs["sampling_per_token_logps"], live_tokens(inputs)
    known = live & ~sampled.isnan()
    gap = torch.where(known, old - sampled, 0)
    raw = (row_sum(gap, live) if mode.startswith("sequence") else gap).exp()
    outside = (raw < low) | (raw > high)
    weights = raw.clamp(low, high) if mode.endswith("truncate") else torch.where(outside, 0, raw)
    if metrics is None:
        return weights

    metrics.mean_of_ranks("sampling/sampling_logp_difference/mean", gap.abs(), known)
    metrics.extreme("sampling/sampling_logp_difference/max", gap.abs(), 1, known)
    for prefix, ratio in (("sampling/", weights), ("sampling/raw_", raw)):
        metrics.extreme(f"{prefix}importance_sampling_ratio/min", ratio, -1)
        metrics.mean_of_ranks(f"{prefix}importance_sampling_ratio/mean", ratio)
        metrics.extreme(f"{prefix}importance_sampling_ratio/max", ratio, 1)
    metrics.mean("sampling/frac_modified_importance_sampling_ratio", outside)
    return weights


def loss_metrics(
    trainer: Any, kind: LossType | None, inputs: Inputs, logprobs: Tensor, entropy: Tensor
) -> RankMetrics:
    """What TRL's loss logs for a micro-batch. `kind` is None for an objective that isn't TRL's."""
    live, advantages = live_tokens(inputs), row_advantages(inputs)
    metrics, old = RankMetrics(live), inputs.get("old_per_token_logps")
    old = logprobs if old is None else old
    log_ratio = logprobs - old
    correction = sampler_ratio(trainer, old, inputs, metrics) if trainer._corrects_sampler else None
    if trainer.beta:
        kl = ops.token_kl(logprobs, inputs["ref_per_token_logps"], live)
        weighted = trainer.args.use_bias_correction_kl
        metrics.mean("kl", kl * log_ratio.clamp(-20, 20).exp() if weighted else kl)
    metrics.mean("entropy", entropy)
    if kind is None:
        return metrics

    ratio = kind.ratio(log_ratio, live)
    if kind.name == "vespo":
        weight = kind.vespo_weight(log_ratio, advantages, live, correction)
        metrics.mean("vespo/phi_seq_mean", weight)
    elif kind.name == "cispo":
        metrics.mean("cispo_clip_ratio", kind.clipped(ratio, advantages)[1])
    elif kind.name in CLIPPED:
        capped = ratio if kind.delta is None else ratio.clamp(max=kind.delta)
        low, high = kind.clipped(capped, advantages)
        for side, clipped in (("low", low), ("high", high), ("region", low | high)):
            metrics.mean(f"clip_ratio/{side}_mean", clipped)
        rows = live.any(1, keepdim=True) if low.shape[1] > 1 else None
        metrics.extreme("clip_ratio/low_min", row_mean(low, live), -1, rows)
        metrics.extreme("clip_ratio/high_max", row_mean(high, live), 1, rows)
    return metrics
