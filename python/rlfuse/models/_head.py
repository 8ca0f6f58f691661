"""Run a model's own forward with a fused op in place of its head.

The op runs inside the head's call, where FSDP2 has gathered the weight. Its result is the output of
the head and of the model, since DDP and FSDP2 hang their backward hooks on those outputs.
"""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from rlfuse.models._logit_transform import LogitTransform, fit_transform, make_probe
from rlfuse.models._wrappers import output_layer, without_ddp
from rlfuse.ops import Loss, TokenScores

Result = TypeVar("Result", Loss, TokenScores)

_transforms: WeakKeyDictionary[nn.Module, LogitTransform] = WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class OutputHead:
    """All that stands between hidden states and a model's final logits."""

    weight: Tensor
    bias: Tensor | None
    logit_scale: float
    softcap: float | None

    @property
    def options(self) -> dict[str, Any]:
        """As the linear ops take them."""
        return {"bias": self.bias, "logit_scale": self.logit_scale, "softcap": self.softcap}


def forward_with_head(
    model: nn.Module, lm: Any, inputs: dict[str, Any], op: Callable[[Tensor, OutputHead], Result]
) -> Result:
    """Return `op(hidden states, head)` from inside `model(**inputs)`.

    Every call checks the model's logit transform. The first call on a model that has one finds it,
    and runs again on the same random numbers.
    """
    transform = _transforms.get(lm, LogitTransform())
    rewind = _remember_generator(inputs["input_ids"].device)
    for _ in range(2):
        result, probe, seen = _forward(model, lm, inputs, op, transform)
        if transform.explains(probe, seen):
            _transforms[lm] = transform
            return result
        del result  # frees the activations
        fitted = fit_transform(probe, seen)
        if fitted is None:
            break
        transform = fitted
        rewind()
    raise ValueError(
        f"{type(lm).__name__} changes its logits after the head by more than a scale and a "
        "softcap, which the fused head can't follow. Pass the model's own logits to "
        "rlfuse.token_logprobs instead."
    )


def _remember_generator(device: torch.device) -> Callable[[], None]:
    """Return a function that puts `device`'s generator back to where it is now."""
    if device.type == "cpu":
        return partial(torch.set_rng_state, torch.get_rng_state())
    module = torch.get_device_module(device)
    return partial(module.set_rng_state, module.get_rng_state(device), device)


def _forward(
    model: nn.Module,
    lm: Any,
    inputs: dict[str, Any],
    op: Callable[[Tensor, OutputHead], Result],
    transform: LogitTransform,
) -> tuple[Result, Tensor, Tensor]:
    """Return the op's result, the probe logits, and what the model made of them."""
    layer = output_layer(lm)
    results: list[Result] = []
    head_outputs: list[dict[str, Tensor]] = []
    probes: list[Tensor] = []

    def run_op(hidden: Tensor) -> dict[str, Tensor]:
        _check_whole(layer)
        results.append(
            op(hidden, OutputHead(layer.weight, layer.bias, transform.scale, transform.softcap))
        )
        probes.append(make_probe(layer.weight))
        fields = vars(results[-1]).items()
        return {name: x for name, x in fields if isinstance(x, Tensor) and x.requires_grad}

    def pass_probe_on(_module: nn.Module, _args: Any, output: dict[str, Tensor]) -> Tensor:
        head_outputs.append(output)
        return probes[-1].clone()

    def return_result(_module: nn.Module, _args: Any, output: Any) -> dict[str, Tensor]:
        if len(head_outputs) != 1:
            raise ValueError(
                f"{type(lm).__name__} called its head {len(head_outputs)} times, and the fused "
                "head needs once. Pass the model's own logits to rlfuse.token_logprobs instead."
            )
        probes.append((output[0] if isinstance(output, tuple) else output.logits).detach())
        return head_outputs[0]

    with ExitStack() as stack:
        stack.enter_context(_replaced_forward(layer, run_op))
        # FSDP2's own hooks run before the first of these and after the second.
        stack.enter_context(layer.register_forward_hook(pass_probe_on))
        stack.enter_context(without_ddp(model).register_forward_hook(return_result, prepend=True))
        differentiable = model(**inputs)
    # Popped, so that nothing the closures hold keeps the graph alive.
    head_outputs.clear()
    return dataclasses.replace(results.pop(), **differentiable), probes[0], probes[1]


@contextmanager
def _replaced_forward(layer: nn.Module, forward: Callable[[Tensor], Any]) -> Iterator[None]:
    attributes = vars(layer)
    # With a device_map, accelerate's forward fetches the weight and then calls `_old_forward`.
    name = "_old_forward" if "_hf_hook" in attributes else "forward"
    original = attributes.get(name)
    attributes[name] = forward
    try:
        yield
    finally:
        if original is None:
            del attributes[name]
        else:
            attributes[name] = original


def _check_whole(layer: nn.Linear) -> None:
    weight = layer.weight
    if hasattr(weight, "device_mesh") or weight.shape != (layer.out_features, layer.in_features):
        raise ValueError(
            f"the head's weight is a shard ({type(weight).__name__} of {list(weight.shape)}) even "
            "inside the model's forward. Pass the outermost wrapper as the model, and leave the "
            "head out of tensor parallelism."
        )
