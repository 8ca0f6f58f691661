// Sharing out rows. Each is one thread's work, so results do not depend on the thread count.
#pragma once

#include "math/base.h"

namespace rlfuse::RLFUSE_TARGET {

// Calls `f(i)` for each i below `count`. `elements` is the size of the whole job.
template <class F>
void parallel_for(int64_t count, int64_t elements, const Launch& launch, F f) {
  constexpr int64_t kElementsPerTask = 8192;
  if (launch.parallelism < 2 || count < 2 || elements < 2 * kElementsPerTask) {
    for (int64_t i = 0; i < count; ++i) f(i);
    return;
  }
#ifdef _OPENMP
  // Dynamic, because masked rows cost nothing and cluster. But tasks are long: threads that write
  // neighbouring rows can fault on the same fresh huge page, and then each has one cleared.
  constexpr int64_t kTasksPerThread = 16;
  const int64_t rows_per_task = at_least(1 + kElementsPerTask * count / elements,
                                         count / (kTasksPerThread * launch.parallelism));
#pragma omp parallel for num_threads(launch.parallelism) schedule(dynamic, rows_per_task)
#endif
  for (int64_t i = 0; i < count; ++i) f(i);
}

// The team of one that the shared reductions run with.
struct Solo {
  static constexpr int rank = 0, size = 1;
  double sum(double x) const { return x; }
  double max(double x) const { return x; }
};

}  // namespace rlfuse::RLFUSE_TARGET
