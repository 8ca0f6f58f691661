"""AdamW with clipping and a schedule, over whole or sharded parameters."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from rlfuse.config import TrainSection
from rlfuse.train._job import State
from rlfuse.train._ranks import Ranks, local
from rlfuse.train._shards import Shards

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(
        self, parameters: Mapping[str, nn.Parameter], config: TrainSection, lr: float, ranks: Ranks
    ) -> None:
        self._parameters, self._config, self._lr, self._ranks = parameters, config, lr, ranks
        self._adamw = torch.optim.AdamW(
            parameters.values(), lr=lr, weight_decay=config.weight_decay, fused=True
        )

    def schedule(self, step: int) -> float:
        """Set and return the learning rate for all of a training step's updates."""
        lr = self._adamw.param_groups[0]["lr"] = self._lr * self._config.lr_factor(step)
        return lr

    def zero_grad(self) -> None:
        # AdamW passes over a missing gradient, but a zero one still applies its momentum.
        for parameter in self._parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            else:
                local(parameter.grad).zero_()

    def drop_gradients(self) -> None:
        self._adamw.zero_grad(set_to_none=True)

    def step(self) -> float:
        """Return the gradient's norm before clipping. If it isn't finite, nothing has changed."""
        gradients = [local(parameter.grad) for parameter in self._parameters.values()]
        own = torch.nn.utils.get_total_norm([part for part in gradients if part.numel()]).cpu()
        norm = self._ranks.sum(own.double().square()).sqrt().float()
        if norm.isfinite():
            factor = float(self._config.max_grad_norm / (norm + 1e-6))
            if factor < 1:
                torch._foreach_mul_(gradients, factor)
            self._adamw.step()
        return float(norm)

    def tensors(self) -> Iterator[Tensor]:
        return (state[moment] for state in self._adamw.state.values() for moment in _MOMENTS)

    def state_dict(self) -> State:
        steps = max((int(state["step"]) for state in self._adamw.state.values()), default=0)
        moments = _MOMENTS if steps else ()
        return {"steps": steps, **{name: Shards(self._moment(name)) for name in moments}}

    def load_state_dict(self, state: State) -> None:
        self._adamw.state.clear()
        if not state["steps"]:
            return
        for parameter in self._parameters.values():
            self._adamw.state[parameter] = {
                "step": torch.tensor(float(state["steps"]), device=parameter.device),
                **{moment: torch.zeros_like(parameter) for moment in _MOMENTS},
            }
        for moment in _MOMENTS:
            self._ranks.scatter(self._moment(moment), state[moment])

    def _moment(self, moment: str) -> dict[str, Tensor]:
        return {name: self._adamw.state[p][moment] for name, p in self._parameters.items()}
