// Every token loss: value, gradient and metrics from one pass over each sequence.
#include "math/token_loss.h"

#include "cpu/threads.h"
#include "cpu/tiles.h"
#include "entry_points.h"

namespace rlfuse::RLFUSE_TARGET {
namespace {

struct OperandTiles {
  TileView current, old, advantages, reference, weights;
  Tile mask;

  // Whether any token is live. If none is, the other operands need not be read.
  bool read_mask(const TokenInputs& in, int64_t row, int64_t column, int64_t n) {
    mask.read(in.mask, row, column, n, 1);
    return mask.any_set(n);
  }

  void read_policy(const TokenInputs& in, int64_t row, int64_t column, int64_t n) {
    current.read(in.current, row, column, n);
    old.read(present(in.old) ? in.old : in.current, row, column, n);
    advantages.read(in.advantages, row, column, n);
  }

  void read_all(const TokenInputs& in, int64_t row, int64_t column, int64_t n) {
    read_policy(in, row, column, n);
    reference.read(present(in.reference) ? in.reference : in.current, row, column, n);
    weights.read(in.weights, row, column, n, 1);
  }
};

SequenceFacts first_read(const TokenLoss& a, int64_t row, const Span& span, OperandTiles& x) {
  double total = 0, tokens = 0;
  for (int64_t column = span.begin; column < span.end; column += kTile) {
    const int64_t n = at_most(span.end - column, kTile);
    if (!x.read_mask(a.in, row, column, n)) continue;
    x.read_policy(a.in, row, column, n);
    Real sum = {}, count = {};
    for (int64_t i = 0; i < n; i += kLanes) {
      const Flag live = x.mask[i] != 0;
      const Real d = x.current[i] - x.old[i];
      sum += only(live, statistic(a.formula.kind, a.constants, d, x.advantages[i]));
      count += only(live, splat(1));
    }
    total += lane_sum(sum), tokens += lane_sum(count);
  }
  return sequence_facts(a.formula, total, tokens);
}

Formula any_formula(const Formula& f) { return f; }

// A formula whose switches the compiler knows, so that its loop has no branches on them.
template <int kKind, Estimator kEstimator>
Formula plain_formula(const Formula& f) {
  return {kKind, false, false, kEstimator, false, false, f.reduction};
}

template <Formula (*kFormula)(const Formula&)>
void one_sequence(const TokenLoss& a, int64_t row) {
  const Formula formula = kFormula(a.formula);
  const Constants constants = a.constants;
  const Span span = span_of(a.in.sequences, row);
  OperandTiles x;
  Tile losses, slopes;
  const SequenceFacts facts =
      needs_first_read(formula) ? first_read(a, row, span, x) : SequenceFacts{};
  SequenceSums s = {};
  s.bad_bounds = span.bad;
  for (int64_t column = span.begin; column < span.end; column += kTile) {
    const int64_t n = at_most(span.end - column, kTile);
    float* const loss_out =
        formula.reduction == Reduction::none ? a.loss + span.output + column : nullptr;
    float* const slopes_out = a.slopes ? a.slopes + span.output + column : nullptr;
    if (!x.read_mask(a.in, row, column, n)) {
      if (loss_out) memset(loss_out, 0, n * sizeof(float));
      if (slopes_out) memset(slopes_out, 0, n * sizeof(float));
      continue;
    }
    x.read_all(a.in, row, column, n);
    const NextTile next_mask(a.in.mask, row, column);
    TokenResult sum = {};
    for (int64_t i = 0; i < n; i += kLanes) {
      next_mask.prefetch(i);
      const Operands operands = {x.current[i],   x.old[i],     x.advantages[i],
                                 x.reference[i], x.weights[i], x.mask[i] != 0};
      const TokenResult r = token_result(formula, constants, operands, facts);
      store(losses.x + i, r.loss);
      store(slopes.x + i, r.slope);
      add(sum, r);
    }
    if (loss_out) losses.write(loss_out, n);
    if (slopes_out) slopes.write(slopes_out, n);
    s.loss += lane_sum(sum.loss), s.tokens += lane_sum(sum.tokens), s.low += lane_sum(sum.low);
    s.high += lane_sum(sum.high), s.dual += lane_sum(sum.dual);
    s.approx_kl += lane_sum(sum.approx_kl), s.kl += lane_sum(sum.kl);
  }
  a.sums[row] = s;
}

// PPO's usual forms, and the KL alone, which ADPO also uses, have loops of their own.
auto sequence_kernel(const Formula& f) {
  const auto is = [&](int kind, Estimator estimator) {
    return f.kind == kind && f.estimator == estimator && !f.summed && !f.straight_through &&
           !f.ratio_weighted;
  };
  if (is(kind::ppo, Estimator::none))
    return &one_sequence<plain_formula<kind::ppo, Estimator::none>>;
  if (is(kind::ppo, Estimator::k3)) return &one_sequence<plain_formula<kind::ppo, Estimator::k3>>;
  if (is(kind::kl_only, Estimator::k3))
    return &one_sequence<plain_formula<kind::kl_only, Estimator::k3>>;
  return &one_sequence<any_formula>;
}

}  // namespace

int find_kind(const char* name) { return kind_named(name); }

void token_pass(const TokenLoss& a, const Launch& launch) {
  const auto kernel = sequence_kernel(a.formula);
  parallel_for(a.in.sequences.count, token_count(a.in.sequences), launch,
               [&](int64_t row) { kernel(a, row); });
}

void token_loss(const TokenLoss& a, const Launch& launch) {
  token_pass(a, launch);
  finish_token_loss(a, Solo{});
}

}  // namespace rlfuse::RLFUSE_TARGET
