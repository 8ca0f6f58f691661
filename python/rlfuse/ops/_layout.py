"""Padded and packed token tensors, brought to the one 2-D form that the backends take."""

import torch
from torch import Tensor

from rlfuse.backends._segments import Sequences
from rlfuse.ops import _checks


class Layout:
    """The layout of an op's leading tensor, which the op's other tensors must share."""

    def __init__(self, name: str, lead: Tensor, mask: object, cu_seqlens: object) -> None:
        if lead.dim() not in (1, 2):
            raise ValueError(f"{name} must have shape [B, T] or [N], got {list(lead.shape)}")
        self._like = lead
        self._flat = lead.dim() == 1
        self.count = 1 if self._flat else lead.shape[0]
        self.cu_seqlens: Tensor | None = None
        if cu_seqlens is not None:
            if not self._flat:
                raise ValueError(
                    f"with cu_seqlens, {name} must have shape [N], got {list(lead.shape)}"
                )
            bounds = _checks.integers("cu_seqlens", cu_seqlens, lead)
            if bounds.dim() != 1 or bounds.shape[0] < (2 if lead.shape[0] else 1):
                raise ValueError(f"cu_seqlens must have shape [B + 1], got {list(bounds.shape)}")
            self.cu_seqlens = (
                bounds if bounds.dtype == torch.int32 else bounds.long()
            ).contiguous()
            self.count = bounds.shape[0] - 1
        self.lead = self.to_2d(lead)
        self.mask = self.flags("mask", mask)

    def to_2d(self, x: Tensor) -> Tensor:
        return x[None] if self._flat else x

    def restore(self, x: Tensor) -> Tensor:
        return x.squeeze(0) if self._flat else x

    def flags(self, name: str, x: object) -> Tensor | None:
        return None if x is None else self.to_2d(_checks.flags(name, x, self._like))

    def per_token(self, name: str, x: object) -> Tensor:
        x = _checks.constant(name, x, self._like)
        return self.to_2d(_checks.shaped(name, x, self._like.shape))

    def optional(self, name: str, x: object) -> Tensor | None:
        return None if x is None else self.per_token(name, x)

    def per_token_or_sequence(self, name: str, x: object) -> Tensor:
        x = _checks.constant(name, x, self._like)
        if x.shape == self._like.shape:
            return self.to_2d(x)
        if x.shape == (self.count, 1):
            return x
        if not self._flat and x.shape == (self.count,):
            return x[:, None]
        also = "" if self._flat else f" or [{self.count}]"
        raise ValueError(
            f"{name} must have shape {list(self._like.shape)} (per token) or "
            f"[{self.count}, 1]{also} (per sequence), got {list(x.shape)}"
        )

    def sequences(self) -> Sequences:
        """For the ops that are written in plain torch."""
        if not torch.compiler.is_compiling():
            _checks.cu_seqlens_values(self.cu_seqlens, self.lead.shape[1])
        return Sequences(self.lead, self.mask, self.cu_seqlens)
