"""What the vocabulary kernels share: how rows are found and split, and a softmax read once.

Exponents are in base 2, which is what the hardware has. With t = scale2 (y - top), a part of a row
is summed up by its `top`, the `total` of 2^t and the `dot` of 2^t t.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rlfuse import backends

from ._launch import INTERPRETED
from ._math import INFINITY, LOWEST, at_least, tanh

MAX_PARTS = tl.constexpr(64)
_ROUND_BY_HAND = tl.constexpr(INTERPRETED)


def block_size() -> int:
    # The interpreter's time goes by the number of blocks.
    return 16384 if INTERPRETED else 2048


class Plan(NamedTuple):
    rows: int
    parts: int
    arguments: list[Any]
    options: dict[str, int]


def plan(*tensors: Tensor) -> Plan:
    """Splits few rows into parts, so that the card stays full.

    The arguments are the tensors, their strides in units of ALIGN, the rows in a run, and the
    blocks in a part. Loads are 16 bytes wide when the width and strides are multiples of 8.
    """
    runs, run, width = tensors[0].shape
    strides = [0 if x.shape[i] == 1 else x.stride(i) for x in tensors for i in (0, 1)]
    align = 8 if width % 8 == 0 and all(stride % 8 == 0 for stride in strides) else 1
    block = min(block_size(), max(256, triton.next_power_of_2(width)))
    wanted = backends.blocks_to_fill(tensors[0].device)
    blocks = triton.cdiv(width, block)
    part_blocks = triton.cdiv(blocks, min(triton.cdiv(wanted, runs * run or 1), MAX_PARTS.value))
    return Plan(
        runs * run,
        triton.cdiv(blocks, part_blocks),
        [*tensors, *(stride // align for stride in strides), run, part_blocks],
        {"WIDTH": width, "ALIGN": align, "BLOCK": block, "num_warps": 8},
    )


@triton.jit
def row_offset(
    row: tl.tensor,
    run: tl.tensor,
    run_stride: tl.tensor,
    row_stride: tl.tensor,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    return (row // run * run_stride + row % run * row_stride) * ALIGN


@triton.jit
def part_blocks_of(blocks: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    first = tl.program_id(1) * blocks
    return first, tl.minimum(first + blocks, (WIDTH + BLOCK - 1) // BLOCK)


@triton.jit
def read(
    pointers: tl.tensor, inside: tl.tensor, squash: tl.tensor, CAPPED: tl.constexpr
) -> tl.tensor:
    """Logits in fp32, with banned tokens outside the row. A softcap leaves them banned."""
    return squashed(tl.load(pointers, mask=inside, other=-INFINITY).to(tl.float32), squash, CAPPED)


@triton.jit
def squashed(x: tl.tensor, squash: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    if CAPPED:
        x = tl.where(x == -INFINITY, x, tanh(x * squash))
    return x


@triton.jit
def rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if _ROUND_BY_HAND and tl.bfloat16 == DTYPE:
        # The interpreter truncates to bf16, where a GPU rounds.
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def write(pointers: tl.tensor, x: tl.tensor, inside: tl.tensor) -> None:
    tl.store(pointers, rounded(x, pointers.dtype.element_ty), mask=inside)


@triton.jit
def scale_of(row: tl.tensor, scales: tl.tensor, scale: tl.tensor) -> tl.tensor:
    if scales is not None:
        scale = tl.load(scales + row)
    return scale


@triton.jit
def exponent(y: tl.tensor, top: tl.tensor, scale2: tl.tensor) -> tl.tensor:
    """Stays finite where 2^t is 0, so that a banned token adds 0 to the dot."""
    return tl.maximum((y - top) * scale2, -200.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def raised(top: tl.tensor, candidates: tl.tensor, scale2: tl.tensor) -> tl.tuple:
    """The new top, and by how much the exponents under the old one fall."""
    higher = tl.max(tl.maximum(top, candidates))
    return higher, at_least((top - higher) * scale2, LOWEST)


@triton.jit
def lane_columns(block: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """A block's columns, as a row of 8 for each thread."""
    return block * BLOCK + tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]


@triton.jit
def raised_in_lanes(top: tl.tensor, candidates: tl.tensor, scale2: tl.tensor) -> tl.tuple:
    """`raised` for each row of `lane_columns`. A block's maximum would make its warps wait."""
    higher = tl.maximum(top, tl.max(candidates, 1, keep_dims=True))
    return higher, at_least((top - higher) * scale2, LOWEST)


@triton.jit
def read_parts(
    parts: tl.tensor, count: tl.tensor, live: tl.tensor, FIELDS: tl.constexpr
) -> tl.tuple:
    """Pointers to the first field of each part of this program's row, and which of them exist."""
    index = tl.arange(0, MAX_PARTS)
    return parts + (tl.program_id(0).to(tl.int64) * count + index) * FIELDS, index < tl.where(
        live, count, 0
    )
