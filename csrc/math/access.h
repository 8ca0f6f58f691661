// Finding elements in strided operands. Every offset is 64-bit.
#pragma once

#include "math/base.h"

namespace rlfuse::RLFUSE_TARGET {

RLFUSE_INLINE bool present(const Matrix& m) { return m.dtype != DType::none; }

template <class To>
RLFUSE_INLINE To element(const Matrix& m, int64_t row, int64_t column) {
  const int64_t i = row * m.row_stride + column * m.column_stride;
  switch (m.dtype) {
    case DType::f32:
      return To(static_cast<const float*>(m.data)[i]);
    case DType::bf16:
      return To(to_float(static_cast<const BFloat16*>(m.data)[i]));
    case DType::f16:
      return To(to_float(static_cast<const Half*>(m.data)[i]));
    case DType::i64:
      return To(static_cast<const int64_t*>(m.data)[i]);
    case DType::i32:
      return To(static_cast<const int32_t*>(m.data)[i]);
    default:
      return To(static_cast<const uint8_t*>(m.data)[i]);
  }
}

template <class T>
RLFUSE_INLINE T* row_at(const Rows& rows, int64_t i) {
  return static_cast<T*>(rows.data) + i / rows.run * rows.run_stride +
         i % rows.run * rows.row_stride;
}

template <class T>
RLFUSE_INLINE const T* row_at(const Table& table, int64_t i) {
  return static_cast<const T*>(table.data) + i * table.stride;
}

// A sequence's columns, and where its row starts in a contiguous output.
struct Span {
  int64_t begin, end, output;
  bool bad;
};

// Bounds that the host could not check are clamped, so nothing is touched out of range.
RLFUSE_INLINE Span span_of(const Sequences& s, int64_t i) {
  if (!present(s.bounds)) return {0, s.width, i * s.width, false};
  const int64_t begin = element<int64_t>(s.bounds, 0, i),
                end = element<int64_t>(s.bounds, 0, i + 1);
  const bool bad = begin > end || (i == 0 && begin != 0) || (i == s.count - 1 && end != s.width);
  const int64_t first = at_most(at_least<int64_t>(begin, 0), s.width);
  return {first, at_most(at_least(end, first), s.width), 0, bad};
}

RLFUSE_INLINE int64_t token_count(const Sequences& s) {
  return present(s.bounds) ? s.width : s.count * s.width;
}

}  // namespace rlfuse::RLFUSE_TARGET
