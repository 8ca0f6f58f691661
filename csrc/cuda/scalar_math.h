// Elementary functions of one float, under the names that the shared formulas use.
#pragma once

#include "math/base.h"

namespace rlfuse::RLFUSE_TARGET {

using Real = float;

RLFUSE_INLINE float splat(float x) { return x; }
RLFUSE_INLINE float abs(float x) { return ::fabsf(x); }
RLFUSE_INLINE float exp(float x) { return ::expf(x); }
RLFUSE_INLINE float expm1(float x) { return ::expm1f(x); }
RLFUSE_INLINE float log(float x) { return ::logf(x); }
RLFUSE_INLINE float tanh(float x) { return ::tanhf(x); }

// 2^x for x in [-127, 0], where a subnormal result is 0.
RLFUSE_INLINE float exp2_negative(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return x < -126 ? 0 : ::exp2f(x);
#endif
}

}  // namespace rlfuse::RLFUSE_TARGET
