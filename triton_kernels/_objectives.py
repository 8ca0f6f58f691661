"""Each objective, as a function from a token's numbers to its loss, derivative and counters.

A formula is found by its name, and returns the value, the slope, and the low, high and dual clip
flags. Where it has a sum over the sequence, that is of `d`, or of what a function `<name>_summand`
gives. `rlfuse.ops._objectives` says what p0 to p3 are for each.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rlfuse.backends import Constants

from ._math import at_least, at_most, clamp, expm1

LOG_RATIO_LIMIT = tl.constexpr(20.0)
SEQUENCE_LOG_RATIO_LIMIT = tl.constexpr(10.0)
_SMALLEST_COMPLEMENT = tl.constexpr(1e-8)


class TokenBlock(NamedTuple):
    current: tl.tensor
    old: tl.tensor
    advantage: tl.tensor
    log_ratio: tl.tensor  # the token's or the sequence's, clamped
    free: tl.tensor  # whether `log_ratio` is within its clamp
    total: tl.tensor  # the sequence's sum of the summand
    mean: tl.tensor  # and its mean


@triton.jit
def _never(like: tl.tensor) -> tl.tensor:
    return tl.zeros(like.shape, tl.float32) != 0


@triton.jit
def _unclipped(value: tl.tensor, slope: tl.tensor) -> tl.tuple:
    return value, slope, _never(value), _never(value), _never(value)


@triton.jit
def kl_only(t: TokenBlock, c: Constants) -> tl.tuple:
    zeros = tl.zeros(t.current.shape, tl.float32)
    return _unclipped(zeros, zeros)


@triton.jit
def value_error(t: TokenBlock, c: Constants) -> tl.tuple:
    """Here `current` holds the values and `advantage` the returns."""
    error = t.current - t.advantage
    held = clamp(t.current, t.old - c.p0, t.old + c.p0) - t.advantage
    clipped = tl.abs(held) > tl.abs(error)
    worse = tl.where(clipped, held, error)
    return 0.5 * worse * worse, tl.where(clipped, 0.0, error), _never(error), clipped, _never(error)


@triton.jit
def ppo(t: TokenBlock, c: Constants) -> tl.tuple:
    """Bounds are compared as logs: near 1, a ratio has too few digits for GSPO's 3e-4."""
    up, down, log_ratio = t.advantage > 0, t.advantage < 0, t.log_ratio
    held = tl.where(up, at_most(log_ratio, c.p1), at_most(clamp(log_ratio, c.p0, c.p2), c.p3))
    value = -t.advantage * tl.exp(held)
    slope = tl.where(t.free & (held == log_ratio), value, 0.0)
    low, high = down & (log_ratio < c.p0), up & (log_ratio > c.p1)
    return value, slope, low, high, down & (at_most(log_ratio, c.p3) > c.p2)


@triton.jit
def cispo(t: TokenBlock, c: Constants) -> tl.tuple:
    slope = -t.advantage * tl.exp(clamp(t.log_ratio, c.p0, c.p1))
    return slope * t.current, slope, t.log_ratio < c.p0, t.log_ratio > c.p1, _never(slope)


@triton.jit
def mis(t: TokenBlock, c: Constants) -> tl.tuple:
    low, high = t.log_ratio < c.p0, t.log_ratio > c.p1
    slope = -t.advantage * tl.exp(t.log_ratio)
    value = tl.where(low | high, 0.0, slope * t.current)
    return value, tl.where(low | high, 0.0, slope), low, high, _never(slope)


@triton.jit
def sapo(t: TokenBlock, c: Constants) -> tl.tuple:
    tau = tl.where(t.advantage > 0, c.p0, c.p1)
    x = tau * expm1(t.log_ratio)
    tail = tl.exp(-tl.abs(x))
    larger = 1.0 / (1.0 + tail)
    value = -4.0 * t.advantage / tau * tl.where(x < 0, tail * larger, larger)
    slope = -4.0 * t.advantage * tail * larger * larger * tl.exp(t.log_ratio)
    return _unclipped(value, tl.where(t.free, slope, 0.0))


@triton.jit
def reinforce(t: TokenBlock, c: Constants) -> tl.tuple:
    return _unclipped(-t.advantage * t.current, -t.advantage)


@triton.jit
def dro(t: TokenBlock, c: Constants) -> tl.tuple:
    d = t.current - t.old
    return _unclipped(0.5 * c.p0 * d * d - t.advantage * t.current, c.p0 * d - t.advantage)


@triton.jit
def _dppo(t: TokenBlock, c: Constants, distance: tl.tensor) -> tl.tuple:
    low = (t.advantage < 0) & (t.current < t.old) & (distance > c.p0)
    high = (t.advantage > 0) & (t.current > t.old) & (distance > c.p1)
    slope = -t.advantage * tl.exp(at_most(t.log_ratio, c.p2))
    value = tl.where(low | high, 0.0, slope * t.current)
    return value, tl.where(low | high, 0.0, slope), low, high, _never(slope)


@triton.jit
def dppo_tv(t: TokenBlock, c: Constants) -> tl.tuple:
    return _dppo(t, c, tl.abs(tl.exp(t.current) - tl.exp(t.old)))


@triton.jit
def dppo_kl(t: TokenBlock, c: Constants) -> tl.tuple:
    rest = at_least(-expm1(t.current), _SMALLEST_COMPLEMENT)
    old_rest = at_least(-expm1(t.old), _SMALLEST_COMPLEMENT)
    return _dppo(t, c, old_rest * tl.log(old_rest / rest) - tl.exp(t.old) * (t.current - t.old))


@triton.jit
def gmpo(t: TokenBlock, c: Constants) -> tl.tuple:
    d = t.current - t.old
    low, high = (t.advantage < 0) & (d < -c.p0), (t.advantage > 0) & (d > c.p1)
    value = -t.advantage * tl.exp(at_most(t.mean, LOG_RATIO_LIMIT))
    slope = tl.where(low | high | (t.mean > LOG_RATIO_LIMIT), 0.0, value)
    return value, slope, low, high, _never(d)


@triton.jit
def gmpo_summand(d: tl.tensor, advantage: tl.tensor, c: Constants) -> tl.tensor:
    below = tl.where(advantage < 0, at_least(d, -c.p0), 0.0)
    return tl.where(advantage > 0, at_most(d, c.p1), below)


@triton.jit
def vespo(t: TokenBlock, c: Constants) -> tl.tuple:
    growth = expm1(t.total)
    log_weight = tl.where(
        t.advantage < 0, c.p2 * t.total - c.p3 * growth, c.p0 * t.total - c.p1 * growth
    )
    slope = -t.advantage * tl.exp(log_weight)
    return _unclipped(slope * t.current, slope)


@triton.jit
def vespo_summand(d: tl.tensor, advantage: tl.tensor, c: Constants) -> tl.tensor:
    return clamp(d, -LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
