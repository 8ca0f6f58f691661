"""Sums over sequences and groups in plain torch, with no atomics and no host sync."""

from typing import Any

import torch
from torch import Tensor


def row_sums(x: Tensor) -> Tensor:
    """`x.sum(1)`, with the same bits at any thread count."""
    # Threads share out whole rows, but split a lone one.
    return x.expand(2, -1).sum(1)[:1] if x.is_cpu and x.shape[0] == 1 else x.sum(1)


def grand_total(x: Tensor) -> Tensor:
    """`x.sum()`, with the same bits at any thread count."""
    return row_sums(x.reshape(1, x.numel()))[0]


class Segments:
    """The runs `offsets[i]:offsets[i + 1]` of a flat tensor with `size` elements.

    Bad offsets cannot be refused without a sync. They are made safe, and `valid` is false.
    """

    def __init__(self, offsets: Tensor, size: int) -> None:
        offsets = offsets.long()
        self.valid = (offsets[0] == 0) & (offsets[-1] == size) & (offsets.diff() >= 0).all()
        position = torch.arange(offsets.shape[0], device=offsets.device)
        self.offsets = torch.where(self.valid, offsets, (position > 0) * size)
        elements = torch.arange(size, device=offsets.device)
        self.index = torch.searchsorted(self.offsets, elements, right=True) - 1

    def sum(self, x: Tensor) -> Tensor:
        return _reduce(x, "sum", self.offsets)

    def max(self, x: Tensor) -> Tensor:
        return _reduce(x, "max", self.offsets)

    def min(self, x: Tensor) -> Tensor:
        return _reduce(x, "min", self.offsets)


def _reduce(x: Tensor, how: str, offsets: Tensor) -> Tensor:
    # segment_reduce adds one element at a time, which is too lossy in fp32.
    return torch.segment_reduce(x.double(), how, offsets=offsets, unsafe=True).to(x.dtype)


class _SegmentTotal(torch.autograd.Function):
    """Gives each element its segment's sum. It is its own adjoint; autograd's uses atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, offsets: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(offsets, index)
        return _reduce(x, "sum", offsets)[index]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        offsets, index = ctx.saved_tensors
        return _reduce(grad, "sum", offsets)[index], None, None


class Sequences:
    """The sequences of a `[B, T]` batch, or of a `[1, N]` batch with `cu_seqlens`."""

    def __init__(self, like: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None) -> None:
        self.live = torch.ones_like(like, dtype=torch.bool) if mask is None else mask != 0
        self._packed = None if cu_seqlens is None else Segments(cu_seqlens, like.shape[1])
        self._dtype = torch.float64 if like.dtype == torch.float64 else torch.float32

    def spread(self, x: Tensor) -> Tensor:
        """A per-token or `[B, 1]` operand, per token."""
        if self._packed is not None and x.shape[0] != 1:
            x = x[self._packed.index].T
        return x.expand(self.live.shape)

    def read(self, x: Tensor) -> Tensor:
        """An operand per token, in the working precision, with zeros under the mask."""
        return torch.where(self.live, self.spread(x), 0).to(self._dtype)

    def sum(self, x: Tensor) -> Tensor:
        """`[B, 1]` sums over live tokens."""
        x = self.read(x)
        return (row_sums(x) if self._packed is None else self._packed.sum(x[0]))[:, None]

    def total(self, x: Tensor) -> Tensor:
        """For each token, its sequence's sum over live tokens. Differentiable."""
        if self._packed is None:
            return self.spread(self.sum(x))
        return _SegmentTotal.apply(self.read(x)[0], self._packed.offsets, self._packed.index)[None]

    def last(self) -> Tensor:
        """True at each sequence's last position, live or not."""
        position = torch.arange(self.live.shape[1], device=self.live.device)
        if self._packed is None:
            return (position == self.live.shape[1] - 1).expand(self.live.shape)
        return (position == self._packed.offsets[self._packed.index + 1] - 1)[None]

    def checked(self, x: Tensor) -> Tensor:
        """`x`, or NaN if `cu_seqlens` is bad."""
        return x if self._packed is None else torch.where(self._packed.valid, x, torch.nan)
