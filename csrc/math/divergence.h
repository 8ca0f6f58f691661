// A student's divergence from a teacher, token by token, once both normalisers are known.
#pragma once

#include <type_traits>

#include "math/softmax.h"

namespace rlfuse::RLFUSE_TARGET {

enum class Direction { forward, reverse, mixed };

// Calls `f` with a constant that says which divergence `beta` names.
template <class F>
inline void with_direction(double beta, F f) {
  if (beta == 0) return f(std::integral_constant<Direction, Direction::forward>{});
  if (beta == 1) return f(std::integral_constant<Direction, Direction::reverse>{});
  return f(std::integral_constant<Direction, Direction::mixed>{});
}

struct RowSoftmax {
  float squash, top, scale2, log2_sum;

  RLFUSE_INLINE RowSoftmax(const Distribution& d, int64_t row)
      : squash(d.softmax.squash),
        top(d.stats[3 * row]),
        scale2(scale_of(d, row) * kLog2e),
        log2_sum(d.stats[3 * row + 1] * kLog2e) {}

  RLFUSE_INLINE Real capped(Real x) const { return squash != 0 ? squashed(x, squash) : x; }
  RLFUSE_INLINE Real log2_p(Real y) const { return (y - top) * scale2 - log2_sum; }
};

// s and t are the two probabilities, and m = beta t + (1 - beta) s. `pull` is s log(s / m), or for
// the reverse KL s log(s / t). A row's gradient is (1 - beta) (pull - s sum(pull)), without the
// factor for the reverse KL, and s - t for the forward one.
struct DivergenceTerms {
  Real s, t, value, pull;
};

template <Direction kDirection>
struct RowDivergence {
  RowSoftmax student, teacher;
  float beta, rest, log_odds;

  template <class Args>
  RLFUSE_INLINE RowDivergence(const Args& a, int64_t row)
      : student(a.student, row),
        teacher(a.teacher, row),
        beta(float(a.beta)),
        rest(float(1 - a.beta)),
        log_odds(::logf(beta) - ::logf(rest)) {}

  // From capped logits. A KL's terms include the other side's probability less its own. That sums
  // to 0, and cancels the normalisers' rounding to first order.
  RLFUSE_INLINE DivergenceTerms at(Real y, Real teacher_y) const {
    const Real log2_s = student.log2_p(y), log2_t = teacher.log2_p(teacher_y);
    const Real s = exp2_negative(at_least(log2_s, kSmallestExponent));
    const Real t = exp2_negative(at_least(log2_t, kSmallestExponent));
    const Real gap = (log2_s - log2_t) * kLn2;
    if constexpr (kDirection == Direction::forward) {
      return {s, t, (s - t) - unless(t == 0, t * gap), Real{}};
    } else if constexpr (kDirection == Direction::reverse) {
      const Real pull = unless(s == 0, s * gap);
      return {s, t, pull - (s - t), pull};
    } else {
      // m is taken relative to its larger part, so that nothing overflows or cancels.
      const Flag leads = gap > log_odds;
      const Real x = leads ? -gap : gap, other = leads ? splat(beta) : splat(rest);
      const Real own = leads ? splat(rest) : splat(beta), excess = other * expm1(x);
      const Flag near = abs(excess) < 0.5f;
      const Real ratio = near ? 1.0f + excess : own + other * exp(x);
      const Real log_ratio = log(ratio) + only(near, excess - (ratio - 1.0f));
      const Real pull = unless(s == 0, s * (unless(leads, gap) - log_ratio));
      const Real push = unless(t == 0, t * (only(leads, gap) + log_ratio));
      return {s, t, rest * pull - beta * push, pull};
    }
  }
};

template <Direction kDirection>
struct DivergenceGradient {
  RowDivergence<kDirection> terms;
  float factor, total_pull;

  RLFUSE_INLINE DivergenceGradient(const DivergenceBackward& a, int64_t row)
      : terms(a, row), total_pull(a.sums[2 * row + 1]) {
    const float squash = terms.student.squash;
    factor = a.grad[row] * scale_of(a.student, row) * (squash != 0 ? squash : 1);
    if (kDirection == Direction::mixed) factor *= terms.rest;
  }

  RLFUSE_INLINE Real at(Real x, Real teacher_x) const {
    const Real y = terms.student.capped(x);
    const DivergenceTerms d = terms.at(y, terms.teacher.capped(teacher_x));
    const Real slope =
        factor * (kDirection == Direction::forward ? d.s - d.t : d.pull - d.s * total_pull);
    return terms.student.squash != 0 ? slope * at_least(1.0f - y * y, 0.0f) : slope;
  }
};

}  // namespace rlfuse::RLFUSE_TARGET
