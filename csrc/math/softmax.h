// The softmax of a row that is read once. Exponents are in base 2, which is what hardware has.
#pragma once

#include "math/real.h"

namespace rlfuse::RLFUSE_TARGET {

// 2^x is exactly 0 here, and x stays finite, so a banned token adds 0 to a sum of x 2^x.
constexpr float kSmallestExponent = -127.0f;

template <class Args>
RLFUSE_INLINE float scale_of(const Args& a, int64_t row) {
  return a.softmax.scales ? a.softmax.scales[row] : a.softmax.scale;
}
RLFUSE_INLINE float scale_of(const FullKlForward& a, int64_t) { return a.scale; }

// A softcap must leave a banned token banned.
RLFUSE_INLINE Real squashed(Real x, float squash) { return x == -kInfinity ? x : tanh(x * squash); }

// Subtracting before scaling keeps large logits exact.
RLFUSE_INLINE Real exponent(Real y, float top, float scale2) {
  return at_least((y - top) * scale2, kSmallestExponent);
}

// With t = scale2 (y - top): `sum` of 2^t, and `dot` of 2^t t, over the elements seen so far.
// `top` starts finite, so that a run of banned tokens gives no inf - inf.
template <class Sum>
struct Moments {
  float top = kLowest;
  Sum sum = 0, dot = 0;

  // Moves to a higher top. Returns by how much the exponents seen so far fall.
  RLFUSE_INLINE Sum raise(float higher, float scale2) {
    if (!(higher > top)) return 0;
    const Sum fall = at_least((Sum(top) - higher) * scale2, Sum(kLowest));
    const Sum factor = exp2_of(fall);
    sum *= factor;
    dot = dot * factor + sum * fall;
    top = higher;
    return fall;
  }

  static RLFUSE_INLINE float exp2_of(float x) { return ::exp2f(x); }
  static RLFUSE_INLINE double exp2_of(double x) { return ::exp2(x); }
};

// For the KL, `policy.dot` sums 2^t (t - t_ref).
template <class Sum>
struct KlMoments {
  Moments<Sum> policy, ref;

  RLFUSE_INLINE void raise(float higher, float ref_higher, float scale2) {
    policy.raise(higher, scale2);
    const Sum fall = ref.raise(ref_higher, scale2);
    // Tokens whose weight has fallen to 0 drop out, even those that were infinitely far.
    policy.dot = policy.sum == 0 ? 0 : policy.dot - policy.sum * fall;
  }
};

struct KlTerms {
  Real weight, ref_weight, dot;
};

RLFUSE_INLINE KlTerms kl_terms(Real x, Real y, float top, float ref_top, float scale2) {
  const Real weight = exp2_negative(exponent(x, top, scale2));
  const Real gap = ((x - top) - (y - ref_top)) * scale2;
  return {weight, exp2_negative(exponent(y, ref_top, scale2)), unless(weight == 0, weight * gap)};
}

// Writes a row's results. `target` is its squashed target logit, or NaN if it has none.
template <class Sum>
RLFUSE_INLINE void finish_row(const LogprobsForward& a, int64_t row, const Moments<Sum>& m,
                              float target) {
  const double log_sum = ::log(double(m.sum));
  const float entropy = a.entropy ? float(log_sum - double(m.dot) / m.sum * M_LN2) : 0;
  a.logprobs[row] = float((double(target) - m.top) * scale_of(a, row) - log_sum);
  if (a.entropy) a.entropy[row] = entropy;
  a.stats[3 * row] = m.top, a.stats[3 * row + 1] = float(log_sum), a.stats[3 * row + 2] = entropy;
}

RLFUSE_INLINE void clear_row(const LogprobsForward& a, int64_t row) {
  a.logprobs[row] = 0;
  if (a.entropy) a.entropy[row] = 0;
  for (int i = 0; i < 3; ++i) a.stats[3 * row + i] = 0;
}

template <class Sum>
RLFUSE_INLINE void finish_row(const FullKlForward& a, int64_t row, const KlMoments<Sum>& m) {
  const double log_sum = ::log(double(m.policy.sum)), ref_log_sum = ::log(double(m.ref.sum));
  float* stats = a.stats + 5 * row;
  stats[0] = m.policy.top, stats[1] = float(log_sum);
  stats[2] = m.ref.top, stats[3] = float(ref_log_sum);
  stats[4] = a.kl[row] =
      float(double(m.policy.dot) / m.policy.sum * M_LN2 + (ref_log_sum - log_sum));
}

RLFUSE_INLINE void clear_row(const FullKlForward& a, int64_t row) {
  a.kl[row] = 0;
  for (int i = 0; i < 5; ++i) a.stats[5 * row + i] = 0;
}

// dz = g_l (onehot - p) - g_H p (log p + H) = g_l onehot + 2^t (constant + linear t).
struct RowGradient {
  bool used;
  float top, scale2, squash, constant, linear, at_target;

