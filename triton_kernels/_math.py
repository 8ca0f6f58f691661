"""Elementary functions that compile for every GPU and run in the interpreter. All keep a NaN."""

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)
LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)


@triton.jit
def at_least(x: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.where(x < bound, bound, x)


@triton.jit
def at_most(x: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.where(x > bound, bound, x)


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.where(x > high, high, tl.where(x < low, low, x))


@triton.jit
def nan_where(condition: tl.tensor, x: tl.tensor) -> tl.tensor:
    # Not a global: Triton checks that those still equal themselves at each launch.
    return tl.where(condition, float("nan"), x)


@triton.jit
def exp_remainder(x: tl.tensor) -> tl.tensor:
    """exp(x) - x - 1 for |x| < 1/2, where the subtraction would cancel."""
    series = x * (1.0 / 362880) + 1.0 / 40320
    series = (series * x + 1.0 / 5040) * x + 1.0 / 720
    series = (series * x + 1.0 / 120) * x + 1.0 / 24
    return ((series * x + 1.0 / 6) * x + 0.5) * x * x


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < 0.5, exp_remainder(x) + x, tl.exp(x) - 1.0)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """With e = expm1(2 |x|): e / (e + 2), or nearer to 1 more precisely 1 - 2 / (e + 2)."""
    e = expm1(at_most(2.0 * tl.abs(x), 40.0))
    quotient = at_most(e, 2.0) / (e + 2.0)
    size = tl.where(e > 2.0, 1.0 - quotient, quotient)
    return tl.where(x < 0, -size, size)
