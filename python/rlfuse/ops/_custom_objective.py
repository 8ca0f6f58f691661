"""Objectives written as plain torch functions."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rlfuse.backends import LOG_RATIO_LIMIT, Reduction, Sequences, grand_total, token_shares
from rlfuse.ops import _inputs
from rlfuse.ops._token_loss import TokenLoss


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """What a custom objective is given: `[B, T]` tensors (`[1, N]` if packed), 0 under the mask."""

    logprobs: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    mask: Tensor
    _sequences: Sequences = field(repr=False)

    @property
    def log_ratio(self) -> Tensor:
        return self.logprobs - self.old_logprobs

    @property
    def ratio(self) -> Tensor:
        """`exp(clamp(log_ratio, -20, 20))`."""
        return self.log_ratio.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT).exp()

    def sequence_sum(self, x: Tensor) -> Tensor:
        """For each token, the sum of `x` over its sequence's live tokens."""
        return self._sequences.total(x)

    def sequence_mean(self, x: Tensor) -> Tensor:
        """For each token, the mean of `x` over its sequence's live tokens."""
        return self._sequences.total(x) / self._sequences.total(self.mask).clamp(min=1)


CustomObjective = Callable[[Tokens], Tensor]


def evaluate(objective: CustomObjective, call: TokenLoss) -> Tensor:
    """The objective's part of the loss, weighted and reduced as the kernels would."""
    inputs = call.inputs
    assert inputs.advantages is not None
    sequences = Sequences(inputs.current, inputs.mask, inputs.cu_seqlens)
    logprobs = sequences.read(inputs.current)
    tokens = Tokens(
        logprobs=logprobs,
        old_logprobs=logprobs.detach() if inputs.old is None else sequences.read(inputs.old),
        advantages=sequences.read(inputs.advantages),
        mask=sequences.live,
        _sequences=sequences,
    )
    name = "the objective's result"
    value = _inputs.shaped(name, _inputs.floats(name, objective(tokens), logprobs), logprobs.shape)
    broken = tokens.log_ratio.isnan() | tokens.advantages.isnan()
    value = value * torch.where(broken, torch.nan, 1.0)
    if inputs.weights is not None:
        value = value * sequences.read(inputs.weights)
    shares, scale = token_shares(sequences, call.formula.reduction, call.denominator)
    value = sequences.read(value) * shares
    return scale * (value if call.formula.reduction == Reduction.NONE else grand_total(value))
