// One transition of the twin-critic TD loss, and the reduction of runs' sums to a loss and metrics.
#pragma once

#include "math/token_loss.h"

namespace rlfuse::RLFUSE_TARGET {

struct Transition {
  Real first, second, next_first, next_second, next_logprob, reward;
  Flag terminated, live;
};

// All are 0 under the mask. Each critic's error is also its slope.
struct TdResult {
  Real first_error, second_error, loss, count, value, target, distance;
};

RLFUSE_INLINE void add(TdResult& sum, const TdResult& r) {
  sum.loss += r.loss, sum.count += r.count, sum.value += r.value;
  sum.target += r.target, sum.distance += r.distance;
}

RLFUSE_INLINE int64_t run_count(const TwinTdLoss& a) { return (a.count + kTdRun - 1) / kTdRun; }

// NaN for a negative one, which the host could not check.
RLFUSE_INLINE float temperature(const TwinTdLoss& a) {
  const float alpha = present(a.alpha) ? element<float>(a.alpha, 0, 0) : a.fixed_alpha;
  return alpha >= 0 ? alpha : kNan;
}

RLFUSE_INLINE TdResult td_result(const Transition& x, float gamma, float alpha) {
  // `at_most` would drop a NaN in its bound.
  const Real least = is_nan(x.next_second) ? x.next_second : at_most(x.next_first, x.next_second);
  const Real target = x.reward + unless(x.terminated, gamma * (least - alpha * x.next_logprob));
  const Real first = only(x.live, x.first - target), second = only(x.live, x.second - target);
  return {first,
          second,
          0.5f * (first * first + second * second),
          only(x.live, splat(1)),
          only(x.live, 0.5f * (x.first + x.second)),
          only(x.live, target),
          0.5f * (abs(first) + abs(second))};
}

template <class Team>
RLFUSE_INLINE void finish_twin_td_loss(const TwinTdLoss& a, Team team) {
  TdSums s = {};
  for (int64_t i = team.rank; i < run_count(a); i += team.size) {
    const TdSums& x = a.sums[i];
    s.loss += x.loss, s.count += x.count, s.value += x.value;
    s.target += x.target, s.distance += x.distance;
  }
  s = {team.sum(s.loss), team.sum(s.count), team.sum(s.value), team.sum(s.target),
       team.sum(s.distance)};
  if (team.rank != 0) return;
  const double scale = reciprocal(a.denominator, s.count), n = at_least(s.count, 1.0);
  *a.loss = float(s.loss * scale);
  const double summary[] = {scale, s.count, s.count, s.value / n, s.target / n, s.distance / n};
  for (int i = 0; i < 6; ++i) a.summary[i] = float(summary[i]);
}

}  // namespace rlfuse::RLFUSE_TARGET
