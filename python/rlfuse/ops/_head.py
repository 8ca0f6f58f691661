"""A language-model head, applied one chunk of rows at a time into a reused buffer."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlfuse.backends import _memory, _select
from rlfuse.backends._interface import Softmax
from rlfuse.ops import _checks

_CPU_CHUNK_BYTES = 128 << 20
_GPU_CHUNK_ROWS = 2048
_CPU_TILE_ROWS = 4096


class HeadOptions(NamedTuple):
    """`dtype` is the one that the matmuls' operands are rounded to. 0 bytes means the default."""

    squash: float
    scale: float
    dtype: torch.dtype
    round_logits: bool
    chunk_bytes: int
    backend: str


class Scores(NamedTuple):
    logprobs: Tensor
    entropy: Tensor
    stats: Tensor


def has_mixed_matmul(weight: Tensor) -> bool:
    """Whether torch can multiply these half-precision operands into an fp32 result."""
    if not weight.is_cuda or torch.version.hip:
        return False
    return weight.dtype == torch.float16 or torch.cuda.get_device_capability(weight.device)[0] >= 8


def allocate_gradients(
    hidden: Tensor, weight: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    """Sums for hidden, weight and bias in the working precision. Unwanted ones are empty."""
    shapes = (hidden.shape, weight.shape, weight.shape[:1])
    dtype = _checks.working_dtype(hidden)
    a, b, c = (
        _memory.empty(hidden, shape if want else (0,), dtype)
        for shape, want in zip(shapes, wanted, strict=True)
    )
    return a, b, c


class Head:
    """Works on the `rows` given, which index the flattened `hidden` and `targets`."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        options: HeadOptions,
        row_count: int,
        wanted: Sequence[bool] = (False, False, False),
    ) -> None:
        self._sums = allocate_gradients(hidden, weight, wanted)
        self._sums[0].zero_()
        self._sums[2].zero_()
        self._weight_sum_is_blank = True  # The first chunk overwrites it, which saves a pass.
        self._hidden, self._targets, self._options = hidden, targets, options
        self._weight = weight.to(options.dtype)
        self._work = _checks.working_dtype(hidden)
        self._bias = None if bias is None else bias.to(options.dtype).to(self._work)
        self._softmax = Softmax(options.squash, options.scale)
        self._kernels = _select.select(options.backend, hidden)
        self._mixed = options.dtype != self._work and has_mixed_matmul(self._weight)

        vocabulary, width = weight.shape
        row_bytes = vocabulary * (self._work.itemsize + (2 if self._mixed else 0))
        default = _CPU_CHUNK_BYTES if hidden.is_cpu else _GPU_CHUNK_ROWS * row_bytes
        budget = options.chunk_bytes or default
        most = max(1, budget // row_bytes)
        # Equal chunks, since a matmul on a small remainder still reads the whole weight.
        self._rows = max(1, math.ceil(row_count / max(1, math.ceil(row_count / most))))
        self._logits = _memory.empty(hidden, (self._rows, vocabulary), self._work)
        self._live = torch.ones(self._rows, dtype=torch.bool, device=hidden.device)
        self._half: Tensor | None = None
        self._tile: Tensor | None = None
        self._tile_rows = _CPU_TILE_ROWS if hidden.is_cpu else vocabulary
        if options.dtype != self._work and not self._mixed:
            fitting = max(1, budget // 4 // (4 * width))
            self._tile_rows = min(self._tile_rows, vocabulary, fitting)
            self._tile = _memory.empty(hidden, (self._tile_rows, width), self._work)

    def chunks(self, rows: Tensor) -> Sequence[Tensor]:
        return rows.split(self._rows) if rows.shape[0] else ()

    def project(self, rows: Tensor) -> None:
        """Puts the logits of `rows` in the buffer. One matmul."""
        hidden, logits = self._gather(rows), self._logits[: rows.shape[0]]
        if self._mixed:
            torch.mm(hidden, self._weight.T, out_dtype=self._work, out=logits)
        else:
            for columns, weight in self._weight_tiles():
                torch.mm(hidden, weight.T, out=logits[:, columns])
        if self._bias is not None:
            logits += self._bias
        if self._options.round_logits and self._options.dtype != self._work:
            for part in logits.split(max(1, self._rows // 8)):
                part.copy_(part.to(self._options.dtype))

    def score(self, rows: Tensor, entropy: bool, out: Scores) -> Scores:
        """Scores the buffered logits. Returns the chunk's results and also puts them in `out`."""
        n = rows.shape[0]
        chunk = Scores(*(self._logits.new_empty(shape) for shape in (n, n, (n, 3))))
        self._kernels.logprobs_forward(
            self._logits[None, :n],
            self._targets[rows],
            self._live[:n],
            self._softmax,
            chunk.logprobs,
            chunk.entropy if entropy else None,
            chunk.stats,
        )
        out.logprobs.view(-1)[rows] = chunk.logprobs
        out.stats[rows] = chunk.stats
        if entropy:
            out.entropy.view(-1)[rows] = chunk.entropy
        return chunk

    def backpropagate(
        self,
        rows: Tensor,
        stats: Tensor,
        grad: Tensor,
        grad_entropy: Tensor | None,
    ) -> None:
        """Adds up the buffered chunk's gradients. A matmul each for hidden and weight."""
        if grad.is_cpu:
            keep = self._compact(grad if grad_entropy is None else grad.abs() + grad_entropy.abs())
            rows, stats, grad = rows[keep], stats[keep], grad[keep]
            grad_entropy = None if grad_entropy is None else grad_entropy[keep]
        n = rows.shape[0]
        if n == 0:
            return
        logits = slopes = self._logits[:n]
        boost = None
        if self._mixed:
            if self._half is None:
                self._half = torch.empty_like(self._logits, dtype=self._options.dtype)
            slopes = self._half[:n]
            if slopes.dtype == torch.float16:
                boost = self._fp16_boost(grad, grad_entropy)
                grad = grad * boost
                grad_entropy = None if grad_entropy is None else grad_entropy * boost
        self._kernels.logprobs_backward(
            logits[None],
            self._targets[rows],
            self._live[:n],
            self._softmax,
            stats,
            grad,
            grad_entropy,
            slopes[None],
        )
        self._accumulate(rows, slopes, boost)

    def gradients(self) -> tuple[Tensor, Tensor, Tensor]:
        """Those `wanted` of hidden, weight and bias, over all the chunks backpropagated."""
        if self._weight_sum_is_blank:
            self._sums[1].zero_()
        return self._sums

    def _accumulate(self, rows: Tensor, slopes: Tensor, boost: Tensor | None) -> None:
        hidden_sum, weight_sum, bias_sum = self._sums
        if hidden_sum.numel():
            part = hidden_sum.new_zeros((rows.shape[0], self._weight.shape[1]))
            if self._mixed:
                torch.mm(slopes, self._weight, out_dtype=self._work, out=part)
            else:
                product = torch.empty_like(part)
                for columns, weight in self._weight_tiles():
                    part += torch.mm(slopes[:, columns], weight, out=product)
            hidden_sum.view(-1, part.shape[1])[rows] = part if boost is None else part / boost
        if weight_sum.numel():
            hidden = self._gather(rows)
            widen: dict[str, Any] = {"out_dtype": self._work} if self._mixed else {}
            if self._weight_sum_is_blank:
                torch.mm(slopes.T, hidden, **widen, out=weight_sum)
            else:
                if boost is not None:
                    weight_sum *= boost
                torch.addmm(weight_sum, slopes.T, hidden, **widen, out=weight_sum)
            self._weight_sum_is_blank = False
            if boost is not None:
                weight_sum /= boost
        if bias_sum.numel():
            part = slopes.sum(0, dtype=self._work)
            bias_sum += part if boost is None else part / boost

    def _gather(self, rows: Tensor) -> Tensor:
        """By index, since flattening a slice such as `hidden[:, :-1]` would copy all of it."""
        source = self._hidden if self._hidden.dim() > 1 else self._hidden[None]
        index = []
        for size in reversed(source.shape[1:-1]):
            index.append(rows % size)
            rows = rows // size
        hidden = source[(rows, *reversed(index))].to(self._options.dtype)
        return hidden if self._mixed else hidden.to(self._work)

    def _weight_tiles(self) -> Iterator[tuple[slice, Tensor]]:
        """The weight in the working precision.

        Widening is exact, and on most CPUs fp32 multiplies several times faster than bf16. Tiles
        also keep short the sums over the vocabulary, which BLAS adds one by one for few rows.
        """
        for start in range(0, self._weight.shape[0], self._tile_rows):
            columns = slice(start, start + self._tile_rows)
            part = self._weight[columns]
            yield columns, part if self._tile is None else self._tile[: part.shape[0]].copy_(part)

    def _compact(self, grad: Tensor) -> Tensor:
        """Moves the buffered rows with a gradient to the front, and returns where each came from.

        Clipping shows only now. On the CPU, looking costs no sync.
        """
        used = grad.numpy() != 0
        order = np.arange(np.count_nonzero(used))
        holes = np.flatnonzero(~used[: order.size])
        order[holes] = order.size + np.flatnonzero(used[order.size :])
        logits = self._logits.numpy()
        for hole in holes:
            logits[hole] = logits[order[hole]]
        return torch.from_numpy(order)

    def _fp16_boost(self, grad: Tensor, grad_entropy: Tensor | None) -> Tensor:
        """A power of two that puts the largest possible logit gradient near fp16's top.

        A typical probability is below fp16's smallest normal number.
        """
        largest = grad.abs()
        if grad_entropy is not None:
            largest = largest + grad_entropy.abs() * (1 + math.log(self._weight.shape[0]))
        chain = self._softmax.scale * (self._softmax.squash or 1)
        exponent = (14 - (largest.amax() * chain).log2()).floor().clamp(-60, 60)
        return exponent.exp2()
