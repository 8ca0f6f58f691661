// Scalar helpers for host and device.
#pragma once

#include <math.h>
#include <string.h>

#include "kernels.h"

#ifdef __CUDACC__
#define RLFUSE_INLINE __host__ __device__ __forceinline__
#else
#define RLFUSE_INLINE inline __attribute__((always_inline))
#endif

namespace rlfuse::RLFUSE_TARGET {

constexpr float kInfinity = __builtin_huge_valf();
constexpr float kNan = __builtin_nanf("");
constexpr float kLowest = -3.40282347e38f;
constexpr float kLog2e = 1.44269504f;
constexpr float kLn2 = 0.693147181f;

template <class To, class From>
RLFUSE_INLINE To bits_as(From x) {
  static_assert(sizeof(To) == sizeof(From));
  To out;
  memcpy(&out, &x, sizeof out);
  return out;
}

// Both keep a NaN in `x`, and drop one in `bound`.
template <class T>
RLFUSE_INLINE T at_least(T x, T bound) {
  return bound > x ? bound : x;
}
template <class T>
RLFUSE_INLINE T at_most(T x, T bound) {
  return bound < x ? bound : x;
}

RLFUSE_INLINE bool is_finite(float x) { return fabsf(x) < kInfinity; }
RLFUSE_INLINE bool is_finite(double x) { return fabs(x) < kInfinity; }

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

RLFUSE_INLINE float to_float(float x) { return x; }
RLFUSE_INLINE float to_float(BFloat16 x) { return bits_as<float>(uint32_t(x.bits) << 16); }
RLFUSE_INLINE float to_float(Half x) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(x.bits));
  return value;
#else
  const uint32_t magnitude = x.bits & 0x7fff;
  const float value = magnitude >= 0x7c00  ? bits_as<float>(magnitude << 13 | 0x7f800000)
                      : magnitude < 0x0400 ? float(magnitude) * 0x1p-24f
                                           : bits_as<float>((magnitude << 13) + (112u << 23));
  return x.bits & 0x8000 ? -value : value;
#endif
}

// Calls `f` with a value of the element type that `dtype` names.
template <class F>
inline void with_float_type(DType dtype, F f) {
  if (dtype == DType::f32) return f(float{});
  if (dtype == DType::bf16) return f(BFloat16{});
  return f(Half{});
}

template <class F>
inline void with_float_types(DType first, DType second, F f) {
  with_float_type(first, [&](auto a) { with_float_type(second, [&](auto b) { f(a, b); }); });
}

// Calls `f` with values of the type that `table` holds and of the one that it is rounded to. Only
// fp32 is ever rounded.
template <class F>
inline void with_table_types(const Table& table, F f) {
  with_float_type(table.rounding, [&](auto rounded) {
    table.dtype == DType::f32 ? f(float{}, rounded) : f(rounded, rounded);
  });
}

}  // namespace rlfuse::RLFUSE_TARGET
