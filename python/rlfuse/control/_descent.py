"""What the learners share: gradient steps, and the means of what they measure."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

import rlfuse
from rlfuse.train import State, Update

_REINFORCE = rlfuse.Reinforce()
_ADAM: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}


class Descent:
    """Adam with clipping, which leaves out a step whose gradient isn't finite.

    It calls torch's fused kernel itself: for a small network, `torch.optim.Adam` spends ten times
    as long on the way there.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, max_norm: float) -> None:
        self.parameters = [x for x in parameters if x.requires_grad]
        self._lr, self._max_norm = lr, max_norm
        self._values = [x.detach() for x in self.parameters]
        self._means = [torch.zeros_like(x) for x in self._values]
        self._squares = [torch.zeros_like(x) for x in self._values]
        self._count = self._values[0].new_zeros(())

    def step(self, loss: Tensor) -> float:
        """Return the gradient's norm before clipping. No other parameter gets a gradient."""
        return self.apply(torch.autograd.grad(loss, self.parameters, materialize_grads=True))

    def apply(self, gradients: Sequence[Tensor]) -> float:
        # The kernel reads memory in order, whatever the strides.
        dense = [gradient.contiguous() for gradient in gradients]
        norm = math.hypot(*torch.stack(torch._foreach_norm(dense)).tolist())
        if not math.isfinite(norm):
            return norm
        if norm > self._max_norm:
            dense = list(torch._foreach_mul(dense, self._max_norm / norm))
        counts = [self._count.add_(1)] * len(dense)
        torch._fused_adam_(
            self._values, dense, self._means, self._squares, [], counts, lr=self._lr, **_ADAM
        )
        return norm

    def state_dict(self) -> State:
        return {name: [x.to("cpu", copy=True) for x in xs] for name, xs in self._state().items()}

    def load_state_dict(self, state: State) -> None:
        for name, tensors in self._state().items():
            for ours, saved in zip(tensors, state[name], strict=True):
                ours.copy_(saved)

    def _state(self) -> dict[str, list[Tensor]]:
        return {"means": self._means, "squares": self._squares, "count": [self._count]}


def ascent_loss(objective: Tensor) -> Tensor:
    """Minus the mean of `objective`, which is REINFORCE's loss with advantages of 1."""
    return rlfuse.policy_loss(objective, None, objective.new_ones(1, 1), objective=_REINFORCE).loss


class Tally:
    """Means over the gradient steps of one update."""

    def __init__(self) -> None:
        self._values: dict[str, list[float]] = defaultdict(list)

    def add(self, **values: float | Tensor) -> None:
        for name, value in values.items():
            self._values[name].append(value.item() if isinstance(value, Tensor) else value)

    def update(self, extra: Mapping[str, float], device: torch.device | str = "cpu") -> Update:
        """`loss` adds the policy's and the critics', and `grad_norm` joins their norms."""
        means = {name: fmean(values) for name, values in self._values.items()}
        norm = math.hypot(means.pop("policy_norm", 0.0), means.pop("critic_norm", 0.0))
        return Update(
            loss=means.get("policy_loss", 0.0) + means.get("critic_loss", 0.0),
            grad_norm=norm,
            backend=rlfuse.active_backend(device),
            metrics={**means, "updates": len(self._values.get("critic_loss", ())), **extra},
        )


@contextmanager
def learning(threads: int | None) -> Iterator[None]:
    """Turn gradients on, and give torch `threads`: waking more costs a small network time."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        with torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(before)
