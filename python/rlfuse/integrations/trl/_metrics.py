"""Metrics that are combined over ranks with one collective and one sync."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Tally:
    """Each entry is a pair of numbers per rank, and a rule that combines the ranks' pairs."""

    def __init__(self, live: Tensor) -> None:
        self._live = live
        self._entries: dict[str, tuple[Tensor, Callable[[Tensor, Tensor], Tensor]]] = {}

    def mean(self, name: str, x: Tensor) -> None:
        """Over all ranks' live tokens, or over their rows if `x` is `[B, 1]`."""
        self._add(name, *self._sum_and_count(x, self._counted(x)), _pooled)

    def mean_of_ranks(self, name: str, x: Tensor, counted: Tensor | None = None) -> None:
        counted = self._counted(x) if counted is None else counted
        self._add(name, *self._sum_and_count(x, counted), _averaged)

    def extreme(self, name: str, x: Tensor, sign: int, counted: Tensor | None = None) -> None:
        """The largest for `sign` 1 and the least for -1. It is 0 where nothing counts."""
        counted = self._counted(x) if counted is None else counted
        best = torch.where(counted, sign * x, -torch.inf).amax()

        def combine(bests: Tensor, counts: Tensor) -> Tensor:
            return torch.where(counts.sum() > 0, sign * bests.amax(), 0)

        self._add(name, best, counted.sum(), combine)

    def read(self, accelerator: Any) -> dict[str, float]:
        pairs = torch.stack([pair for pair, _ in self._entries.values()])
        ranks = accelerator.gather(pairs[None]).cpu()
        return {
            name: combine(*ranks[:, i].unbind(1)).item()
            for i, (name, (_, combine)) in enumerate(self._entries.items())
        }

    def _counted(self, x: Tensor) -> Tensor:
        return torch.ones_like(x, dtype=torch.bool) if x.shape[1] == 1 else self._live

    def _sum_and_count(self, x: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
        return torch.where(counted, x, 0).sum(), counted.sum()

    def _add(
        self, name: str, value: Tensor, count: Tensor, combine: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        self._entries[name] = torch.stack([value.detach().float(), count.float()]), combine


def _pooled(sums: Tensor, counts: Tensor) -> Tensor:
    return sums.sum() / counts.sum().clamp(min=1)


def _averaged(sums: Tensor, counts: Tensor) -> Tensor:
    return (sums / counts.clamp(min=1)).mean()
