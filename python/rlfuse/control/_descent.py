"""What the learners share: gradient steps, and the means of what they measure."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean

import torch
from torch import Tensor

import rlfuse
from rlfuse.train._records import State, Update

_REINFORCE = rlfuse.Reinforce()


class Descent:
    """Adam with clipping, which leaves out a step whose gradient isn't finite."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, max_norm: float) -> None:
        self.parameters = [x for x in parameters if x.requires_grad]
        self._adam = torch.optim.Adam(self.parameters, lr=lr, fused=True)
        self._max_norm = max_norm

    def step(self, loss: Tensor) -> float:
        """Return the gradient's norm before clipping. No other parameter gets a gradient."""
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        norms = torch.stack(torch._foreach_norm(gradients))
        norm = math.hypot(*norms.tolist())
        if not math.isfinite(norm):
            return norm
        if norm > self._max_norm:
            gradients = torch._foreach_mul(gradients, self._max_norm / norm)
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            # The fused step reads memory in order, whatever the strides.
            parameter.grad = gradient.contiguous()
        self._adam.step()
        for parameter in self.parameters:
            parameter.grad = None
        return norm

    def state_dict(self) -> State:
        return {
            str(index): {name: x.to("cpu", copy=True) for name, x in moments.items()}
            for index, moments in self._adam.state_dict()["state"].items()
        }

    def load_state_dict(self, state: State) -> None:
        """The learning rate stays the config's."""
        moments = {int(i): {name: x.clone() for name, x in one.items()} for i, one in state.items()}
        self._adam.load_state_dict({**self._adam.state_dict(), "state": moments})


def ascent_loss(objective: Tensor, weights: Tensor | None = None) -> Tensor:
    """Minus the weighted mean of `objective`, which is REINFORCE's loss with those advantages."""
    advantages = objective.new_ones(1, 1) if weights is None else weights
    return rlfuse.policy_loss(objective, None, advantages, objective=_REINFORCE).loss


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
