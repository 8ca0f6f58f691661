"""What a piece of work is.

A contestant is a function of the inputs. If its result needs a gradient, backward is timed too. One
whose name is in brackets does other work, such as a ceiling or a variant, and need not agree.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import torch

import rlfuse

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
TINY = os.environ.get("RLFUSE_BENCH_TINY") == "1"

Contestant = Callable[[SimpleNamespace], torch.Tensor]


@dataclass(frozen=True)
class Work:
    title: str
    make_inputs: Callable[[], SimpleNamespace]
    contestants: dict[str, Contestant]
    tolerance: float = 1e-3  # of a result or gradient in fp32, by norm

    def inputs(self) -> SimpleNamespace:
        torch.manual_seed(0)
        with torch.device(DEVICE):
            return self.make_inputs()

    def run(self, name: str, inputs: SimpleNamespace) -> list[torch.Tensor]:
        result = self.contestants[name](inputs)
        results = [result.detach()]
        if result.requires_grad:
            results += torch.autograd.grad(result, inputs.leaves)
        return results


def sized(*, cpu: tuple[int, ...], gpu: tuple[int, ...], tiny: tuple[int, ...]) -> tuple[int, ...]:
    return tiny if TINY else gpu if ON_GPU else cpu


def ours(function: Contestant) -> dict[str, Contestant]:
    """`function` on each of this machine's fused backends."""

    def on(backend: str) -> Contestant:
        def contestant(x: SimpleNamespace) -> torch.Tensor:
            with rlfuse.use_backend(backend):
                return function(x)

        return contestant

    return (
        {f"rlfuse {name}": on(name) for name in ("triton", "cuda")}
        if ON_GPU
        else {"rlfuse": function}
    )


def with_one_thread(function: Contestant) -> dict[str, Contestant]:
    def contestant(x: SimpleNamespace) -> torch.Tensor:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return torch.autograd.grad(function(x), x.leaves)[0]
        finally:
            torch.set_num_threads(threads)

    return {} if ON_GPU else {"(one thread)": contestant}


def plain(function: Contestant) -> dict[str, Contestant]:
    return {"eager": function, "torch.compile": torch.compile(function, dynamic=False)}


def clipped_loss(logprobs: torch.Tensor, x: SimpleNamespace) -> torch.Tensor:
    """PPO's loss as anyone would write it, for the heads that give only log-probs."""
    ratio = (logprobs - x.old).exp()
    losses = torch.maximum(-x.advantages * ratio, -x.advantages * ratio.clamp(0.8, 1.2))
    return (losses * x.mask).sum() / x.mask.sum()
