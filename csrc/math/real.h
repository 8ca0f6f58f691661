// `Real` is what the per-token formulas compute with: a SIMD vector on the CPU, a float on a GPU.
// Formulas branch on it only through `?:`, which works on both.
#pragma once

#include "math/base.h"

#ifdef RLFUSE_LANES
#include "cpu/simd_math.h"
#else
#include "cuda/scalar_math.h"
#endif

namespace rlfuse::RLFUSE_TARGET {

using Flag = decltype(Real{} < Real{});

RLFUSE_INLINE Real clamp(Real x, float low, float high) { return at_most(at_least(x, low), high); }
RLFUSE_INLINE Real only(Flag condition, Real x) { return condition ? x : Real{}; }
RLFUSE_INLINE Real unless(Flag condition, Real x) { return condition ? Real{} : x; }
RLFUSE_INLINE Flag is_nan(Real x) { return x != x; }
RLFUSE_INLINE bool any(bool flag) { return flag; }

}  // namespace rlfuse::RLFUSE_TARGET
