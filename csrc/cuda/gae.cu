// Generalized advantage estimation: a block scans each sequence backwards, a token per thread.
#include "math/gae.h"

#include "cuda/sequences.h"
#include "entry_points.h"

namespace rlfuse::RLFUSE_TARGET {
namespace {

// Returns what this thread's step receives from the later steps, which lower threads hold, and
// moves `carry` past all of the block's steps.
__device__ __forceinline__ double scan(Affine map, double& carry) {
  __shared__ double gains[kMaxThreads / kWarp], biases[kMaxThreads / kWarp];
  const unsigned lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  for (unsigned step = 1; step < kWarp; step *= 2) {
    const double gain = __shfl_up_sync(kWholeWarp, map.gain, step);
    const double bias = __shfl_up_sync(kWholeWarp, map.bias, step);
    if (lane >= step) map = {map.gain * gain, map(bias)};
  }
  __syncthreads();  // The last scan's readers are done.
  if (lane == kWarp - 1) gains[warp] = map.gain, biases[warp] = map.bias;
  __syncthreads();
  double entering = 0;
  for (unsigned i = 0; i < blockDim.x / kWarp; ++i) {
    if (i == warp) entering = carry;
    carry = Affine{gains[i], biases[i]}(carry);
  }
  const double received = __shfl_up_sync(kWholeWarp, map(entering), 1);
  return lane == 0 ? entering : received;
}

__global__ void __launch_bounds__(kMaxThreads) gae_sequences(Gae a) {
  const Span span = span_of(a.sequences, blockIdx.x);
  double carry = 0;
  for (int64_t end = span.end; end > span.begin; end -= blockDim.x) {
    const bool inside = end - 1 - threadIdx.x >= span.begin;
    const int64_t column = inside ? end - 1 - threadIdx.x : span.begin;
    const bool live = inside && read(a.mask, column, 1) != 0;
    const float value = read(a.values, column);
    const GaeStep step(a, read(a.rewards, column), value, read(a.next_values, column),
                       read(a.terminated, column) != 0, read(a.truncated, column) != 0);
    const double received = scan(live ? handed_back(a, step) : Affine{}, carry);
    const double advantage = step.cut ? step.delta : step.delta + received;
    if (inside) {
      a.advantages[span.output + column] = live ? float(advantage) : 0;
      a.returns[span.output + column] = live ? float(advantage + value) : 0;
    }
  }
}

}  // namespace

void gae(const Gae& a, const Launch& launch) {
  run_per_sequence(gae_sequences, a.sequences, launch, a);
}

}  // namespace rlfuse::RLFUSE_TARGET
