// Choosing the tokens of a sampled gradient: a block sizes each row's set, and a block fills it.
#include "cuda/rows.h"
#include "entry_points.h"

namespace rlfuse::RLFUSE_TARGET {
namespace {

template <bool kCapped>
__global__ void __launch_bounds__(kRowThreads) count_kept_rows(CountKept a) {
  const float* x = row_at<float>(a.logits, blockIdx.x);
  const KeepChance chance(a, blockIdx.x);
  float count = 0;
  walk(
      x, a.logits.width,
      [&](auto size, int64_t column) {
        return Pack<float, size.value>::template load<true>(x + column);
      },
      [&](auto size, int64_t, const auto& pack) {
        for (int i = 0; i < size.value; ++i) count += chance.at<kCapped>(pack[i]);
      });
  count = float(Block{}.sum(count));
  if (threadIdx.x == 0) a.counts[blockIdx.x] = count;
}

// Chances are added as whole multiples of 2^-30, so that every order of adding gives the same sum.
constexpr int kFractionBits = 30;
constexpr float kUnit = 1 << kFractionBits;
constexpr int kTokensPerThread = 16;

// Returns `carry` plus the lower threads' `x`, and adds all of the block's to `carry`.
__device__ __forceinline__ int64_t sum_before(int64_t x, int64_t& carry) {
  __shared__ int64_t totals[kRowThreads / kWarp];
  const unsigned lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  int64_t through = x;
  for (unsigned step = 1; step < kWarp; step *= 2) {
    const int64_t lower = __shfl_up_sync(kWholeWarp, through, step);
    if (lane >= step) through += lower;
  }
  __syncthreads();  // The last scan's readers are done.
  if (lane == kWarp - 1) totals[warp] = through;
  __syncthreads();
  int64_t entering = 0;
  for (unsigned i = 0; i < blockDim.x / kWarp; ++i) {
    if (i == warp) entering = carry;
    carry += totals[i];
  }
  return entering + through - x;
}

template <bool kCapped>
__global__ void __launch_bounds__(kRowThreads) select_kept_rows(SelectKept a) {
  const int64_t first = a.offsets[blockIdx.x], end = a.offsets[blockIdx.x + 1];
  if (first == end) return;
  const float* x = row_at<float>(a.logits, blockIdx.x);
  const KeepChance chance(a, blockIdx.x);
  const int64_t width = a.logits.width, target = a.targets[blockIdx.x];
  int64_t carry = int64_t(a.uniforms[blockIdx.x] * kUnit);
  for (int64_t start = 0; start < width; start += blockDim.x * kTokensPerThread) {
    const int64_t column = start + threadIdx.x * kTokensPerThread;
    Pack<float, kTokensPerThread> logits;
    if (column + kTokensPerThread <= width) {
      logits = decltype(logits)::load<false>(x + column);
    } else {
      for (int i = 0; i < kTokensPerThread; ++i) {
        logits.x[i] = column + i < width ? x[column + i] : -kInfinity;
      }
    }
    const int hit = target < width ? int(at_most<uint64_t>(target - column, kTokensPerThread)) : -1;
    uint32_t chances[kTokensPerThread];
    int64_t sum = 0;
    for (int i = 0; i < kTokensPerThread; ++i) {
      sum += chances[i] = uint32_t((i == hit ? 1 : chance.at<kCapped>(logits[i])) * kUnit + 0.5f);
    }
    int64_t position = sum_before(sum, carry);
    if ((position + sum) >> kFractionBits == position >> kFractionBits) continue;
    for (int i = 0; i < kTokensPerThread; ++i) {
      const int64_t slot = first + (position >> kFractionBits);
      position += chances[i];
      if (first + (position >> kFractionBits) != slot && slot < end) {
        a.ids[slot] = int32_t(column + i), a.kept_logits[slot] = logits[i];
      }
    }
  }
}

}  // namespace

void count_kept(const CountKept& a, const Launch& launch) {
  run(a.softmax.squash != 0 ? count_kept_rows<true> : count_kept_rows<false>, dim3(a.logits.count),
      row_threads(a.logits), launch, a);
}

void select_kept(const SelectKept& a, const Launch& launch) {
  const int threads = at_most(threads_for(a.logits.width / kTokensPerThread), kRowThreads);
  run(a.softmax.squash != 0 ? select_kept_rows<true> : select_kept_rows<false>,
      dim3(a.logits.count), threads, launch, a);
}

}  // namespace rlfuse::RLFUSE_TARGET
