// A token's whole loss, and the reduction of sequences' sums to a loss and its metrics.
//
// A `Team` is the threads that share a reduction. It has `rank`, `size`, and `sum` and `max` of a
// double, whose results all members get.
#pragma once

#include "math/access.h"
#include "math/kl.h"

namespace rlfuse::RLFUSE_TARGET {

struct Operands {
  Real current, old, advantage, reference, weight;
  Flag live;
};

// What the first read of a sequence finds, where the loss needs one.
struct SequenceFacts {
  float total = 0, mean = 0, share = 1;
};

RLFUSE_INLINE bool needs_first_read(const Formula& f) {
  return f.summed || f.reduction == Reduction::seq_mean_token_mean;
}

RLFUSE_INLINE SequenceFacts sequence_facts(const Formula& f, double total, double tokens) {
  const double length = at_least(tokens, 1.0);
  if (!f.summed) total = 0;
  const bool averaged = f.reduction == Reduction::seq_mean_token_mean;
  return {float(total), float(total / length), averaged ? float(1 / length) : 1.0f};
}

// All are 0 under the mask.
struct TokenResult {
  Real loss, slope, tokens, low, high, dual, approx_kl, kl;
};

RLFUSE_INLINE void add(TokenResult& sum, const TokenResult& r) {
  sum.loss += r.loss, sum.tokens += r.tokens, sum.low += r.low, sum.high += r.high;
  sum.dual += r.dual, sum.approx_kl += r.approx_kl, sum.kl += r.kl;
}

RLFUSE_INLINE TokenResult token_result(const Formula& f, const Constants& c, const Operands& x,
                                       const SequenceFacts& s) {
  const Real d = x.current - x.old, total = splat(s.total), mean = splat(s.mean);
  const Real log_ratio = f.sequence_level ? at_most(mean, kSequenceLogRatioLimit)
                                          : clamp(d, -kLogRatioLimit, kLogRatioLimit);
  const Flag free = f.sequence_level ? mean <= kSequenceLogRatioLimit : abs(d) <= kLogRatioLimit;
  Term term = objective(f.kind, {x.current, x.old, x.advantage, log_ratio, free, total, mean}, c);
  if (f.kind != kind::kl_only) {
    // Comparisons swallow NaN, so it is put back here, once for all objectives.
    const Real weight = is_nan(d) || is_nan(x.advantage) || is_nan(total) ? splat(kNan) : x.weight;
    term.value *= weight;
    term.slope *= weight;
  }
  Penalty kl = {Real{}, Real{}};
  if (f.estimator != Estimator::none) kl = penalty(f, c, x.reference - x.current, d);
  const Real one = only(x.live, splat(1));
  return {only(x.live, (term.value + c.kl_coef * kl.value) * s.share),
          only(x.live, (term.slope + c.kl_coef * kl.slope) * s.share),
          one,
          only(term.low, one),
          only(term.high, one),
          only(term.dual, one),
          only(x.live, -d),
          only(x.live, kl.value)};
}

// 1 / denominator: 0 for 0, and NaN for a negative one.
RLFUSE_INLINE double reciprocal(const Denominator& d, double count) {
  const double x = present(d.tensor) ? element<double>(d.tensor, 0, 0)
                   : d.value >= 0    ? d.value
                                     : count;
  return x > 0 ? 1 / x : x == 0 ? 0 : kNan;
}

template <class Team>
RLFUSE_INLINE void finish_token_loss(const TokenLoss& a, Team team) {
  SequenceSums s = {};
  double sequences = 0;
  for (int64_t i = team.rank; i < a.in.sequences.count; i += team.size) {
    const SequenceSums& x = a.sums[i];
    s.loss += x.loss, s.tokens += x.tokens, s.low += x.low, s.high += x.high, s.dual += x.dual;
    s.approx_kl += x.approx_kl, s.kl += x.kl, s.bad_bounds += x.bad_bounds;
    sequences += x.tokens > 0;
  }
  s = {team.sum(s.loss), team.sum(s.tokens),    team.sum(s.low), team.sum(s.high),
       team.sum(s.dual), team.sum(s.approx_kl), team.sum(s.kl),  team.sum(s.bad_bounds)};
  sequences = team.sum(sequences);

  const Reduction reduction = a.formula.reduction;
  double scale = 1;
  if (reduction != Reduction::none) {
    scale = reciprocal(a.denominator, reduction == Reduction::token_mean ? s.tokens : sequences);
  }
  if (s.bad_bounds > 0) {
    scale = kNan;
    const int64_t outputs = reduction == Reduction::none ? token_count(a.in.sequences) : 0;
    for (int64_t i = team.rank; i < outputs; i += team.size) a.loss[i] = kNan;
  }
  if (team.rank != 0) return;
  if (reduction != Reduction::none) *a.loss = float(s.loss * scale);
  const double n = at_least(s.tokens, 1.0);
  const double summary[] = {scale,     s.tokens,   sequences,  (s.low + s.high) / n,
                            s.low / n, s.high / n, s.dual / n, s.approx_kl / n,
                            s.kl / n};
  for (int i = 0; i < 9; ++i) a.summary[i] = float(summary[i]);
}

}  // namespace rlfuse::RLFUSE_TARGET
