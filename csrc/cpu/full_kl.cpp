// Exact divergences between two rows of logits. Each kernel reads them once.
#include "cpu/blocks.h"
#include "cpu/threads.h"
#include "entry_points.h"
#include "math/access.h"
#include "math/divergence.h"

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

template <Direction kDirection>
RLFUSE_INTERLEAVED void sum_row(const DivergenceForward& a, int64_t row) {
  const float *x = row_at<float>(a.student.logits, row), *y = row_at<float>(a.teacher.logits, row);
  const RowDivergence<kDirection> terms(a, row);
  const int64_t width = a.student.logits.width;
  constexpr int64_t kRun = 32 * kLanes;  // which keeps each fp32 sum short
  double value = 0, pull = 0;
  for (int64_t start = 0; start < width; start += kRun) {
    Real values = {}, pulls = {};
    const auto add = [&](Real x, Real y) __attribute__((always_inline)) {
      const DivergenceTerms d = terms.at(terms.student.capped(x), terms.teacher.capped(y));
      values += d.value, pulls += d.pull;
    };
    const int64_t end = at_most(start + kRun, width);
    int64_t i = start;
    for (; i + kLanes <= end; i += kLanes) add(load(x + i), load(y + i));
    if (i < end)
      add(load_first(x + i, end - i, -kInfinity), load_first(y + i, end - i, -kInfinity));
    value += lane_sum(values), pull += lane_sum(pulls);
  }
  a.sums[2 * row] = float(value), a.sums[2 * row + 1] = float(pull);
}

template <Direction kDirection, class Out>
RLFUSE_INTERLEAVED void differentiate_row(const DivergenceBackward& a, int64_t row) {
  const float *x = row_at<float>(a.student.logits, row), *y = row_at<float>(a.teacher.logits, row);
  Out* out = row_at<Out>(a.out, row);
  const int64_t width = a.out.width;
  if (a.grad[row] == 0) return void(memset(out, 0, width * sizeof(Out)));
  const DivergenceGradient<kDirection> gradient(a, row);
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) store(out + i, gradient.at(load(x + i), load(y + i)));
  const int64_t n = width - i;
  store_first(out + i, n, gradient.at(load_first(x + i, n, 0), load_first(y + i, n, 0)));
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

void divergence_forward(const DivergenceForward& a, const Launch& launch) {
  const Rows& rows = a.student.logits;
  with_direction(a.beta, [&](auto direction) {
    const auto row = sum_row<decltype(direction)::value>;
    parallel_for(rows.count, rows.count * rows.width, launch, [&](int64_t i) { row(a, i); });
  });
}

void divergence_backward(const DivergenceBackward& a, const Launch& launch) {
  void (*row)(const DivergenceBackward&, int64_t) = nullptr;
  with_direction(a.beta, [&](auto direction) {
    with_float_type(a.out.dtype, [&](auto type) {
      row = differentiate_row<decltype(direction)::value, decltype(type)>;
    });
  });
  parallel_for(a.out.count, a.out.count * a.out.width, launch, [&](int64_t i) { row(a, i); });
}

}  // namespace rlfuse::RLFUSE_TARGET
