"""Rows of logits: the options and layout that the vocabulary ops share."""

import math

import torch
from torch import Tensor

from rlfuse.backends._interface import Softmax
from rlfuse.ops import _checks

IGNORED_TARGET = -100


def softmax(
    temperature: float | Tensor, logit_scale: float, softcap: float | None, rows: Tensor
) -> tuple[Tensor | None, float, float]:
    """The flat temperatures of `rows` if they were given as a tensor, the squash and the scale."""
    temperatures, divisor = None, 1.0
    if isinstance(temperature, Tensor):
        temperatures = _temperatures(temperature, rows)
    else:
        divisor = _checks.number("temperature", temperature, above=0)
    logit_scale = _checks.number("logit_scale", logit_scale, above=0)
    if softcap is None:
        return temperatures, 0.0, logit_scale / divisor
    softcap = _checks.number("softcap", softcap, above=0)
    return temperatures, logit_scale / softcap, softcap / divisor


def _temperatures(x: Tensor, rows: Tensor) -> Tensor:
    shape = rows.shape[:-1]
    x = _checks.floats("temperature", x, rows if x.dim() else None)
    if x.dim() and (
        x.dim() != len(shape) or any(a != 1 and a != b for a, b in zip(x.shape, shape, strict=True))
    ):
        raise ValueError(
            f"temperature must have the targets' shape {list(shape)}, with 1 for a dimension along "
            f"which it stays the same, got {list(x.shape)}"
        )
    x = x.detach().to(rows.device, _checks.working_dtype(rows), non_blocking=x.is_cpu)
    return x.expand(shape).flatten().clone()


def tempered(squash: float, scale: float, temperatures: Tensor | None, mask: Tensor) -> Softmax:
    """Inside an op. A live temperature that is not above 0 and finite raises, or gives NaN."""
    if temperatures is None:
        return Softmax(squash, scale)
    live, valid = mask.flatten(), (temperatures > 0) & temperatures.isfinite()
    if _checks.on_host(live):
        for bad in temperatures.numpy()[(live & ~valid).numpy()][:1]:
            _checks.number("temperature", float(bad), above=0)
    return Softmax(squash, (scale / temperatures).where(valid, torch.nan).where(live, 1))


def has_gradient(grad: Tensor, grad_entropy: Tensor | None) -> Tensor:
    return grad != 0 if grad_entropy is None else (grad != 0) | (grad_entropy != 0)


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
