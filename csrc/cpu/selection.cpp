// Choosing the tokens of a sampled gradient: one read to size each row's set, and one to fill it.
#include "cpu/blocks.h"
#include "cpu/threads.h"
#include "entry_points.h"
#include "math/access.h"

namespace rlfuse::RLFUSE_TARGET {
namespace {

constexpr int64_t kRun = 16 * kLanes;

// The chances of `kRun` neighbouring tokens, which are 0 past the row's end.
struct Run {
  alignas(64) float chances[kRun];
  Real sum;

  template <bool kCapped>
  RLFUSE_INLINE void read(const KeepChance& chance, const float* row, int64_t start,
                          int64_t width) {
    const float* x = row + start;
    float padded[kRun];
    if (width - start < kRun) {
      for (int64_t i = 0; i < kRun; ++i) padded[i] = start + i < width ? x[i] : -kInfinity;
      x = padded;
    }
    sum = Real{};
    for (int64_t i = 0; i < kRun; i += kChains * kLanes) {
      prefetch_next_block(row + start, i);
      Real q[kChains];
      for (int c = 0; c < kChains; ++c) q[c] = chance.at<kCapped>(load(x + i + c * kLanes));
      for (int c = 0; c < kChains; ++c) store(chances + i + c * kLanes, q[c]), sum += q[c];
    }
  }
};

template <bool kCapped>
RLFUSE_INTERLEAVED void count_row(const CountKept& a, int64_t row) {
  const float* x = row_at<float>(a.logits, row);
  const KeepChance chance(a, row);
  double count = 0;
  Run run;
  for (int64_t start = 0; start < a.logits.width; start += kRun) {
    run.read<kCapped>(chance, x, start, a.logits.width);
    count += lane_sum(run.sum);
  }
  a.counts[row] = float(count);
}

template <bool kCapped>
RLFUSE_INTERLEAVED void select_row(const SelectKept& a, int64_t row) {
  const float* x = row_at<float>(a.logits, row);
  const KeepChance chance(a, row);
  const int64_t width = a.logits.width, target = a.targets[row], end = a.offsets[row + 1];
  int64_t slot = a.offsets[row];
  // How far the running sum is from the next whole number: above 0, and at most 1.
  double distance = 1.0 - a.uniforms[row];
  Run run;
  for (int64_t start = 0; start < width && slot < end; start += kRun) {
    run.read<kCapped>(chance, x, start, width);
    const int64_t n = at_most(width - start, kRun);
    if (target >= start && target < start + n) {
      run.chances[target - start] = 1;
    } else if (const double sum = lane_sum(run.sum); sum < distance) {
      distance -= sum;
      continue;
    }
    for (int64_t first = 0; first < n; first += kLanes) {
      if (const double sum = lane_sum(load(run.chances + first)); sum < distance) {
        distance -= sum;
        continue;
      }
      for (int64_t i = first; i < first + kLanes && slot < end; ++i) {
        if (run.chances[i] < distance) {
          distance -= run.chances[i];
          continue;
        }
        distance += 1.0 - run.chances[i];
        a.ids[slot] = int32_t(start + i), a.kept_logits[slot++] = x[start + i];
      }
    }
  }
}

}  // namespace

void count_kept(const CountKept& a, const Launch& launch) {
  const auto row = a.softmax.squash != 0 ? count_row<true> : count_row<false>;
  parallel_for(a.logits.count, a.logits.count * a.logits.width, launch,
               [&](int64_t i) { row(a, i); });
}

void select_kept(const SelectKept& a, const Launch& launch) {
  const auto row = a.softmax.squash != 0 ? select_row<true> : select_row<false>;
  parallel_for(a.logits.count, a.logits.count * a.logits.width, launch,
               [&](int64_t i) { row(a, i); });
}

}  // namespace rlfuse::RLFUSE_TARGET
