"""Liger's fused linear GRPO loss on our kernels. Liger itself need not be installed."""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlfuse import ops
from rlfuse.integrations._loss_types import BY_GLOBAL_TOKENS, LossType
from rlfuse.integrations._masked import token_mean

__all__ = ["LigerFusedLinearGRPOLoss"]


class LigerFusedLinearGRPOLoss(nn.Module):
    """Takes and returns what `liger_kernel.chunked_loss.LigerFusedLinearGRPOLoss` does.

    `compiled` and `chunk_size` tune Liger's own implementation: here nothing needs compiling, and
    the op sizes its chunks. `sample_below` samples the gradient, as in `rlfuse.linear_logprobs`.
    """

    def __init__(
        self,
        beta: float = 0.04,
        compiled: bool = True,
        use_ref_model: bool = True,
        chunk_size: int = 1,
        epsilon_low: float = 0.2,
        epsilon_high: float = 0.2,
        loss_type: str = "dapo",
        max_completion_length: int | None = None,
        importance_sampling_level: str = "token",
        sapo_temperature_pos: float = 1.0,
        sapo_temperature_neg: float = 1.05,
        temperature: float = 1.0,
        delta: float | None = None,
        use_bias_correction_kl: bool = False,
        vespo_k_pos: float = 2.0,
        vespo_lambda_pos: float = 3.0,
        vespo_k_neg: float = 3.0,
        vespo_lambda_neg: float = 2.0,
        *,
        sample_below: float | None = None,
    ) -> None:
        super().__init__()
        for name, value in (
            ("sapo_temperature_pos", sapo_temperature_pos),
            ("sapo_temperature_neg", sapo_temperature_neg),
            ("delta", delta),
        ):
            if value is not None and value <= 0:
                raise ValueError(f"{name} must be above 0, got {value}")
        if sample_below is not None:
            ops.check_sample_below(sample_below)
        if chunk_size != 1:
            warnings.warn(f"rlfuse sizes its own chunks: {chunk_size=} is unused", stacklevel=2)
        # Attributes, as in Liger, since callers schedule them between steps.
        self.beta, self.use_ref_model, self.temperature = beta, use_ref_model, temperature
        self.epsilon_low, self.epsilon_high, self.delta = epsilon_low, epsilon_high, delta
        self.loss_type, self.max_completion_length = loss_type, max_completion_length
        self.importance_sampling_level = importance_sampling_level
        self.use_bias_correction_kl = use_bias_correction_kl
        self.sapo_temperature_pos = sapo_temperature_pos
        self.sapo_temperature_neg = sapo_temperature_neg
        self.vespo_k_pos, self.vespo_lambda_pos = vespo_k_pos, vespo_lambda_pos
        self.vespo_k_neg, self.vespo_lambda_neg = vespo_k_neg, vespo_lambda_neg
        self.compiled, self.chunk_size, self.sample_below = compiled, chunk_size, sample_below
        self._describe()

    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        selected_token_ids: Tensor,
        attention_mask: Tensor,
        advantages: Tensor,
        bias: Tensor | None = None,
        ref_per_token_logps: Tensor | None = None,
        old_per_token_logps: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        vllm_is_ratio: Tensor | None = None,
        num_items_in_batch: Tensor | float | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return the loss and `(kl, clip fraction)`, without `kl` when `beta` is 0."""
        kind, live, old = self._describe(), attention_mask != 0, old_per_token_logps
        if live.ndim != 2 or advantages.shape != live.shape[:1]:
            raise ValueError(
                "attention_mask must be [B, T] and advantages [B], "
                f"got {list(live.shape)} and {list(advantages.shape)}"
            )
        advantages = advantages[:, None]
        reference = self._reference(
            ref_per_token_logps, ref_input, ref_weight, ref_bias, selected_token_ids, live
        )
        tokens = _global_tokens(live, num_items_in_batch) if kind.name in BY_GLOBAL_TOKENS else None
        reduction, denominator = kind.reduction(live, tokens)
        options = kind.objective(live, _per_row_or_token(vllm_is_ratio, live), old is None)
        options.update(reduction=reduction, denominator=denominator)
        head = (_input, lin_weight, selected_token_ids)
        head_options: dict[str, Any] = {
            "bias": bias,
            "temperature": self.temperature,
            "sample_below": self.sample_below,
        }

        if reference is not None and self.use_bias_correction_kl and kind.level == "sequence":
            # Liger weights the KL by the sequence's ratio, and `KLPenalty` by the token's.
            logprobs = ops.linear_logprobs(*head, live, **head_options).logprobs
            ratio = kind.ratio(logprobs - (logprobs if old is None else old).detach(), live)
            penalty = ops.token_kl(logprobs, reference, live) * ratio
            loss = ops.policy_loss(logprobs, old, advantages, live, **options).loss
            options.update(objective=lambda _: self.beta * penalty, token_weights=None)
            loss = loss + ops.policy_loss(logprobs, old, advantages, live, **options).loss
            kl = token_mean(penalty.detach(), live)
        else:
            if reference is not None:
                options["ref_logprobs"] = reference
                options["kl"] = ops.KLPenalty(
                    coef=self.beta, ratio_weighted=self.use_bias_correction_kl
                )
            out = ops.linear_policy_loss(*head, old, advantages, live, **head_options | options)
            assert out.logprobs is not None
            loss, kl = out.loss, out.metrics.get("kl", out.loss.new_zeros(()))
            ratio = kind.ratio(out.logprobs - (out.logprobs if old is None else old), live)

        low, high = kind.clipped(ratio.detach(), advantages)
        clip_fraction = token_mean(low | high, live)
        return loss, (kl, clip_fraction) if self.beta else (clip_fraction,)

    def _describe(self) -> LossType:
        level = self.importance_sampling_level
        if level == "sequence" and self.loss_type in ("cispo", "sapo", "vespo"):
            raise ValueError(
                f"importance_sampling_level must be 'token' with loss_type {self.loss_type!r}"
            )
        return LossType(
            name=self.loss_type,
            level=level,
            epsilon_low=self.epsilon_low,
            epsilon_high=self.epsilon_high,
            delta=self.delta,
            max_completion_length=self.max_completion_length,
            sapo_temperatures=(self.sapo_temperature_pos, self.sapo_temperature_neg),
            vespo_k=(self.vespo_k_pos, self.vespo_k_neg),
            vespo_lambda=(self.vespo_lambda_pos, self.vespo_lambda_neg),
            vespo_drops_rejected=False,
        )

    @torch.no_grad()
    def _reference(
        self,
        logprobs: Tensor | None,
        hidden: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        targets: Tensor,
        live: Tensor,
    ) -> Tensor | None:
        if not (self.use_ref_model and self.beta):
            return None
        if logprobs is not None:
            return logprobs
        if hidden is None or weight is None:
            raise ValueError("use_ref_model needs ref_per_token_logps, or ref_input and ref_weight")
        return ops.linear_logprobs(
            hidden, weight, targets, live, bias=bias, temperature=self.temperature
        ).logprobs


def _per_row_or_token(ratio: Tensor | None, live: Tensor) -> Tensor | None:
    if ratio is None:
        return None
    rows, width = live.shape
    if ratio.shape not in ((rows,), (rows, 1), (rows, width)):
        raise ValueError(
            f"vllm_is_ratio must be [{rows}], [{rows}, 1] or [{rows}, {width}], "
            f"got {list(ratio.shape)}"
        )
    return ratio.detach().reshape(rows, -1)


def _global_tokens(live: Tensor, given: Tensor | float | None) -> Tensor:
    """The batch's live tokens per rank, since the ranks' gradients are averaged."""
    distributed = dist.is_available() and dist.is_initialized()
    count = torch.as_tensor(live.sum() if given is None else given, device=live.device).float()
    if given is None and distributed:
        dist.all_reduce(count)
    return (count.reshape(()) / (dist.get_world_size() if distributed else 1)).clamp(min=1)
