"""Every token loss: a program per sequence gives gradient and sums, and one more adds them up."""

import torch
import triton.language as tl
from torch import Tensor

from rlfuse.backends import Constants, Denominator, Formula, Reduction, TokenInputs

from . import _objectives
from ._codes import SEQ_MEAN_TOKEN_MEAN, TOKEN_MEAN, UNREDUCED
from ._kl import penalty
from ._launch import ample_registers, kernel, launch, sequence_count, strided
from ._math import at_least, at_most, clamp, nan_where
from ._objectives import LOG_RATIO_LIMIT, SEQUENCE_LOG_RATIO_LIMIT, TokenBlock
from ._sequences import (
    SUMS,
    add_up,
    field,
    live_tokens,
    read,
    reciprocal,
    span,
    store_all,
    wide_sum,
)

LOSS, TOKENS, LOW, HIGH, DUAL, APPROX_KL, KL, BAD_BOUNDS = map(tl.constexpr, range(8))


@kernel()
def _sequence_pass(
    # Triton specialises on whatever is inside a tuple, so pointers and strides come one by one.
    currents: tl.tensor, current_row: tl.tensor, current_step: tl.tensor,
    olds: tl.tensor, old_row: tl.tensor, old_step: tl.tensor,
    advantages: tl.tensor, advantage_row: tl.tensor, advantage_step: tl.tensor,
    references: tl.tensor, reference_row: tl.tensor, reference_step: tl.tensor,
    weights: tl.tensor, weight_row: tl.tensor, weight_step: tl.tensor,
    mask: tl.tensor, mask_row: tl.tensor, mask_step: tl.tensor,
    cu_seqlens: tl.tensor, width: tl.tensor,
    losses: tl.tensor, slopes: tl.tensor, sums: tl.tensor,
    p0: tl.tensor, p1: tl.tensor, p2: tl.tensor, p3: tl.tensor,
    kl_coef: tl.tensor, kl_max: tl.tensor,
    TERM: tl.constexpr, SUMMAND: tl.constexpr, KL_ONLY: tl.constexpr,
    SUMMED: tl.constexpr, SEQUENCE_LEVEL: tl.constexpr,
    ESTIMATOR: tl.constexpr, STRAIGHT_THROUGH: tl.constexpr, RATIO_WEIGHTED: tl.constexpr,
    REDUCTION: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, begin, end, output, bad = span(cu_seqlens, width)
    zeros = tl.zeros((BLOCK,), tl.float32)
    total, mean, share = zeros, zeros, zeros + 1.0
    constants = Constants(p0, p1, p2, p3, kl_coef, kl_max)
    if SUMMED != 0 or REDUCTION == SEQ_MEAN_TOKEN_MEAN:
        statistics, counts = zeros, zeros
        for start in range(begin, end, BLOCK):
            columns = start + tl.arange(0, BLOCK).to(tl.int64)
            at = live_tokens(mask, mask_row, mask_step, row, columns, columns < end)
            counts += at[2].to(tl.float32)
            if SUMMED:
                current = read(currents, current_row, current_step, at, 0.0)
                d = current - read(olds, old_row, old_step, at, current)
                if SUMMAND is not None:
                    advantage = read(advantages, advantage_row, advantage_step, at, 0.0)
                    d = SUMMAND(d, advantage, constants)
                statistics += d
        length, whole = at_least(wide_sum(counts), 1.0), wide_sum(statistics)
        total, mean = zeros + whole.to(tl.float32), zeros + (whole / length).to(tl.float32)
        if REDUCTION == SEQ_MEAN_TOKEN_MEAN:
            share = zeros + (1.0 / length).to(tl.float32)

    loss, tokens, approx_kl, kls = zeros, zeros, zeros, zeros
    lows, highs, duals = zeros, zeros, zeros
    for start in range(begin, end, BLOCK):
        columns = start + tl.arange(0, BLOCK).to(tl.int64)
        at = live_tokens(mask, mask_row, mask_step, row, columns, columns < end)
        live = at[2]
        current = read(currents, current_row, current_step, at, 0.0)
        old = read(olds, old_row, old_step, at, current)
        advantage = read(advantages, advantage_row, advantage_step, at, 0.0)
        d = current - old
        if SEQUENCE_LEVEL:
            log_ratio = at_most(mean, SEQUENCE_LOG_RATIO_LIMIT)
            free = mean <= SEQUENCE_LOG_RATIO_LIMIT
        else:
            log_ratio = clamp(d, -LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
            free = tl.abs(d) <= LOG_RATIO_LIMIT
        token = TokenBlock(current, old, advantage, log_ratio, free, total, mean)
        value, slope, low, high, dual = TERM(token, constants)
        if not KL_ONLY:
            # Comparisons swallow NaN, so it is put back here, once for all objectives.
            broken = (d != d) | (advantage != advantage) | (total != total)
            weight = nan_where(broken, read(weights, weight_row, weight_step, at, 1.0))
            value, slope = value * weight, slope * weight
        if ESTIMATOR:
            x = read(references, reference_row, reference_step, at, current) - current
            kl, kl_slope = penalty(x, d, kl_max, ESTIMATOR, STRAIGHT_THROUGH, RATIO_WEIGHTED)
            value, slope = value + kl_coef * kl, slope + kl_coef * kl_slope
            kls += tl.where(live, kl, 0.0)
        value = tl.where(live, value * share, 0.0)
        if losses is not None:
            tl.store(losses + output + columns, value, mask=columns < end)
        if slopes is not None:
            slope = tl.where(live, slope * share, 0.0)
            tl.store(slopes + output + columns, slope, mask=columns < end)
        loss += value
        tokens += live.to(tl.float32)
        lows += (live & low).to(tl.float32)
        highs += (live & high).to(tl.float32)
        duals += (live & dual).to(tl.float32)
        approx_kl -= d
    sums += row * SUMS
    store_all(sums, (wide_sum(loss), wide_sum(tokens), wide_sum(lows), wide_sum(highs)))
    store_all(sums + DUAL, (wide_sum(duals), wide_sum(approx_kl), wide_sum(kls), bad.to(tl.int32)))


@kernel()
def _finish_loss(
    sums: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    denominator: tl.tensor,
    fixed_denominator: tl.tensor,
    loss: tl.tensor,
    summary: tl.tensor,
    REDUCTION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    totals, positives = add_up(sums, count, BLOCK)
    tokens, sequences = field(totals, TOKENS), field(positives, TOKENS)
    bad = field(totals, BAD_BOUNDS) > 0
    if REDUCTION == UNREDUCED:
        scale = nan_where(bad, tl.full((), 1.0, tl.float64))
        for start in range(0, tl.where(bad, outputs, 0), BLOCK):
            index = start + tl.arange(0, BLOCK)
            tl.store(loss + index, scale, mask=index < outputs)
    else:
        default = tokens if REDUCTION == TOKEN_MEAN else sequences
        scale = nan_where(bad, reciprocal(denominator, fixed_denominator, default))
        tl.store(loss, field(totals, LOSS) * scale)
    means = totals / at_least(tokens, 1.0)
    low, high, dual = field(means, LOW), field(means, HIGH), field(means, DUAL)
    approx_kl, kl = field(means, APPROX_KL), field(means, KL)
    store_all(summary, (scale, tokens, sequences, low + high, low, high, dual, approx_kl, kl))


def sequence_sums(
    inputs: TokenInputs,
    formula: Formula,
    constants: Constants,
    losses: Tensor | None,
    slopes: Tensor | None,
) -> Tensor:
    count = sequence_count(inputs.current, inputs.cu_seqlens)
    sums = inputs.current.new_empty((count, SUMS.value), dtype=torch.float64)
    operands = *strided(*inputs[:-1]), inputs.cu_seqlens, inputs.current.shape[1]
    kind, *switches = formula
    functions = getattr(_objectives, kind), getattr(_objectives, f"{kind}_summand", None)
    arguments = (
        *operands,
        losses,
        slopes,
        sums,
        *constants,
        *functions,
        kind == "kl_only",
        *switches,
    )
    launch(_sequence_pass, (count,), *arguments, BLOCK=512, num_warps=8, **ample_registers())
    return sums


def token_loss(
    inputs: TokenInputs,
    formula: Formula,
    constants: Constants,
    denominator: Denominator,
    loss: Tensor,
    slopes: Tensor | None,
    summary: Tensor,
) -> None:
    losses = loss if formula.reduction == Reduction.NONE else None
    sums = sequence_sums(inputs, formula, constants, losses, slopes)
    arguments = sums, sums.shape[0], loss.numel(), *denominator, loss, summary
    launch(_finish_loss, (1,), *arguments, formula.reduction, BLOCK=64)
