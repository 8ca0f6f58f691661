// Vectors of RLFUSE_LANES floats: loads, stores and sums. The code is GCC and Clang vector
// extensions, with an intrinsic only where the compiler would not find the instruction.
#pragma once

#include "math/base.h"

#if defined(__AVX512F__) && RLFUSE_LANES == 16
#define RLFUSE_X86(name) _mm512_##name
#elif defined(__AVX2__) && RLFUSE_LANES == 8
#define RLFUSE_X86(name) _mm256_##name
#endif

#ifdef RLFUSE_X86
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"  // GCC 12 warns of its own header.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace rlfuse::RLFUSE_TARGET {

constexpr int kLanes = RLFUSE_LANES;
using Real = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

RLFUSE_INLINE Real splat(float x) { return x - Real{}; }
RLFUSE_INLINE Real abs(Real x) { return Real(Bits(x) & 0x7fffffffu); }

#ifdef RLFUSE_X86
// Given a NaN, these instructions return their second operand.
RLFUSE_INLINE Real at_least(Real x, Real bound) { return RLFUSE_X86(max_ps)(bound, x); }
RLFUSE_INLINE Real at_most(Real x, Real bound) { return RLFUSE_X86(min_ps)(bound, x); }

using Packed = decltype(RLFUSE_X86(cvtps_ph)(Real{}, 0));
RLFUSE_INLINE Bits widen(Shorts x) { return Bits(RLFUSE_X86(cvtepu16_epi32)(Packed(x))); }
RLFUSE_INLINE Shorts narrow(Bits x) {
#if RLFUSE_LANES == 8
  return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)),
                                 _mm256_extracti128_si256(__m256i(x), 1)));
#else
  return __builtin_convertvector(x, Shorts);
#endif
}
RLFUSE_INLINE Real from_half(Shorts x) { return RLFUSE_X86(cvtph_ps)(Packed(x)); }
RLFUSE_INLINE Shorts to_half(Real x) {
  return Shorts(RLFUSE_X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
}
#else
RLFUSE_INLINE Bits widen(Shorts x) { return __builtin_convertvector(x, Bits); }
RLFUSE_INLINE Shorts narrow(Bits x) { return __builtin_convertvector(x, Shorts); }

RLFUSE_INLINE Real from_half(Shorts x) {
  const Bits bits = widen(x), magnitude = bits & 0x7fffu;
  const Bits subnormal = Bits(__builtin_convertvector(Ints(magnitude), Real) * 0x1p-24f);
  const Bits finite = magnitude < 0x0400u ? subnormal : (magnitude << 13) + (112u << 23);
  return Real((magnitude >= 0x7c00u ? magnitude << 13 | 0x7f800000u : finite) | (bits >> 15) << 31);
}

RLFUSE_INLINE Shorts to_half(Real x) {
  const Real size = abs(x);
  const Bits bits = Bits(size);
  // Adding 0.5 leaves a subnormal's digits, rounded, at the bottom of the mantissa.
  const Bits subnormal = Bits(size + 0.5f) - 0x3f000000u;
  const Bits normal = (bits - (112u << 23) + 0xfffu + (bits >> 13 & 1u)) >> 13;
  const Bits special = size != size ? Bits{} + 0x7e00u : Bits{} + 0x7c00u;
  const Bits magnitude = size < 0x1p-14f ? subnormal : size < 65536.0f ? normal : special;
  return narrow(magnitude | (Bits(x) >> 31) << 15);
}
#endif

RLFUSE_INLINE Real at_least(Real x, float bound) { return at_least(x, splat(bound)); }
RLFUSE_INLINE Real at_most(Real x, float bound) { return at_most(x, splat(bound)); }

template <class Vector>
RLFUSE_INLINE Vector load_as(const void* p) {
  Vector x;
  memcpy(&x, p, sizeof x);
  return x;
}

RLFUSE_INLINE Real load(const float* p) { return load_as<Real>(p); }
RLFUSE_INLINE Real load(const BFloat16* p) { return Real(widen(load_as<Shorts>(p)) << 16); }
RLFUSE_INLINE Real load(const Half* p) { return from_half(load_as<Shorts>(p)); }

RLFUSE_INLINE void store(float* p, Real x) { memcpy(p, &x, sizeof x); }

RLFUSE_INLINE void store(Half* p, Real x) {
  const Shorts bits = to_half(x);
  memcpy(p, &bits, sizeof bits);
}

// The upper halves are `x` rounded to bf16. A NaN survives only if its lower half is zero.
RLFUSE_INLINE Bits round_upper_halves(Real x) { return Bits(x) + 0x7fffu + (Bits(x) >> 16 & 1u); }

RLFUSE_INLINE void store(BFloat16* p, Real x) {
  const Shorts bits = narrow(x != x ? Bits{} + 0x7fc0u : round_upper_halves(x) >> 16);
  memcpy(p, &bits, sizeof bits);
}

// The first `n` elements, then `rest` in the other lanes.
template <class T>
RLFUSE_INLINE Real load_first(const T* p, int64_t n, float rest) {
  Real x = splat(rest);
  for (int i = 0; i < n; ++i) x[i] = to_float(p[i]);
  return x;
}

template <class T>
RLFUSE_INLINE void store_first(T* p, int64_t n, Real x) {
  T lanes[kLanes];
  store(lanes, x);
  memcpy(p, lanes, n * sizeof(T));
}

RLFUSE_INLINE bool any(Ints flags) {
#if defined(RLFUSE_X86) && RLFUSE_LANES == 8
  return _mm256_movemask_ps(__m256(flags));
#else
  uint64_t words[kLanes / 2], seen = 0;
  memcpy(words, &flags, sizeof flags);
  for (uint64_t word : words) seen |= word;
  return seen;
#endif
}

RLFUSE_INLINE double lane_sum(Real x) {
  double sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += x[i];
  return sum;
}

RLFUSE_INLINE float lane_max(Real x) {
  float top = x[0];
  for (int i = 1; i < kLanes; ++i) top = at_least(top, x[i]);
  return top;
}

}  // namespace rlfuse::RLFUSE_TARGET
