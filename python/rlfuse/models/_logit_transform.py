"""Measure what a model does to its logits after the head.

Config keys can't be trusted for this: `logits_scaling` divides in Granite and multiplies in
HyperCLOVA X, and a new family may use any name. So the head hands the model a few rows of known
logits, and the scale and softcap are read off what comes back.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_TINY = 2.0**-30  # any softcap is the identity here
_HUGE = 2.0**40  # and has saturated here


@dataclass(frozen=True)
class LogitTransform:
    """`softcap * tanh(scale * x / softcap)`, or `scale * x` without a softcap."""

    scale: float = 1.0
    softcap: float | None = None

    def explains(self, probe: Tensor, seen: Tensor) -> bool:
        expected = self.scale * probe
        if self.softcap is not None:
            expected = self.softcap * torch.tanh(expected / self.softcap)
        return seen.shape == probe.shape and torch.allclose(
            seen.to(probe), expected, rtol=1e-5, atol=0
        )


def make_probe(weight: Tensor) -> Tensor:
    """Return logits `[1, 3, V]` for a head's weight: a tiny row, a huge row and a realistic one."""
    dtype = torch.promote_types(weight.dtype, torch.float32)
    ramp = torch.linspace(-80, 100, len(weight), dtype=dtype, device=weight.device)
    return torch.stack([torch.full_like(ramp, _TINY), torch.full_like(ramp, _HUGE), ramp])[None]


def fit_transform(probe: Tensor, seen: Tensor) -> LogitTransform | None:
    """Return the scale and softcap that turn `probe` into `seen`, or None if there are none."""
    if seen.shape != probe.shape:
        return None
    tiny, huge = seen[0, :2, 0].tolist()
    scale = tiny / _TINY
    if not (0 < scale < math.inf and huge > 0):
        return None
    transform = LogitTransform(
        scale=1.0 if math.isclose(scale, 1, rel_tol=1e-6) else scale,
        softcap=huge if huge < scale * _HUGE / 2 else None,
    )
    return transform if transform.explains(probe, seen) else None
