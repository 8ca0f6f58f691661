"""Each objective, as a function from a token's numbers to its loss, derivative and counters.

`rlfuse.backends._interface.Kind` says what p0 to p3 are for each.
"""

import triton
import triton.language as tl

from ._codes import CISPO, DPPO_KL, DPPO_TV, DRO, GMPO, PPO, REINFORCE, SAPO, VALUE, VESPO
from ._math import at_least, at_most, clamp, expm1

LOG_RATIO_LIMIT = tl.constexpr(20.0)
SEQUENCE_LOG_RATIO_LIMIT = tl.constexpr(10.0)
_SMALLEST_COMPLEMENT = tl.constexpr(1e-8)


@triton.jit
def statistic(
    d: tl.tensor, advantage: tl.tensor, p0: tl.tensor, p1: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    """What the objective sums over a sequence."""
    if KIND == GMPO:
        d = tl.where(advantage > 0, at_most(d, p1), tl.where(advantage < 0, at_least(d, -p0), 0.0))
    elif KIND == VESPO:
        d = clamp(d, -LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    return d


@triton.jit
def objective(token: tl.tuple, parameters: tl.tuple, KIND: tl.constexpr) -> tl.tuple:
    """Returns value, slope, and the low, high and dual clip flags.

    `log_ratio` is the token's or the sequence's, clamped, and `free` says that it is within its
    clamp. `total` and `mean` are of the sequence's `statistic`.
    """
    current, old, advantage, log_ratio, free, total, mean = token
    p0, p1, p2, p3 = parameters
    d = current - old
    up, down = advantage > 0, advantage < 0
    value = tl.zeros(d.shape, tl.float32)
    slope = value
    low = value != 0
    high = low
    dual = low
    if KIND == VALUE:
        error = current - advantage
        held = clamp(current, old - p0, old + p0) - advantage
        high = tl.abs(held) > tl.abs(error)
        worse = tl.where(high, held, error)
        value, slope = 0.5 * worse * worse, tl.where(high, 0.0, error)
    elif KIND == PPO:
        # Bounds are compared as logs: near 1, a ratio has too few digits for GSPO's 3e-4.
        held = tl.where(up, at_most(log_ratio, p1), at_most(clamp(log_ratio, p0, p2), p3))
        value = -advantage * tl.exp(held)
        slope = tl.where(free & (held == log_ratio), value, 0.0)
        low, high = down & (log_ratio < p0), up & (log_ratio > p1)
        dual = down & (at_most(log_ratio, p3) > p2)
    elif KIND == CISPO:
        slope = -advantage * tl.exp(clamp(log_ratio, p0, p1))
        value, low, high = slope * current, log_ratio < p0, log_ratio > p1
    elif KIND == SAPO:
        tau = tl.where(up, p0, p1)
        x = tau * expm1(log_ratio)
        tail = tl.exp(-tl.abs(x))
        larger = 1.0 / (1.0 + tail)
        value = -4.0 * advantage / tau * tl.where(x < 0, tail * larger, larger)
        slope = tl.where(free, -4.0 * advantage * tail * larger * larger * tl.exp(log_ratio), 0.0)
    elif KIND == REINFORCE:
        value, slope = -advantage * current, -advantage
    elif KIND == DRO:
        value, slope = 0.5 * p0 * d * d - advantage * current, p0 * d - advantage
    elif KIND == DPPO_TV or KIND == DPPO_KL:
        if KIND == DPPO_TV:
            distance = tl.abs(tl.exp(current) - tl.exp(old))
        else:
            rest = at_least(-expm1(current), _SMALLEST_COMPLEMENT)
            old_rest = at_least(-expm1(old), _SMALLEST_COMPLEMENT)
            distance = old_rest * tl.log(old_rest / rest) - tl.exp(old) * d
        low, high = down & (d < 0) & (distance > p0), up & (d > 0) & (distance > p1)
        slope = -advantage * tl.exp(at_most(log_ratio, p2))
        value, slope = tl.where(low | high, 0.0, slope * current), tl.where(low | high, 0.0, slope)
    elif KIND == GMPO:
        low, high = down & (d < -p0), up & (d > p1)
        value = -advantage * tl.exp(at_most(mean, LOG_RATIO_LIMIT))
        slope = tl.where(low | high | (mean > LOG_RATIO_LIMIT), 0.0, value)
    elif KIND == VESPO:
        growth = expm1(total)
        log_weight = tl.where(down, p2 * total - p3 * growth, p0 * total - p1 * growth)
        slope = -advantage * tl.exp(log_weight)
        value = slope * current
    return value, slope, low, high, dual
