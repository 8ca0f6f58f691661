// Elementary functions of vectors, within a few units in the last place. All keep a NaN.
#pragma once

#include "cpu/simd.h"

namespace rlfuse::RLFUSE_TARGET {

// Adding this rounds to an integer n and leaves n + 127, a float's exponent field, in the low bits.
constexpr float kRounder = 0x1.8p23f + 127;

// 2^n, for n from -127, which gives 0, to 128, which gives infinity.
RLFUSE_INLINE Real power_of_two(Real rounded) { return Real(Bits(rounded) << 23); }

// 2^x for x in [-127, 0]. The polynomial is a minimax fit on [-1/2, 1/2], exact at 0.
RLFUSE_INLINE Real exp2_negative(Real x) {
  const Real rounded = x + kRounder, f = x - (rounded - kRounder);
  Real p = f * 0.00132647273f + 0.00967151299f;
  p = p * f + 0.0555073358f;
  p = p * f + 0.240222424f;
  p = p * f + 0.693147004f;
  return (p * f + 1.0f) * power_of_two(rounded);
}

// exp(x) = power (1 + rest).
struct Exponential {
  Real power, rest;
};

RLFUSE_INLINE Exponential exponential(Real x) {
  x = at_most(at_least(x, -88.0f), 88.5f);
  const Real rounded = x * kLog2e + kRounder, n = rounded - kRounder;
  // ln 2 in two parts, the first short enough for its product with n to be exact.
  const Real r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  Real p = r * (1.0f / 5040) + 1.0f / 720;
  p = p * r + 1.0f / 120;
  p = p * r + 1.0f / 24;
  p = p * r + 1.0f / 6;
  p = p * r + 0.5f;
  return {power_of_two(rounded), p * r * r + r};
}

RLFUSE_INLINE Real exp(Real x) {
  const Exponential e = exponential(x);
  return e.power * (1.0f + e.rest);
}

RLFUSE_INLINE Real expm1(Real x) {
  const Exponential e = exponential(x);
  return x > 80 ? e.power * (1.0f + e.rest) : e.power * e.rest + (e.power - 1.0f);
}

// With e = expm1(2 |x|), tanh is e / (e + 2), or nearer to 1 more precisely 1 - 2 / (e + 2).
RLFUSE_INLINE Real tanh(Real x) {
  const Exponential parts = exponential(at_most(2.0f * abs(x), 40.0f));
  const Real e = parts.power * parts.rest + (parts.power - 1.0f);
  const Real quotient = at_most(e, 2.0f) / (e + 2.0f);
  return Real(Bits(e > 2 ? 1.0f - quotient : quotient) | (Bits(x) & 0x80000000u));
}

// For normal x > 0. With x = 2^n m and m near 1, log m = 2 atanh((m - 1) / (m + 1)).
RLFUSE_INLINE Real log(Real x) {
  const Ints n = (Ints(x) - 0x3f3504f3) >> 23;
  const Real m = Real(Bits(x) - (Bits(n) << 23));
  const Real s = (m - 1.0f) / (m + 1.0f), s2 = s * s;
  const Real series = (((s2 * (2.0f / 9) + 2.0f / 7) * s2 + 2.0f / 5) * s2 + 2.0f / 3) * s2 + 2.0f;
  return x != x ? x : __builtin_convertvector(n, Real) * kLn2 + series * s;
}

}  // namespace rlfuse::RLFUSE_TARGET
