"""Anchored Direct Preference Optimization."""

import torch
from torch import Tensor

from rlfuse.backends._interface import AdpoConstants, Denominator, Groups, TokenInputs
from rlfuse.backends._reference.advantages import moments
from rlfuse.backends._reference.kl import k3
from rlfuse.backends._reference.token_loss import reciprocal
from rlfuse.backends._segments import Segments, Sequences, grand_total


def _log_ratios(inputs: TokenInputs) -> tuple[Sequences, Tensor]:
    sequences = Sequences(inputs.current, inputs.mask, inputs.cu_seqlens)
    anchor = inputs.current if inputs.old is None else inputs.old
    return sequences, sequences.read(inputs.current) - sequences.read(anchor)


def _log_softmax(x: Tensor, present: Tensor, groups: Segments) -> Tensor:
    x = torch.where(present, x, -torch.inf)
    x = x - groups.max(x)[groups.index]
    return x - groups.sum(x.exp()).log()[groups.index]


def adpo_forward(
    inputs: TokenInputs,
    rewards: Tensor,
    groups: Groups,
    constants: AdpoConstants,
    group_count: Denominator,
    token_count: Denominator,
    loss: Tensor,
    row_slopes: Tensor,
    summary: Tensor,
) -> None:
    c = constants
    sequences, d = _log_ratios(inputs)
    length, u, kl = (sequences.sum(x)[groups.order, 0] for x in (sequences.live, d, k3(-d)[0]))
    divisor = length.clamp(min=1) if c.length_normalize else torch.ones_like(length)
    u = sequences.checked(u / divisor)

    segments = Segments(groups.offsets, rewards.shape[0])
    group = segments.index
    rewards = rewards[groups.order]
    present = (length > 0) & rewards.isfinite()
    n, std, centred = moments(rewards, present, segments)
    group_kept = n >= 2
    if c.drop_failed:
        group_kept &= segments.max(torch.where(present, rewards, 0)) > 0
    kept = present & group_kept[group]

    log_q = _log_softmax(centred / (std[group] + 1e-8) / c.beta_reward, kept, segments)
    q = log_q.exp()
    entropy = -segments.sum(torch.where(kept, q * log_q, 0))
    tau = (c.tau * (1 - c.alpha * entropy / n.log())).clamp(min=c.tau_min)
    log_p = _log_softmax(u / tau[group], kept, segments)

    # A row that is left out must still not hide a NaN.
    left_out = torch.where(u.isnan(), u, 0)
    slope = torch.where(kept, (log_p.exp() - q) / tau[group] / divisor, left_out)
    row_slopes[groups.order] = torch.stack([slope, c.beta_kl * kept.to(slope.dtype)], 1)

    tokens, rows, kl_sum, drift = (
        grand_total(torch.where(kept, x, 0)) for x in (length, length.sign(), kl, u.abs())
    )
    live_groups = group_kept.sum().to(u.dtype)
    group_scale, token_scale = reciprocal(group_count, live_groups), reciprocal(token_count, tokens)
    cross_entropy = grand_total(torch.where(kept, -q * log_p, left_out))
    # A NaN loss must not come with a gradient that looks sound.
    group_scale = torch.where(cross_entropy.isnan(), cross_entropy, group_scale)
    loss.copy_(group_scale * cross_entropy + c.beta_kl * token_scale * kl_sum)
    dropped = (groups.offsets.diff() > 0).sum() - live_groups
    means = (
        grand_total(torch.where(group_kept, tau, 0)) / live_groups.clamp(min=1),
        kl_sum / tokens.clamp(min=1),
        drift / rows.clamp(min=1),
    )
    summary.copy_(
        torch.stack([group_scale, token_scale, tokens, rows, live_groups, dropped, loss, *means])
    )


def adpo_backward(
    inputs: TokenInputs, row_slopes: Tensor, summary: Tensor, grad: Tensor, out: Tensor
) -> None:
    sequences, d = _log_ratios(inputs)
    slope, kl_weight = (row_slopes * summary[:2] * grad).split(1, dim=1)
    out.copy_(sequences.read(sequences.spread(slope) + sequences.spread(kl_weight) * k3(-d)[1]))
