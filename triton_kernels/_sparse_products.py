"""The head's products with a sparse operand. There are no atomics, so sums have a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlfuse.backends import SparseRows

from ._launch import INTERPRETED, kernel, launch
from ._math import INFINITY
from ._rows import rounded

_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
# What one program takes on. The interpreter's time goes by the number of programs.
_DOTS = 128 if INTERPRETED else 8
_PRODUCT_TILE = 1 << 15 if INTERPRETED else 0


@triton.jit
def _read(pointers: tl.tensor, inside: tl.tensor, ROUNDING: tl.constexpr) -> tl.tensor:
    x = tl.load(pointers, mask=inside, other=0.0)
    if pointers.dtype.element_ty != ROUNDING:
        x = rounded(x, ROUNDING)
    return x.to(tl.float32)


@kernel(aligned=("hidden", "weight"))
def _sampled_dots(
    hidden: tl.tensor, hidden_stride: tl.tensor, weight: tl.tensor, weight_stride: tl.tensor,
    rows: tl.tensor, ids: tl.tensor, count: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, ALIGN: tl.constexpr, ENTRIES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    entries = tl.program_id(0).to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)
    row = tl.load(rows + entries, mask=entries < count, other=0).to(tl.int64)
    id_ = tl.load(ids + entries, mask=entries < count, other=-1).to(tl.int64)
    total = tl.zeros((ENTRIES, BLOCK), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        inside = (id_ >= 0)[:, None] & (columns < WIDTH)
        at = hidden + (row * hidden_stride * ALIGN)[:, None] + columns
        x = _read(at, inside, hidden.dtype.element_ty)
        at = weight + (id_ * weight_stride * ALIGN)[:, None] + columns
        total += x * _read(at, inside, hidden.dtype.element_ty)
    tl.store(out + entries, tl.where(id_ < 0, -INFINITY, tl.sum(total, 1)), mask=entries < count)


@kernel(aligned=("table", "out"))
def _sparse_product(
    table: tl.tensor, stride: tl.tensor, out: tl.tensor, count: tl.tensor,
    offsets: tl.tensor, sources: tl.tensor, values: tl.tensor,
    ROUNDING: tl.constexpr, ACCUMULATE: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr,
    ROWS: tl.constexpr, ENTRIES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles are the result's rows, by their entries, by its columns."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first = tl.load(offsets + rows, mask=rows < count, other=0)
    lengths = (tl.load(offsets + rows + 1, mask=rows < count, other=0) - first).to(tl.int32)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, tl.max(lengths), ENTRIES):
        steps = start + tl.arange(0, ENTRIES)[None, :]
        entries, exists = first[:, None] + steps, steps < lengths[:, None]
        source = tl.load(sources + entries, mask=exists, other=0).to(tl.int64)
        value = tl.load(values + entries, mask=exists, other=0.0)
        at = table + (source * stride * ALIGN)[:, :, None] + columns[None, None, :]
        x = _read(at, exists[:, :, None] & (columns < WIDTH)[None, None, :], ROUNDING)
        total += tl.sum(value[:, :, None] * x, 1)
    out += rows[:, None] * WIDTH + columns[None, :]
    inside = (rows < count)[:, None] & (columns < WIDTH)[None, :]
    if ACCUMULATE:
        inside &= (lengths > 0)[:, None]
        total += tl.load(out, mask=inside, other=0.0)
    tl.store(out, total, mask=inside)


def _alignment(*tables: Tensor) -> int:
    """Strides are passed in units of this, which lets the compiler load 16 bytes at a time."""
    return 8 if all(x.stride(0) % 8 == 0 for x in tables) else 1


def sampled_dots(hidden: Tensor, weight: Tensor, rows: Tensor, ids: Tensor, out: Tensor) -> None:
    count, width, align = ids.shape[0], weight.shape[1], _alignment(hidden, weight)
    tables = hidden, hidden.stride(0) // align, weight, weight.stride(0) // align
    sizes = width, align, _DOTS, min(256, triton.next_power_of_2(width))
    launch(_sampled_dots, (triton.cdiv(count, _DOTS),), *tables, rows, ids, count, out, *sizes)


def sparse_product(
    sparse: SparseRows, table: Tensor, rounding: torch.dtype, accumulate: bool, out: Tensor
) -> None:
    (count, width), align = out.shape, _alignment(table)
    block = min(1024, triton.next_power_of_2(width))
    rows = max(1, min(_PRODUCT_TILE // block, triton.next_power_of_2(count)))
    grid = triton.cdiv(count, rows), triton.cdiv(width, block)
    operands = table, table.stride(0) // align, out, count, *sparse
    sizes = width, align, rows, 4, block
    launch(_sparse_product, grid, *operands, _DTYPES[rounding], accumulate, *sizes)
