"""Advantages from groups of rewards, and from a critic."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlfuse.backends._interface import GaeInputs, GroupBaseline, Groups
from rlfuse.backends._segments import Segments, Sequences, grand_total, row_sums


class Moments(NamedTuple):
    n: Tensor  # per group
    std: Tensor  # per group, with n - 1
    centred: Tensor  # per row


def moments(rewards: Tensor, present: Tensor, groups: Segments) -> Moments:
    """Of the `present` rewards. Measured from the group's least, so equal rewards give exact 0."""
    count = groups.sum(present.to(rewards.dtype))
    least = groups.min(torch.where(present, rewards, torch.inf))
    shifted = torch.where(present, rewards - least[groups.index], 0)
    centred = torch.where(present, shifted - (groups.sum(shifted) / count)[groups.index], 0)
    return Moments(count, (groups.sum(centred**2) / (count - 1).clamp(min=1)).sqrt(), centred)


def group_advantages(
    rewards: Tensor, groups: Groups, baseline: int, eps: float, out: Tensor
) -> None:
    segments = Segments(groups.offsets, rewards.shape[0])
    rewards = rewards[groups.order]
    count, std, centred = moments(rewards, rewards.isfinite(), segments)
    factor = torch.ones_like(count)
    if baseline == GroupBaseline.GRPO:
        factor = 1 / (std + eps)
    elif baseline == GroupBaseline.RLOO:
        factor = count / (count - 1)
    out[groups.order] = torch.where(centred == 0, 0, centred * factor[segments.index])


def _scan_backwards(gain: Tensor, bias: Tensor) -> Tensor:
    """Solves c_t = bias_t + gain_t c_(t+1) by doubling. A zero gain stops even a NaN."""
    step = 1
    while step < gain.shape[1]:
        bias = bias + torch.where(gain == 0, 0, gain * pad(bias[:, step:], (0, step)))
        gain = gain * pad(gain[:, step:], (0, step))
        step *= 2
    return bias


def gae(inputs: GaeInputs, gamma: float, lam: float, advantages: Tensor, returns: Tensor) -> None:
    """A_t = delta_t + c_(t+1), where c is what a step hands to the live step before it.

    That is gamma lam A_t, plus the bootstrap gamma v_t unless `next_values` supplies it.
    """
    sequences = Sequences(inputs.rewards, inputs.mask, inputs.cu_seqlens)
    rewards = sequences.read(inputs.rewards)
    values, terminated, truncated = (
        torch.zeros_like(rewards) if x is None else sequences.read(x)
        for x in (inputs.values, inputs.terminated, inputs.truncated)
    )
    delta, bootstrap = rewards - values, gamma * values
    if inputs.next_values is not None:
        delta += torch.where(terminated != 0, 0, gamma * sequences.read(inputs.next_values))
        bootstrap = torch.zeros_like(values)
    cut = (terminated != 0) | (truncated != 0) | sequences.last()
    gain = torch.ones_like(delta).masked_fill(sequences.live, gamma * lam).masked_fill(cut, 0)
    carry = _scan_backwards(gain, bootstrap + gamma * lam * delta)
    advantages.copy_(sequences.read(delta + torch.where(cut, 0, pad(carry, (0, 1))[:, 1:])))
    returns.copy_(advantages + values)


def whiten(values: Tensor, mask: Tensor | None, eps: float, out: Tensor) -> None:
    sequences = Sequences(values, mask, None)
    x, live = sequences.read(values), sequences.live

    def total(y: Tensor) -> Tensor:
        return grand_total(row_sums(y))

    ones = live.to(x.dtype)
    count = total(ones)
    # The second pass takes out the first mean's rounding error, which leaves equal values at 0.
    for _ in range(2):
        x.addcmul_(ones, -total(x) / count)
    variance = total(x * x) / (count - 1).clamp(min=1) + eps
    out.copy_(torch.where(live, x * torch.where(variance == 0, 0, variance.rsqrt()), 0))
