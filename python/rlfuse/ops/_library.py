"""One definition of an op, as both a `torch.library` op and a cheap eager call.

A trip through `torch.library` costs more than a small loss itself, so plain eager calls skip it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def is_traced(x: Tensor) -> bool:
    """Whether `x` may have no memory for a kernel to read."""
    return torch.compiler.is_compiling() or type(x) not in (Tensor, torch.nn.Parameter)


def wants_grad(x: Tensor | None) -> bool:
    return x is not None and x.requires_grad and torch.is_grad_enabled()


def unversioned(summary: Tensor) -> Tensor:
    """For saving a summary whose other entries the caller holds, and may change, as metrics."""
    return summary if is_traced(summary) else summary.data


def may_overwrite_saved(ctx: Any, grad: Tensor) -> bool:
    """Whether backward may scale what it saved by `grad` in place: no other backward can follow."""
    return (
        ctx.eager
        and not torch._C._autograd._get_current_graph_task_keep_graph()
        and not torch._C._functorch.is_legacy_batchedtensor(grad)
        and not torch._C._functorch.is_batchedtensor(grad)
    )


class _FirstDerivative(torch.autograd.Function):
    """Ties a gradient to what it came from, so that differentiating it fails and isn't just 0."""

    @staticmethod
    def forward(ctx: Any, name: str, gradient: Tensor, *sources: Tensor) -> Tensor:
        ctx.op_name = name
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(f"rlfuse's {ctx.op_name} has no second derivative")


def define(
    name: str,
    forward: Callable[..., Any],
    allocate: Callable[..., Any],
    save: Callable[[Any, tuple[Any, ...], Any], None] | None = None,
    backward: Callable[..., tuple[Tensor | None, ...]] | None = None,
) -> Callable[..., Any]:
    """Registers `torch.ops.rlfuse.<name>` and returns the way to call it.

    `allocate` makes `forward`'s outputs without filling them. `backward` returns gradients for
    the leading inputs only. It is given `None` for unused outputs, and `save` must save the
    differentiable inputs. `ctx.eager` says that no tracer or dispatcher saw the outputs.
    """
    registered = torch.library.custom_op(f"rlfuse::{name}", forward, mutates_args=())
    registered.register_fake(allocate)

    if save is not None and backward is not None:

        def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.set_materialize_grads(False)
            ctx.input_count, ctx.eager = len(inputs), False
            save(ctx, inputs, output)

        def differentiate(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            if all(grad is None for grad in grads):
                return (None,) * ctx.input_count
            saved = ctx.saved_tensors
            with torch.no_grad():
                results = backward(ctx, saved, *grads)
            if torch.is_grad_enabled():
                sources = [x for x in (*saved, *grads) if wants_grad(x)]
                results = tuple(
                    None if x is None else _FirstDerivative.apply(name, x, *sources)
                    for x in results
                )
            return results + (None,) * (ctx.input_count - len(results))

        def record(ctx: Any, *inputs: Any) -> Any:
            output = forward(*inputs)
            setup(ctx, inputs, output)
            ctx.eager = True
            if any(ctx.needs_input_grad) and not torch.is_inference_mode_enabled():
                # Autograd can't save these, as it could not tell if they were changed later.
                ctx.to_save = tuple(
                    x.clone() if x is not None and x.is_inference() else x for x in ctx.to_save
                )
            return output

        registered.register_autograd(differentiate, setup_context=setup)
        methods = {"forward": staticmethod(record), "backward": staticmethod(differentiate)}
        function: Any = type(f"rlfuse_{name}", (torch.autograd.Function,), methods)
        # `Function.apply` only adds checks for torch.func, and they cost a tenth of a small loss.
        unchecked = super(torch.autograd.Function, function).apply

        def eager(*inputs: Any) -> Any:
            transformed = torch._C._are_functorch_transforms_active()
            return (function.apply if transformed else unchecked)(*inputs)

    else:
        eager = forward

    def call(*inputs: Any) -> Any:
        return registered(*inputs) if is_traced(inputs[0]) else eager(*inputs)

    return call
