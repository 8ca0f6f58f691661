// All that the kernels take from CUDA itself. The tests swap this file for one that runs them on
// the host.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "math/base.h"

namespace rlfuse::RLFUSE_TARGET {

__device__ __forceinline__ void convert(float x, Half& out) {
  out.bits = __half_as_ushort(__float2half_rn(x));
}
__device__ __forceinline__ void convert(float x, BFloat16& out) {
  out.bits = __bfloat16_as_ushort(__float2bfloat16_rn(x));
}

// One instruction for 2, 4, 8 or 16 bytes, from an address aligned to that many.
template <int kBytes>
using Word = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>>;

template <int kBytes>
__device__ __forceinline__ void load_bytes(void* to, const void* global) {
  const Word<kBytes> word = *static_cast<const Word<kBytes>*>(global);
  memcpy(to, &word, kBytes);
}

template <int kBytes>
__device__ __forceinline__ void store_bytes(void* global, const void* from) {
  Word<kBytes> word;
  memcpy(&word, from, kBytes);
  *static_cast<Word<kBytes>*>(global) = word;
}

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("rlfuse could not ") + what + ": " +
                           cudaGetErrorString(status));
}

// The caller has made the tensors' device current, and gives that device's stream.
template <class... Args>
void run(void (*kernel)(Args...), dim3 grid, int threads, const Launch& launch, Args... args) {
  if (grid.x == 0) return;
  check(cudaSetDevice(launch.device), "select the GPU");
  kernel<<<grid, threads, 0, reinterpret_cast<cudaStream_t>(launch.stream)>>>(args...);
  check(cudaGetLastError(), "launch a CUDA kernel");
}

}  // namespace rlfuse::RLFUSE_TARGET
