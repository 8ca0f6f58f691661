// Estimators of KL(policy || reference) from one token's log-probs.
#pragma once

#include "math/objectives.h"

namespace rlfuse::RLFUSE_TARGET {

struct Penalty {
  Real value, slope;
};

// exp(x) - x - 1 and its derivative in the log-prob, for x = l_ref - l.
RLFUSE_INLINE Penalty k3(Real x) {
  // Near 0, where most tokens are, the subtraction cancels and a series takes its place. Its terms
  // are paired, to shorten the chain of dependent operations.
  const Real x2 = x * x;
  const Real low = (x * (1.0f / 120) + 1.0f / 24) * x2 + (x * (1.0f / 6) + 0.5f);
  const Real high = (x * (1.0f / 362880) + 1.0f / 40320) * x2 + (x * (1.0f / 5040) + 1.0f / 720);
  const Real series = high * (x2 * x2) + low;
  const Penalty near = {series * x2, -(series * x * x + x)};
  const Flag far = abs(x) >= 0.5f;
  if (!any(far)) return near;
  const Real held = clamp(x, -kLogRatioLimit, kLogRatioLimit), growth = expm1(held);
  return {far ? growth - held : near.value,
          far ? unless(abs(x) > kLogRatioLimit, -growth) : near.slope};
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
