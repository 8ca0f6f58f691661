// The head's products with a sparse operand. Each reads only the rows that its entries name.
#include <type_traits>

#include "cpu/simd.h"
#include "cpu/threads.h"
#include "entry_points.h"
#include "math/access.h"

namespace rlfuse::RLFUSE_TARGET {
namespace {

// The first `n` elements of a vector, as rounded to `R`, and zeros.
template <class R, class T>
RLFUSE_INLINE Real load_rounded(const T* p, int64_t n) {
  const Real x = n >= kLanes ? load(p) : load_first(p, n, 0);
  if constexpr (std::is_same_v<R, T>) return x;
  R rounded[kLanes];
  store(rounded, x);
  return load(rounded);
}

template <class T, class R>
void one_dot(const SampledDots& a, int64_t entry) {
  if (a.ids[entry] < 0) return void(a.out[entry] = -kInfinity);
  const R* hidden = row_at<R>(a.hidden, a.rows[entry]);
  const T* weight = row_at<T>(a.weight, a.ids[entry]);
  const int32_t next = entry + 1 < a.count ? at_least(a.ids[entry + 1], 0) : 0;
  const T* next_weight = row_at<T>(a.weight, next);
  constexpr int kSums = 4;
  const int64_t width = a.weight.width;
  Real sums[kSums] = {};
  int64_t i = 0;
  for (; i + kSums * kLanes <= width; i += kSums * kLanes) {
    for (int c = 0; c < kSums; ++c) {
      const int64_t column = i + c * kLanes;
      __builtin_prefetch(next_weight + column);
      sums[c] += load(hidden + column) * load_rounded<R>(weight + column, kLanes);
    }
  }
  for (; i < width; i += kLanes) {
    sums[0] += load_rounded<R>(hidden + i, width - i) * load_rounded<R>(weight + i, width - i);
  }
  a.out[entry] = float(lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3])));
}

// Adds `kEntries` entries' terms to `out`. Taking several at once saves loads and stores of `out`,
// keeps its sums short, and has several rows on their way from memory.
template <int kEntries, class T, class R>
RLFUSE_INLINE void add_entries(const SparseProduct& a, int64_t first, float* out) {
  const T *rows[kEntries], *next_rows[kEntries];
  Real values[kEntries];
  for (int k = 0; k < kEntries; ++k) {
    rows[k] = row_at<T>(a.table, a.columns[first + k]), values[k] = splat(a.values[first + k]);
    next_rows[k] = row_at<T>(a.table, a.columns[at_most(first + kEntries + k, a.entries - 1)]);
  }
  const auto sum_at = [&](int64_t i, int64_t n) {
    Real sum = {};
    for (int k = 0; k < kEntries; ++k) {
      __builtin_prefetch(next_rows[k] + i);
      sum += values[k] * load_rounded<R>(rows[k] + i, n);
    }
    return sum;
  };
  const int64_t whole = a.table.width / kLanes * kLanes, rest = a.table.width - whole;
  for (int64_t i = 0; i < whole; i += kLanes) store(out + i, load(out + i) + sum_at(i, kLanes));
  if (rest) store_first(out + whole, rest, load_first(out + whole, rest, 0) + sum_at(whole, rest));
}

template <class T, class R>
void one_product_row(const SparseProduct& a, int64_t row) {
  constexpr int kAtOnce = 4;
  float* out = a.out + row * a.table.width;
  if (!a.accumulate) memset(out, 0, a.table.width * sizeof(float));
  const int64_t end = a.offsets[row + 1];
  int64_t entry = a.offsets[row];
  for (; entry + kAtOnce <= end; entry += kAtOnce) add_entries<kAtOnce, T, R>(a, entry, out);
  for (; entry < end; ++entry) add_entries<1, T, R>(a, entry, out);
}

}  // namespace

void sampled_dots(const SampledDots& a, const Launch& launch) {
  with_table_types(a.weight, [&](auto stored, auto rounded) {
    parallel_for(a.count, a.count * a.weight.width, launch,
                 [&](int64_t i) { one_dot<decltype(stored), decltype(rounded)>(a, i); });
  });
}

void sparse_product(const SparseProduct& a, const Launch& launch) {
  with_table_types(a.table, [&](auto stored, auto rounded) {
    parallel_for(a.count, (a.count + a.entries) * a.table.width, launch,
                 [&](int64_t i) { one_product_row<decltype(stored), decltype(rounded)>(a, i); });
  });
}

}  // namespace rlfuse::RLFUSE_TARGET
