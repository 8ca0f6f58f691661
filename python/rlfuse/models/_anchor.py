"""ADPO's anchor, as a second set of a model's trainable weights."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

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


class Anchor:
    """A `fixed`, `ema` or `kl_triggered` anchor. Under LoRA it holds only the adapters."""

    def __init__(self, model: nn.Module, mode: str, ema_alpha: float, kl_threshold: float) -> None:
        self._mode, self._alpha, self._threshold = mode, ema_alpha, kl_threshold
        self._policy = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._window: deque[float] = deque(maxlen=_WINDOW)
        self._weights = {name: self._copy(p) for name, p in self._policy.items()}

    @contextmanager
    def in_place_of_policy(self) -> Iterator[None]:
        policy = {name: p.data for name, p in self._policy.items()}
        try:
            for name, p in self._policy.items():
                p.data = self._weights[name].to(p)
            yield
        finally:
            for name, p in self._policy.items():
                p.data = policy[name]

    @torch.no_grad()
    def after_step(self, anchor_kl: float) -> bool:
        """Return whether the anchor changed."""
        if self._mode == "ema":
            for name, weight in self._weights.items():
                weight.lerp_(self._policy[name].to(weight), 1 - self._alpha)
            return True
        if self._mode == "kl_triggered":
            self._window.append(anchor_kl)
            if len(self._window) == _WINDOW and sum(self._window) / _WINDOW > self._threshold:
                self._window.clear()
                for name, weight in self._weights.items():
                    weight.copy_(self._policy[name])
                return True
        return False

    def save(self, path: Path) -> None:
        torch.save({"weights": self._weights, "window": list(self._window)}, path)

    def load(self, path: Path) -> None:
        state = torch.load(path, map_location="cpu", weights_only=True)
        for name, weight in self._weights.items():
            weight.copy_(state["weights"][name])
        self._window = deque(state["window"], maxlen=_WINDOW)

    def _copy(self, weight: Tensor) -> Tensor:
        # In half precision, an average's small steps would be rounded away.
        least = torch.float32 if self._mode == "ema" else weight.dtype
        return weight.detach().to(torch.promote_types(weight.dtype, least), copy=True)
