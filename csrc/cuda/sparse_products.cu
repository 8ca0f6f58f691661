// The head's products with a sparse operand. There are no atomics, so sums have a fixed order.
#include "cuda/rows.h"
#include "entry_points.h"

namespace rlfuse::RLFUSE_TARGET {
namespace {

// The columns that a thread takes at once: 16 bytes in half precision.
constexpr int kColumns = 8;
using Columns = Pack<float, kColumns>;

// A table's row from `column` on, as rounded to `R`, with zeros past its end.
template <class T, class R>
__device__ __forceinline__ Columns load_rounded(const Table& table, int64_t row, int64_t column) {
  const T* p = row_at<T>(table, row) + column;
  Pack<T, kColumns> stored;
  if (column + kColumns <= table.width) {
    stored = decltype(stored)::template load<false>(p);
  } else {
    for (int i = 0; i < kColumns; ++i) stored.x[i] = column + i < table.width ? p[i] : T{};
  }
  Columns out;
  for (int i = 0; i < kColumns; ++i) {
    out.x[i] = stored[i];
    if constexpr (!std::is_same_v<T, R>) {
      R rounded;
      convert(out.x[i], rounded);
      out.x[i] = to_float(rounded);
    }
  }
  return out;
}

template <class T, class R>
__global__ void sampled_dots_warps(SampledDots a) {
  const int64_t entry = warp_item();
  if (entry >= a.count) return;
  const Warp warp;
  const int32_t row = a.rows[entry], id = a.ids[entry];
  const int64_t width = id < 0 ? 0 : a.weight.width;
  float sum = 0;
  for (int64_t column = warp.rank * kColumns; column < width; column += kWarp * kColumns) {
    const Columns hidden = load_rounded<R, R>(a.hidden, row, column);
    const Columns weight = load_rounded<T, R>(a.weight, id, column);
    for (int i = 0; i < kColumns; ++i) sum += hidden[i] * weight[i];
  }
  sum = float(warp.sum(sum));
  if (warp.rank == 0) a.out[entry] = id < 0 ? -kInfinity : sum;
}

// Several entries at once have their loads in flight together, and keep the running sum short.
template <int kEntries, class T, class R>
__device__ __forceinline__ void add_entries(const SparseProduct& a, int64_t first, int64_t column,
                                            Columns& sum) {
  Columns rows[kEntries], part = {};
  for (int k = 0; k < kEntries; ++k) {
    rows[k] = load_rounded<T, R>(a.table, a.columns[first + k], column);
  }
  for (int k = 0; k < kEntries; ++k) {
    const float value = a.values[first + k];
    for (int i = 0; i < kColumns; ++i) part.x[i] += value * rows[k][i];
  }
  for (int i = 0; i < kColumns; ++i) sum.x[i] += part[i];
}

// The grid is the result's rows by its columns.
template <class T, class R>
__global__ void __launch_bounds__(kRowThreads) sparse_product_rows(SparseProduct a) {
  constexpr int kAtOnce = 4;
  const int64_t width = a.table.width, end = a.offsets[blockIdx.x + 1];
  const int64_t column = (int64_t(blockIdx.y) * blockDim.x + threadIdx.x) * kColumns;
  int64_t entry = a.offsets[blockIdx.x];
  if (column >= width || (a.accumulate && entry == end)) return;
  Columns sum = {};
  if (a.accumulate) {
    const Table out = {a.out, DType::f32, DType::f32, width, width};
    sum = load_rounded<float, float>(out, blockIdx.x, column);
  }
  for (; entry + kAtOnce <= end; entry += kAtOnce) {
    add_entries<kAtOnce, T, R>(a, entry, column, sum);
  }
  for (; entry < end; ++entry) add_entries<1, T, R>(a, entry, column, sum);
  float* out = a.out + blockIdx.x * width + column;
  if (column + kColumns <= width) return sum.store(out);
  for (int i = 0; i < kColumns; ++i) {
    if (column + i < width) out[i] = sum[i];
  }
}

}  // namespace

void sampled_dots(const SampledDots& a, const Launch& launch) {
  with_table_types(a.weight, [&](auto stored, auto rounded) {
    run(sampled_dots_warps<decltype(stored), decltype(rounded)>, warp_grid(a.count),
        kWarpsPerBlock * kWarp, launch, a);
  });
}

void sparse_product(const SparseProduct& a, const Launch& launch) {
  const int64_t packs = (a.table.width + kColumns - 1) / kColumns;
  const int threads = at_most(threads_for(packs), kRowThreads);
  with_table_types(a.table, [&](auto stored, auto rounded) {
    run(sparse_product_rows<decltype(stored), decltype(rounded)>,
        dim3(a.count, (packs + threads - 1) / threads), threads, launch, a);
  });
}

}  // namespace rlfuse::RLFUSE_TARGET
