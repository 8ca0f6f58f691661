"""Each objective, as a function from a token's numbers to its loss, derivative and counters.

A formula is found by its name. Where it has a sum over the sequence, that is of `d`, or of what a
function `<name>_summand` gives. `rlfuse.ops._objectives` says what p0 to p3 are for each.
Where a clip is given as a tensor, all four are tensors with a value per token.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rlfuse.backends._interface import Constants

LOG_RATIO_LIMIT = 20.0
SEQUENCE_LOG_RATIO_LIMIT = 10.0
_SMALLEST_COMPLEMENT = 1e-8


class Token(NamedTuple):
    current: Tensor
    old: Tensor
    advantage: Tensor
    log_ratio: Tensor  # the token's or the sequence's, clamped
    free: Tensor  # whether `log_ratio` is within its clamp
    total: Tensor  # the sequence's sum of the summand
    mean: Tensor  # and its mean


class Term(NamedTuple):
    value: Tensor
    slope: Tensor
    low: Tensor | None = None
    high: Tensor | None = None
    dual: Tensor | None = None


def kl_only(t: Token, c: Constants) -> Term:
    return Term(torch.zeros_like(t.current), torch.zeros_like(t.current))


def value_error(t: Token, c: Constants) -> Term:
    """Here `current` holds the values and `advantage` the returns."""
    error = t.current - t.advantage
    held = t.current.clamp(t.old - c.p0, t.old + c.p0) - t.advantage
    clipped = held.abs() > error.abs()
    worse = torch.where(clipped, held, error)
    return Term(0.5 * worse * worse, torch.where(clipped, 0, error), high=clipped)


def ppo(t: Token, c: Constants) -> Term:
    """Bounds are compared as logs: near 1, a ratio has too few digits for GSPO's 3e-4."""
    up, down = t.advantage > 0, t.advantage < 0
    capped = t.log_ratio.clamp(c.p0, c.p2).clamp(max=c.p3)
    held = torch.where(up, t.log_ratio.clamp(max=c.p1), capped)
    value = -t.advantage * held.exp()
    return Term(
        value,
        torch.where(t.free & (held == t.log_ratio), value, 0),
        low=down & (t.log_ratio < c.p0),
        high=up & (t.log_ratio > c.p1),
        dual=down & (t.log_ratio.clamp(max=c.p3) > c.p2),
    )


def cispo(t: Token, c: Constants) -> Term:
    slope = -t.advantage * t.log_ratio.clamp(c.p0, c.p1).exp()
    return Term(slope * t.current, slope, low=t.log_ratio < c.p0, high=t.log_ratio > c.p1)


def mis(t: Token, c: Constants) -> Term:
    low, high = t.log_ratio < c.p0, t.log_ratio > c.p1
    slope = -t.advantage * t.log_ratio.exp()
    return Term(
        torch.where(low | high, 0, slope * t.current), torch.where(low | high, 0, slope), low, high
    )


def sapo(t: Token, c: Constants) -> Term:
    tau = torch.full_like(t.current, c.p1).masked_fill(t.advantage > 0, c.p0)
    x = tau * t.log_ratio.expm1()
    # torch.sigmoid rounds the last elements of each thread's share differently.
    gate, rest = 1 / (1 + (-x).exp()), 1 / (1 + x.exp())
    slope = -4 * t.advantage * gate * rest * t.log_ratio.exp()
    return Term(-4 * t.advantage / tau * gate, torch.where(t.free, slope, 0))


def reinforce(t: Token, c: Constants) -> Term:
    return Term(-t.advantage * t.current, -t.advantage)


def dro(t: Token, c: Constants) -> Term:
    d = t.current - t.old
    return Term(0.5 * c.p0 * d * d - t.advantage * t.current, c.p0 * d - t.advantage)


def _dppo(t: Token, c: Constants, distance: Tensor) -> Term:
    low = (t.advantage < 0) & (t.current < t.old) & (distance > c.p0)
    high = (t.advantage > 0) & (t.current > t.old) & (distance > c.p1)
    slope = -t.advantage * t.log_ratio.clamp(max=c.p2).exp()
    stopped = low | high
    return Term(
        torch.where(stopped, 0, slope * t.current), torch.where(stopped, 0, slope), low, high
    )


def dppo_tv(t: Token, c: Constants) -> Term:
    return _dppo(t, c, (t.current.exp() - t.old.exp()).abs())


def dppo_kl(t: Token, c: Constants) -> Term:
    rest = (-t.current.expm1()).clamp(min=_SMALLEST_COMPLEMENT)
    old_rest = (-t.old.expm1()).clamp(min=_SMALLEST_COMPLEMENT)
    return _dppo(t, c, t.old.exp() * (t.old - t.current) + old_rest * (old_rest / rest).log())


def gmpo(t: Token, c: Constants) -> Term:
    d = t.current - t.old
    low, high = (t.advantage < 0) & (d < -c.p0), (t.advantage > 0) & (d > c.p1)
    value = -t.advantage * t.mean.clamp(max=LOG_RATIO_LIMIT).exp()
    return Term(value, torch.where(low | high | (t.mean > LOG_RATIO_LIMIT), 0, value), low, high)


def gmpo_summand(d: Tensor, advantage: Tensor, c: Constants) -> Tensor:
    below = torch.where(advantage < 0, d.clamp(min=-c.p0), 0)
    return torch.where(advantage > 0, d.clamp(max=c.p1), below)


def vespo(t: Token, c: Constants) -> Term:
    growth = t.total.expm1()
    log_weight = torch.where(
        t.advantage >= 0, c.p0 * t.total - c.p1 * growth, c.p2 * t.total - c.p3 * growth
    )
    slope = -t.advantage * log_weight.exp()
    return Term(slope * t.current, slope)


def vespo_summand(d: Tensor, advantage: Tensor, c: Constants) -> Tensor:
    return d.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
