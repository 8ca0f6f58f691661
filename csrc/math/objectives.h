// Each objective, as a function from a token's numbers to its loss, derivative and counters.
// rlfuse/backends/_interface.py says what p0 to p3 are for each.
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
  Real total;      // the sequence's sum of `statistic`
  Real mean;       // and its mean
};

struct Term {
  Real value, slope;
  Flag low = Flag{}, high = Flag{}, dual = Flag{};
};

RLFUSE_INLINE bool has_statistic(const Formula& f) {
  return f.sequence_level || f.kind == Kind::gmpo || f.kind == Kind::vespo;
}

// What the objective sums over a sequence.
RLFUSE_INLINE Real statistic(const Formula& f, const Constants& c, Real d, Real advantage) {
  if (f.kind == Kind::gmpo) {
    return advantage > 0 ? at_most(d, c.p1) : only(advantage < 0, at_least(d, -c.p0));
  }
  return f.kind == Kind::vespo ? clamp(d, -kLogRatioLimit, kLogRatioLimit) : d;
}

// Here `current` holds the values and `advantage` the returns.
RLFUSE_INLINE Term value_error(const Token& t, const Constants& c) {
  const Real error = t.current - t.advantage;
  const Real held = at_most(at_least(t.current, t.old - c.p0), t.old + c.p0) - t.advantage;
  const Flag clipped = abs(held) > abs(error);
  const Real worse = clipped ? held : error;
  return {0.5f * worse * worse, unless(clipped, error), Flag{}, clipped};
}

// Bounds are compared as logs: near 1, a ratio has too few digits for GSPO's 3e-4.
RLFUSE_INLINE Term ppo(const Token& t, const Constants& c) {
  const Flag up = t.advantage > 0, down = t.advantage < 0;
  const Real held = up ? at_most(t.log_ratio, c.p1) : clamp(t.log_ratio, c.p0, at_most(c.p2, c.p3));
  const Real value = -t.advantage * exp(held);
  return {value, only(t.free && held == t.log_ratio, value), down && t.log_ratio < c.p0,
          up && t.log_ratio > c.p1, down && at_most(t.log_ratio, c.p3) > c.p2};
}

RLFUSE_INLINE Term cispo(const Token& t, const Constants& c) {
  const Real slope = -t.advantage * exp(clamp(t.log_ratio, c.p0, c.p1));
  return {slope * t.current, slope, (t.log_ratio < c.p0), (t.log_ratio > c.p1)};
}

RLFUSE_INLINE Term sapo(const Token& t, const Constants& c) {
  const Real tau = t.advantage > 0 ? splat(c.p0) : splat(c.p1);
  const Real x = tau * expm1(t.log_ratio);
  const Real tail = exp(-abs(x)), larger = 1.0f / (1.0f + tail), smaller = tail * larger;
  const Real slope = -4.0f * t.advantage * larger * smaller * exp(t.log_ratio);
  return {-4.0f * t.advantage / tau * (x < 0 ? smaller : larger), only(t.free, slope)};
}

RLFUSE_INLINE Term dro(const Token& t, const Constants& c) {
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

RLFUSE_INLINE Term gmpo(const Token& t, const Constants& c) {
  const Real d = t.current - t.old;
  const Flag low = (t.advantage < 0) && (d < -c.p0), high = (t.advantage > 0) && (d > c.p1);
  const Real value = -t.advantage * exp(at_most(t.mean, kLogRatioLimit));
  return {value, unless(low || high || t.mean > kLogRatioLimit, value), low, high};
}

RLFUSE_INLINE Term vespo(const Token& t, const Constants& c) {
  const Real growth = expm1(t.total);
  const Real log_weight =
      t.advantage >= 0 ? c.p0 * t.total - c.p1 * growth : c.p2 * t.total - c.p3 * growth;
  const Real slope = -t.advantage * exp(log_weight);
  return {slope * t.current, slope};
}

RLFUSE_INLINE Term objective(Kind kind, const Token& t, const Constants& c) {
  switch (kind) {
    case Kind::value:
      return value_error(t, c);
    case Kind::ppo:
      return ppo(t, c);
    case Kind::cispo:
      return cispo(t, c);
    case Kind::sapo:
      return sapo(t, c);
    case Kind::reinforce:
      return {-t.advantage * t.current, -t.advantage};
    case Kind::dro:
      return dro(t, c);
    case Kind::dppo_tv:
      return dppo(t, c, abs(exp(t.current) - exp(t.old)));
    case Kind::dppo_kl:
      return dppo(t, c, bernoulli_kl(t));
    case Kind::gmpo:
      return gmpo(t, c);
    case Kind::vespo:
      return vespo(t, c);
    case Kind::kl_only:
      break;
  }
  return {Real{}, Real{}};
}

}  // namespace rlfuse::RLFUSE_TARGET
