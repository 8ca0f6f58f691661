"""Log-probs, entropy and exact divergences of rows of logits."""

import math

import torch
from torch import Tensor

from rlfuse.backends._interface import Distribution, Softmax
from rlfuse.backends._segments import row_sums


def squashed(x: Tensor, squash: float) -> Tensor:
    return torch.where(x == -torch.inf, x, torch.tanh(squash * x)) if squash else x


def _rows(logits: Tensor, stats: Tensor) -> Tensor:
    return logits.flatten(0, 1).to(stats.dtype)


def _column(scale: float | Tensor) -> float | Tensor:
    return scale[:, None] if isinstance(scale, Tensor) else scale


def _normaliser(y: Tensor, scale: float | Tensor) -> Tensor:
    """`[N, 2]`: max and log-sum. Kept apart, so that large logits cost no precision."""
    top = y.amax(1, keepdim=True).clamp(min=torch.finfo(y.dtype).min)
    return torch.cat([top, row_sums(((y - top) * _column(scale)).exp()).log()[:, None]], 1)


def _log_softmax(y: Tensor, scale: float | Tensor, normaliser: Tensor) -> Tensor:
    return (y - normaliser[:, :1]) * _column(scale) - normaliser[:, 1:2]


def probabilities(logits: Tensor, softmax: Softmax, stats: Tensor) -> Tensor:
    return _log_softmax(squashed(_rows(logits, stats), softmax.squash), softmax.scale, stats).exp()


def weighted(p: Tensor, x: Tensor) -> Tensor:
    """p x, where 0 times infinity is 0."""
    return torch.where(p == 0, 0, p * x)


def logprobs_forward(
    logits: Tensor,
    targets: Tensor,
    mask: Tensor,
    softmax: Softmax,
    logprobs: Tensor,
    entropy: Tensor | None,
    stats: Tensor,
) -> None:
    y = squashed(_rows(logits, stats), softmax.squash)
    stats.zero_()
    stats[:, :2] = _normaliser(y, softmax.scale)
    log_p = _log_softmax(y, softmax.scale, stats)
    inside = targets.clamp(0, y.shape[1] - 1)
    picked = log_p.gather(1, inside[:, None])[:, 0]
    logprobs.copy_(torch.where(mask, torch.where(inside == targets, picked, torch.nan), 0))
    if entropy is not None:
        entropy.copy_(torch.where(mask, -row_sums(weighted(log_p.exp(), log_p)), 0))
        stats[:, 2] = entropy
    stats.masked_fill_(~mask[:, None], 0)


def logprobs_backward(
    logits: Tensor,
    targets: Tensor,
    mask: Tensor,
    softmax: Softmax,
    stats: Tensor,
    grad_logprobs: Tensor,
    grad_entropy: Tensor | None,
    out: Tensor,
) -> None:
    """dz = g_l (onehot - p) - g_H p (log p + H), then the chain rule through the softcap."""
    y = squashed(_rows(logits, stats), softmax.squash)
    log_p = _log_softmax(y, softmax.scale, stats)
    p = log_p.exp()
    onehot = torch.arange(y.shape[1], device=y.device) == targets[:, None]
    grad = grad_logprobs[:, None] * (onehot.to(p.dtype) - p)
    used = grad_logprobs != 0
    if grad_entropy is not None:
        grad -= grad_entropy[:, None] * weighted(p, log_p + stats[:, 2:])
        used |= grad_entropy != 0
    if softmax.squash:
        grad *= softmax.squash * (1 - y * y).clamp(min=0)
    grad *= _column(softmax.scale)
    out.copy_(torch.where((mask & used)[:, None], grad, 0).view(out.shape))


def _kl_terms(x: Tensor, y: Tensor, scale: float, stats: Tensor) -> tuple[Tensor, Tensor]:
    log_p = _log_softmax(x, scale, stats)
    return log_p.exp(), log_p - _log_softmax(y, scale, stats[:, 2:])


def full_kl_forward(
    logits: Tensor, ref: Tensor, mask: Tensor, scale: float, kl: Tensor, stats: Tensor
) -> None:
    x, y = _rows(logits, stats), _rows(ref, stats)
    stats[:, :2], stats[:, 2:4] = _normaliser(x, scale), _normaliser(y, scale)
    stats[:, 4] = row_sums(weighted(*_kl_terms(x, y, scale, stats)))
    stats.masked_fill_(~mask[:, None], 0)
    kl.copy_(stats[:, 4])


def full_kl_backward(
    logits: Tensor,
    ref: Tensor,
    mask: Tensor,
    scale: float,
    stats: Tensor,
    grad: Tensor,
    out: Tensor,
) -> None:
    """dz = g p (log p - log q - KL)."""
    x, y = _rows(logits, stats), _rows(ref, stats)
    p, log_ratio = _kl_terms(x, y, scale, stats)
    slope = weighted(p, log_ratio - stats[:, 4:]) * (grad * scale)[:, None]
    out.copy_(torch.where((mask & (grad != 0))[:, None], slope, 0).view(out.shape))


def _log_probabilities(d: Distribution) -> tuple[Tensor, Tensor]:
    y = squashed(_rows(d.logits, d.stats), d.softmax.squash)
    return y, _log_softmax(y, d.softmax.scale, d.stats)


def _log_mixture(gap: Tensor, own: float, other: float) -> Tensor:
    """log(own + other exp(gap)), for weights that sum to 1. Precise near 0 too."""
    far = torch.logaddexp(gap + math.log(other), gap.new_full((), math.log(own)))
    excess = other * gap.expm1()
    return torch.where(excess.abs() < 0.5, excess.log1p(), far)


def _pull(log_s: Tensor, log_t: Tensor, beta: float) -> Tensor:
    """s log(s / m), or for the reverse KL s log(s / t)."""
    gap = log_t - log_s
    return -weighted(log_s.exp(), gap if beta == 1 else _log_mixture(gap, 1 - beta, beta))


def divergence_forward(
    student: Distribution, teacher: Distribution, beta: float, sums: Tensor
) -> None:
    """A KL gains the sum of s - t, which is 0 but for the normalisers' rounding, and cancels it."""
    log_s, log_t = (_log_probabilities(d)[1] for d in (student, teacher))
    s, t = log_s.exp(), log_t.exp()
    pull = _pull(log_s, log_t, beta) if beta else torch.zeros_like(s)
    if beta == 0:
        value = (s - t) + weighted(t, log_t - log_s)
    elif beta == 1:
        value = pull - (s - t)
    else:
        value = (1 - beta) * pull - beta * weighted(t, _log_mixture(log_s - log_t, beta, 1 - beta))
    sums[:, 0], sums[:, 1] = row_sums(value), row_sums(pull)


def divergence_backward(
    student: Distribution,
    teacher: Distribution,
    beta: float,
    sums: Tensor,
    grad: Tensor,
    out: Tensor,
) -> None:
    """dz = s - t for the forward KL, else pull - s sum(pull), times 1 - beta for a mixture."""
    (y, log_s), (_, log_t) = (_log_probabilities(d) for d in (student, teacher))
    if beta == 0:
        slope = log_s.exp() - log_t.exp()
    else:
        slope = (_pull(log_s, log_t, beta) - log_s.exp() * sums[:, 1:]) * (1 - beta or 1)
    if squash := student.softmax.squash:
        slope *= squash * (1 - y * y).clamp(min=0)
    slope *= (grad * student.softmax.scale)[:, None]
    out.copy_(torch.where((grad != 0)[:, None], slope, 0).view(out.shape))
