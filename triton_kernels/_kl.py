"""Estimators of KL(policy || reference) from one token's log-probs, with x = l_ref - l."""

import triton
import triton.language as tl

from ._codes import ABS, K1, K2
from ._math import at_most, clamp, exp_remainder
from ._objectives import LOG_RATIO_LIMIT


@triton.jit
def k3(x: tl.tensor) -> tl.tuple:
    """exp(x) - x - 1 and its derivative in the log-prob."""
    held = clamp(x, -LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    near, series, growth = tl.abs(held) < 0.5, exp_remainder(held), tl.exp(held) - 1.0
    slope = tl.where(tl.abs(x) > LOG_RATIO_LIMIT, 0.0, -tl.where(near, series + held, growth))
    return tl.where(near, series, growth - held), slope


@triton.jit
def penalty(
    x: tl.tensor,
    d: tl.tensor,
    kl_max: tl.tensor,
    ESTIMATOR: tl.constexpr,
    STRAIGHT_THROUGH: tl.constexpr,
    RATIO_WEIGHTED: tl.constexpr,
) -> tl.tuple:
    """The KL term and its derivative, with d = l - l_old."""
    if ESTIMATOR == K1:
        value, slope = -x, tl.full(x.shape, 1.0, tl.float32)
    elif ESTIMATOR == K2:
        value, slope = 0.5 * x * x, -x
    elif ESTIMATOR == ABS:
        value, slope = tl.abs(x), tl.where(x > 0, -1.0, tl.where(x < 0, 1.0, 0.0))
    else:
        value, slope = k3(x)
    slope = -x if STRAIGHT_THROUGH else tl.where(value > kl_max, 0.0, slope)
    value = at_most(value, kl_max)
    if RATIO_WEIGHTED:
        ratio = tl.exp(clamp(d, -LOG_RATIO_LIMIT, LOG_RATIO_LIMIT))
        slope = ratio * (slope + tl.where(tl.abs(d) > LOG_RATIO_LIMIT, 0.0, value))
        value *= ratio
    return value, tl.where(x != x, x, slope)
