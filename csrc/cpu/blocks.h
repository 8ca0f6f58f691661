// A row of logits is read once, in blocks that stay in the L1 cache while they are worked on.
#pragma once

#include "math/softmax.h"

// On x86, GCC emits one chain after another unless asked to interleave them, and an exponential's
// is too long for a small out-of-order window to overlap with the next.
#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ >= 12
#define RLFUSE_INTERLEAVED __attribute__((optimize("schedule-insns", "sched-pressure")))
#else
#define RLFUSE_INTERLEAVED
#endif

namespace rlfuse::RLFUSE_TARGET {

constexpr int64_t kBlock = 2048;
// Independent accumulators hide latency, and keep each fp32 sum short.
constexpr int kChains = 4;

struct Block {
  alignas(64) float y[kBlock];
  int64_t size;  // a multiple of kChains * kLanes, made up with banned tokens
  float top;

  template <bool kCapped, class T>
  RLFUSE_INLINE void read(const T* x, int64_t n, float squash) {
    Real tops[kChains];
    for (Real& chain : tops) chain = splat(kLowest);
    const auto keep = [&](int64_t i, int chain, Real value) {
      if (kCapped) value = squashed(value, squash);
      store(y + i, value);
      tops[chain] = at_least(tops[chain], value);
    };
    int64_t i = 0;
    for (; i + kChains * kLanes <= n; i += kChains * kLanes) {
      for (int c = 0; c < kChains; ++c) keep(i + c * kLanes, c, load(x + i + c * kLanes));
    }
    for (; i < n || i % (kChains * kLanes); i += kLanes) {
      const int64_t left = at_most<int64_t>(n - i, kLanes);
      keep(i, 0, left > 0 ? load_first(x + i, left, -kInfinity) : splat(-kInfinity));
    }
    for (int c = 1; c < kChains; ++c) tops[0] = at_least(tops[0], tops[c]);
    size = i, top = lane_max(tops[0]);
  }
};

// Asks for the elements that follow `x[i]` by one block, so that memory works while we compute.
// The address may lie past the row, which a prefetch allows and pointer arithmetic does not.
template <class T>
RLFUSE_INLINE void prefetch_next_block(const T* x, int64_t i) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(x) + (kBlock + i) * sizeof(T);
  for (size_t byte = 0; byte < kChains * kLanes * sizeof(T); byte += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + byte));
  }
}

}  // namespace rlfuse::RLFUSE_TARGET
