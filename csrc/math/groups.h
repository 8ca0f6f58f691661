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
  double count, least, best, excess, std;  // the mean is least + excess
};

// Of the rows for which `counts` holds. Measured from the least, so equal rewards give exact 0.
template <class T, class Team, class Counts>
RLFUSE_INLINE RewardMoments reward_moments(const T* rewards, const Groups& groups, int64_t group,
                                           Team team, Counts counts) {
  double count = 0, least = kInfinity, best = -kInfinity, sum = 0, squares = 0;
  for_rows(groups, group, team, [&](int64_t row) {
    if (!counts(row)) return;
    count += 1;
    least = at_most<double>(least, rewards[row]), best = at_least<double>(best, rewards[row]);
  });
  count = team.sum(count), least = -team.max(-least), best = team.max(best);
  for_rows(groups, group, team, [&](int64_t row) {
    if (counts(row)) sum += rewards[row] - least;
  });
  const double excess = team.sum(sum) / at_least(count, 1.0);
  for_rows(groups, group, team, [&](int64_t row) {
    const double centred = rewards[row] - least - excess;
    if (counts(row)) squares += centred * centred;
  });
  return {count, least, best, excess, ::sqrt(team.sum(squares) / at_least(count - 1, 1.0))};
}

template <class T, class Team>
RLFUSE_INLINE void advantages_in(const GroupAdvantages& a, int64_t group, Team team) {
  const T* const rewards = static_cast<const T*>(a.rewards);
  T* const out = static_cast<T*>(a.out);
  const auto counts = [&](int64_t row) { return is_finite(rewards[row]); };
  const RewardMoments m = reward_moments(rewards, a.groups, group, team, counts);
  const double factor = a.baseline == Baseline::grpo   ? 1 / (m.std + a.eps)
                        : a.baseline == Baseline::rloo ? m.count / (m.count - 1)
                                                       : 1;
  for_rows(a.groups, group, team, [&](int64_t row) {
    out[row] = counts(row) && m.std > 0 ? T((rewards[row] - m.least - m.excess) * factor) : 0;
  });
}

template <class Team>
RLFUSE_INLINE void one_group_advantages(const GroupAdvantages& a, int64_t group, Team team) {
  a.fp64 ? advantages_in<double>(a, group, team) : advantages_in<float>(a, group, team);
}

}  // namespace rlfuse::RLFUSE_TARGET
