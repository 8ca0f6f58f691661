// Walking rows of logits in 16-byte packs. The grid is rows by parts.
#pragma once

#include <type_traits>

#include "cuda/teams.h"
#include "math/access.h"
#include "math/softmax.h"

// nvcc leaves a loop with a long body rolled, and then the arrays that it indexes go to memory.
#ifdef __CUDACC__
#define RLFUSE_UNROLL _Pragma("unroll")
#else
#define RLFUSE_UNROLL
#endif

namespace rlfuse::RLFUSE_TARGET {

constexpr int kRowThreads = 256;
// Loads that each thread has in flight, to cover the memory's latency.
constexpr int kInFlight = 2;

// Few rows are split into parts, at most a warp's worth, so that the card stays full.
inline dim3 row_grid(const Rows& rows, const Launch& launch) {
  constexpr int64_t kSmallestPart = 4096;
  const int64_t wanted = (launch.parallelism + rows.count - 1) / at_least<int64_t>(rows.count, 1);
  const int64_t parts = at_most<int64_t>(at_most(wanted, rows.width / kSmallestPart), kWarp);
  return dim3(rows.count, at_least<int64_t>(parts, 1));
}

inline int row_threads(const Rows& rows) {
  return at_most(threads_for(rows.width / 4), kRowThreads);
}

__device__ __forceinline__ void convert(float x, float& out) { out = x; }

template <class T, int N>
struct Pack {
  static constexpr int size = N;
  static constexpr int kStep = N * sizeof(T) < 16 ? N : 16 / sizeof(T);
  static constexpr int kBytes = kStep * sizeof(T);
  T x[N];

  __device__ __forceinline__ float operator[](int i) const { return to_float(x[i]); }

  // The walk aligns its leading row. Another row may be offset from it, and then goes one by one.
  static __device__ __forceinline__ bool aligned(const T* p) {
    return reinterpret_cast<uintptr_t>(p) % kBytes == 0;
  }

  template <bool kLeads>
  static __device__ __forceinline__ Pack load(const T* p) {
    Pack pack;
    if (kLeads || aligned(p)) {
      for (int i = 0; i < N; i += kStep) load_bytes<kBytes>(pack.x + i, p + i);
    } else {
      for (int i = 0; i < N; ++i) load_bytes<sizeof(T)>(pack.x + i, p + i);
    }
    return pack;
  }

  __device__ __forceinline__ void store(T* p) const {
    if (aligned(p)) {
      for (int i = 0; i < N; i += kStep) store_bytes<kBytes>(p + i, x + i);
    } else {
      for (int i = 0; i < N; ++i) store_bytes<sizeof(T)>(p + i, x + i);
    }
  }
};

// Shares this block's part of a row among its threads, calling `use(size, column, fetch(size,
// column))`. `size` is 16 bytes of the leading row, or one element in its unaligned head and tail.
template <class T, class Fetch, class Use>
__device__ __forceinline__ void walk(const T* lead, int64_t width, Fetch fetch, Use use) {
  constexpr std::integral_constant<int, 16 / sizeof(T)> wide;
  constexpr std::integral_constant<int, 1> one;
  const int64_t head = at_most<int64_t>(-reinterpret_cast<uintptr_t>(lead) % 16 / sizeof(T), width);
  const int64_t packs = (width - head) / wide.value, share = (packs + gridDim.y - 1) / gridDim.y;
  const int64_t end = head + at_most((blockIdx.y + 1) * share, packs) * wide.value;
  const int step = blockDim.x * wide.value;
  int64_t column = head + (blockIdx.y * share + threadIdx.x) * wide.value;
  for (; column + (kInFlight - 1) * step < end; column += kInFlight * step) {
    decltype(fetch(wide, column)) fetched[kInFlight];
    for (int i = 0; i < kInFlight; ++i) fetched[i] = fetch(wide, column + i * step);
    RLFUSE_UNROLL
    for (int i = 0; i < kInFlight; ++i) use(wide, column + i * step, fetched[i]);
  }
  for (; column < end; column += step) use(wide, column, fetch(wide, column));

  column = threadIdx.x < head ? threadIdx.x : threadIdx.x + packs * wide.value;
  if (blockIdx.y == 0 && column < width) use(one, column, fetch(one, column));
}

template <class T>
__device__ __forceinline__ void write_zeros(T* out, int64_t width) {
  walk(
      out, width, [](auto size, int64_t) { return Pack<T, size.value>{}; },
      [&](auto, int64_t column, const auto& zeros) { zeros.store(out + column); });
}

// Leaves every member of the team with the moments of all that the team has seen.
template <class Team>
__device__ __forceinline__ void add_across(Moments<float>& m, Team team) {
  m.sum = float(team.sum(m.sum)), m.dot = float(team.sum(m.dot));
}

template <class Team>
__device__ __forceinline__ void merge(Moments<float>& m, float scale2, Team team) {
  m.raise(float(team.max(m.top)), scale2);
  add_across(m, team);
}

template <class Team>
__device__ __forceinline__ void merge(KlMoments<float>& m, float scale2, Team team) {
  const float top = float(team.max(m.policy.top));
  m.raise(top, float(team.max(m.ref.top)), scale2);
  add_across(m.policy, team);
  m.ref.sum = float(team.sum(m.ref.sum));
}

// Ends a block's part: `finish` gets the row's moments here, or in `merge_parts` if it is split.
template <class Args, class M, class Finish>
__device__ __forceinline__ void end_part(const Args& a, M m, float scale2, Finish finish) {
  static_assert(sizeof(M) <= kPartFloats * sizeof(float));
  merge(m, scale2, Block{});
  if (threadIdx.x != 0) return;
  if (gridDim.y == 1) return finish(a, blockIdx.x, m);
  reinterpret_cast<M*>(a.parts)[int64_t(blockIdx.x) * gridDim.y + blockIdx.y] = m;
}

template <class Args, class M, class Finish>
__global__ void merge_parts(Args a, int parts) {
  const int64_t row = warp_item();
  if (row >= a.logits.count || !a.mask[row]) return;
  const Warp warp;
  M m;
  if (warp.rank < parts) m = reinterpret_cast<const M*>(a.parts)[row * parts + warp.rank];
  merge(m, scale_of(a, row) * kLog2e, warp);
  if (warp.rank == 0) Finish{}(a, row, m);
}

template <class M, class Finish, class Args>
void run_forward(void (*kernel)(Args), const Args& a, const Launch& launch) {
  const dim3 grid = row_grid(a.logits, launch);
  run(kernel, grid, row_threads(a.logits), launch, a);
  if (grid.y == 1) return;
  run(merge_parts<Args, M, Finish>, warp_grid(grid.x), kWarpsPerBlock * kWarp, launch, a,
      int(grid.y));
}

}  // namespace rlfuse::RLFUSE_TARGET
