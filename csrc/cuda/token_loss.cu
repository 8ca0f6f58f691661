// Every token loss: a block per sequence gives gradient and sums, and one more adds them up.
#include "math/token_loss.h"

#include "cuda/sequences.h"
#include "entry_points.h"

namespace rlfuse::RLFUSE_TARGET {
namespace {

// Masked tokens are read too, so that no load waits for the mask.
__device__ __forceinline__ Operands read_operands(const TokenInputs& in, int64_t column) {
  const float current = read(in.current, column);
  return {current,
          read(in.old, column, current),
          read(in.advantages, column),
          read(in.reference, column, current),
          read(in.weights, column, 1),
          read(in.mask, column, 1) != 0};
}

__global__ void __launch_bounds__(kMaxThreads) token_loss_sequences(TokenLoss a) {
  const Block block;
  const Span span = span_of(a.in.sequences, blockIdx.x);
  SequenceFacts facts;
  if (needs_first_read(a.formula)) {
    float total = 0, tokens = 0;
    for (int64_t column = span.begin + block.rank; column < span.end; column += block.size) {
      const Operands x = read_operands(a.in, column);
      total += only(x.live, statistic(a.formula.kind, a.constants, x.current - x.old, x.advantage));
      tokens += x.live;
    }
    const double whole = block.sum(total);
    facts = sequence_facts(a.formula, whole, block.sum(tokens));
  }
  TokenResult sum = {};
  for (int64_t column = span.begin + block.rank; column < span.end; column += block.size) {
    const TokenResult r = token_result(a.formula, a.constants, read_operands(a.in, column), facts);
    if (a.formula.reduction == Reduction::none) a.loss[span.output + column] = r.loss;
    if (a.slopes) a.slopes[span.output + column] = r.slope;
    add(sum, r);
  }
  const SequenceSums sums = {block.sum(sum.loss), block.sum(sum.tokens), block.sum(sum.low),
                             block.sum(sum.high), block.sum(sum.dual),   block.sum(sum.approx_kl),
                             block.sum(sum.kl),   double(span.bad)};
  if (block.rank == 0) a.sums[blockIdx.x] = sums;
}

__global__ void __launch_bounds__(kMaxThreads) token_loss_total(TokenLoss a) {
  finish_token_loss(a, Block{});
}

}  // namespace

void token_pass(const TokenLoss& a, const Launch& launch) {
  run_per_sequence(token_loss_sequences, a.in.sequences, launch, a);
}

void token_loss(const TokenLoss& a, const Launch& launch) {
  token_pass(a, launch);
  run(token_loss_total, dim3(1), threads_for(a.in.sequences.count), launch, a);
}

}  // namespace rlfuse::RLFUSE_TARGET
