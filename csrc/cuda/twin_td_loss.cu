// The twin-critic TD loss: a block per run of transitions, and one more adds up their sums.
#include "math/twin_td_loss.h"

#include "cuda/teams.h"
#include "entry_points.h"

namespace rlfuse::RLFUSE_TARGET {
namespace {

// Masked transitions are read too, so that no load waits for the mask.
__device__ __forceinline__ Transition read_transition(const TwinTdLoss& a, int64_t i) {
  return {element<float>(a.values, 0, i),
          element<float>(a.values, 1, i),
          element<float>(a.next_values, 0, i),
          element<float>(a.next_values, 1, i),
          present(a.next_logprobs) ? element<float>(a.next_logprobs, 0, i) : 0,
          element<float>(a.rewards, 0, i),
          present(a.terminated) && element<float>(a.terminated, 0, i) != 0,
          !present(a.mask) || element<float>(a.mask, 0, i) != 0};
}

__global__ void __launch_bounds__(kMaxThreads) twin_td_loss_runs(TwinTdLoss a) {
  const Block block;
  const int64_t begin = blockIdx.x * kTdRun, end = at_most(begin + kTdRun, a.count);
  const float alpha = temperature(a);
  TdResult sum = {};
  for (int64_t i = begin + block.rank; i < end; i += block.size) {
    const TdResult r = td_result(read_transition(a, i), a.gamma, alpha);
    if (a.slopes) a.slopes[i] = r.first_error, a.slopes[a.count + i] = r.second_error;
    add(sum, r);
  }
  const TdSums sums = {block.sum(sum.loss), block.sum(sum.count), block.sum(sum.value),
                       block.sum(sum.target), block.sum(sum.distance)};
  if (block.rank == 0) a.sums[blockIdx.x] = sums;
}

__global__ void __launch_bounds__(kMaxThreads) twin_td_loss_total(TwinTdLoss a) {
  finish_twin_td_loss(a, Block{});
}

}  // namespace

void twin_td_loss(const TwinTdLoss& a, const Launch& launch) {
  run(twin_td_loss_runs, dim3(run_count(a)), threads_for(a.count), launch, a);
  run(twin_td_loss_total, dim3(1), threads_for(run_count(a)), launch, a);
}

}  // namespace rlfuse::RLFUSE_TARGET
