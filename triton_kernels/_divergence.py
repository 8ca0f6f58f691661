"""A student's divergence from a teacher, once both normalisers are known.

The terms are explained in `csrc/math/divergence.h`.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rlfuse.backends import Distribution

from ._launch import kernel, launch
from ._math import LN2, LOG2E, at_least, expm1
from ._rows import part_blocks_of, plan, read, row_offset, scale_of, write

_FORWARD, _REVERSE, _MIXED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _normaliser(row: tl.tensor, stats: tl.tensor, scales: tl.tensor, scale: tl.tensor) -> tl.tuple:
    scale2 = scale_of(row, scales, scale) * LOG2E
    return tl.load(stats + 3 * row), scale2, tl.load(stats + 3 * row + 1) * LOG2E


@triton.jit
def _log2_p(y: tl.tensor, normaliser: tl.tuple) -> tl.tensor:
    top, scale2, log2_sum = normaliser
    return tl.fma(y - top, scale2, -log2_sum)


@triton.jit
def _terms(
    log2_s: tl.tensor, log2_t: tl.tensor, beta: tl.tensor, rest: tl.tensor, log_odds: tl.tensor,
    DIRECTION: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    s, t, gap = tl.exp2(log2_s), tl.exp2(log2_t), (log2_s - log2_t) * LN2
    if DIRECTION == _FORWARD:
        pull = tl.zeros_like(s)
        value = (s - t) - tl.where(t == 0, 0.0, t * gap)
    elif DIRECTION == _REVERSE:
        pull = tl.where(s == 0, 0.0, s * gap)
        value = pull - (s - t)
    else:
        leads = gap > log_odds
        x, other = tl.where(leads, -gap, gap), tl.where(leads, beta, rest)
        excess = other * expm1(x)
        near = tl.abs(excess) < 0.5
        ratio = tl.where(near, 1.0 + excess, tl.where(leads, rest, beta) + other * tl.exp(x))
        log_ratio = tl.log(ratio) + tl.where(near, excess - (ratio - 1.0), 0.0)
        pull = tl.where(s == 0, 0.0, s * (tl.where(leads, 0.0, gap) - log_ratio))
        push = tl.where(t == 0, 0.0, t * (tl.where(leads, gap, 0.0) + log_ratio))
        value = rest * pull - beta * push
    return s, t, value, pull


@kernel(aligned=("logits", "teacher"))
def _sum_divergence(
    logits: tl.tensor, teacher: tl.tensor,
    run_stride: tl.tensor, row_stride: tl.tensor,
    teacher_run_stride: tl.tensor, teacher_row_stride: tl.tensor, run: tl.tensor,
    sums: tl.tensor,
    stats: tl.tensor, scales: tl.tensor, squash: tl.tensor, scale: tl.tensor, CAPPED: tl.constexpr,
    teacher_stats: tl.tensor, teacher_scales: tl.tensor, teacher_squash: tl.tensor,
    teacher_scale: tl.tensor, TEACHER_CAPPED: tl.constexpr,
    beta: tl.tensor, rest: tl.tensor, log_odds: tl.tensor, DIRECTION: tl.constexpr,
    WIDTH: tl.constexpr, ALIGN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row_offset(row, run, run_stride, row_stride, ALIGN)
    teacher += row_offset(row, run, teacher_run_stride, teacher_row_stride, ALIGN)
    ours = _normaliser(row, stats, scales, scale)
    theirs = _normaliser(row, teacher_stats, teacher_scales, teacher_scale)
    values = tl.zeros((BLOCK,), tl.float32)
    pulls = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        log2_s = _log2_p(read(logits + columns, columns < WIDTH, squash, CAPPED), ours)
        y = read(teacher + columns, columns < WIDTH, teacher_squash, TEACHER_CAPPED)
        _, _, value, pull = _terms(log2_s, _log2_p(y, theirs), beta, rest, log_odds, DIRECTION)
        values += value
        pulls += pull
    tl.store(sums + 2 * row, tl.sum(values))
    tl.store(sums + 2 * row + 1, tl.sum(pulls))


@kernel(aligned=("logits", "teacher", "out"))
def _divergence_gradient(
    logits: tl.tensor, teacher: tl.tensor, out: tl.tensor,
    run_stride: tl.tensor, row_stride: tl.tensor,
    teacher_run_stride: tl.tensor, teacher_row_stride: tl.tensor,
    out_run_stride: tl.tensor, out_row_stride: tl.tensor, run: tl.tensor, blocks: tl.tensor,
    sums: tl.tensor, grad: tl.tensor,
    stats: tl.tensor, scales: tl.tensor, squash: tl.tensor, scale: tl.tensor, CAPPED: tl.constexpr,
    teacher_stats: tl.tensor, teacher_scales: tl.tensor, teacher_squash: tl.tensor,
    teacher_scale: tl.tensor, TEACHER_CAPPED: tl.constexpr,
    beta: tl.tensor, rest: tl.tensor, log_odds: tl.tensor, DIRECTION: tl.constexpr,
    WIDTH: tl.constexpr, ALIGN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row_offset(row, run, run_stride, row_stride, ALIGN)
    teacher += row_offset(row, run, teacher_run_stride, teacher_row_stride, ALIGN)
    out += row_offset(row, run, out_run_stride, out_row_stride, ALIGN)
    ours = _normaliser(row, stats, scales, scale)
    theirs = _normaliser(row, teacher_stats, teacher_scales, teacher_scale)
    g, total_pull = tl.load(grad + row), tl.load(sums + 2 * row + 1)
    factor = g * scale_of(row, scales, scale)
    if CAPPED:
        factor *= squash
    if DIRECTION == _MIXED:
        factor *= rest
    first, last = part_blocks_of(blocks, WIDTH, BLOCK)
    for block in range(first, last):
        columns = block * BLOCK + tl.arange(0, BLOCK)
        y = read(logits + columns, columns < WIDTH, squash, CAPPED)
        log2_t = _log2_p(
            read(teacher + columns, columns < WIDTH, teacher_squash, TEACHER_CAPPED), theirs
        )
        s, t, _, pull = _terms(_log2_p(y, ours), log2_t, beta, rest, log_odds, DIRECTION)
        slope = factor * (s - t if DIRECTION == _FORWARD else pull - s * total_pull)
        if CAPPED:
            slope *= at_least(1.0 - y * y, 0.0)
        write(out + columns, tl.where(g != 0, slope, 0.0), columns < WIDTH)


def _shared(student: Distribution, teacher: Distribution, beta: float) -> list[Any]:
    sides = [(d.stats, *d.softmax.parts(), d.softmax.squash != 0) for d in (student, teacher)]
    direction = {0.0: _FORWARD, 1.0: _REVERSE}.get(beta, _MIXED).value
    log_odds = math.log(beta / (1 - beta)) if 0 < beta < 1 else 0.0
    return [*sides[0], *sides[1], beta, 1 - beta, log_odds, direction]


def divergence_forward(
    student: Distribution, teacher: Distribution, beta: float, sums: Tensor
) -> None:
    rows, _, (*where, _), options = plan(student.logits, teacher.logits)
    launch(_sum_divergence, (rows,), *where, sums, *_shared(student, teacher, beta), **options)


def divergence_backward(
    student: Distribution,
    teacher: Distribution,
    beta: float,
    sums: Tensor,
    grad: Tensor,
    out: Tensor,
) -> None:
    rows, count, where, options = plan(student.logits, teacher.logits, out)
    arguments = *where, sums, grad, *_shared(student, teacher, beta)
    launch(_divergence_gradient, (rows, count), *arguments, **options)
