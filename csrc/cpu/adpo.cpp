// ADPO: forward only reads the tokens, and backward writes their gradient in one pass.
#include "math/adpo.h"

#include "cpu/threads.h"
#include "cpu/tiles.h"
#include "entry_points.h"

namespace rlfuse::RLFUSE_TARGET {
namespace {

void backward_sequence(const AdpoBackward& a, int64_t row) {
  const Span span = span_of(a.in.sequences, row);
  const AdpoGradient gradient(a, row);
  const bool constant = gradient.is_constant() || !present(a.in.old);
  Tile current, anchor, mask, slopes;
  for (int64_t column = span.begin; column < span.end; column += kTile) {
    const int64_t n = at_most(span.end - column, kTile);
    mask.read(a.in.mask, row, column, n, 1);
    if (!constant)
      current.read(a.in.current, row, column, n), anchor.read(a.in.old, row, column, n);
    for (int64_t i = 0; i < n; i += kLanes) {
      const Real slope = constant ? splat(gradient.slope) : gradient.at(current[i], anchor[i]);
      store(slopes.x + i, only(mask[i] != 0, slope));
    }
    slopes.write(a.out + span.output + column, n);
  }
}

}  // namespace

void adpo_forward(const AdpoForward& a, const Launch& launch) {
  token_pass(sequence_pass(a), launch);
  parallel_for(a.groups.count, a.in.sequences.count, launch,
               [&](int64_t group) { one_adpo_group(a, group, Solo{}); });
  finish_adpo(a, Solo{});
}

void adpo_backward(const AdpoBackward& a, const Launch& launch) {
  parallel_for(a.in.sequences.count, token_count(a.in.sequences), launch,
               [&](int64_t row) { backward_sequence(a, row); });
}

}  // namespace rlfuse::RLFUSE_TARGET
