// The sets of kernels in this build.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "kernels.h"

namespace rlfuse {

using Targets = std::vector<std::pair<std::string, const Kernels*>>;

// The instruction sets that were built and that this processor has, the fastest last.
Targets usable_cpu_kernels();

// "cuda" if nvcc was found, and "cuda_host" in a build for testing.
Targets cuda_kernels();

namespace baseline {
// The number of the formula of that name in math/objectives.h, or -1. It is the same in every set.
int find_kind(const char* name);
}  // namespace baseline

}  // namespace rlfuse
