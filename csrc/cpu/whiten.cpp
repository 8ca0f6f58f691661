// Whitening: one read for the mean and variance, then a read and a write.
#include "math/whiten.h"

#include "cpu/threads.h"
#include "cpu/tiles.h"
#include "entry_points.h"

namespace rlfuse::RLFUSE_TARGET {
namespace {

using Doubles = double __attribute__((vector_size(8 * kLanes)));

RLFUSE_INLINE Doubles doubled(Real x) { return __builtin_convertvector(x, Doubles); }

RLFUSE_INLINE double lane_total(Doubles x) {
  double sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += x[i];
  return sum;
}

void sum_run(const Whiten& a, int64_t index) {
  const WhitenRun run(a, index);
  WhitenSums tiles[kWhitenRun / kTile];
  int64_t count = 0;
  TileView values;
  Tile mask;
  for (int64_t column = run.begin; column < run.end; column += kTile) {
    const int64_t n = at_most(run.end - column, kTile);
    mask.read(a.mask, run.row, column, n, 1);
    if (!mask.any_set(n)) continue;
    values.read(a.values, run.row, column, n);
    Real live = {};
    Doubles total = {}, spread = {};
    for (int64_t i = 0; i < n; i += kLanes) {
      live += only(mask[i] != 0, splat(1)), total += doubled(only(mask[i] != 0, values[i]));
    }
    WhitenSums& s = tiles[count++] = {lane_sum(live), lane_total(total), 0};
    const double mean = mean_of(s);
    for (int64_t i = 0; i < n; i += kLanes) {
      const Flag flag = mask[i] != 0;
      const Doubles gap = doubled(only(flag, values[i])) - doubled(only(flag, splat(1))) * mean;
      spread += gap * gap;
    }
    s.spread = lane_total(spread);
  }
  a.sums[index] = pooled(tiles, count, Solo{});
}

void write_run(const Whiten& a, int64_t index, double mean, double factor) {
  const WhitenRun run(a, index);
  TileView values;
  Tile mask, out;
  for (int64_t column = run.begin; column < run.end; column += kTile) {
    const int64_t n = at_most(run.end - column, kTile);
    mask.read(a.mask, run.row, column, n, 1);
    values.read(a.values, run.row, column, n);
    for (int64_t i = 0; i < n; i += kLanes) {
      const Real x = __builtin_convertvector((doubled(values[i]) - mean) * factor, Real);
      store(out.x + i, only(mask[i] != 0, x));
    }
    out.write(a.out + run.row * a.width + column, n);
  }
}

}  // namespace

void whiten(const Whiten& a, const Launch& launch) {
  const int64_t runs = run_count(a), tokens = a.rows * a.width;
  parallel_for(runs, tokens, launch, [&](int64_t run) { sum_run(a, run); });
  const WhitenSums all = pooled(a.sums, runs, Solo{});
  const double mean = mean_of(all), factor = inverse_deviation(all, a.eps);
  parallel_for(runs, tokens, launch, [&](int64_t run) { write_run(a, run, mean, factor); });
}

}  // namespace rlfuse::RLFUSE_TARGET
