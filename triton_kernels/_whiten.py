"""Whitening: a program sums each run of tokens, one pools the runs, and a program writes each run.

Sums are in float64, where those of equal floats are exact, so equal values give 0.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._launch import kernel, launch, strided
from ._math import at_least
from ._sequences import SUMS, add_up, field, live_tokens, read, store_all, wide_sum

COUNT, TOTAL, SPREAD = map(tl.constexpr, range(3))
_RUN = 512


@triton.jit
def _run(width: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's row and columns."""
    run, per_row = tl.program_id(0).to(tl.int64), (width + BLOCK - 1) // BLOCK
    return run // per_row, run % per_row * BLOCK + tl.arange(0, BLOCK)


@kernel()
def _sum_runs(
    values: tl.tensor, value_row: tl.tensor, value_step: tl.tensor,
    mask: tl.tensor, mask_row: tl.tensor, mask_step: tl.tensor,
    width: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = _run(width, BLOCK)
    at = live_tokens(mask, mask_row, mask_step, row, columns, columns < width)
    x = read(values, value_row, value_step, at, 0.0).to(tl.float64)
    count, total = wide_sum(at[2]), tl.sum(x)
    gap = tl.where(at[2], x - total / at_least(count, 1.0), 0.0)
    store_all(sums + tl.program_id(0).to(tl.int64) * SUMS, (count, total, tl.sum(gap * gap)))


@kernel()
def _pool_runs(
    sums: tl.tensor, runs: tl.tensor, eps: tl.tensor, pooled: tl.tensor, BLOCK: tl.constexpr
) -> None:
    totals, _ = add_up(sums, runs, BLOCK)
    count = field(totals, COUNT)
    mean = field(totals, TOTAL) / at_least(count, 1.0)
    between = tl.zeros((BLOCK,), tl.float64)
    for start in range(0, runs, BLOCK):
        run = (start + tl.arange(0, BLOCK)).to(tl.int64)
        tokens = tl.load(sums + run * SUMS + COUNT, mask=run < runs, other=0.0)
        total = tl.load(sums + run * SUMS + TOTAL, mask=run < runs, other=0.0)
        gap = total / at_least(tokens, 1.0) - mean
        between += tokens * gap * gap
    variance = (field(totals, SPREAD) + tl.sum(between)) / at_least(count - 1, 1.0) + eps
    store_all(pooled, (mean, tl.where(variance == 0, 0.0, 1.0 / tl.sqrt(variance))))


@kernel()
def _write_runs(
    values: tl.tensor, value_row: tl.tensor, value_step: tl.tensor,
    mask: tl.tensor, mask_row: tl.tensor, mask_step: tl.tensor,
    width: tl.tensor, pooled: tl.tensor, out: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = _run(width, BLOCK)
    at = live_tokens(mask, mask_row, mask_step, row, columns, columns < width)
    x = read(values, value_row, value_step, at, 0.0).to(tl.float64)
    x = tl.where(at[2], (x - tl.load(pooled)) * tl.load(pooled + 1), 0.0)
    tl.store(out + row * width + columns, x, mask=columns < width)


def whiten(values: Tensor, mask: Tensor | None, eps: float, out: Tensor) -> None:
    rows, width = values.shape
    runs = rows * triton.cdiv(width, _RUN)
    sums = values.new_empty((runs + 1, SUMS.value), dtype=torch.float64)
    operands = *strided(values, mask), width
    launch(_sum_runs, (runs,), *operands, sums, BLOCK=_RUN, num_warps=8)
    launch(_pool_runs, (1,), sums, runs, eps, sums[runs], BLOCK=64)
    launch(_write_runs, (runs,), *operands, sums[runs], out, BLOCK=_RUN, num_warps=8)
