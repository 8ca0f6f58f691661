"""The `loss_type` names that TRL and Liger share, as options of `policy_loss`."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlfuse.integrations._masked import row_mean, row_sum
from rlfuse.ops import CISPO, PPO, SAPO, Reinforce, Tokens

CLIPPED = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo")
LOSS_TYPES = (*CLIPPED, "cispo", "sapo", "vespo")
BY_GLOBAL_TOKENS = ("dapo", "cispo", "vespo")
_VESPO_LOG_RANGE = (math.log(1e-8), 20.0)


@dataclass(frozen=True, kw_only=True)
class LossType:
    name: str
    level: str
    epsilon_low: float
    epsilon_high: float
    delta: float | None
    max_completion_length: int | None
    sapo_temperatures: tuple[float, float]  # this and the next two: (positive, negative)
    vespo_k: tuple[float, float]
    vespo_lambda: tuple[float, float]
    vespo_drops_rejected: bool  # TRL leaves out tokens whose correction is 0, and Liger doesn't

    def __post_init__(self) -> None:
        if self.name not in LOSS_TYPES:
            raise ValueError(f"loss_type must be one of {LOSS_TYPES}, got {self.name!r}")
        if self.level not in ("token", "sequence"):
            raise ValueError(
                f"importance_sampling_level must be 'token' or 'sequence', got {self.level!r}"
            )
        if self.name == "dr_grpo" and self.max_completion_length is None:
            raise ValueError("max_completion_length must be given with loss_type 'dr_grpo'")

    def reduction(self, live: Tensor, global_tokens: Tensor | None) -> tuple[str, Tensor | float]:
        """The reduction and its denominator. Rows with no live token count as rows."""
        if self.name in BY_GLOBAL_TOKENS:
            assert global_tokens is not None
            return "token-mean", global_tokens
        if self.name == "bnpo":
            return "token-mean", live.sum()
        if self.name == "dr_grpo":
            assert self.max_completion_length is not None
            return "token-mean", len(live) * self.max_completion_length
        return "seq-mean-token-sum" if self.name == "luspo" else "seq-mean-token-mean", len(live)

    def objective(
        self, live: Tensor, sampler_ratio: Tensor | None, on_policy: bool
    ) -> dict[str, Any]:
        """`objective` and `token_weights`, given the sampler's correction, `[B, T]` or `[B, 1]`."""
        if self.name == "vespo":
            if on_policy and sampler_ratio is None:
                return {"objective": Reinforce()}  # every sequence's weight is 1

            def vespo(t: Tokens) -> Tensor:
                weight = self.vespo_weight(t.log_ratio, t.advantages, t.mask, sampler_ratio)
                return -weight * t.advantages * t.logprobs

            kept = None if sampler_ratio is None else self._vespo_tokens(live, sampler_ratio)
            return {"objective": vespo, "token_weights": kept}
        if sampler_ratio is not None and self.level == "sequence" and self.name != "cispo":
            # The hosts spread a sequence's gradient evenly over its tokens, whatever their weights.
            sampler_ratio = row_mean(sampler_ratio, live)
        return {"objective": self._ratio_objective(), "token_weights": sampler_ratio}

    def _ratio_objective(self) -> Any:
        low, high, level = self.epsilon_low, self.epsilon_high, self.level
        if self.name == "sapo":
            positive, negative = self.sapo_temperatures
            return SAPO(tau_pos=positive, tau_neg=negative, level=level)
        if self.name == "cispo":
            if high >= 1:  # the hosts' epsilon_high is the cap itself
                return CISPO(clip_low=None, clip_high=high - 1, level=level)
            return self._cispo_capped_below_one
        if self.delta is None or self.delta >= 1 + high:
            return PPO(clip_low=low, clip_high=high, max_ratio=self.delta, level=level)
        return self._ppo_capped_inside_its_clip

    def _cispo_capped_below_one(self, t: Tokens) -> Tensor:
        weight = self.ratio(t.log_ratio, t.mask).detach().clamp(max=self.epsilon_high)
        return -weight * t.advantages * t.logprobs

    def _ppo_capped_inside_its_clip(self, t: Tokens) -> Tensor:
        ratio = self.ratio(t.log_ratio, t.mask)
        clipped = ratio.clamp(1 - self.epsilon_low, 1 + self.epsilon_high)
        return torch.maximum(-t.advantages * ratio.clamp(max=self.delta), -t.advantages * clipped)

    def ratio(self, log_ratio: Tensor, live: Tensor) -> Tensor:
        """`[B, T]`, or `[B, 1]` at the sequence level."""
        log_ratio = row_mean(log_ratio, live) if self.level == "sequence" else log_ratio
        return log_ratio.clamp(-20, 20).exp()

    def clipped(self, ratio: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor]:
        """What the hosts count as clipped from below and from above."""
        low, high = -math.inf, math.inf
        if self.name in CLIPPED:
            low, high = 1 - self.epsilon_low, 1 + self.epsilon_high
        elif self.name == "cispo":
            high = self.epsilon_high
        return (ratio < low) & (advantages < 0), (ratio > high) & (advantages > 0)

    def vespo_weight(
        self, log_ratio: Tensor, advantages: Tensor, live: Tensor, sampler_ratio: Tensor | None
    ) -> Tensor:
        """`w^k exp(lambda (1 - w))`, where `w` takes in the sampler's correction too."""
        live = self._vespo_tokens(live, sampler_ratio) != 0
        log_w = row_sum(log_ratio.detach().clamp(-20, 20), live)
        if sampler_ratio is not None:
            correction = sampler_ratio.log().clamp(*_VESPO_LOG_RANGE)
            log_w = log_w + (correction if correction.shape[1] == 1 else row_sum(correction, live))
        log_w = log_w.clamp(*_VESPO_LOG_RANGE)
        k = torch.where(advantages >= 0, *self.vespo_k)
        lam = torch.where(advantages >= 0, *self.vespo_lambda).clamp(min=1e-4)
        return (k * log_w - lam * log_w.expm1()).exp()

    def _vespo_tokens(self, live: Tensor, sampler_ratio: Tensor | None) -> Tensor:
        if self.vespo_drops_rejected and sampler_ratio is not None:
            live = live & (sampler_ratio != 0)
        return live.float()
