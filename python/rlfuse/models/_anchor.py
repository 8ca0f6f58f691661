"""A reference and ADPO's anchor, each as a second set of a model's trainable weights."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

EMA_ALPHA = 0.99
KL_THRESHOLD = 0.1
_MODES = ("on_policy", "fixed", "ema", "kl_triggered")
_WINDOW = 10


def check_anchor(mode: str, ema_alpha: float, kl_threshold: float) -> None:
    if mode not in _MODES:
        raise ValueError(f"anchor_update_mode must be one of {_MODES}, got {mode!r}")
    if not 0 <= ema_alpha <= 1:
        raise ValueError(f"ema_alpha must be in [0, 1], got {ema_alpha}")
    if not kl_threshold >= 0:
        raise ValueError(f"kl_threshold must be at least 0, got {kl_threshold}")
    if mode != "ema" and ema_alpha != EMA_ALPHA:
        raise ValueError(f"ema_alpha needs anchor_update_mode='ema', got {mode!r}")
    if mode != "kl_triggered" and kl_threshold != KL_THRESHOLD:
        raise ValueError(f"kl_threshold needs anchor_update_mode='kl_triggered', got {mode!r}")


class Snapshot:
    """A copy of a model's trainable weights: the adapters under LoRA, a shard under FSDP2."""

    def __init__(self, model: nn.Module, least: torch.dtype | None = None) -> None:
        self._policy = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.weights = {
            name: p.detach().to(torch.promote_types(p.dtype, least or p.dtype), copy=True)
            for name, p in self._policy.items()
        }

    @contextmanager
    def in_place_of_policy(self) -> Iterator[None]:
        with ExitStack() as undo:
            for name, p in self._policy.items():
                weight = self.weights[name]
                if hasattr(p, "device_mesh"):
                    # FSDP2 gathers from its own view of the shard, so the values have to move.
                    _exchange(p, weight)
                    undo.callback(_exchange, p, weight)
                else:
                    undo.callback(setattr, p, "data", p.data)
                    p.data = weight.to(p)
            yield


@torch.no_grad()
def _exchange(first: Any, second: Any) -> None:
    first, second = first.to_local(), second.to_local()
    held = first.clone()
    first.copy_(second)
    second.copy_(held)


class Anchor(Snapshot):
    """A `fixed`, `ema` or `kl_triggered` anchor."""

    def __init__(self, model: nn.Module, mode: str, ema_alpha: float, kl_threshold: float) -> None:
        # In half precision, an average's small steps would be rounded away.
        super().__init__(model, torch.float32 if mode == "ema" else None)
        self._mode, self._alpha, self._threshold = mode, ema_alpha, kl_threshold
        self.window: deque[float] = deque(maxlen=_WINDOW)

    @torch.no_grad()
    def after_step(self, anchor_kl: float) -> bool:
        """Return whether the anchor changed."""
        if self._mode == "ema":
            for name, weight in self.weights.items():
                weight.lerp_(self._policy[name].to(weight), 1 - self._alpha)
            return True
        if self._mode == "kl_triggered":
            self.window.append(anchor_kl)
            if len(self.window) == _WINDOW and sum(self.window) / _WINDOW > self._threshold:
                self.window.clear()
                for name, weight in self.weights.items():
                    weight.copy_(self._policy[name])
                return True
        return False
