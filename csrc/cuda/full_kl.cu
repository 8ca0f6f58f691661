// Exact divergences between two rows of logits. Each kernel reads them once.
#include "cuda/rows.h"
#include "entry_points.h"
#include "math/divergence.h"

namespace rlfuse::RLFUSE_TARGET {
namespace {

template <class T, class Ref, int N>
struct Pair {
  Pack<T, N> policy;
  Pack<Ref, N> ref;
};

// Walks this block's part of both rows.
template <class T, class Ref, class Use>
__device__ __forceinline__ void walk_pair(const Rows& logits, const Rows& ref, Use use) {
  const T* x = row_at<T>(logits, blockIdx.x);
  const Ref* y = row_at<Ref>(ref, blockIdx.x);
  const auto fetch = [&](auto size, int64_t column) {
    return Pair<T, Ref, size.value>{Pack<T, size.value>::template load<true>(x + column),
                                    Pack<Ref, size.value>::template load<false>(y + column)};
  };
  walk(x, logits.width, fetch, use);
}

struct Finish {
  __device__ void operator()(const FullKlForward& a, int64_t row, const KlMoments<float>& m) const {
    finish_row(a, row, m);
  }
};

template <class T, class Ref>
__global__ void __launch_bounds__(kRowThreads) full_kl_forward_rows(FullKlForward a) {
  if (!a.mask[blockIdx.x]) {
    if (threadIdx.x == 0 && blockIdx.y == 0) clear_row(a, blockIdx.x);
    return;
  }
  const float scale2 = a.scale * kLog2e;
  KlMoments<float> m;
  walk_pair<T, Ref>(a.logits, a.ref, [&](auto size, int64_t, const auto& pair) {
    float top = kLowest, ref_top = kLowest;
    for (int i = 0; i < size.value; ++i) {
      top = ::fmaxf(top, pair.policy[i]), ref_top = ::fmaxf(ref_top, pair.ref[i]);
    }
    m.raise(top, ref_top, scale2);
    KlTerms sum = {};
    for (int i = 0; i < size.value; ++i) {
      const KlTerms t = kl_terms(pair.policy[i], pair.ref[i], m.policy.top, m.ref.top, scale2);
      sum.weight += t.weight, sum.ref_weight += t.ref_weight, sum.dot += t.dot;
    }
    m.policy.sum += sum.weight, m.ref.sum += sum.ref_weight, m.policy.dot += sum.dot;
  });
  end_part(a, m, scale2, Finish{});
}

template <class T, class Ref>
__global__ void __launch_bounds__(kRowThreads) full_kl_backward_rows(FullKlBackward a) {
  T* out = row_at<T>(a.out, blockIdx.x);
  const KlGradient gradient(a, blockIdx.x);
  if (!gradient.used) return write_zeros(out, a.logits.width);
  walk_pair<T, Ref>(a.logits, a.ref, [&](auto size, int64_t column, const auto& pair) {
    Pack<T, size.value> slopes;
    for (int i = 0; i < size.value; ++i)
      convert(gradient.at(pair.policy[i], pair.ref[i]), slopes.x[i]);
    slopes.store(out + column);
  });
}

template <Direction kDirection>
__global__ void __launch_bounds__(kRowThreads) divergence_forward_rows(DivergenceForward a) {
  const RowDivergence<kDirection> terms(a, blockIdx.x);
  float value = 0, pull = 0;
  walk_pair<float, float>(
      a.student.logits, a.teacher.logits, [&](auto size, int64_t, const auto& pair) {
        for (int i = 0; i < size.value; ++i) {
          const DivergenceTerms d =
              terms.at(terms.student.capped(pair.policy[i]), terms.teacher.capped(pair.ref[i]));
          value += d.value, pull += d.pull;
        }
      });
  value = float(Block{}.sum(value)), pull = float(Block{}.sum(pull));
  float* sums = a.sums + 2 * int64_t(blockIdx.x);
  if (threadIdx.x == 0) sums[0] = value, sums[1] = pull;
}

template <Direction kDirection, class Out>
__global__ void __launch_bounds__(kRowThreads) divergence_backward_rows(DivergenceBackward a) {
  Out* out = row_at<Out>(a.out, blockIdx.x);
  if (a.grad[blockIdx.x] == 0) return write_zeros(out, a.out.width);
  const DivergenceGradient<kDirection> gradient(a, blockIdx.x);
  walk_pair<float, float>(a.student.logits, a.teacher.logits,
                          [&](auto size, int64_t column, const auto& pair) {
                            Pack<Out, size.value> slopes;
                            for (int i = 0; i < size.value; ++i) {
                              convert(gradient.at(pair.policy[i], pair.ref[i]), slopes.x[i]);
                            }
                            slopes.store(out + column);
                          });
}

}  // namespace

void full_kl_forward(const FullKlForward& a, const Launch& launch) {
  with_float_types(a.logits.dtype, a.ref.dtype, [&](auto type, auto ref_type) {
    run_forward<KlMoments<float>, Finish>(full_kl_forward_rows<decltype(type), decltype(ref_type)>,
                                          a, launch);
  });
}

void full_kl_backward(const FullKlBackward& a, const Launch& launch) {
  with_float_types(a.logits.dtype, a.ref.dtype, [&](auto type, auto ref_type) {
    run(full_kl_backward_rows<decltype(type), decltype(ref_type)>, row_grid(a.logits, launch),
        row_threads(a.logits), launch, a);
  });
}

void divergence_forward(const DivergenceForward& a, const Launch& launch) {
  const Rows& rows = a.student.logits;
  with_direction(a.beta, [&](auto direction) {
    run(divergence_forward_rows<decltype(direction)::value>, dim3(rows.count), row_threads(rows),
        launch, a);
  });
}

void divergence_backward(const DivergenceBackward& a, const Launch& launch) {
  with_direction(a.beta, [&](auto direction) {
    with_float_type(a.out.dtype, [&](auto type) {
      run(divergence_backward_rows<decltype(direction)::value, decltype(type)>,
          row_grid(a.out, launch), row_threads(a.out), launch, a);
    });
  });
}

}  // namespace rlfuse::RLFUSE_TARGET
