// Each objective, as a function from a token's numbers to its loss, derivative and counters.
// rlfuse/ops/_objectives.py says what p0 to p3 are for each.
#pragma once

#include "math/real.h"

namespace rlfuse::RLFUSE_TARGET {

constexpr float kLogRatioLimit = 20.0f;
constexpr float kSequenceLogRatioLimit = 10.0f;
constexpr float kSmallestComplement = 1e-8f;

struct Token {
  Real current, old, advantage;
  Real log_ratio;  // the token's or the sequence's, clamped
  Flag free;       // whether `log_ratio` is within its clamp
  Real total;      // the sequence's sum of `summand`
  Real mean;       // and its mean
};

struct Term {
  Real value, slope;
  Flag low = Flag{}, high = Flag{}, dual = Flag{};
};

template <int kKind>
constexpr const char* kName = nullptr;

template <int kKind>
RLFUSE_INLINE Term term(const Token& t, const Constants& c);

// What a formula sums over a sequence, where it has a sum. Specialise it for anything but `d`.
template <int kKind>
RLFUSE_INLINE Real summand(Real d, Real, const Constants&) {
  return d;
}

// Begins the formula `name`, a function of `t` and `c`. It gets the next number, as `kind::name`,
// so that defining it is all that it takes to be found and called.
constexpr int kFirstCount = __COUNTER__ + 1;
#define RLFUSE_FORMULA(name)                                           \
  namespace kind {                                                     \
  constexpr int name = __COUNTER__ - kFirstCount;                      \
  }                                                                    \
  template <>                                                          \
  inline constexpr const char* kName<kind::name> = #name;              \
  template <>                                                          \
  RLFUSE_INLINE Term term<kind::name>([[maybe_unused]] const Token& t, \
                                      [[maybe_unused]] const Constants& c)

RLFUSE_FORMULA(kl_only) { return {Real{}, Real{}}; }

// Here `current` holds the values and `advantage` the returns.
RLFUSE_FORMULA(value_error) {
  const Real error = t.current - t.advantage;
  const Real held = at_most(at_least(t.current, t.old - c.p0), t.old + c.p0) - t.advantage;
  const Flag clipped = abs(held) > abs(error);
  const Real worse = clipped ? held : error;
  return {0.5f * worse * worse, unless(clipped, error), Flag{}, clipped};
}

// Bounds are compared as logs: near 1, a ratio has too few digits for GSPO's 3e-4.
RLFUSE_FORMULA(ppo) {
  const Flag up = t.advantage > 0, down = t.advantage < 0;
  const Real held = up ? at_most(t.log_ratio, c.p1) : clamp(t.log_ratio, c.p0, at_most(c.p2, c.p3));
  const Real value = -t.advantage * exp(held);
  return {value, only(t.free && held == t.log_ratio, value), down && t.log_ratio < c.p0,
          up && t.log_ratio > c.p1, down && at_most(t.log_ratio, c.p3) > c.p2};
}

RLFUSE_FORMULA(cispo) {
  const Real slope = -t.advantage * exp(clamp(t.log_ratio, c.p0, c.p1));
  return {slope * t.current, slope, (t.log_ratio < c.p0), (t.log_ratio > c.p1)};
}

RLFUSE_FORMULA(mis) {
  const Flag low = t.log_ratio<c.p0, high = t.log_ratio> c.p1;
  const Real slope = -t.advantage * exp(t.log_ratio);
  return {unless(low || high, slope * t.current), unless(low || high, slope), low, high};
}

RLFUSE_FORMULA(sapo) {
  const Real tau = t.advantage > 0 ? splat(c.p0) : splat(c.p1);
  const Real x = tau * expm1(t.log_ratio);
  const Real tail = exp(-abs(x)), larger = 1.0f / (1.0f + tail), smaller = tail * larger;
  const Real slope = -4.0f * t.advantage * larger * smaller * exp(t.log_ratio);
  return {-4.0f * t.advantage / tau * (x < 0 ? smaller : larger), only(t.free, slope)};
}

RLFUSE_FORMULA(reinforce) { return {-t.advantage * t.current, -t.advantage}; }

RLFUSE_FORMULA(dro) {
  const Real d = t.current - t.old;
  return {0.5f * c.p0 * d * d - t.advantage * t.current, c.p0 * d - t.advantage};
}

RLFUSE_INLINE Real bernoulli_kl(const Token& t) {
  const Real rest = at_least(-expm1(t.current), kSmallestComplement);
  const Real old_rest = at_least(-expm1(t.old), kSmallestComplement);
  return exp(t.old) * (t.old - t.current) + old_rest * log(old_rest / rest);
}

RLFUSE_INLINE Term dppo(const Token& t, const Constants& c, Real distance) {
  const Flag low = (t.advantage < 0) && (t.current < t.old) && (distance > c.p0);
  const Flag high = (t.advantage > 0) && (t.current > t.old) && (distance > c.p1);
  const Real slope = -t.advantage * exp(at_most(t.log_ratio, c.p2));
  return {unless(low || high, slope * t.current), unless(low || high, slope), low, high};
}

RLFUSE_FORMULA(dppo_tv) { return dppo(t, c, abs(exp(t.current) - exp(t.old))); }

RLFUSE_FORMULA(dppo_kl) { return dppo(t, c, bernoulli_kl(t)); }

RLFUSE_FORMULA(gmpo) {
  const Real d = t.current - t.old;
  const Flag low = (t.advantage < 0) && (d < -c.p0), high = (t.advantage > 0) && (d > c.p1);
  const Real value = -t.advantage * exp(at_most(t.mean, kLogRatioLimit));
  return {value, unless(low || high || t.mean > kLogRatioLimit, value), low, high};
}

template <>
RLFUSE_INLINE Real summand<kind::gmpo>(Real d, Real advantage, const Constants& c) {
  return advantage > 0 ? at_most(d, c.p1) : only(advantage < 0, at_least(d, -c.p0));
}

RLFUSE_FORMULA(vespo) {
  const Real growth = expm1(t.total);
  const Real log_weight =
      t.advantage >= 0 ? c.p0 * t.total - c.p1 * growth : c.p2 * t.total - c.p3 * growth;
  const Real slope = -t.advantage * exp(log_weight);
  return {slope * t.current, slope};
}

template <>
RLFUSE_INLINE Real summand<kind::vespo>(Real d, Real, const Constants&) {
  return clamp(d, -kLogRatioLimit, kLogRatioLimit);
}

// New formulas go above this line. What follows runs through them all.
constexpr int kKinds = __COUNTER__ - kFirstCount;

template <int kKind = 0>
RLFUSE_INLINE Term objective(int kind, const Token& t, const Constants& c) {
  if constexpr (kKind + 1 < kKinds) {
    if (kind != kKind) return objective<kKind + 1>(kind, t, c);
  }
  return term<kKind>(t, c);
}

template <int kKind = 0>
RLFUSE_INLINE Real statistic(int kind, const Constants& c, Real d, Real advantage) {
  if constexpr (kKind + 1 < kKinds) {
    if (kind != kKind) return statistic<kKind + 1>(kind, c, d, advantage);
  }
  return summand<kKind>(d, advantage, c);
}

template <int kKind = 0>
inline int kind_named(const char* name) {
  if constexpr (kKind < kKinds)
    return strcmp(name, kName<kKind>) ? kind_named<kKind + 1>(name) : kKind;
  return -1;
}

}  // namespace rlfuse::RLFUSE_TARGET
