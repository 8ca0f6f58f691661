"""The one op behind `policy_loss`, `token_kl` and `value_loss`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlfuse import backends
from rlfuse.backends import (
    TOKEN_SUMMARY,
    Constants,
    Denominator,
    Formula,
    Reduction,
    Sequences,
    TokenInputs,
    grand_total,
    token_shares,
)
from rlfuse.ops import _inputs, _library, _objectives
from rlfuse.ops._inputs import Layout
from rlfuse.ops._objectives import Code, KLPenalty, TensorClip


class TokenLoss(NamedTuple):
    """A checked call."""

    inputs: TokenInputs
    formula: Formula
    constants: Constants
    denominator: Denominator
    parameters: Tensor | None = None  # `[4, B, T]`, for `p0` to `p3` where a clip is a tensor


def describe(
    inputs: TokenInputs, code: Code, kl: KLPenalty | None, reduction: str, denominator: object
) -> TokenLoss:
    formula, constants = _objectives.encode(code, kl, reduction)
    if denominator is not None and reduction == "none":
        raise ValueError("denominator must be None with reduction='none', which does not divide")
    divisor = _inputs.denominator("denominator", denominator, inputs.current)
    return TokenLoss(inputs, formula, constants, divisor)


def with_tensor_clips(call: TokenLoss, code: Code, layout: Layout) -> TokenLoss:
    """A live clip that is NaN, or out of range and not checked, makes its token's weight NaN."""
    if TensorClip not in map(type, code.parameters):
        return call
    sequences = layout.sequences()
    weights = sequences.read(sequences.live if call.inputs.weights is None else call.inputs.weights)
    parameters = [torch.full_like(weights, x) for x in call.constants[:4]]
    for index, clip in enumerate(code.parameters):
        if not isinstance(clip, TensorClip):
            continue
        x = sequences.read(layout.operand(clip.name, clip.values).detach())
        if _inputs.on_host(x) and not _library.is_traced(x):
            outside = sequences.live & ((x < clip.least) | (x > clip.most))
            for bad in x.numpy()[outside.numpy()][:1]:
                most = " and at most max_ratio - 1" if bad > clip.most else ""
                raise ValueError(f"{clip.name} must be at least {clip.least:g}{most}, got {bad:g}")
        weights = weights.where((x >= clip.least) & (x <= clip.most), torch.nan)
        parameters[index] = clip.parameter(x)
    inputs = call.inputs._replace(weights=weights)
    return call._replace(inputs=inputs, parameters=torch.stack(parameters))


def evaluate(call: TokenLoss) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, 0-d or in the inputs' 2-D layout, and every metric that the kernel keeps."""
    loss, _, summary = _run(call, _library.wants_grad(call.inputs.current), backends.requested())
    return loss, dict(zip(TOKEN_SUMMARY[1:], summary.unbind()[1:], strict=True))


def slopes(call: TokenLoss, backend: str) -> Tensor:
    """The derivative of each token's own loss, for a call without a reduction."""
    return _run(call, True, backend)[1]


def reduce(call: TokenLoss, sequences: Sequences, losses: Tensor) -> Tensor:
    """Reduces other losses per token as the kernel does its own."""
    shares, scale = token_shares(sequences, call.formula.reduction, call.denominator)
    losses = sequences.read(losses) * shares
    return scale * (losses if call.formula.reduction == Reduction.NONE else grand_total(losses))


def _run(call: TokenLoss, with_slopes: bool, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    outputs: tuple[Tensor, Tensor, Tensor] = _op(
        *call.inputs,
        call.parameters,
        call.formula.kind,
        list(call.formula[1:]),
        list(call.constants),
        *call.denominator,
        with_slopes,
        backend,
    )
    return outputs


def _allocate(current: Tensor, reduction: int, with_slopes: bool) -> tuple[Tensor, Tensor, Tensor]:
    dtype = _inputs.working_dtype(current)
    loss = backends.empty(current, current.shape if reduction == Reduction.NONE else (), dtype)
    slopes = backends.empty(current, current.shape if with_slopes else (0,), dtype)
    return loss, slopes, current.new_empty(len(TOKEN_SUMMARY), dtype=dtype)


def _forward(
    current: Tensor,
    old: Tensor | None,
    advantages: Tensor | None,
    reference: Tensor | None,
    weights: Tensor | None,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    parameters: Tensor | None,
    kind: str,
    switches: Sequence[int],
    constants: Sequence[float],
    denominator: Tensor | None,
    fixed_denominator: float,
    with_slopes: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    _inputs.cu_seqlens_values(cu_seqlens, current.shape[1])
    _inputs.denominator_value("denominator", denominator)
    formula, numbers = Formula(kind, *switches), Constants(*constants)
    if parameters is not None:
        # The kernels keep the parameters in registers. The reference's formulas also take tensors.
        numbers, backend = Constants._make([*parameters, *constants[4:]]), "reference"
    loss, slopes, summary = _allocate(current, formula.reduction, with_slopes)
    backends.select(backend, current).token_loss(
        TokenInputs(current, old, advantages, reference, weights, mask, cu_seqlens),
        formula,
        numbers,
        Denominator(denominator, fixed_denominator),
        loss,
        slopes if with_slopes else None,
        summary,
    )
    return loss, slopes, summary


def _fake(current: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, kind, switches, _, _, _, with_slopes, _ = rest
    return _allocate(current, Formula(kind, *switches).reduction, with_slopes)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    current, _, _, _, _, mask, *_ = inputs
    loss, slopes, summary = output
    ctx.mark_non_differentiable(slopes, summary)
    scale = _library.unversioned(summary)[0]
    ctx.save_for_backward(current, mask if loss.dim() else None, slopes, scale)


def _backward(ctx: Any, saved: tuple[Any, ...], grad: Tensor, *_: None) -> tuple[Tensor]:
    current, mask, slopes, scale = saved
    multiply = Tensor.mul_ if _library.may_overwrite_saved(ctx, grad) else Tensor.mul
    if mask is not None:
        grad = torch.where(mask != 0, grad, 0)
    gradient = multiply(slopes, grad * scale)
    return (gradient if gradient.dtype == current.dtype else gradient.to(current.dtype),)


_op = _library.define("token_loss", _forward, _fake, _save, _backward)
