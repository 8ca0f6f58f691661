// Token operands of any dtype and stride, brought as floats into a tile in the L1 cache.
#pragma once

#include "math/access.h"
#include "math/real.h"

namespace rlfuse::RLFUSE_TARGET {

constexpr int64_t kTile = 256;

struct Tile {
  alignas(64) float x[kTile];

  Real operator[](int64_t i) const { return load(x + i); }

  // `n` elements of `m`, or of `fallback` if it is absent, then zeros up to a whole vector.
  // Integers are only ever flags, and become 0 or 1.
  void read(const Matrix& m, int64_t row, int64_t column, int64_t n, float fallback = 0) {
    if (!present(m) || m.column_stride == 0) {
      const Real value = splat(present(m) ? element<float>(m, row, 0) : fallback);
      for (int64_t i = 0; i < n; i += kLanes) store(x + i, value);
    } else if (m.column_stride != 1) {
      for (int64_t i = 0; i < n; ++i) x[i] = element<float>(m, row, column + i);
    } else {
      read_adjacent(m, row * m.row_stride + column, n);
    }
    for (int64_t i = n; i % kLanes; ++i) x[i] = 0;
  }

  bool any_set(int64_t n) const {
    for (int64_t i = 0; i < n; i += kLanes) {
      if (any((*this)[i] != 0)) return true;
    }
    return false;
  }

  void write(float* out, int64_t n) const { memcpy(out, x, n * sizeof(float)); }

 private:
  void read_adjacent(const Matrix& m, int64_t offset, int64_t n) {
    if (m.dtype == DType::u8) return read_flags(static_cast<const uint8_t*>(m.data) + offset, n);
    if (m.dtype == DType::i32) return read_flags(static_cast<const int32_t*>(m.data) + offset, n);
    if (m.dtype == DType::i64) return read_flags(static_cast<const int64_t*>(m.data) + offset, n);
    with_float_type(m.dtype, [&](auto type) {
      const auto* p = static_cast<const decltype(type)*>(m.data) + offset;
      int64_t i = 0;
      for (; i + kLanes <= n; i += kLanes) store(x + i, load(p + i));
      for (; i < n; ++i) x[i] = to_float(p[i]);
    });
  }

  template <class T>
  void read_flags(const T* __restrict p, int64_t n) {
    for (int64_t i = 0; i < n; ++i) x[i] = float(int32_t(p[i] != 0));
  }
};

// A tile that is not copied if it already lies in memory as whole vectors of floats, so that
// fetching it overlaps with the arithmetic.
class TileView {
 public:
  Real operator[](int64_t i) const { return load(x_ + i); }

  void read(const Matrix& m, int64_t row, int64_t column, int64_t n, float fallback = 0) {
    if (m.dtype == DType::f32 && m.column_stride == 1 && n % kLanes == 0) {
      x_ = static_cast<const float*>(m.data) + row * m.row_stride + column;
    } else {
      copy_.read(m, row, column, n, fallback);
      x_ = copy_.x;
    }
  }

 private:
  const float* x_;
  Tile copy_;
};

// Asks for an operand's next tile while this one is worked on. It may lie past the end.
class NextTile {
 public:
  NextTile(const Matrix& m, int64_t row, int64_t column) {
    const bool wide = m.dtype == DType::f32 || m.dtype == DType::i32;
    const uintptr_t size = m.dtype == DType::i64 ? 8 : wide ? 4 : m.dtype == DType::u8 ? 1 : 2;
    step_ = size * m.column_stride;
    start_ = reinterpret_cast<uintptr_t>(m.data ? m.data : this) + size * row * m.row_stride +
             step_ * (column + kTile);
  }

  void prefetch(int64_t i) const {
    __builtin_prefetch(reinterpret_cast<const void*>(start_ + step_ * i));
  }

 private:
  uintptr_t start_, step_;
};

}  // namespace rlfuse::RLFUSE_TARGET
