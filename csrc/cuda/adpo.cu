// ADPO: sequences' sums, a warp per group for the anchored softmax, and a block to add them up.
#include "math/adpo.h"

#include "cuda/sequences.h"
#include "entry_points.h"

namespace rlfuse::RLFUSE_TARGET {
namespace {

__global__ void adpo_groups(AdpoForward a) {
  if (warp_item() < a.groups.count) one_adpo_group(a, warp_item(), Warp{});
}

__global__ void __launch_bounds__(kMaxThreads, 1) adpo_total(AdpoForward a) {
  finish_adpo(a, Block{});
}

__global__ void __launch_bounds__(kMaxThreads) adpo_gradient(AdpoBackward a) {
  const Span span = span_of(a.in.sequences, blockIdx.x);
  const AdpoGradient gradient(a, blockIdx.x);
  const bool constant = gradient.is_constant() || !present(a.in.old);
  for (int64_t column = span.begin + threadIdx.x; column < span.end; column += blockDim.x) {
    const float slope =
        constant ? gradient.slope : gradient.at(read(a.in.current, column), read(a.in.old, column));
    a.out[span.output + column] = only(read(a.in.mask, column, 1) != 0, slope);
  }
}

}  // namespace

void adpo_forward(const AdpoForward& a, const Launch& launch) {
  token_pass(sequence_pass(a), launch);
  run(adpo_groups, warp_grid(a.groups.count), kWarpsPerBlock * kWarp, launch, a);
  run(adpo_total, dim3(1), threads_for(a.groups.count), launch, a);
}

void adpo_backward(const AdpoBackward& a, const Launch& launch) {
  run_per_sequence(adpo_gradient, a.in.sequences, launch, a);
}

}  // namespace rlfuse::RLFUSE_TARGET
