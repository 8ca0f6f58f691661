"""What the token kernels share: finding a sequence, reading its operands, and adding up sums."""

import triton
import triton.language as tl

from ._math import nan_where

# Each sequence, and each of ADPO's groups, leaves this many float64 sums for a last program.
SUMS = tl.constexpr(8)


@triton.jit
def span(cu_seqlens: tl.tensor, width: tl.tensor) -> tl.tuple:
    """This program's row, its columns, its place in a contiguous output, and if its bounds are bad.

    Bounds that the host could not check are clamped, so nothing is touched out of range.
    """
    row = tl.program_id(0).to(tl.int64)
    zero = tl.zeros((), tl.int64)
    if cu_seqlens is None:
        begin, end, output, bad = zero, zero + width, row * width, zero != 0
    else:
        begin, end = tl.load(cu_seqlens + row) + zero, tl.load(cu_seqlens + row + 1) + zero
        last = row == tl.num_programs(0) - 1
        bad = (begin > end) | ((row == 0) & (begin != 0)) | (last & (end != width))
        begin, end, output = tl.maximum(begin, 0), tl.minimum(end, width), zero
    return row, begin, end, output, bad


@triton.jit
def read(
    base: tl.tensor, row_stride: tl.tensor, stride: tl.tensor, at: tl.tuple, absent: tl.tensor
) -> tl.tensor:
    """An operand in fp32, or `absent` if there is none. `at` is row, columns and which to read."""
    row, columns, wanted = at
    if base is None:
        x = tl.where(wanted, absent, 0.0)
    else:
        x = tl.load(base + row * row_stride + columns * stride, mask=wanted, other=0).to(tl.float32)
    return x


@triton.jit
def live_tokens(
    mask: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
) -> tl.tuple:
    """An `at` for `read` that leaves masked tokens unread, so that they come out as 0."""
    return row, columns, read(mask, row_stride, stride, (row, columns, inside), 1.0) != 0


@triton.jit
def wide_sum(x: tl.tensor) -> tl.tensor:
    return tl.sum(x.to(tl.float64))


@triton.jit
def store_all(out: tl.tensor, values: tl.tuple) -> None:
    for i in tl.static_range(len(values)):
        tl.store(out + i, values[i])


@triton.jit
def add_up(sums: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Each column's total, and its number of positive entries. See `field`."""
    columns = tl.arange(0, SUMS)[None, :]
    total = tl.zeros((BLOCK, SUMS), tl.float64)
    positive = tl.zeros((BLOCK, SUMS), tl.int32)
    for start in range(0, count, BLOCK):
        rows = (start + tl.arange(0, BLOCK)).to(tl.int64)[:, None]
        x = tl.load(sums + rows * SUMS + columns, mask=rows < count, other=0.0)
        total += x
        positive += (x > 0).to(tl.int32)
    return tl.sum(total, 0), tl.sum(positive, 0).to(tl.float64)


@triton.jit
def field(totals: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, SUMS) == INDEX, totals, 0.0))


@triton.jit
def reciprocal(tensor: tl.tensor, value: tl.tensor, count: tl.tensor) -> tl.tensor:
    """1 / denominator: 0 for 0, and NaN for a negative one."""
    if tensor is None:
        given = tl.zeros((), tl.float64) + value
        x = tl.where(given >= 0, given, count)
    else:
        x = tl.load(tensor).to(tl.float32).to(tl.float64)
    return nan_where(~(x >= 0), tl.where(x > 0, 1.0 / x, 0.0))
