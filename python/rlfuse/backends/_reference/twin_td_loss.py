"""Two critics' squared errors against one bootstrapped target."""

import torch
from torch import Tensor

from rlfuse.backends._interface import Denominator, TdInputs
from rlfuse.backends._reference.token_loss import reciprocal
from rlfuse.backends._segments import Sequences, grand_total


def twin_td_loss(
    inputs: TdInputs,
    gamma: float,
    fixed_alpha: float,
    denominator: Denominator,
    loss: Tensor,
    slopes: Tensor | None,
    summary: Tensor,
) -> None:
    batch = Sequences(inputs.values[:1], inputs.mask, None)
    future = torch.minimum(*map(batch.read, inputs.next_values.split(1)))
    if inputs.next_logprobs is not None:
        alpha: Tensor | float = fixed_alpha
        if inputs.alpha is not None:
            alpha = torch.where(inputs.alpha >= 0, inputs.alpha.to(future.dtype), torch.nan)
        future = future - alpha * batch.read(inputs.next_logprobs)
    if inputs.terminated is not None:
        future = torch.where(inputs.terminated != 0, 0, future)
    target = batch.read(batch.read(inputs.rewards) + gamma * future)
    values = torch.cat([batch.read(critic) for critic in inputs.values.split(1)])
    errors = values - target

    count = grand_total(batch.read(batch.live))
    scale = reciprocal(denominator, count)
    loss.copy_(scale * grand_total(errors.square()) / 2)
    if slopes is not None:
        slopes.copy_(errors)
    means = (grand_total(x) / count.clamp(min=1) for x in (values / 2, target, errors.abs() / 2))
    summary.copy_(torch.stack([scale, count, count, *means]))
