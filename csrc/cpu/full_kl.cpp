// The exact KL between two rows of logits, each read once.
#include "cpu/blocks.h"
#include "cpu/threads.h"
#include "entry_points.h"
#include "math/access.h"

namespace rlfuse::RLFUSE_TARGET {
namespace {

template <class T, class Ref>
void forward_row(const FullKlForward& a, int64_t row) {
  if (!a.mask[row]) return clear_row(a, row);
  const T* x = row_at<T>(a.logits, row);
  const Ref* y = row_at<Ref>(a.ref, row);
  const float scale2 = a.scale * kLog2e;
  KlMoments<double> m;
  Block policy, ref;
  for (int64_t start = 0; start < a.logits.width; start += kBlock) {
    const int64_t n = at_most(a.logits.width - start, kBlock);
    policy.read<false>(x + start, n, 0);
    ref.read<false>(y + start, n, 0);
    m.raise(policy.top, ref.top, scale2);
    Real sum = {}, ref_sum = {}, dot = {};
    for (int64_t i = 0; i < policy.size; i += kChains * kLanes) {
      prefetch_next_block(x + start, i);
      prefetch_next_block(y + start, i);
      KlTerms part = {};
      for (int64_t j = i; j < i + kChains * kLanes; j += kLanes) {
        const KlTerms t =
            kl_terms(load(policy.y + j), load(ref.y + j), m.policy.top, m.ref.top, scale2);
        part.weight += t.weight, part.ref_weight += t.ref_weight, part.dot += t.dot;
      }
      sum += part.weight, ref_sum += part.ref_weight, dot += part.dot;
    }
    m.policy.sum += lane_sum(sum), m.ref.sum += lane_sum(ref_sum), m.policy.dot += lane_sum(dot);
  }
  finish_row(a, row, m);
}

template <class T, class Ref>
void backward_row(const FullKlBackward& a, int64_t row) {
  const T* x = row_at<T>(a.logits, row);
  const Ref* y = row_at<Ref>(a.ref, row);
  T* out = row_at<T>(a.out, row);
  const int64_t width = a.logits.width;
  const KlGradient gradient(a, row);
  if (!gradient.used) return void(memset(out, 0, width * sizeof(T)));
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) store(out + i, gradient.at(load(x + i), load(y + i)));
  const int64_t n = width - i;
  store_first(out + i, n, gradient.at(load_first(x + i, n, 0), load_first(y + i, n, 0)));
}

// Calls `f(policy type, reference type, row)` for each row.
template <class Args, class F>
void for_each_row(const Args& a, const Launch& launch, F f) {
  with_float_types(a.logits.dtype, a.ref.dtype, [&](auto type, auto ref_type) {
    parallel_for(a.logits.count, a.logits.count * a.logits.width, launch,
                 [&](int64_t row) { f(type, ref_type, row); });
  });
}

}  // namespace

void full_kl_forward(const FullKlForward& a, const Launch& launch) {
  for_each_row(a, launch, [&](auto type, auto ref_type, int64_t row) {
    forward_row<decltype(type), decltype(ref_type)>(a, row);
  });
}

void full_kl_backward(const FullKlBackward& a, const Launch& launch) {
  for_each_row(a, launch, [&](auto type, auto ref_type, int64_t row) {
    backward_row<decltype(type), decltype(ref_type)>(a, row);
  });
}

}  // namespace rlfuse::RLFUSE_TARGET
