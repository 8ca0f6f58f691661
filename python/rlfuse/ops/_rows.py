"""Rows of logits: the options and layout that the vocabulary ops share."""

import math

import torch
from torch import Tensor

from rlfuse.backends._interface import Softmax
from rlfuse.ops import _checks

IGNORED_TARGET = -100


def softmax(temperature: float, logit_scale: float, softcap: float | None) -> Softmax:
    temperature = _checks.number("temperature", temperature, above=0)
    logit_scale = _checks.number("logit_scale", logit_scale, above=0)
    if softcap is None:
        return Softmax(0.0, logit_scale / temperature)
    softcap = _checks.number("softcap", softcap, above=0)
    return Softmax(logit_scale / softcap, softcap / temperature)


def vectors(name: str, x: object, like: Tensor | None = None) -> Tensor:
    """A float tensor with a last dimension that is not empty."""
    x = _checks.floats(name, x, like)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"{name} must have a non-empty last dimension, got {list(x.shape)}")
    return x


def targets_and_mask(targets: object, mask: object, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Contiguous int64 targets for `rows`, and the bool mask in effect."""
    ids = _checks.integers("targets", targets, rows)
    ids = _checks.shaped("targets", ids, rows.shape[:-1]).long().contiguous()
    live = ids != IGNORED_TARGET
    if mask is not None:
        live = live.logical_and(_checks.flags("mask", mask, ids))
    return ids, live.contiguous()


def as_3d(logits: Tensor) -> Tensor:
    """`[B, T, V]` with a last stride of 1: a view, if the strides allow one."""
    if logits.stride(-1) != 1:
        logits = logits.contiguous()
    if logits.dim() <= 3:
        return logits[(None,) * (3 - logits.dim())]
    return logits.reshape(math.prod(logits.shape[:-2]), *logits.shape[-2:])


def flat_gradient(grad: Tensor | None, stats: Tensor) -> Tensor:
    """An upstream gradient as one contiguous number per row."""
    if grad is None:
        return torch.zeros_like(stats[:, 0], memory_format=torch.contiguous_format)
    return grad.contiguous().view(-1)
