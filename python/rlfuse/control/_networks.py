"""The networks that learn."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from rlfuse.control._policy import Design
from rlfuse.control._spaces import Bounds

_Layer = tuple[Tensor, Tensor]


class Mlp(nn.Module):
    """ReLU layers, or with `last_gain` PPO's: tanh, and orthogonal at the start.

    With `twins` it is two networks in one batched matmul, from `[B, I]` to `[2, B, O]`.
    """

    def __init__(
        self,
        widths: Sequence[int],
        generator: torch.Generator,
        *,
        twins: bool = False,
        last_gain: float | None = None,
    ) -> None:
        super().__init__()
        lead = (2,) if twins else ()
        weights = [torch.empty(*lead, i, o) for i, o in pairwise(widths)]
        biases = [torch.zeros(*lead, 1, o) for o in widths[1:]]
        for weight, bias in zip(weights, biases, strict=True):
            if last_gain is None:
                bound = weight.shape[-2] ** -0.5
                weight.uniform_(-bound, bound, generator=generator)
                bias.uniform_(-bound, bound, generator=generator)
            else:
                gain = last_gain if weight is weights[-1] else math.sqrt(2)
                nn.init.orthogonal_(weight, gain, generator)
        self.weights, self.biases = nn.ParameterList(weights), nn.ParameterList(biases)
        # Indexing a ParameterList costs as much as a small layer.
        self._layers = list(zip(self.weights, self.biases, strict=True))
        self._twins, self._activate = twins, torch.relu_ if last_gain is None else torch.tanh_

    def forward(self, x: Tensor) -> Tensor:
        if self._twins:
            return self._run(torch.baddbmm, self._layers, x.expand(2, -1, -1))
        return self._run(torch.addmm, self._layers, x)

    def first_twin(self, x: Tensor) -> Tensor:
        """Only `x` gets a gradient from it."""
        return self._run(torch.addmm, [(w.data[0], b.data[0]) for w, b in self._layers], x)

    def _run(self, affine: Callable[..., Tensor], layers: Sequence[_Layer], x: Tensor) -> Tensor:
        for weight, bias in layers[:-1]:
            x = self._activate(affine(bias, x, weight))
        weight, bias = layers[-1]
        return affine(bias, x, weight)


class Actor(Mlp):
    """The trainable form of a `Policy`."""

    def __init__(self, design: Design, generator: torch.Generator) -> None:
        ppo = design.family == "ppo"
        super().__init__(design.widths, generator, last_gain=0.01 if ppo else None)
        if ppo and isinstance(design.actions, Bounds):
            self.log_std = nn.Parameter(torch.zeros(design.actions.size))

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: x.detach().numpy().copy() for name, x in self.named_parameters()}

    def load_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})


@torch.no_grad()
def follow(target: list[Tensor], online: list[Tensor], tau: float) -> None:
    """The soft update, `target += tau (online - target)`."""
    torch._foreach_lerp_(target, online, tau)


def snapshot(module: nn.Module) -> dict[str, Tensor]:
    return {name: x.detach().to("cpu", copy=True) for name, x in module.state_dict().items()}
