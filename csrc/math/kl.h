// Estimators of KL(policy || reference) from one token's log-probs.
#pragma once

#include "math/objectives.h"

namespace rlfuse::RLFUSE_TARGET {

struct Penalty {
  Real value, slope;
};

// exp(x) - x - 1 and its derivative in the log-prob, for x = l_ref - l.
RLFUSE_INLINE Penalty k3(Real x) {
  const Real held = clamp(x, -kLogRatioLimit, kLogRatioLimit);
  const Real growth = expm1(held);
  // Near 0 the subtraction cancels.
  Real series = held * (1.0f / 362880) + 1.0f / 40320;
  series = series * held + 1.0f / 5040;
  series = series * held + 1.0f / 720;
  series = series * held + 1.0f / 120;
  series = series * held + 1.0f / 24;
  series = series * held + 1.0f / 6;
  series = series * held + 0.5f;
  return {abs(held) < 0.5f ? series * held * held : growth - held,
          unless(abs(x) > kLogRatioLimit, -growth)};
}

RLFUSE_INLINE Penalty estimate(Estimator estimator, Real x) {
  switch (estimator) {
    case Estimator::k1:
      return {-x, splat(1)};
    case Estimator::k2:
      return {0.5f * x * x, -x};
    case Estimator::abs:
      return {abs(x), x > 0 ? splat(-1) : only(x < 0, splat(1))};
    default:
      return k3(x);
  }
}

// The KL term and its derivative, for x = l_ref - l and d = l - l_old.
RLFUSE_INLINE Penalty penalty(const Formula& f, const Constants& c, Real x, Real d) {
  Penalty p = estimate(f.estimator, x);
  p.slope = f.straight_through ? -x : unless(p.value > c.kl_max, p.slope);
  p.value = at_most(p.value, c.kl_max);
  if (f.ratio_weighted) {
    const Real ratio = exp(clamp(d, -kLogRatioLimit, kLogRatioLimit));
    p = {ratio * p.value, ratio * (p.slope + unless(abs(d) > kLogRatioLimit, p.value))};
  }
  return {p.value, is_nan(x) ? x : p.slope};
}

}  // namespace rlfuse::RLFUSE_TARGET
