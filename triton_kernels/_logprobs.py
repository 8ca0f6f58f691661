"""Log-probs and entropy: forward reads the logits once, backward reads once and writes once."""

import triton.language as tl
from torch import Tensor

from rlfuse.backends import Softmax

from ._launch import kernel, launch
from ._math import LN2, LOG2E, LOWEST, at_least, nan_where
from ._rows import (
    exponent,
    lane_columns,
    part_blocks_of,
    plan,
    raised,
    raised_in_lanes,
    read,
    read_parts,
    row_offset,
    scale_of,
    write,
)


@kernel(aligned=("logits",))
def _sum_parts(
    logits: tl.tensor,
    run_stride: tl.tensor,
    row_stride: tl.tensor,
    run: tl.tensor,
    blocks: tl.tensor,
    targets: tl.tensor,
    mask: tl.tensor,
    parts: tl.tensor,
    scales: tl.tensor,
    squash: tl.tensor,
    scale: tl.tensor,
    CAPPED: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    scale = scale_of(row, scales, scale)
    if tl.load(mask + row) != 0:
        logits += row_offset(row, run, run_stride, row_stride, ALIGN)
        top = tl.full((BLOCK // 8, 1), LOWEST, tl.float32)
        total = tl.zeros((BLOCK // 8, 8), tl.float32)
        dot = tl.zeros((BLOCK // 8, 8), tl.float32)
        first, last = part_blocks_of(blocks, WIDTH, BLOCK)
        for block in range(first, last):
            columns = lane_columns(block, BLOCK)
            y = read(logits + columns, columns < WIDTH, squash, CAPPED)
            top, fall = raised_in_lanes(top, y, scale * LOG2E)
            t = exponent(y, top, scale * LOG2E)
            weight, factor = tl.exp2(t), tl.exp2(fall)
            dot = dot * factor + total * (factor * fall) + weight * t
            total = total * factor + weight
        highest, fall = raised(top, top, scale * LOG2E)
        total *= tl.exp2(fall)
        dot = dot * tl.exp2(fall) + total * fall
        target = tl.load(targets + row)
        known = (target >= 0) & (target < WIDTH)
        parts += (row * tl.num_programs(1) + tl.program_id(1)) * 4
        tl.store(parts, highest)
        tl.store(parts + 1, tl.sum(total))
        tl.store(parts + 2, tl.sum(dot))
        tl.store(parts + 3, nan_where(~known, read(logits + target, known, squash, CAPPED)))


@kernel()
def _finish_rows(
    parts: tl.tensor,
    count: tl.tensor,
    mask: tl.tensor,
    scales: tl.tensor,
    scale: tl.tensor,
    logprobs: tl.tensor,
    entropy: tl.tensor,
    stats: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    scale = scale_of(row, scales, scale)
    live = tl.load(mask + row) != 0
    fields, exists = read_parts(parts, count, live, 4)
    tops = tl.load(fields, mask=exists, other=LOWEST)
    top, fall = raised(tops, tops, scale * LOG2E)
    factor = tl.exp2(fall)
    totals = tl.load(fields + 1, mask=exists, other=0.0) * factor
    dots = tl.load(fields + 2, mask=exists, other=0.0) * factor + totals * fall
    total = tl.sum(totals.to(tl.float64))
    log_sum = tl.log(total)
    target = tl.load(parts + row * count * 4 + 3, mask=live, other=0.0).to(tl.float64)
    tl.store(logprobs + row, tl.where(live, (target - top) * scale - log_sum, 0.0))
    tl.store(stats + 3 * row, tl.where(live, top, 0.0))
    tl.store(stats + 3 * row + 1, tl.where(live, log_sum, 0.0))
    if entropy is None:
        tl.store(stats + 3 * row + 2, 0.0)
    else:
        value = tl.where(live, log_sum - tl.sum(dots.to(tl.float64)) / total * LN2, 0.0)
        tl.store(entropy + row, value)
        tl.store(stats + 3 * row + 2, value)


@kernel(aligned=("logits", "out"))
def _gradient(
    logits: tl.tensor,
    out: tl.tensor,
    run_stride: tl.tensor,
    row_stride: tl.tensor,
    out_run_stride: tl.tensor,
    out_row_stride: tl.tensor,
    run: tl.tensor,
    blocks: tl.tensor,
    targets: tl.tensor,
    mask: tl.tensor,
    stats: tl.tensor,
    grad_logprobs: tl.tensor,
    grad_entropy: tl.tensor,
    scales: tl.tensor,
    squash: tl.tensor,
    scale: tl.tensor,
    CAPPED: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """dz = g_l (onehot - p) - g_H p (log p + H) = g_l onehot + 2^t (constant + linear t)."""
    row = tl.program_id(0).to(tl.int64)
    scale = scale_of(row, scales, scale)
    logits += row_offset(row, run, run_stride, row_stride, ALIGN)
    out += row_offset(row, run, out_run_stride, out_row_stride, ALIGN)
    g = tl.load(grad_logprobs + row)
    g_entropy = tl.zeros((), tl.float32) if grad_entropy is None else tl.load(grad_entropy + row)
    used = (tl.load(mask + row) != 0) & ((g != 0) | (g_entropy != 0))
    top, log_sum = tl.load(stats + 3 * row), tl.load(stats + 3 * row + 1)
    chain = scale * squash if CAPPED else scale
    factor = -chain * tl.exp(-log_sum.to(tl.float64)).to(tl.float32)
    constant = factor * (g + g_entropy * (tl.load(stats + 3 * row + 2) - log_sum))
    linear = factor * g_entropy * LN2
    target = tl.load(targets + row)
    column = tl.where((target >= 0) & (target < WIDTH), target, -1).to(tl.int32)
    first, last = part_blocks_of(blocks, WIDTH, BLOCK)
    for block in range(first, last):
        columns = block * BLOCK + tl.arange(0, BLOCK)
        y = read(logits + columns, columns < tl.where(used, WIDTH, 0), squash, CAPPED)
        t = exponent(y, top, scale * LOG2E)
        slope = tl.exp2(t) * (constant + linear * t) + tl.where(columns == column, chain * g, 0.0)
        if CAPPED:
            slope *= at_least(1.0 - y * y, 0.0)
        write(out + columns, tl.where(used, slope, 0.0), columns < WIDTH)


def logprobs_forward(
    logits: Tensor,
    targets: Tensor,
    mask: Tensor,
    softmax: Softmax,
    logprobs: Tensor,
    entropy: Tensor | None,
    stats: Tensor,
) -> None:
    rows, count, arguments, options = plan(logits)
    scales, squash, scale = softmax.parts()
    parts = stats.new_empty((rows, count, 4))
    arguments += [targets, mask, parts, scales, squash, scale, squash != 0]
    launch(_sum_parts, (rows, count), *arguments, **options)
    outputs = logprobs, entropy, stats
    launch(_finish_rows, (rows,), parts, count, mask, scales, scale, *outputs, num_warps=1)


def logprobs_backward(
    logits: Tensor,
    targets: Tensor,
    mask: Tensor,
    softmax: Softmax,
    stats: Tensor,
    grad_logprobs: Tensor,
    grad_entropy: Tensor | None,
    out: Tensor,
) -> None:
    rows, count, arguments, options = plan(logits, out)
    arguments += [targets, mask, stats, grad_logprobs, grad_entropy, *softmax.parts()]
    launch(_gradient, (rows, count), *arguments, softmax.squash != 0, **options)
