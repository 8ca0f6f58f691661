"""Run a model's own forward with a fused op in place of its head.

The op runs inside the head's call, where FSDP2 has gathered the weight. Its result is the output of
the head and of the model, since DDP and FSDP2 hang their backward hooks on those outputs.

The op stays out of a compiled model's graph, which it would tie to each batch's shape and options.
Under a wrapper the graph breaks at the head. Otherwise the op waits until the model has returned.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rlfuse.models._layers import output_layer
from rlfuse.ops import Loss, TokenScores

Result = TypeVar("Result", Loss, TokenScores)

_TINY = 2.0**-30  # any softcap is the identity here
_HUGE = 2.0**40  # and has saturated here

_transforms: "WeakKeyDictionary[nn.Module, LogitTransform]" = WeakKeyDictionary()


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


@dataclasses.dataclass(frozen=True)
class LogitTransform:
    """`softcap * tanh(scale * x / softcap)`, or `scale * x` without a softcap.

    Config keys can't be trusted for this: `logits_scaling` divides in Granite and multiplies in
    HyperCLOVA X, and a new family may use any name. So the head hands the model a few rows of known
    logits, and the scale and softcap are read off what comes back.
    """

    scale: float = 1.0
    softcap: float | None = None

    def explains(self, probe: Tensor, seen: Tensor) -> bool:
        expected = self.scale * probe
        if self.softcap is not None:
            expected = self.softcap * torch.tanh(expected / self.softcap)
        return seen.shape == probe.shape and torch.allclose(
            seen.to(probe), expected, rtol=1e-5, atol=0
        )


def _make_probe(weight: Tensor) -> Tensor:
    """Return logits `[1, 3, V]` for a head's weight: a tiny row, a huge row and a realistic one."""
    dtype = torch.promote_types(weight.dtype, torch.float32)
    ramp = torch.linspace(-80, 100, len(weight), dtype=dtype, device=weight.device)
    return torch.stack([torch.full_like(ramp, _TINY), torch.full_like(ramp, _HUGE), ramp])[None]


def _fit_transform(probe: Tensor, seen: Tensor) -> LogitTransform | None:
    """Return the scale and softcap that turn `probe` into `seen`, or None if there are none."""
    if seen.shape != probe.shape:
        return None
    tiny, huge = seen[0, :2, 0].tolist()
    scale = tiny / _TINY
    if not (0 < scale < math.inf and huge > 0):
        return None
    transform = LogitTransform(
        scale=1.0 if math.isclose(scale, 1, rel_tol=1e-6) else scale,
        softcap=huge if huge < scale * _HUGE / 2 else None,
    )
    return transform if transform.explains(probe, seen) else None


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
        fitted = _fit_transform(probe, seen)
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
    waiting: list[tuple[Tensor, torch.dtype, bool]] = []
    can_wait = not _is_wrapped(model, layer)

    def run_op(hidden: Tensor) -> Result:
        _check_whole(layer)
        return op(hidden, OutputHead(layer.weight, layer.bias, transform.scale, transform.softcap))

    def head(hidden: Tensor) -> dict[str, Tensor]:
        probes.append(_make_probe(layer.weight))
        if can_wait and torch.compiler.is_compiling():
            kind = hidden.device.type
            waiting.append(
                (hidden, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            )
            return {}
        results.append(run_op(hidden))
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

    hooks: list[Any] = [head, pass_probe_on, return_result]
    forward, first, last = hooks if can_wait else map(torch.compiler.disable, hooks)
    with ExitStack() as stack:
        stack.enter_context(_replaced_forward(layer, forward))
        # FSDP2's own hooks run before the first of these and after the last.
        stack.enter_context(layer.register_forward_hook(first))
        stack.enter_context(_without_ddp(model).register_forward_hook(last, prepend=True))
        differentiable = model(**inputs)
    # Popped, so that nothing the closures hold keeps the graph alive.
    head_outputs.clear()
    if waiting:
        hidden, dtype, enabled = waiting.pop()
        with torch.autocast(hidden.device.type, dtype, enabled):
            results.append(run_op(hidden))
    return dataclasses.replace(results.pop(), **differentiable), probes[0], probes[1]


def _is_wrapped(model: nn.Module, layer: nn.Module) -> bool:
    """Whether anything around the head may fetch its weight or watch its output."""
    names = next(name for name, module in model.named_modules() if module is layer).split(".")
    return any(
        module._forward_pre_hooks
        or "_hf_hook" in vars(module)
        or type(module).__module__.startswith(("torch.distributed", "torch.nn.parallel"))
        for module in accumulate(
            names, lambda outer, name: vars(outer)["_modules"][name], initial=model
        )
    )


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


def _without_ddp(model: nn.Module) -> nn.Module:
    """Return the module whose output DDP searches for the parameters that were used."""
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            inner: nn.Module = module.module
            return inner
    return model
