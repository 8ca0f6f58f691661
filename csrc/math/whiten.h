// Whitening. Sums are in double, where those of equal floats are exact, so equal values give 0.
#pragma once

#include "math/access.h"

namespace rlfuse::RLFUSE_TARGET {

RLFUSE_INLINE int64_t runs_per_row(const Whiten& a) {
  return (a.width + kWhitenRun - 1) / kWhitenRun;
}
RLFUSE_INLINE int64_t run_count(const Whiten& a) { return a.rows * runs_per_row(a); }

struct WhitenRun {
  int64_t row, begin, end;

  RLFUSE_INLINE WhitenRun(const Whiten& a, int64_t run)
      : row(run / runs_per_row(a)),
        begin(run % runs_per_row(a) * kWhitenRun),
        end(at_most(begin + kWhitenRun, a.width)) {}
};

RLFUSE_INLINE double mean_of(const WhitenSums& s) { return s.total / at_least(s.count, 1.0); }

// The sums of the tokens of all `parts`.
template <class Team>
RLFUSE_INLINE WhitenSums pooled(const WhitenSums* parts, int64_t count, Team team) {
  WhitenSums all = {};
  for (int64_t i = team.rank; i < count; i += team.size) {
    all.count += parts[i].count, all.total += parts[i].total;
  }
  all.count = team.sum(all.count), all.total = team.sum(all.total);
  for (int64_t i = team.rank; i < count; i += team.size) {
    const double gap = mean_of(parts[i]) - mean_of(all);
    all.spread += parts[i].spread + parts[i].count * gap * gap;
  }
  all.spread = team.sum(all.spread);
  return all;
}

RLFUSE_INLINE double inverse_deviation(const WhitenSums& s, double eps) {
  const double variance = s.spread / at_least(s.count - 1, 1.0) + eps;
  return variance == 0 ? 0 : 1 / ::sqrt(variance);
}

}  // namespace rlfuse::RLFUSE_TARGET
