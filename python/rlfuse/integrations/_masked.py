"""Means for the hosts' metrics, which never read a masked position."""

import torch
from torch import Tensor


def token_mean(x: Tensor, live: Tensor) -> Tensor:
    return torch.where(live, x, 0).sum() / live.sum().clamp(min=1)


def row_sum(x: Tensor, live: Tensor) -> Tensor:
    """`[B, T]` to `[B, 1]`."""
    return torch.where(live, x, 0).sum(-1, keepdim=True)


def row_mean(x: Tensor, live: Tensor) -> Tensor:
    """`[B, T]` to `[B, 1]`, and 0 for a row with no live token."""
    return row_sum(x, live) / live.sum(-1, keepdim=True).clamp(min=1)