  RLFUSE_INLINE RowGradient(const LogprobsBackward& a, int64_t row) {
    const float* stats = a.stats + 3 * row;
    const float g = a.grad_logprobs[row], g_entropy = a.grad_entropy ? a.grad_entropy[row] : 0;
    used = a.mask[row] && (g != 0 || g_entropy != 0);
    const float scale = scale_of(a, row);
    top = stats[0], scale2 = scale * kLog2e, squash = a.softmax.squash;
    const float chain = scale * (squash != 0 ? squash : 1);
    const float factor = -chain * ::expf(-stats[1]);
    constant = factor * (g + g_entropy * (stats[2] - stats[1]));
    linear = factor * g_entropy * kLn2;
    at_target = chain * g;
  }

  // `extra` is `at_target` for the target and 0 elsewhere.
  template <bool kCapped>
  RLFUSE_INLINE Real at(Real x, Real extra) const {
    const Real y = kCapped ? squashed(x, squash) : x;
    const Real t = exponent(y, top, scale2);
    const Real slope = exp2_negative(t) * (constant + linear * t) + extra;
    return kCapped ? slope * at_least(1.0f - y * y, 0.0f) : slope;
  }
};

// The chance that a token is kept in a sampled gradient: min(p / threshold, 1), or 0 for a NaN.
struct KeepChance {
  float top, scale2, squash, shift;

  template <class Args>
  RLFUSE_INLINE KeepChance(const Args& a, int64_t row)
      : top(a.stats[3 * row]),
        scale2(scale_of(a, row) * kLog2e),
        squash(a.softmax.squash),
        shift(-a.stats[3 * row + 1] * kLog2e - ::log2f(a.thresholds[row])) {}

  template <bool kCapped>
  RLFUSE_INLINE Real at(Real x) const {
    const Real t = ((kCapped ? squashed(x, squash) : x) - top) * scale2 + shift;
    return exp2_negative(at_most(at_least(splat(kSmallestExponent), t), 0.0f));
  }
};

// dz = g p (log p - log q - KL).
struct KlGradient {
  bool used;
  float top, ref_top, scale, factor, offset;

  RLFUSE_INLINE KlGradient(const FullKlBackward& a, int64_t row) {
    const float* stats = a.stats + 5 * row;
    used = a.mask[row] && a.grad[row] != 0;
    top = stats[0], ref_top = stats[2], scale = a.scale;
    factor = a.grad[row] * scale * ::expf(-stats[1]);
    offset = (stats[3] - stats[1]) - stats[4];
  }

  RLFUSE_INLINE Real at(Real x, Real y) const {
    const Real weight = exp2_negative(exponent(x, top, scale * kLog2e));
    return unless(weight == 0, factor * weight * (((x - top) - (y - ref_top)) * scale + offset));
  }
};

}  // namespace rlfuse::RLFUSE_TARGET
