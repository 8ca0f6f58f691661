"""Checks of the ops' arguments, which also bring them to the forms that the backends take.

Each error names the argument, what it was and what it must be.
"""

import math
import numbers
import sys
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlfuse.backends import Denominator, Groups, Sequences, Softmax

# Single arguments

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


# Tokens, padded or packed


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
            bounds = integers("cu_seqlens", cu_seqlens, lead)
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
        return None if x is None else self.to_2d(flags(name, x, self._like))

    def per_token(self, name: str, x: object) -> Tensor:
        x = constant(name, x, self._like)
        return self.to_2d(shaped(name, x, self._like.shape))

    def optional(self, name: str, x: object) -> Tensor | None:
        return None if x is None else self.per_token(name, x)

    def per_token_or_sequence(self, name: str, x: object) -> Tensor:
        return self._by_token_or_sequence(name, constant(name, x, self._like))

    def operand(self, name: str, x: object) -> Tensor:
        """Any real tensor, with its gradient: per token, per sequence, or 0-d for all tokens."""
        x = tensor(name, x)
        if x.is_complex():
            raise TypeError(f"{name} must be real, got {x.dtype}")
        if x.dim() == 0:
            return x.to(self._like.device, non_blocking=x.is_cpu).reshape(1, 1)
        return self._by_token_or_sequence(name, tensor(name, x, self._like))

    def _by_token_or_sequence(self, name: str, x: Tensor) -> Tensor:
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
            cu_seqlens_values(self.cu_seqlens, self.lead.shape[1])
        return Sequences(self.lead, self.mask, self.cu_seqlens)


# Rows of logits

IGNORED_TARGET = -100


def softmax(
    temperature: float | Tensor,
    logit_scale: float,
    softcap: float | None,
    rows: Tensor,
    whose: str = "",
) -> tuple[Tensor | None, float, float]:
    """The flat temperatures of `rows` if they were given as a tensor, the squash and the scale."""
    temperatures, divisor = None, 1.0
    if isinstance(temperature, Tensor):
        temperatures = _temperatures(temperature, rows)
    else:
        divisor = number("temperature", temperature, above=0)
    logit_scale = number(f"{whose}logit_scale", logit_scale, above=0)
    if softcap is None:
        return temperatures, 0.0, logit_scale / divisor
    softcap = number(f"{whose}softcap", softcap, above=0)
    return temperatures, logit_scale / softcap, softcap / divisor


def _temperatures(x: Tensor, rows: Tensor) -> Tensor:
    shape = rows.shape[:-1]
    x = floats("temperature", x, rows if x.dim() else None)
    if x.dim() and (
        x.dim() != len(shape) or any(a != 1 and a != b for a, b in zip(x.shape, shape, strict=True))
    ):
        raise ValueError(
            f"temperature must have the targets' shape {list(shape)}, with 1 for a dimension along "
            f"which it stays the same, got {list(x.shape)}"
        )
    x = x.detach().to(rows.device, working_dtype(rows), non_blocking=x.is_cpu)
    return x.expand(shape).flatten().clone()


def tempered(squash: float, scale: float, temperatures: Tensor | None, mask: Tensor) -> Softmax:
    """Inside an op. A live temperature that is not above 0 and finite raises, or gives NaN."""
    if temperatures is None:
        return Softmax(squash, scale)
    live, valid = mask.flatten(), (temperatures > 0) & temperatures.isfinite()
    if on_host(live):
        for bad in temperatures.numpy()[(live & ~valid).numpy()][:1]:
            number("temperature", float(bad), above=0)
    return Softmax(squash, (scale / temperatures).where(valid, torch.nan).where(live, 1))


def vectors(name: str, x: object, like: Tensor | None = None) -> Tensor:
    """A float tensor with a last dimension that is not empty."""
    x = floats(name, x, like)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"{name} must have a non-empty last dimension, got {list(x.shape)}")
    return x


def targets_and_mask(targets: object, mask: object, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Contiguous int64 targets for `rows`, and the bool mask in effect."""
    ids = integers("targets", targets, rows)
    ids = shaped("targets", ids, rows.shape[:-1]).long().contiguous()
    live = ids != IGNORED_TARGET
    if mask is not None:
        live = live.logical_and(flags("mask", mask, ids))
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


# Groups

GroupIds = Tensor | Sequence[Hashable] | np.ndarray | int


def find_groups(groups: GroupIds, rewards: Tensor) -> Groups:
    """With no sync the number of groups is unknown, so a tensor of ids gives B, some empty."""
    rows, device = rewards.shape[0], rewards.device
    if size := _group_size(groups):
        offsets = torch.arange(0, rows + size, size, device=device).clamp(max=rows)
        return Groups(torch.arange(rows, device=device), offsets)
    if not isinstance(groups, Tensor):
        groups = torch.tensor(_number_ids(groups), dtype=torch.int64)
    if groups.is_cpu:
        groups = groups.to(device, non_blocking=True)
    ids = shaped("groups", integers("groups", groups, rewards), (rows,))
    ids, order = ids.long().sort(stable=True)
    index = (ids.diff(prepend=ids[:1]) != 0).cumsum(0)
    return Groups(order, torch.searchsorted(index, torch.arange(rows + 1, device=device)))


def group_numbers(groups: GroupIds, rows: int) -> list[int]:
    """Each row's group as `find_groups` has it, numbered from 0 on the host."""
    if size := _group_size(groups):
        return [row // size for row in range(rows)]
    if isinstance(groups, Tensor) and groups.ndim != 1:
        raise ValueError(f"groups must be [{rows}], one id per row, got {list(groups.shape)}")
    found = _number_ids(groups.tolist() if hasattr(groups, "tolist") else groups)
    if len(found) != rows:
        raise ValueError(f"groups must have one id for each of the {rows} rows, got {len(found)}")
    return found


def _group_size(groups: GroupIds) -> int | None:
    """An int means that many consecutive rows a group, the last of which may be short."""
    if isinstance(groups, (int, numbers.Integral)) and not isinstance(groups, bool):
        return int(number("groups", groups, least=1))
    return None


def _number_ids(ids: Any) -> list[int]:
    if isinstance(ids, np.ndarray):
        ids = ids.tolist()
    if isinstance(ids, (str, bytes)) or not isinstance(ids, Sequence):
        raise TypeError(
            "groups must be an integer tensor, a list or array of ids, or an int, "
            f"got {type(ids).__name__}"
        )
    try:
        distinct: Iterable[Any] = dict.fromkeys(ids)
    except TypeError:
        distinct = ids
    seen: dict[Hashable, int] = {}
    for id_ in distinct:
        # Tensors hash by identity and NaN differs from itself: each would be a group of one.
        if isinstance(id_, Tensor) or not isinstance(id_, Hashable) or id_ != id_:
            raise TypeError(f"groups must hold hashable ids that equal themselves, got {id_!r}")
        seen[id_] = len(seen)
    return [seen[id_] for id_ in ids]
