#include "targets.h"

namespace rlfuse {

// clang-format off
namespace baseline { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx2_wide { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace cuda { extern const Kernels kernels; }
namespace cuda_host { extern const Kernels kernels; }
// clang-format on

Targets usable_cpu_kernels() {
  Targets usable = {{"baseline", &baseline::kernels}};
#ifdef RLFUSE_HAS_AVX2
  // Every processor with these two has F16C as well.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return usable;
#ifdef RLFUSE_HAS_AVX2_WIDE
  usable.emplace_back("avx2_wide", &avx2_wide::kernels);
#endif
  usable.emplace_back("avx2", &avx2::kernels);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    usable.emplace_back("avx512", &avx512::kernels);
  }
#endif
  return usable;
}

Targets cuda_kernels() {
  Targets built;
#ifdef RLFUSE_HAS_CUDA
  built.emplace_back("cuda", &cuda::kernels);
#endif
#ifdef RLFUSE_HAS_CUDA_HOST
  built.emplace_back("cuda_host", &cuda_host::kernels);
#endif
  return built;
}

}  // namespace rlfuse
