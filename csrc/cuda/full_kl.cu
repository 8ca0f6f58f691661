// The exact KL between two rows of logits, each read once.
#include "cuda/rows.h"
#include "entry_points.h"

namespace rlfuse::RLFUSE_TARGET {
namespace {

template <class T, class Ref, int N>
struct Pair {
  Pack<T, N> policy;
  Pack<Ref, N> ref;
};

// Walks this block's part of both rows.
template <class T, class Ref, class Args, class Use>
__device__ __forceinline__ void walk_pair(const Args& a, Use use) {
  const T* x = row_at<T>(a.logits, blockIdx.x);
  const Ref* y = row_at<Ref>(a.ref, blockIdx.x);
  const auto fetch = [&](auto size, int64_t column) {
    return Pair<T, Ref, size.value>{Pack<T, size.value>::template load<true>(x + column),
                                    Pack<Ref, size.value>::template load<false>(y + column)};
  };
  walk(x, a.logits.width, fetch, use);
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
  walk_pair<T, Ref>(a, [&](auto size, int64_t, const auto& pair) {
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
  walk_pair<T, Ref>(a, [&](auto size, int64_t column, const auto& pair) {
    Pack<T, size.value> slopes;
    for (int i = 0; i < size.value; ++i)
      convert(gradient.at(pair.policy[i], pair.ref[i]), slopes.x[i]);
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

}  // namespace rlfuse::RLFUSE_TARGET
