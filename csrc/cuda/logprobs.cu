// Log-probs and entropy: forward reads the logits once, backward reads once and writes once.
#include "cuda/rows.h"
#include "entry_points.h"

namespace rlfuse::RLFUSE_TARGET {
namespace {

template <class T>
struct Finish {
  __device__ void operator()(const LogprobsForward& a, int64_t row, const Moments<float>& m) const {
    const int64_t target = a.targets[row];
    float y =
        target >= 0 && target < a.logits.width ? to_float(row_at<T>(a.logits, row)[target]) : kNan;
    if (a.softmax.squash != 0) y = squashed(y, a.softmax.squash);
    finish_row(a, row, m, y);
  }
};

template <bool kCapped, class T>
__global__ void __launch_bounds__(kRowThreads) logprobs_forward_rows(LogprobsForward a) {
  if (!a.mask[blockIdx.x]) {
    if (threadIdx.x == 0 && blockIdx.y == 0) clear_row(a, blockIdx.x);
    return;
  }
  const T* x = row_at<T>(a.logits, blockIdx.x);
  const float scale2 = scale_of(a, blockIdx.x) * kLog2e;
  Moments<float> m;
  walk(
      x, a.logits.width,
      [&](auto size, int64_t column) {
        return Pack<T, size.value>::template load<true>(x + column);
      },
      [&](auto size, int64_t, const auto& pack) {
        float y[size.value], top = kLowest, sum = 0, dot = 0;
        for (int i = 0; i < size.value; ++i) {
          y[i] = kCapped ? squashed(pack[i], a.softmax.squash) : pack[i];
          top = ::fmaxf(top, y[i]);
        }
        m.raise(top, scale2);
        for (int i = 0; i < size.value; ++i) {
          const float t = exponent(y[i], m.top, scale2), weight = exp2_negative(t);
          sum += weight, dot += weight * t;
        }
        m.sum += sum, m.dot += dot;
      });
  end_part(a, m, scale2, Finish<T>{});
}

template <bool kCapped, class T, class Out>
__global__ void __launch_bounds__(kRowThreads) logprobs_backward_rows(LogprobsBackward a) {
  const T* x = row_at<T>(a.logits, blockIdx.x);
  Out* out = row_at<Out>(a.out, blockIdx.x);
  const RowGradient gradient(a, blockIdx.x);
  if (!gradient.used) return write_zeros(out, a.logits.width);
  const uint64_t target = a.targets[blockIdx.x];
  walk(
      x, a.logits.width,
      [&](auto size, int64_t column) {
        return Pack<T, size.value>::template load<true>(x + column);
      },
      [&](auto size, int64_t column, const auto& pack) {
        const int hit = int(at_most<uint64_t>(target - column, size.value));
        Pack<Out, size.value> slopes;
        for (int i = 0; i < size.value; ++i) {
          convert(gradient.at<kCapped>(pack[i], i == hit ? gradient.at_target : 0), slopes.x[i]);
        }
        slopes.store(out + column);
      });
}

template <class T, class Out>
void backward(const LogprobsBackward& a, const Launch& launch) {
  run(a.softmax.squash != 0 ? logprobs_backward_rows<true, T, Out>
                            : logprobs_backward_rows<false, T, Out>,
      row_grid(a.logits, launch), row_threads(a.logits), launch, a);
}

}  // namespace

void logprobs_forward(const LogprobsForward& a, const Launch& launch) {
  with_float_type(a.logits.dtype, [&](auto type) {
    using T = decltype(type);
    run_forward<Moments<float>, Finish<T>>(
        a.softmax.squash != 0 ? logprobs_forward_rows<true, T> : logprobs_forward_rows<false, T>, a,
        launch);
  });
}

void logprobs_backward(const LogprobsBackward& a, const Launch& launch) {
  with_float_type(a.out.dtype, [&](auto type) {
    using Out = decltype(type);
    a.logits.dtype == DType::f32 ? backward<float, Out>(a, launch) : backward<Out, Out>(a, launch);
  });
}

}  // namespace rlfuse::RLFUSE_TARGET
