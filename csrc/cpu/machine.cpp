#include "cpu/machine.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace rlfuse {

// clang-format off
namespace baseline { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx2_wide { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
// clang-format on

std::vector<std::pair<std::string, const Kernels*>> usable_cpu_kernels() {
  std::vector<std::pair<std::string, const Kernels*>> usable = {{"baseline", &baseline::kernels}};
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

void advise_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace rlfuse
