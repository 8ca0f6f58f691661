// Reductions over a warp or a block, in a fixed order, with the result in every thread.
#pragma once

#include "cuda/runtime.h"

namespace rlfuse::RLFUSE_TARGET {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xffffffffu;
constexpr int kMaxThreads = 512;

struct Add {
  __device__ double operator()(double a, double b) const { return a + b; }
};
// Never given a NaN: the tops that it compares have dropped them.
struct Larger {
  __device__ double operator()(double a, double b) const { return at_least(a, b); }
};

template <class Op>
__device__ __forceinline__ double warp_reduce(double x, Op op) {
  for (int step = kWarp / 2; step > 0; step /= 2) x = op(x, __shfl_xor_sync(kWholeWarp, x, step));
  return x;
}

template <class Op>
__device__ __forceinline__ double block_reduce(double x, Op op) {
  __shared__ double warps[kMaxThreads / kWarp];
  x = warp_reduce(x, op);
  __syncthreads();  // The last reduction's readers are done.
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = x;
  __syncthreads();
  x = warps[0];
  for (unsigned i = 1; i < blockDim.x / kWarp; ++i) x = op(x, warps[i]);
  return x;
}

struct Warp {
  int rank = threadIdx.x % kWarp, size = kWarp;
  __device__ double sum(double x) const { return warp_reduce(x, Add{}); }
  __device__ double max(double x) const { return warp_reduce(x, Larger{}); }
};

struct Block {
  int rank = threadIdx.x, size = blockDim.x;
  __device__ double sum(double x) const { return block_reduce(x, Add{}); }
  __device__ double max(double x) const { return block_reduce(x, Larger{}); }
};

// Kernels that give each item a warp.
constexpr int kWarpsPerBlock = 4;

inline dim3 warp_grid(int64_t items) { return dim3((items + kWarpsPerBlock - 1) / kWarpsPerBlock); }

__device__ __forceinline__ int64_t warp_item() {
  return int64_t(blockIdx.x) * kWarpsPerBlock + threadIdx.x / kWarp;
}

// A block just large enough to give each thread one of `items`.
inline int threads_for(int64_t items) {
  int threads = kWarp;
  while (threads < items && threads < kMaxThreads) threads *= 2;
  return threads;
}

}  // namespace rlfuse::RLFUSE_TARGET
