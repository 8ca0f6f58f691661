// Statistics of one group of rewards, in double. See token_loss.h for what a `Team` is.
#pragma once

#include "math/base.h"

namespace rlfuse::RLFUSE_TARGET {

// Calls `f` with each of this team member's rows of a group.
template <class Team, class F>
RLFUSE_INLINE void for_rows(const Groups& groups, int64_t group, Team team, F f) {
  const int64_t end = groups.offsets[group + 1];
  for (int64_t i = groups.offsets[group] + team.rank; i < end; i += team.size) f(groups.order[i]);
}

struct RewardMoments {
  double count, best, mean, std;
};

// Of the rows for which `counts` holds. Measured from the best, so equal rewards give exact 0.
template <class Team, class Counts>
RLFUSE_INLINE RewardMoments reward_moments(const float* rewards, const Groups& groups,
                                           int64_t group, Team team, Counts counts) {
  double count = 0, best = -kInfinity, sum = 0, squares = 0;
  for_rows(groups, group, team, [&](int64_t row) {
    if (counts(row)) count += 1, best = at_least<double>(best, rewards[row]);
  });
  count = team.sum(count), best = team.max(best);
  for_rows(groups, group, team, [&](int64_t row) {
    if (counts(row)) sum += rewards[row] - best;
  });
  const double mean = best + team.sum(sum) / at_least(count, 1.0);
  for_rows(groups, group, team, [&](int64_t row) {
    if (counts(row)) squares += (rewards[row] - mean) * (rewards[row] - mean);
  });
  return {count, best, mean, ::sqrt(team.sum(squares) / at_least(count - 1, 1.0))};
}

template <class Team>
RLFUSE_INLINE void one_group_advantages(const GroupAdvantages& a, int64_t group, Team team) {
  const auto counts = [&](int64_t row) { return is_finite(a.rewards[row]); };
  const RewardMoments m = reward_moments(a.rewards, a.groups, group, team, counts);
  const double factor = a.baseline == Baseline::grpo   ? 1 / (m.std + a.eps)
                        : a.baseline == Baseline::rloo ? m.count / (m.count - 1)
                                                       : 1;
  for_rows(a.groups, group, team, [&](int64_t row) {
    a.out[row] = counts(row) && m.std > 0 ? float((a.rewards[row] - m.mean) * factor) : 0;
  });
}

}  // namespace rlfuse::RLFUSE_TARGET
