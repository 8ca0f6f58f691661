"""The exact KL between two rows of logits, each read once. Here `dot` sums 2^t (t - t_ref)."""

import triton
import triton.language as tl
from torch import Tensor

from ._launch import kernel, launch
from ._math import LN2, LOG2E, LOWEST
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
    write,
)


@triton.jit
def _rebased(total: tl.tensor, dot: tl.tensor, fall: tl.tensor, ref_fall: tl.tensor) -> tl.tuple:
    total *= tl.exp2(fall)
    return total, tl.where(total == 0, 0.0, dot * tl.exp2(fall) + total * (fall - ref_fall))


@kernel(aligned=("logits", "ref"))
def _sum_kl_parts(
    logits: tl.tensor,
    ref: tl.tensor,
    run_stride: tl.tensor,
    row_stride: tl.tensor,
    ref_run_stride: tl.tensor,
    ref_row_stride: tl.tensor,
    run: tl.tensor,
    blocks: tl.tensor,
    mask: tl.tensor,
    parts: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if tl.load(mask + row) != 0:
        logits += row_offset(row, run, run_stride, row_stride, ALIGN)
        ref += row_offset(row, run, ref_run_stride, ref_row_stride, ALIGN)
        scale2 = scale * LOG2E
        top = tl.full((BLOCK // 8, 1), LOWEST, tl.float32)
        ref_top = tl.full((BLOCK // 8, 1), LOWEST, tl.float32)
        total = tl.zeros((BLOCK // 8, 8), tl.float32)
        ref_total = tl.zeros((BLOCK // 8, 8), tl.float32)
        dot = tl.zeros((BLOCK // 8, 8), tl.float32)
        first, last = part_blocks_of(blocks, WIDTH, BLOCK)
        for block in range(first, last):
            columns = lane_columns(block, BLOCK)
            x = read(logits + columns, columns < WIDTH, 0.0, False)
            y = read(ref + columns, columns < WIDTH, 0.0, False)
            top, fall = raised_in_lanes(top, x, scale2)
            ref_top, ref_fall = raised_in_lanes(ref_top, y, scale2)
            total, dot = _rebased(total, dot, fall, ref_fall)
            weight = tl.exp2(exponent(x, top, scale2))
            total += weight
            ref_total = ref_total * tl.exp2(ref_fall) + tl.exp2(exponent(y, ref_top, scale2))
            dot += tl.where(weight == 0, 0.0, weight * (((x - top) - (y - ref_top)) * scale2))
        highest, fall = raised(top, top, scale2)
        ref_highest, ref_fall = raised(ref_top, ref_top, scale2)
        total, dot = _rebased(total, dot, fall, ref_fall)
        parts += (row * tl.num_programs(1) + tl.program_id(1)) * 5
        tl.store(parts, highest)
        tl.store(parts + 1, tl.sum(total))
        tl.store(parts + 2, ref_highest)
        tl.store(parts + 3, tl.sum(ref_total * tl.exp2(ref_fall)))
        tl.store(parts + 4, tl.sum(dot))


@kernel()
def _finish_kl_rows(
    parts: tl.tensor,
    count: tl.tensor,
    mask: tl.tensor,
    scale: tl.tensor,
    kl: tl.tensor,
    stats: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    live = tl.load(mask + row) != 0
    fields, exists = read_parts(parts, count, live, 5)
    tops = tl.load(fields, mask=exists, other=LOWEST)
    ref_tops = tl.load(fields + 2, mask=exists, other=LOWEST)
    top, fall = raised(tops, tops, scale * LOG2E)
    ref_top, ref_fall = raised(ref_tops, ref_tops, scale * LOG2E)
    totals = tl.load(fields + 1, mask=exists, other=0.0)
    totals, dots = _rebased(totals, tl.load(fields + 4, mask=exists, other=0.0), fall, ref_fall)
    ref_totals = tl.load(fields + 3, mask=exists, other=0.0) * tl.exp2(ref_fall)
    total = tl.sum(totals.to(tl.float64))
    log_sum, ref_log_sum = tl.log(total), tl.log(tl.sum(ref_totals.to(tl.float64)))
    value = tl.sum(dots.to(tl.float64)) / total * LN2 + (ref_log_sum - log_sum)
    stats += 5 * row
    tl.store(stats, tl.where(live, top, 0.0))
    tl.store(stats + 1, tl.where(live, log_sum, 0.0))
    tl.store(stats + 2, tl.where(live, ref_top, 0.0))
    tl.store(stats + 3, tl.where(live, ref_log_sum, 0.0))
    tl.store(stats + 4, tl.where(live, value, 0.0))
    tl.store(kl + row, tl.where(live, value, 0.0))


@kernel(aligned=("logits", "ref", "out"))
def _kl_gradient(
    logits: tl.tensor,
    ref: tl.tensor,
    out: tl.tensor,
    run_stride: tl.tensor,
    row_stride: tl.tensor,
    ref_run_stride: tl.tensor,
    ref_row_stride: tl.tensor,
    out_run_stride: tl.tensor,
    out_row_stride: tl.tensor,
    run: tl.tensor,
    blocks: tl.tensor,
    mask: tl.tensor,
    stats: tl.tensor,
    grad: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """dz = g p (log p - log q - KL)."""
    row = tl.program_id(0).to(tl.int64)
    logits += row_offset(row, run, run_stride, row_stride, ALIGN)
    ref += row_offset(row, run, ref_run_stride, ref_row_stride, ALIGN)
    out += row_offset(row, run, out_run_stride, out_row_stride, ALIGN)
    stats += 5 * row
    g = tl.load(grad + row)
    used = (tl.load(mask + row) != 0) & (g != 0)
    top, log_sum, ref_top = tl.load(stats), tl.load(stats + 1), tl.load(stats + 2)
    factor = g * scale * tl.exp(-log_sum.to(tl.float64)).to(tl.float32)
    offset = (tl.load(stats + 3) - log_sum) - tl.load(stats + 4)
    first, last = part_blocks_of(blocks, WIDTH, BLOCK)
    for block in range(first, last):
        columns = block * BLOCK + tl.arange(0, BLOCK)
        x = read(logits + columns, columns < tl.where(used, WIDTH, 0), 0.0, False)
        y = read(ref + columns, columns < tl.where(used, WIDTH, 0), 0.0, False)
        weight = tl.exp2(exponent(x, top, scale * LOG2E))
        slope = factor * weight * (((x - top) - (y - ref_top)) * scale + offset)
        write(
            out + columns, tl.where(used, tl.where(weight == 0, 0.0, slope), 0.0), columns < WIDTH
        )


def full_kl_forward(
    logits: Tensor, ref: Tensor, mask: Tensor, scale: float, kl: Tensor, stats: Tensor
) -> None:
    rows, count, arguments, options = plan(logits, ref)
    parts = stats.new_empty((rows, count, 5))
    # Fused differently, the two sides' sums would round apart, and equal logits not give 0.
    options["enable_fp_fusion"] = False
    launch(_sum_kl_parts, (rows, count), *arguments, mask, parts, scale, **options)
    launch(
        _finish_kl_rows,
        (rows,),
        parts,
        count,
        mask,
        scale,
        kl,
        stats,
        num_warps=1,
        enable_fp_fusion=False,
    )


def full_kl_backward(
    logits: Tensor,
    ref: Tensor,
    mask: Tensor,
    scale: float,
    stats: Tensor,
    grad: Tensor,
    out: Tensor,
) -> None:
    rows, count, arguments, options = plan(logits, ref, out)
    launch(_kl_gradient, (rows, count), *arguments, mask, stats, grad, scale, **options)
