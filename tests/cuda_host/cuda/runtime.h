// Stands in for csrc/cuda/runtime.h, so that the CUDA kernels' own source and launch geometry run
// on the host. Each thread is a fiber that runs until it must wait at a shuffle or a barrier.
#pragma once

#include <functional>
#include <stdexcept>

#include "math/base.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

namespace rlfuse::cuda_host {

struct dim3 {
  unsigned x, y;
  dim3(int64_t x = 1, int64_t y = 1) : x(x), y(y) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

struct Counters {
  int64_t launches, blocks, wide_bytes, narrow_bytes;
};
extern Counters counters;

void __syncthreads();
double exchange(double x, unsigned from_lane);
void run_grid(dim3 grid, int threads, const std::function<void()>& thread);
void count_access(const void* global, int bytes);

inline double __shfl_xor_sync(unsigned, double x, int step) {
  return exchange(x, threadIdx.x % 32 ^ step);
}
inline double __shfl_up_sync(unsigned, double x, unsigned step) {
  const unsigned lane = threadIdx.x % 32;
  return exchange(x, lane >= step ? lane - step : lane);
}

inline void convert(float x, Half& out) { out = bits_as<Half>(_Float16(x)); }
inline void convert(float x, BFloat16& out) {
  const uint32_t bits = bits_as<uint32_t>(x);
  out.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <int kBytes>
void load_bytes(void* to, const void* global) {
  count_access(global, kBytes);
  memcpy(to, global, kBytes);
}

template <int kBytes>
void store_bytes(void* global, const void* from) {
  count_access(global, kBytes);
  memcpy(global, from, kBytes);
}

template <class... Args>
void run(void (*kernel)(Args...), dim3 grid, int threads, const Launch&, Args... args) {
  if (grid.x != 0) run_grid(grid, threads, [&] { kernel(args...); });
}

}  // namespace rlfuse::cuda_host
