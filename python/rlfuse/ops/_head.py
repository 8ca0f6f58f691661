"""A language-model head, applied one chunk of rows at a time into a reused buffer."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlfuse import backends
from rlfuse.ops import _chosen, _inputs, _library, _shards
from rlfuse.ops._chosen import Upstream

_CPU_CHUNK_BYTES = 128 << 20
GPU_CHUNK_ROWS = 2048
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

    def put(self, rows: Tensor, scores: "Scores") -> None:
        """Copies in the scores of `rows`. An empty entropy was not asked for."""
        self.logprobs.view(-1)[rows], self.stats[rows] = scores.logprobs, scores.stats
        if self.entropy.numel():
            self.entropy.view(-1)[rows] = scores.entropy


def has_mixed_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch can multiply half-precision operands into an fp32 result."""
    if device.type != "cuda" or torch.version.hip:
        return False
    return dtype == torch.float16 or torch.cuda.get_device_capability(device)[0] >= 8


def allocate_gradients(
    hidden: Tensor, weight: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    """Sums for hidden, weight and bias in the working precision. Unwanted ones are empty."""
    shapes = (hidden.shape, weight.shape, weight.shape[:1])
    a, b, c = (_allocate(hidden, shape, want) for shape, want in zip(shapes, wanted, strict=True))
    return a, b, c


def _allocate(hidden: Tensor, shape: Sequence[int], wanted: bool) -> Tensor:
    return backends.empty(hidden, shape if wanted else (0,), _inputs.working_dtype(hidden))


def scaled_gradients(ctx: Any, saved: Sequence[Any], grad: Tensor) -> tuple[Tensor | None, ...]:
    """The backward of a loss that saved hidden, weight and bias, their sums, and its scale."""
    factor = grad * saved[-1]
    # The weight's sum is large. Unless another backward may follow, it is scaled where it lies.
    reuse = _library.may_overwrite_saved(ctx, grad)
    return tuple(
        _scaled(total, factor, source.dtype, reuse) if want else None
        for source, total, want in zip(saved[:3], saved[3:6], ctx.wanted, strict=True)
    )


def _scaled(total: Tensor, factor: Tensor, dtype: torch.dtype, reuse: bool) -> Tensor:
    if not reuse:
        return (total * factor).to(dtype)
    if dtype == total.dtype or total.is_cpu:
        return total.mul_(factor).to(dtype)
    # A GPU multiplies in fp32 and casts in the same pass.
    return torch.mul(total, factor, out=torch.empty_like(total, dtype=dtype))


class GradientSums:
    """Each is allocated at its first use: for sparse products, after the logits are freed."""

    def __init__(self, hidden: Tensor, weight: Tensor, wanted: Sequence[bool]) -> None:
        self._like, self._shape, self.wanted = hidden, weight.shape, wanted
        self._weight: Tensor | None = None

    @functools.cached_property
    def hidden(self) -> Tensor:
        return _allocate(self._like, self._like.shape, self.wanted[0]).zero_()

    @functools.cached_property
    def bias(self) -> Tensor:
        return _allocate(self._like, self._shape[:1], self.wanted[2]).zero_()

    def weight_to_write(self) -> tuple[Tensor, bool]:
        """The weight's sum, and whether to add to it. The first overwrites, which saves a pass."""
        if self._weight is not None:
            return self._weight, True
        self._weight = _allocate(self._like, self._shape, self.wanted[1])
        return self._weight, False

    def result(self) -> tuple[Tensor, Tensor, Tensor]:
        weight, written = self.weight_to_write()
        return self.hidden, weight if written else weight.zero_(), self.bias


class Head:
    """Works on the `rows` given, which index the flattened `hidden` and `targets`.

    `targets` are counted from the first token of this rank's `shard`. A `hidden` that lacks the
    mask's shape has only the live rows, in their order.
    """

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        mask: Tensor,
        temperatures: Tensor | None,
        options: HeadOptions,
        wanted: Sequence[bool] = (False, False, False),
        shard: _shards.Shard | None = None,
    ) -> None:
        self.hidden, self.weight, self.targets, self._options = hidden, weight, targets, options
        self.dtype, self.working_dtype = options.dtype, _inputs.working_dtype(hidden)
        self.shard = shard or _shards.Shard("", 0, weight.shape[0])
        self.sums = GradientSums(hidden, weight, wanted)
        self._places = None
        if hidden.shape[:-1] != mask.shape:
            self._places = (mask.flatten().cumsum(0) - 1).clamp(min=0)
        self.softmax = _inputs.tempered(options.squash, options.scale, temperatures, mask)
        self.kernels = backends.select(options.backend, hidden)
        self._bias = None if bias is None else bias.to(self.dtype).to(self.working_dtype)
        self._mixed = self.dtype != self.working_dtype and has_mixed_matmul(
            weight.device, self.dtype
        )

        row_bytes = self._padded(weight.shape[0]) * (
            self.working_dtype.itemsize + (2 if self._mixed else 0)
        )
        default = _CPU_CHUNK_BYTES if hidden.is_cpu else GPU_CHUNK_ROWS * row_bytes
        self._budget = options.chunk_bytes or default
        self._most_rows = max(1, self._budget // row_bytes)
        self._buffers: dict[str, Tensor] = {}

    def in_hidden(self, rows: Tensor) -> Tensor:
        """Where `rows` lie in the flattened `hidden`, and in its gradient."""
        return rows if self._places is None else self._places.index_select(0, rows).to(rows.dtype)

    def read_counts(self, *counts: Tensor) -> list[int]:
        """A forward call's one sync. Shards also agree on the chunks, which they score together."""
        if not self.shard.group:
            return torch.stack(counts).tolist()
        most = _shards.least(counts[0].new_full((), self._most_rows), self.shard.group)
        *numbers, self._most_rows = torch.stack([*counts, most]).tolist()
        return numbers

    def chunks(self, rows: Tensor) -> Iterator[Tensor]:
        """Equal chunks, since a matmul on a small remainder still reads the whole weight."""
        if count := rows.shape[0]:
            yield from rows.split(math.ceil(count / math.ceil(count / self._most_rows)))
        self._buffers.clear()

    def project(self, rows: Tensor) -> Tensor:
        """The logits of `rows`, which last until the next call. One matmul."""
        hidden = self._gather(rows)
        logits = self._buffer("logits", rows.shape[0], self.weight.shape[0], self.working_dtype)
        if self._mixed:
            torch.mm(hidden, self._rounded_weight().T, out_dtype=self.working_dtype, out=logits)
        else:
            for columns, weight in self._weight_tiles():
                torch.mm(hidden, weight.T, out=logits[:, columns])
        if self._bias is not None:
            logits += self._bias
        return self._round(logits)

    def logits_at(self, rows: Tensor, ids: Tensor) -> Tensor:
        """A logit for each pair, or -inf for a negative id. Reads only those rows of the weight."""
        logits = self.hidden.new_empty(ids.shape, dtype=self.working_dtype)
        hidden = self.table(self.hidden.to(self.dtype))
        self.kernels.sampled_dots(
            hidden, self.table(self.weight), self.in_hidden(rows), ids, logits
        )
        if self._bias is not None:
            logits += self._bias[ids].where(ids >= 0, 0)
        return self._round(logits)

    def table(self, x: Tensor) -> Tensor:
        """Hidden states or the weight, as a matrix for the sparse kernels, which round fp32."""
        x = x if x.dtype == torch.float32 else x.to(self.dtype)
        x = x.reshape(-1, x.shape[-1])
        return x if x.stride(1) == 1 else x.contiguous()

    def score(self, logits: Tensor, rows: Tensor, entropy: bool) -> Scores:
        n = rows.shape[0]
        scores = Scores(*(logits.new_empty(shape) for shape in (n, n, (n, 3))))
        self.kernels.logprobs_forward(
            logits[None],
            self.targets[rows],
            torch.ones_like(rows, dtype=torch.bool),
            self.softmax.of_rows(rows),
            scores.logprobs,
            scores.entropy if entropy else None,
            scores.stats,
        )
        self.combine(rows, scores, entropy)
        return scores

    def combine(self, rows: Tensor, scores: Scores, entropy: bool) -> None:
        """Turns a shard's scores of `rows` into the whole vocabulary's."""
        if self.shard.group:
            targets, live = self.targets[rows], torch.ones_like(rows, dtype=torch.bool)
            results = scores.logprobs, scores.entropy if entropy else None, scores.stats
            softmax = self.softmax.of_rows(rows)
            _shards.combine(
                targets, live, self.weight.shape[0], softmax, self.shard.group, *results
            )

    def backpropagate(self, logits: Tensor, rows: Tensor, stats: Tensor, grad: Upstream) -> None:
        """Overwrites `logits`, and adds up their gradients: a matmul each for hidden and weight."""
        if logits.is_cpu:
            keep = _compact(logits, grad.used())
            rows, stats, grad = rows[keep], stats[keep], grad.of_rows(keep)
        if rows.shape[0] == 0:
            return
        logits = logits[: rows.shape[0]]
        slopes, boost = self.slopes_buffer(logits, lambda: self.largest_slopes(rows, grad))
        self.differentiate(
            logits, rows, stats, grad if boost is None else grad.times(boost), slopes
        )
        self.accumulate(rows, slopes, boost)

    def differentiate(
        self, logits: Tensor, rows: Tensor, stats: Tensor, grad: Upstream, out: Tensor
    ) -> None:
        live, softmax = torch.ones_like(rows, dtype=torch.bool), self.softmax.of_rows(rows)
        _chosen.fill_gradient(
            self.kernels, logits[None], self.targets[rows], live, softmax, stats, grad, out[None]
        )

    def largest_slopes(self, rows: Tensor, grad: Upstream) -> Tensor:
        """For each row, a bound on the gradient of its logits."""
        largest = grad.logprobs.abs()
        if grad.entropy is not None:
            largest = largest + grad.entropy.abs() * (1 + math.log(self.weight.shape[0]))
        if grad.chosen is not None:
            largest = largest + grad.chosen.abs().sum(1)
        squash, scale = self.softmax.of_rows(rows)
        return largest * scale * (squash or 1)

    def slopes_buffer(
        self, logits: Tensor, largest: Callable[[], Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        """Where the gradient of `logits` goes, and what to multiply it by there.

        A typical probability is below fp16's smallest normal number. So there, a power of two puts
        the `largest` possible gradient near the top of the range.
        """
        if not self._mixed:
            return logits, None
        slopes = self._buffer("slopes", logits.shape[0], logits.shape[1], self.dtype)
        if slopes.dtype != torch.float16:
            return slopes, None
        return slopes, (14 - largest().amax().log2()).floor().clamp(-60, 60).exp2()

    def accumulate(self, rows: Tensor, slopes: Tensor, boost: Tensor | None) -> None:
        sums, work = self.sums, self.working_dtype
        if sums.wanted[0]:
            part = slopes.new_zeros((rows.shape[0], self.weight.shape[1]), dtype=work)
            if self._mixed:
                torch.mm(slopes, self._rounded_weight(), out_dtype=work, out=part)
            else:
                product = torch.empty_like(part)
                for columns, weight in self._weight_tiles():
                    part += torch.mm(slopes[:, columns], weight, out=product)
            part = part if boost is None else part / boost
            sums.hidden.view(-1, part.shape[1])[self.in_hidden(rows)] = part
        if sums.wanted[1]:
            hidden, (weight_sum, written) = self._gather(rows), sums.weight_to_write()
            widen: dict[str, Any] = {"out_dtype": work} if self._mixed else {}
            if not written:
                torch.mm(slopes.T, hidden, **widen, out=weight_sum)
            else:
                if boost is not None:
                    weight_sum *= boost
                torch.addmm(weight_sum, slopes.T, hidden, **widen, out=weight_sum)
            if boost is not None:
                weight_sum /= boost
        if sums.wanted[2]:
            part = slopes.sum(0, dtype=work)
            sums.bias.add_(part if boost is None else part / boost)

    def _buffer(self, name: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """Memory that the chunks share, and that is freed after the last."""
        if name not in self._buffers or self._buffers[name].shape[0] < rows:
            self._buffers.pop(name, None)
            self._buffers[name] = backends.empty(self.hidden, (rows, self._padded(width)), dtype)
        return self._buffers[name][:rows, :width]

    def _padded(self, width: int) -> int:
        """Tensor cores are fast only on rows that start at a multiple of 16 bytes."""
        return width if self.hidden.is_cpu else width + -width % 8

    def _round(self, logits: Tensor) -> Tensor:
        if self._options.round_logits and self.dtype != self.working_dtype:
            for part in logits.chunk(8):
                part.copy_(part.to(self.dtype))
        return logits

    def _rounded_weight(self) -> Tensor:
        if "weight" not in self._buffers:
            self._buffers["weight"] = self.weight.to(self.dtype)
        return self._buffers["weight"]

    def _gather(self, rows: Tensor) -> Tensor:
        """By index, since flattening a slice such as `hidden[:, :-1]` would copy all of it."""
        source = self.hidden if self.hidden.dim() > 1 else self.hidden[None]
        rows, index = self.in_hidden(rows), []
        for size in reversed(source.shape[1:-1]):
            index.append(rows % size)
            rows = rows // size
        hidden = source[(rows, *reversed(index))].to(self.dtype)
        return hidden if self._mixed else hidden.to(self.working_dtype)

    def _weight_tiles(self) -> Iterator[tuple[slice, Tensor]]:
        """The weight in the working precision.

        Widening is exact, and on most CPUs fp32 multiplies several times faster than bf16. Tiles
        also keep short the sums over the vocabulary, which BLAS adds one by one for few rows.
        """
        weight, work = self._rounded_weight(), self.working_dtype
        vocabulary, width = weight.shape
        step = _CPU_TILE_ROWS if weight.is_cpu else vocabulary
        if self.dtype != work:
            step = min(step, max(1, self._budget // 4 // (4 * width)))
        for start in range(0, vocabulary, step):
            part = weight[start : start + step]
            if self.dtype != work:
                part = self._buffer("tile", part.shape[0], width, work).copy_(part)
            yield slice(start, start + step), part


def _compact(logits: Tensor, has_gradient: Tensor) -> Tensor:
    """Moves the rows with a gradient to the front, and returns where each came from.

    Clipping shows only now. On the CPU, looking costs no sync.
    """
    used, rows = has_gradient.numpy(), logits.numpy()
    order = np.arange(np.count_nonzero(used))
    holes = np.flatnonzero(~used[: order.size])
    order[holes] = order.size + np.flatnonzero(used[order.size :])
    for hole in holes:
        rows[hole] = rows[order[hole]]
    return torch.from_numpy(order)
