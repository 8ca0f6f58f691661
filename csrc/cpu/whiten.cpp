// Whitening: one read for the mean and variance, then a read and a write.
#include "math/whiten.h"

#include "cpu/threads.h"
#include "cpu/tiles.h"
#include "entry_points.h"

namespace rlfuse::RLFUSE_TARGET {
namespace {

// Distances are taken from a rough mean, so that their sums in fp32 lose nothing to a large offset.
WhitenSums sum_tile(const TileView& values, const Tile& mask, int64_t n) {
  Real live = {}, sum = {}, gaps = {}, squares = {};
  for (int64_t i = 0; i < n; i += kLanes) {
    live += only(mask[i] != 0, splat(1)), sum += only(mask[i] != 0, values[i]);
  }
  const double count = lane_sum(live);
  const float rough = float(lane_sum(sum) / count);
  for (int64_t i = 0; i < n; i += kLanes) {
    const Real gap = only(mask[i] != 0, values[i] - rough);
    gaps += gap, squares += gap * gap;
  }
  const double rest = lane_sum(gaps);
  return {count, count * rough + rest, at_least(lane_sum(squares) - rest * rest / count, 0.0)};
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
    tiles[count++] = sum_tile(values, mask, n);
  }
  a.sums[index] = pooled(tiles, count, Solo{});
}

void write_run(const Whiten& a, int64_t index, double mean, float factor) {
  const float high = float(mean), low = float(mean - high);
  const WhitenRun run(a, index);
  TileView values;
  Tile mask, out;
  for (int64_t column = run.begin; column < run.end; column += kTile) {
    const int64_t n = at_most(run.end - column, kTile);
    mask.read(a.mask, run.row, column, n, 1);
    values.read(a.values, run.row, column, n);
    for (int64_t i = 0; i < n; i += kLanes) {
      store(out.x + i, only(mask[i] != 0, ((values[i] - high) - low) * factor));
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
  parallel_for(runs, tokens, launch, [&](int64_t run) { write_run(a, run, mean, float(factor)); });
}

}  // namespace rlfuse::RLFUSE_TARGET
