// Whitening: a block sums each run, one block pools the runs, and a block writes each run.
#include "math/whiten.h"

#include "cuda/teams.h"
#include "entry_points.h"

namespace rlfuse::RLFUSE_TARGET {
namespace {

// Calls `f(column, live, value)` for this thread's share of the block's run.
template <class F>
__device__ __forceinline__ void each_token(const Whiten& a, const WhitenRun& run, F f) {
  for (int64_t column = run.begin + threadIdx.x; column < run.end; column += blockDim.x) {
    const bool live = !present(a.mask) || element<float>(a.mask, run.row, column) != 0;
    f(column, live, live ? element<double>(a.values, run.row, column) : 0);
  }
}

__global__ void __launch_bounds__(kMaxThreads) sum_runs(Whiten a) {
  const WhitenRun run(a, blockIdx.x);
  const Block team;
  WhitenSums s = {};
  each_token(a, run, [&](int64_t, bool live, double x) { s.count += live, s.total += x; });
  s.count = team.sum(s.count), s.total = team.sum(s.total);
  const double mean = mean_of(s);
  each_token(a, run,
             [&](int64_t, bool live, double x) { s.spread += live ? (x - mean) * (x - mean) : 0; });
  s.spread = team.sum(s.spread);
  if (team.rank == 0) a.sums[blockIdx.x] = s;
}

__global__ void __launch_bounds__(kMaxThreads) pool_runs(Whiten a) {
  const WhitenSums all = pooled(a.sums, run_count(a), Block{});
  if (threadIdx.x == 0) a.sums[run_count(a)] = all;
}

__global__ void __launch_bounds__(kMaxThreads, 1) write_runs(Whiten a) {
  const WhitenRun run(a, blockIdx.x);
  const WhitenSums all = a.sums[gridDim.x];
  const double mean = mean_of(all), factor = inverse_deviation(all, a.eps);
  each_token(a, run, [&](int64_t column, bool live, double x) {
    a.out[run.row * a.width + column] = live ? float((x - mean) * factor) : 0;
  });
}

}  // namespace

void whiten(const Whiten& a, const Launch& launch) {
  const dim3 grid(run_count(a));
  const int threads = threads_for(a.width);
  run(sum_runs, grid, threads, launch, a);
  run(pool_runs, dim3(1), threads_for(grid.x), launch, a);
  run(write_runs, grid, threads, launch, a);
}

}  // namespace rlfuse::RLFUSE_TARGET
