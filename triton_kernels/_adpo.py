"""ADPO: sequences' sums, a program per group for the anchored softmax, and one to add them up."""

import math

import triton
import triton.language as tl
from torch import Tensor

from rlfuse.backends import (
    AdpoConstants,
    Constants,
    Denominator,
    Estimator,
    Formula,
    Groups,
    Reduction,
    TokenInputs,
)

from ._group_advantages import members, moments
from ._kl import k3
from ._launch import kernel, launch, strided
from ._math import INFINITY, at_least, nan_where
from ._sequences import SUMS, add_up, field, live_tokens, read, reciprocal, span, store_all
from ._token_loss import APPROX_KL, BAD_BOUNDS, KL, TOKENS, sequence_sums

_K3_ONLY = Formula("kl_only", 0, 0, Estimator.K3.value, 0, 0, Reduction.TOKEN_MEAN.value)


@triton.jit
def _scores(sums: tl.tensor, rows: tl.tensor, NORMALIZE: tl.constexpr) -> tl.tuple:
    """Each row's u, and what its sum was divided by."""
    divisor = at_least(tl.load(sums + rows * SUMS + TOKENS), 1.0) if NORMALIZE else 1.0
    u = -tl.load(sums + rows * SUMS + APPROX_KL) / divisor
    return nan_where(tl.load(sums + rows * SUMS + BAD_BOUNDS) > 0, u), divisor


