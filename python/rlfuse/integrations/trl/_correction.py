"""TRL's correction for the gap between vLLM's log-probs and the learner's."""

import math
from typing import Any

import torch
from torch import Tensor

from rlfuse.integrations._masked import row_sum
from rlfuse.integrations.trl._metrics import Tally

_MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")


def sampler_ratio(
    trainer: Any, old: Tensor, inputs: dict[str, Any], live: Tensor, tally: Tally
) -> Tensor:
    """The weights, `[B, T]` or `[B, 1]`. TRL's metrics of them go to `tally`."""
    mode = trainer.vllm_importance_sampling_mode
    if mode not in _MODES:
        raise ValueError(f"vllm_importance_sampling_mode must be one of {_MODES}, got {mode!r}")
    low, high = trainer.vllm_importance_sampling_clip_min, trainer.vllm_importance_sampling_clip_max
    low, high = 0.0 if low is None else low, math.inf if high is None else high

    sampled = inputs["sampling_per_token_logps"]
    known = live & ~sampled.isnan()
    gap = torch.where(known, old - sampled, 0)
    raw = (row_sum(gap, live) if mode.startswith("sequence") else gap).exp()
    outside = (raw < low) | (raw > high)
    weights = raw.clamp(low, high) if mode.endswith("truncate") else torch.where(outside, 0, raw)

    tally.mean_of_ranks("sampling/sampling_logp_difference/mean", gap.abs(), known)
    tally.extreme("sampling/sampling_logp_difference/max", gap.abs(), 1, known)
    for prefix, ratio in (("sampling/", weights), ("sampling/raw_", raw)):
        tally.extreme(f"{prefix}importance_sampling_ratio/min", ratio, -1)
        tally.mean_of_ranks(f"{prefix}importance_sampling_ratio/mean", ratio)
        tally.extreme(f"{prefix}importance_sampling_ratio/max", ratio, 1)
    tally.mean("sampling/frac_modified_importance_sampling_ratio", outside)
    return weights
