// Generalized advantage estimation: one backward scan per sequence, in double.
#include "math/gae.h"

#include "cpu/threads.h"
#include "cpu/tiles.h"
#include "entry_points.h"

namespace rlfuse::RLFUSE_TARGET {
namespace {

void one_sequence(const Gae& a, int64_t row) {
  const Span span = span_of(a.sequences, row);
  Tile rewards, values, next_values, terminated, truncated, mask;
  double carry = 0;
  for (int64_t end = span.end; end > span.begin; end -= kTile) {
    const int64_t n = at_most(end - span.begin, kTile), column = end - n;
    rewards.read(a.rewards, row, column, n);
    values.read(a.values, row, column, n);
    next_values.read(a.next_values, row, column, n);
    terminated.read(a.terminated, row, column, n);
    truncated.read(a.truncated, row, column, n);
    mask.read(a.mask, row, column, n, 1);
    float* advantages = a.advantages + span.output + column;
    float* returns = a.returns + span.output + column;
    for (int64_t i = n - 1; i >= 0; --i) {
      if (mask.x[i] == 0) {
        advantages[i] = returns[i] = 0;
        continue;
      }
      const GaeStep step(a, rewards.x[i], values.x[i], next_values.x[i], terminated.x[i] != 0,
                         truncated.x[i] != 0);
      const double advantage = step.cut ? step.delta : step.delta + carry;
      advantages[i] = float(advantage), returns[i] = float(advantage + values.x[i]);
      carry = handed_back(a, step)(carry);
    }
  }
}

}  // namespace

void gae(const Gae& a, const Launch& launch) {
  parallel_for(a.sequences.count, token_count(a.sequences), launch,
               [&](int64_t row) { one_sequence(a, row); });
}

}  // namespace rlfuse::RLFUSE_TARGET
