// What this machine offers the CPU kernels.
#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "kernels.h"

namespace rlfuse {

// The instruction sets that were built and that this processor has, the fastest last.
std::vector<std::pair<std::string, const Kernels*>> usable_cpu_kernels();

// A hint, for memory that has not been touched yet.
void advise_huge_pages(uintptr_t address, size_t bytes);

}  // namespace rlfuse