@kernel()
def _one_adpo_group(
    rewards: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    sums: tl.tensor,
    row_slopes: tl.tensor,
    group_sums: tl.tensor,
    tau: tl.tensor,
    alpha: tl.tensor,
    tau_min: tl.tensor,
    beta_reward: tl.tensor,
    beta_kl: tl.tensor,
    DROP_FAILED: tl.constexpr,
    NORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    group = tl.program_id(0).to(tl.int64)
    begin, end = tl.load(offsets + group), tl.load(offsets + group + 1)
    if begin == end:
        tl.store(group_sums + group * SUMS + tl.arange(0, SUMS), 0.0)
        return
    n, best, _excess, std = moments(rewards, order, sums, begin, end, BLOCK)
    kept = n >= 2
    if DROP_FAILED:
        kept &= best > 0
    sharpness = 1.0 / ((std + 1e-8) * beta_reward)

    zero = tl.zeros((), tl.float64)
    total, dot, top = zero, zero, zero - INFINITY
    for start in range(begin, end, BLOCK):
        rows, exists, counts, reward = members(rewards, order, sums, start, end, BLOCK)
        target = tl.where(counts, (reward - best) * sharpness, 0.0)
        weight = tl.where(counts, tl.exp(target), 0.0)
        total += tl.sum(weight)
        dot += tl.sum(weight * target)
        u, divisor = _scores(sums, rows, NORMALIZE)
        top = at_least(top, tl.max(tl.where(counts & (u == u), u, -INFINITY)))
    entropy = tl.log(total) - dot / total
    t = at_least(tau * (1.0 - alpha * entropy / tl.log(n)), zero + tau_min)

    policy_total = zero
    for start in range(begin, end, BLOCK):
        rows, exists, counts, reward = members(rewards, order, sums, start, end, BLOCK)
        u, divisor = _scores(sums, rows, NORMALIZE)
        policy_total += tl.sum(tl.where(counts, tl.exp((u - top) / t), 0.0))

    loss, drift, tokens, kl = zero, zero, zero, zero
    for start in range(begin, end, BLOCK):
        rows, exists, counts, reward = members(rewards, order, sums, start, end, BLOCK)
        u, divisor = _scores(sums, rows, NORMALIZE)
        used = tl.where(kept, counts, False)
        # Formed alike, so that p - q is exactly 0 for equal rewards on-policy.
        q = tl.exp((reward - best) * sharpness - tl.log(total))
        log_p = (u - top) / t - tl.log(policy_total)
        # A row that is left out must still not hide a NaN.
        left_out = tl.where(exists & (u != u), u, 0.0)
        slope = tl.where(used, (tl.exp(log_p) - q) / t / divisor, left_out)
        tl.store(row_slopes + 2 * rows, slope, mask=exists)
        tl.store(row_slopes + 2 * rows + 1, tl.where(used, beta_kl, 0.0), mask=exists)
        loss += tl.sum(tl.where(used, -q * log_p, left_out))
        drift += tl.sum(tl.where(used, tl.abs(u), 0.0))
        tokens += tl.sum(tl.load(sums + rows * SUMS + TOKENS, mask=used, other=0.0))
        kl += tl.sum(tl.load(sums + rows * SUMS + KL, mask=used, other=0.0))
    one = kept.to(tl.float64)
    results = (loss, one, 1.0 - one, tl.where(kept, t, 0.0), drift, one * n, tokens, kl)
    store_all(group_sums + group * SUMS, results)


@kernel()
def _finish_adpo(
    group_sums: tl.tensor,
    count: tl.tensor,
    group_count: tl.tensor,
    fixed_group_count: tl.tensor,
    token_count: tl.tensor,
    fixed_token_count: tl.tensor,
    beta_kl: tl.tensor,
    loss: tl.tensor,
    summary: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    totals, _ = add_up(group_sums, count, BLOCK)
    kept, dropped, tau, drift = (
        field(totals, 1),
        field(totals, 2),
        field(totals, 3),
        field(totals, 4),
    )
    rows, tokens, kl = field(totals, 5), field(totals, 6), field(totals, 7)
    # A NaN loss must not come with a gradient that looks sound.
    total = field(totals, 0)
    group_scale = nan_where(total != total, reciprocal(group_count, fixed_group_count, kept))
    token_scale = reciprocal(token_count, fixed_token_count, tokens)
    value = group_scale * total + beta_kl * token_scale * kl
    tl.store(loss, value)
    store_all(summary, (group_scale, token_scale, tokens, rows, kept, dropped, value))
    means = (tau / at_least(kept, 1.0), kl / at_least(tokens, 1.0), drift / at_least(rows, 1.0))
    store_all(summary + 7, means)


@kernel()
def _adpo_gradient(
    currents: tl.tensor, current_row: tl.tensor, current_step: tl.tensor,
    anchors: tl.tensor, anchor_row: tl.tensor, anchor_step: tl.tensor,
    mask: tl.tensor, mask_row: tl.tensor, mask_step: tl.tensor,
    cu_seqlens: tl.tensor, width: tl.tensor,
    row_slopes: tl.tensor, summary: tl.tensor, grad: tl.tensor, out: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, begin, end, output, _ = span(cu_seqlens, width)
    slope = tl.load(row_slopes + 2 * row) * tl.load(summary) * tl.load(grad)
    kl_weight = tl.load(row_slopes + 2 * row + 1) * tl.load(summary + 1) * tl.load(grad)
    for start in range(begin, end, BLOCK):
        columns = start + tl.arange(0, BLOCK).to(tl.int64)
        live = live_tokens(mask, mask_row, mask_step, row, columns, columns < end)[2]
        # Without the anchor KL, the log-probs need not be read.
        at = (row, columns, tl.where(kl_weight != 0, live, False))
        current = read(currents, current_row, current_step, at, 0.0)
        kl_slope = k3(read(anchors, anchor_row, anchor_step, at, current) - current)[1]
        value = tl.where(live, slope + kl_weight * kl_slope, 0.0)
        tl.store(out + output + columns, value, mask=columns < end)


def adpo_forward(
    inputs: TokenInputs,
    rewards: Tensor,
    groups: Groups,
    constants: AdpoConstants,
    group_count: Denominator,
    token_count: Denominator,
    loss: Tensor,
    row_slopes: Tensor,
    summary: Tensor,
) -> None:
    sums = sequence_sums(inputs, _K3_ONLY, Constants(0.0, 0.0, 0.0, 0.0, 1.0, math.inf), None, None)
    count = groups.offsets.shape[0] - 1
    group_sums = sums.new_empty((count, SUMS.value))
    *numbers, drop_failed, normalize = constants
    tensors = rewards, *groups, sums, row_slopes, group_sums
    flags = bool(drop_failed), bool(normalize)
    launch(_one_adpo_group, (count,), *tensors, *numbers, *flags, BLOCK=32, num_warps=1)
    totals = group_sums, count, *group_count, *token_count, constants.beta_kl, loss, summary
    launch(_finish_adpo, (1,), *totals, BLOCK=64)


def adpo_backward(
    inputs: TokenInputs, row_slopes: Tensor, summary: Tensor, grad: Tensor, out: Tensor
) -> None:
    operands = *strided(inputs.current, inputs.old, inputs.mask), inputs.cu_seqlens, out.shape[1]
    grid = (row_slopes.shape[0],)
    launch(_adpo_gradient, grid, *operands, row_slopes, summary, grad, out, BLOCK=512, num_warps=8)
