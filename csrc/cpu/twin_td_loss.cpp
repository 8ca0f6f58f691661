// The twin-critic TD loss: target, both errors, gradient and metrics from one pass.
#include "math/twin_td_loss.h"

#include "cpu/threads.h"
#include "cpu/tiles.h"
#include "entry_points.h"

namespace rlfuse::RLFUSE_TARGET {
namespace {

struct TransitionTiles {
  Tile values[2], next_values[2], next_logprobs, rewards, terminated, mask;

  void read(const TwinTdLoss& a, int64_t column, int64_t n) {
    for (int critic = 0; critic < 2; ++critic) {
      values[critic].read(a.values, critic, column, n);
      next_values[critic].read(a.next_values, critic, column, n);
    }
    next_logprobs.read(a.next_logprobs, 0, column, n);
    rewards.read(a.rewards, 0, column, n);
    terminated.read(a.terminated, 0, column, n);
    mask.read(a.mask, 0, column, n, 1);
  }

  RLFUSE_INLINE Transition operator[](int64_t i) const {
    return {values[0][i],     values[1][i], next_values[0][i],  next_values[1][i],
            next_logprobs[i], rewards[i],   terminated[i] != 0, mask[i] != 0};
  }
};

void one_run(const TwinTdLoss& a, int64_t run) {
  const int64_t end = at_most((run + 1) * kTdRun, a.count);
  const float alpha = temperature(a);
  TransitionTiles x;
  Tile first, second;
  TdSums s = {};
  for (int64_t column = run * kTdRun; column < end; column += kTile) {
    const int64_t n = at_most(end - column, kTile);
    x.read(a, column, n);
    TdResult sum = {};
    for (int64_t i = 0; i < n; i += kLanes) {
      const TdResult r = td_result(x[i], a.gamma, alpha);
      store(first.x + i, r.first_error);
      store(second.x + i, r.second_error);
      add(sum, r);
    }
    if (a.slopes) {
      first.write(a.slopes + column, n);
      second.write(a.slopes + a.count + column, n);
    }
    s.loss += lane_sum(sum.loss), s.count += lane_sum(sum.count), s.value += lane_sum(sum.value);
    s.target += lane_sum(sum.target), s.distance += lane_sum(sum.distance);
  }
  a.sums[run] = s;
}

}  // namespace

void twin_td_loss(const TwinTdLoss& a, const Launch& launch) {
  parallel_for(run_count(a), a.count, launch, [&](int64_t run) { one_run(a, run); });
  finish_twin_td_loss(a, Solo{});
}

}  // namespace rlfuse::RLFUSE_TARGET
