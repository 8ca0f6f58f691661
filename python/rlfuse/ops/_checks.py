"""Checks of single arguments. Each error names the argument, what it was and what it must be."""

import math
import numbers
import sys
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from rlfuse.backends._interface import Denominator

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_KERNEL_FLAGS = (torch.bool, torch.uint8, torch.int32, torch.int64, *_FLOATS[:3])


def working_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def tensor(name: str, x: object, like: Tensor | None = None) -> Tensor:
    """A plain dense tensor, on `like`'s device."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if type(x) is not Tensor and type(x).__name__ == "DTensor":
        raise TypeError(
            f"{name} must be a plain tensor, got a DTensor: gather it with .full_tensor(), "
            "or for a sharded vocabulary pass .to_local() and a process_group"
        )
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    if like is not None and x.device != like.device:
        raise ValueError(f"{name} must be on {like.device}, like the other inputs, got {x.device}")
    # Kernels read the memory itself, which a lazily negated view shares with its negative.
    return x.resolve_neg()


def floats(name: str, x: object, like: Tensor | None = None) -> Tensor:
    x = tensor(name, x, like)
    if x.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {x.dtype}")
    return x


def integers(name: str, x: object, like: Tensor) -> Tensor:
    x = tensor(name, x, like)
    if x.is_floating_point() or x.is_complex() or x.dtype == torch.bool:
        raise TypeError(f"{name} must be an integer tensor, got {x.dtype}")
    return x


def shaped(name: str, x: Tensor, shape: Sequence[int]) -> Tensor:
    if x.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(x.shape)}")
    return x


def constant(name: str, x: object, like: Tensor) -> Tensor:
    """A float input that gets no gradient. In fp64, it does not drag the op off its kernel."""
    x = floats(name, x, like)
    if x.requires_grad:
        x = x.detach()
    return x.to(working_dtype(like)) if x.dtype == torch.float64 else x


def flags(name: str, x: object, like: Tensor) -> Tensor:
    """A mask of `like`'s shape, in a dtype that the kernels read."""
    x = shaped(name, tensor(name, x, like), like.shape)
    if x.is_complex():
        raise TypeError(f"{name} must be bool, integer or float, got {x.dtype}")
    if x.dtype not in _KERNEL_FLAGS:
        return x != 0
    return x.detach() if x.requires_grad else x


def rewards(name: str, x: object, like: Tensor | None = None) -> Tensor:
    """One real number per row, contiguous and in the working precision."""
    x = tensor(name, x, like)
    if x.is_complex():
        raise TypeError(f"{name} must be real, got {x.dtype}")
    if x.dim() != 1:
        raise ValueError(f"{name} must have shape [B], got {list(x.shape)}")
    return x.detach().to(working_dtype(x if like is None else like)).contiguous()


def number(
    name: str,
    x: object,
    *,
    above: float | None = None,
    least: float | None = None,
    most: float | None = None,
) -> float:
    """A finite real number within the given bounds."""
    if isinstance(x, bool) or not isinstance(x, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(x).__name__}")
    value = float(x)
    if not -sys.float_info.max <= value <= sys.float_info.max:
        raise ValueError(f"{name} must be finite, got {value}")
    if above is not None and value <= above:
        raise ValueError(f"{name} must be greater than {above}, got {value}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    if most is not None and value > most:
        raise ValueError(f"{name} must be at most {most}, got {value}")
    return value


def bound(name: str, x: object, *, above: float | None = None, least: float | None = None) -> float:
    """A limit, where `None` is infinity."""
    if x is None or (isinstance(x, float) and x == math.inf):
        return math.inf
    return number(name, x, above=above, least=least)


def switch(name: str, x: object) -> bool:
    if not isinstance(x, bool):
        raise TypeError(f"{name} must be True or False, got {x!r}")
    return x


def choice(name: str, x: object, options: Collection[str]) -> str:
    if not isinstance(x, str) or x not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {x!r}")
    return x


def denominator(name: str, x: object, like: Tensor) -> Denominator:
    if x is None:
        return Denominator(None, -1.0)
    if not isinstance(x, Tensor):
        return Denominator(None, number(name, x, least=0))
    if x.dim() != 0 or x.is_complex():
        raise ValueError(f"{name} must be a number or a real 0-d tensor, got {list(x.shape)}")
    if x.is_cpu and not like.is_cpu:
        return Denominator(None, number(name, x.item(), least=0))
    x = tensor(name, x, like).detach()
    return Denominator(x if x.dtype in _KERNEL_FLAGS else x.to(working_dtype(like)), -1.0)


def on_host(x: Tensor) -> bool:
    """Values are checked only where that costs no sync. Elsewhere the kernels answer with NaN.

    The checks below belong inside the registered ops, where torch.compile does not look.
    """
    return x.is_cpu


def target_values(targets: Tensor, mask: Tensor, vocabulary: int) -> None:
    if on_host(targets):
        live = targets.numpy()[mask.numpy()]
        bad = live[(live < 0) | (live >= vocabulary)]
        if bad.size:
            raise ValueError(f"targets must be in [0, {vocabulary}) or -100, got {bad[0]}")


def cu_seqlens_values(cu_seqlens: Tensor | None, tokens: int) -> None:
    if cu_seqlens is not None:
        offsets_values("cu_seqlens", cu_seqlens, tokens, "tokens")


def offsets_values(name: str, offsets: Tensor, count: int, things: str) -> None:
    if on_host(offsets):
        bounds = offsets.numpy()
        if bounds[0] != 0 or bounds[-1] != count or (bounds[1:] < bounds[:-1]).any():
            raise ValueError(
                f"{name} must run from 0 to the number of {things}, {count}, "
                f"and never decrease, got {bounds}"
            )


def denominator_value(name: str, x: Tensor | None) -> None:
    if x is not None and on_host(x):
        number(name, x.double().numpy().item(), least=0)
