"""ADPO's anchor, as a second set of a model's trainable weights."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

_WINDOW = 10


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
    def after_step(self, anchor_kl: float) -> None:
        if self._mode == "ema":
            for name, weight in self._weights.items():
                weight.lerp_(self._policy[name].to(weight), 1 - self._alpha)
        elif self._mode == "kl_triggered":
            self._window.append(anchor_kl)
            if len(self._window) == _WINDOW and sum(self._window) / _WINDOW > self._threshold:
                self._window.clear()
                for name, weight in self._weights.items():
                    weight.copy_(self._policy[name])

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
