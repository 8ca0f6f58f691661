// Kernels that give each sequence a block.
#pragma once

#include "cuda/teams.h"
#include "math/access.h"

namespace rlfuse::RLFUSE_TARGET {

template <class Args>
void run_per_sequence(void (*kernel)(Args), const Sequences& s, const Launch& launch,
                      const Args& args) {
  const int threads = threads_for(token_count(s) / at_least<int64_t>(s.count, 1));
  run(kernel, dim3(s.count), threads, launch, args);
}

// An operand of this block's sequence.
__device__ __forceinline__ float read(const Matrix& m, int64_t column, float absent = 0) {
  return present(m) ? element<float>(m, blockIdx.x, column) : absent;
}

}  // namespace rlfuse::RLFUSE_TARGET
