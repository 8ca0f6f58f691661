// ADPO: from sequences' sums to each group's anchored softmax, the loss and a token's gradient.
#pragma once

#include "math/groups.h"
#include "math/token_loss.h"

namespace rlfuse::RLFUSE_TARGET {

// The token pass that sums, for each sequence, its live tokens, l_anchor - l and k3.
inline TokenLoss sequence_pass(const AdpoForward& a) {
  const Formula k3_only = {kind::kl_only,        false, false, Estimator::k3, false, false,
                           Reduction::token_mean};
  return {a.in, k3_only, {0, 0, 0, 0, 1, kInfinity}, {}, nullptr, nullptr, nullptr, a.sums};
}

template <class Team>
RLFUSE_INLINE void one_adpo_group(const AdpoForward& a, int64_t group, Team team) {
  const AdpoConstants& c = a.constants;
  const auto each = [&](auto f) { for_rows(a.groups, group, team, f); };
  const auto counts = [&](int64_t i) { return a.sums[i].tokens > 0 && is_finite(a.rewards[i]); };
  const auto divisor = [&](int64_t i) {
    return c.length_normalize ? at_least(a.sums[i].tokens, 1.0) : 1.0;
  };
  const auto score = [&](int64_t i) {
    return a.sums[i].bad_bounds > 0 ? double(kNan) : -a.sums[i].approx_kl / divisor(i);
  };
  const RewardMoments m = reward_moments(a.rewards, a.groups, group, team, counts);
  const bool kept = m.count >= 2 && !(c.drop_failed && m.best <= 0);
  const double sharpness = 1 / ((m.std + 1e-8) * c.beta_reward);
  const auto target = [&](int64_t i) { return (a.rewards[i] - m.best) * sharpness; };

  double tau = 0, top = -kInfinity, target_norm = 0, policy_norm = 0;
  if (kept) {
    double sum = 0, dot = 0, policy_sum = 0;
    each([&](int64_t i) {
      if (!counts(i)) return;
      const double weight = ::exp(target(i));
      sum += weight, dot += weight * target(i), top = at_least(top, score(i));
    });
    sum = team.sum(sum), top = team.max(top), target_norm = ::log(sum);
    const double entropy = target_norm - team.sum(dot) / sum;
    tau = at_least(c.tau * (1 - c.alpha * entropy / ::log(m.count)), c.tau_min);
    each([&](int64_t i) {
      if (counts(i)) policy_sum += ::exp((score(i) - top) / tau);
    });
    policy_norm = ::log(team.sum(policy_sum));
  }

  double loss = 0, drift = 0, tokens = 0, kl = 0;
  each([&](int64_t i) {
    const double u = score(i);
    double slope = u != u ? u : 0;  // A row that is left out must still not hide a NaN.
    loss += slope;
    if (kept && counts(i)) {
      const double q = ::exp(target(i) - target_norm), log_p = (u - top) / tau - policy_norm;
      slope = (::exp(log_p) - q) / tau / divisor(i);
      loss -= q * log_p, drift += ::fabs(u), tokens += a.sums[i].tokens, kl += a.sums[i].kl;
    }
    a.row_slopes[2 * i] = float(slope);
    a.row_slopes[2 * i + 1] = kept && counts(i) ? float(c.beta_kl) : 0;
  });
  const bool dropped = !kept && a.groups.offsets[group + 1] > a.groups.offsets[group];
  const GroupSums sums = {team.sum(loss),  double(kept),       double(dropped),  tau,
                          team.sum(drift), kept ? m.count : 0, team.sum(tokens), team.sum(kl)};
  if (team.rank == 0) a.group_sums[group] = sums;
}

template <class Team>
RLFUSE_INLINE void finish_adpo(const AdpoForward& a, Team team) {
  GroupSums s = {};
  for (int64_t i = team.rank; i < a.groups.count; i += team.size) {
    const GroupSums& x = a.group_sums[i];
    s.loss += x.loss, s.kept += x.kept, s.dropped += x.dropped, s.tau += x.tau;
    s.drift += x.drift, s.rows += x.rows, s.tokens += x.tokens, s.kl += x.kl;
  }
  s = {team.sum(s.loss),  team.sum(s.kept), team.sum(s.dropped), team.sum(s.tau),
       team.sum(s.drift), team.sum(s.rows), team.sum(s.tokens),  team.sum(s.kl)};
  if (team.rank != 0) return;
  // A NaN loss must not come with a gradient that looks sound.
  const double group_scale = s.loss != s.loss ? s.loss : reciprocal(a.group_count, s.kept);
  const double token_scale = reciprocal(a.token_count, s.tokens);
  const double loss = group_scale * s.loss + a.constants.beta_kl * token_scale * s.kl;
  const double mean_tau = s.tau / at_least(s.kept, 1.0), mean_kl = s.kl / at_least(s.tokens, 1.0);
  const double drift = s.drift / at_least(s.rows, 1.0);
  const double summary[] = {group_scale, token_scale, s.tokens, s.rows,  s.kept,
                            s.dropped,   loss,        mean_tau, mean_kl, drift};
  *a.loss = float(loss);
  for (int i = 0; i < 10; ++i) a.summary[i] = float(summary[i]);
}

struct AdpoGradient {
  float slope, kl_weight;

  RLFUSE_INLINE AdpoGradient(const AdpoBackward& a, int64_t row)
      : slope(a.row_slopes[2 * row] * a.summary[0] * *a.grad),
        kl_weight(a.row_slopes[2 * row + 1] * a.summary[1] * *a.grad) {}

  // Without the anchor KL, the log-probs need not be read.
  RLFUSE_INLINE bool is_constant() const { return kl_weight == 0; }

  RLFUSE_INLINE Real at(Real current, Real anchor) const {
    return slope + kl_weight * k3(anchor - current).slope;
  }
};

}  // namespace rlfuse::RLFUSE_TARGET
