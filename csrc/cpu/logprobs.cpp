// Log-probs and entropy: forward reads the logits once, backward reads once and writes once.
#include <initializer_list>

#include "cpu/blocks.h"
#include "cpu/threads.h"
#include "entry_points.h"
#include "math/access.h"

namespace rlfuse::RLFUSE_TARGET {
namespace {

constexpr float kNothing = -0.0f;  // Adding -0 changes no float, so the compiler drops it.

template <bool kCapped, class T>
RLFUSE_INTERLEAVED void forward_row(const LogprobsForward& a, int64_t row) {
  if (!a.mask[row]) return clear_row(a, row);
  const T* x = row_at<T>(a.logits, row);
  const int64_t width = a.logits.width, target = a.targets[row];
  const float scale2 = scale_of(a, row) * kLog2e;
  float target_y = kNan;
  Moments<double> moments;
  Block block;
  for (int64_t start = 0; start < width; start += kBlock) {
    const int64_t n = at_most(width - start, kBlock);
    block.read<kCapped>(x + start, n, a.softmax.squash);
    if (target >= start && target < start + n) target_y = block.y[target - start];
    moments.raise(block.top, scale2);
    Real sum = {}, dot = {};
    for (int64_t i = 0; i < block.size; i += kChains * kLanes) {
      prefetch_next_block(x + start, i);
      Real weights = {}, dots = {};
      for (int c = 0; c < kChains; ++c) {
        const Real t = exponent(load(block.y + i + c * kLanes), moments.top, scale2);
        const Real weight = exp2_negative(t);
        weights = c ? weights + weight : weight;
        dots = c ? dots + weight * t : weight * t;
      }
      sum += weights, dot += dots;
    }
    moments.sum += lane_sum(sum), moments.dot += lane_sum(dot);
  }
  finish_row(a, row, moments, target_y);
}

// The gradient of `kChains` vectors that hold no target.
template <bool kCapped, class T, class Out>
RLFUSE_INLINE void backward_step(const RowGradient& gradient, const T* x, Out* out) {
  Real slopes[kChains];
  for (int c = 0; c < kChains; ++c) {
    slopes[c] = gradient.at<kCapped>(load(x + c * kLanes), splat(kNothing));
  }
  for (int c = 0; c < kChains; ++c) store(out + c * kLanes, slopes[c]);
}

// Each lane takes two neighbouring bf16, so nothing is shuffled. Nor need NaN be looked for: it
// comes from a bf16, from an invalid operation or from `with_plain_nans`, so its lower half is
// zero.
template <bool kCapped>
RLFUSE_INLINE void backward_step(const RowGradient& gradient, const BFloat16* x, BFloat16* out) {
  constexpr uint32_t kUpper = 0xffff0000u;
  Bits slopes[kChains / 2];
  for (int c = 0; c < kChains / 2; ++c) {
    const Bits pairs = load_as<Bits>(x + 2 * c * kLanes);
    const Real lower = gradient.at<kCapped>(Real(pairs << 16), splat(kNothing));
    const Real upper = gradient.at<kCapped>(Real(pairs & kUpper), splat(kNothing));
    slopes[c] = round_upper_halves(lower) >> 16 | (round_upper_halves(upper) & kUpper);
  }
  for (int c = 0; c < kChains / 2; ++c) memcpy(out + 2 * c * kLanes, slopes + c, sizeof(Bits));
}

RLFUSE_INLINE RowGradient with_plain_nans(RowGradient gradient) {
  for (float* x : {&gradient.top, &gradient.constant, &gradient.linear}) {
    if (*x != *x) *x = kNan;
  }
  return gradient;
}

template <bool kCapped, class T, class Out>
RLFUSE_INTERLEAVED void backward_row(const LogprobsBackward& a, int64_t row) {
  const T* x = row_at<T>(a.logits, row);
  Out* out = row_at<Out>(a.out, row);
  const int64_t width = a.logits.width, target = a.targets[row];
  const RowGradient gradient = with_plain_nans({a, row});
  if (!gradient.used) return void(memset(out, 0, width * sizeof(Out)));

  // Taken first, since `out` may be `x`.
  const bool has_target = target >= 0 && target < width;
  const Real target_x = splat(has_target ? to_float(x[target]) : 0);
  const Real nothing = splat(kNothing);
  int64_t i = 0;
  for (; i + kChains * kLanes <= width; i += kChains * kLanes) {
    prefetch_next_block(x, i);
    backward_step<kCapped>(gradient, x + i, out + i);
  }
  for (; i + kLanes <= width; i += kLanes) {
    store(out + i, gradient.at<kCapped>(load(x + i), nothing));
  }
  store_first(out + i, width - i, gradient.at<kCapped>(load_first(x + i, width - i, 0), nothing));
  if (has_target) {
    store_first(out + target, 1, gradient.at<kCapped>(target_x, splat(gradient.at_target)));
  }
}

template <class T, class Out>
void backward(const LogprobsBackward& a, const Launch& launch) {
  const auto row = a.softmax.squash != 0 ? backward_row<true, T, Out> : backward_row<false, T, Out>;
  parallel_for(a.logits.count, a.logits.count * a.logits.width, launch,
               [&](int64_t i) { row(a, i); });
}

}  // namespace

void logprobs_forward(const LogprobsForward& a, const Launch& launch) {
  with_float_type(a.logits.dtype, [&](auto type) {
    using T = decltype(type);
    const auto row = a.softmax.squash != 0 ? forward_row<true, T> : forward_row<false, T>;
    parallel_for(a.logits.count, a.logits.count * a.logits.width, launch,
                 [&](int64_t i) { row(a, i); });
  });
}

void logprobs_backward(const LogprobsBackward& a, const Launch& launch) {
  with_float_type(a.out.dtype, [&](auto type) {
    using Out = decltype(type);
    a.logits.dtype == DType::f32 ? backward<float, Out>(a, launch) : backward<Out, Out>(a, launch);
  });
}

}  // namespace rlfuse::RLFUSE_TARGET
