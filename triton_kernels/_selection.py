"""Choosing the tokens of a sampled gradient: a program sizes each row's set, and one fills it."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rlfuse.backends import Softmax

from ._launch import kernel, launch
from ._math import INFINITY, LOG2E
from ._rows import plan, row_offset, scale_of, squashed

# Chances are added as whole multiples of 2^-30, so that every order of adding gives the same sum.
_FRACTION_BITS = tl.constexpr(30)
_UNIT = tl.constexpr(float(1 << 30))


@triton.jit
def _row_constants(
    row: tl.tensor, stats: tl.tensor, thresholds: tl.tensor, scales: tl.tensor, scale: tl.tensor
) -> tl.tuple:
    shift = -tl.load(stats + 3 * row + 1) * LOG2E - tl.log2(tl.load(thresholds + row))
    return tl.load(stats + 3 * row), scale_of(row, scales, scale) * LOG2E, shift


@triton.jit
def _chances(y: tl.tensor, constants: tl.tuple) -> tl.tensor:
    """min(p / threshold, 1), or 0 for a NaN."""
    top, scale2, shift = constants
    t = (y - top) * scale2 + shift
    return tl.where(t >= 0, 1.0, tl.where(t < 0, tl.exp2(t), 0.0))


@kernel(aligned=("logits",))
def _count_kept(
    logits: tl.tensor, run_stride: tl.tensor, row_stride: tl.tensor, run: tl.tensor,
    stats: tl.tensor, thresholds: tl.tensor, counts: tl.tensor,
    scales: tl.tensor, squash: tl.tensor, scale: tl.tensor,
    CAPPED: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row_offset(row, run, run_stride, row_stride, ALIGN)
    constants = _row_constants(row, stats, thresholds, scales, scale)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(logits + columns, mask=columns < WIDTH, other=-INFINITY)
        total += _chances(squashed(x, squash, CAPPED), constants)
    tl.store(counts + row, tl.sum(total))


@kernel(aligned=("logits",))
def _select_kept(
    logits: tl.tensor, run_stride: tl.tensor, row_stride: tl.tensor, run: tl.tensor,
    stats: tl.tensor, thresholds: tl.tensor, uniforms: tl.tensor, targets: tl.tensor,
    offsets: tl.tensor, ids: tl.tensor, kept_logits: tl.tensor,
    scales: tl.tensor, squash: tl.tensor, scale: tl.tensor,
    CAPPED: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    first = tl.load(offsets + row)
    room = (tl.load(offsets + row + 1) - first).to(tl.int32)
    if room > 0:
        logits += row_offset(row, run, run_stride, row_stride, ALIGN)
        constants = _row_constants(row, stats, thresholds, scales, scale)
        target = tl.load(targets + row)
        target = tl.where((target >= 0) & (target < WIDTH), target, -1).to(tl.int32)
        carry = (tl.load(uniforms + row) * _UNIT).to(tl.int64)
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            x = tl.load(logits + columns, mask=columns < WIDTH, other=-INFINITY)
            chance = tl.where(
                columns == target, 1.0, _chances(squashed(x, squash, CAPPED), constants)
            )
            units = (chance * _UNIT + 0.5).to(tl.int32).to(tl.int64)
            position = carry + tl.cumsum(units, 0)
            slot = ((position - units) >> _FRACTION_BITS).to(tl.int32)
            kept = ((position >> _FRACTION_BITS).to(tl.int32) != slot) & (slot < room)
            tl.store(ids + first + slot, columns, mask=kept)
            tl.store(kept_logits + first + slot, x, mask=kept)
            carry += tl.sum(units)


def _per_row(function: Any, logits: Tensor, softmax: Softmax, *operands: Tensor) -> None:
    rows, _, (*where, _), options = plan(logits)
    launch(function, (rows,), *where, *operands, *softmax.parts(), softmax.squash != 0, **options)


def count_kept(
    logits: Tensor, softmax: Softmax, stats: Tensor, thresholds: Tensor, counts: Tensor
) -> None:
    _per_row(_count_kept, logits, softmax, stats, thresholds, counts)


def select_kept(
    logits: Tensor,
    softmax: Softmax,
    stats: Tensor,
    thresholds: Tensor,
    uniforms: Tensor,
    targets: Tensor,
    offsets: Tensor,
    ids: Tensor,
    kept_logits: Tensor,
) -> None:
    operands = stats, thresholds, uniforms, targets, offsets, ids, kept_logits
    _per_row(_select_kept, logits, softmax, *operands)
