// The functions that each target defines, in its own namespace, and table.cpp collects.
#pragma once

#include "kernels.h"

namespace rlfuse::RLFUSE_TARGET {

void logprobs_forward(const LogprobsForward&, const Launch&);
void logprobs_backward(const LogprobsBackward&, const Launch&);
void count_kept(const CountKept&, const Launch&);
void select_kept(const SelectKept&, const Launch&);
void sampled_dots(const SampledDots&, const Launch&);
void sparse_product(const SparseProduct&, const Launch&);
void full_kl_forward(const FullKlForward&, const Launch&);
void full_kl_backward(const FullKlBackward&, const Launch&);
void divergence_forward(const DivergenceForward&, const Launch&);
void divergence_backward(const DivergenceBackward&, const Launch&);
void token_loss(const TokenLoss&, const Launch&);
void group_advantages(const GroupAdvantages&, const Launch&);
void gae(const Gae&, const Launch&);
void whiten(const Whiten&, const Launch&);
void adpo_forward(const AdpoForward&, const Launch&);
void adpo_backward(const AdpoBackward&, const Launch&);
void twin_td_loss(const TwinTdLoss&, const Launch&);

// The first stage of a token loss: per-token outputs and each sequence's sums.
void token_pass(const TokenLoss&, const Launch&);

}  // namespace rlfuse::RLFUSE_TARGET
