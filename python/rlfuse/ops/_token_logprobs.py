"""Log-probs and entropy from logits."""

from typing import Any

import torch
from torch import Tensor

from rlfuse import backends
from rlfuse.ops import _inputs, _library, _shards
from rlfuse.ops._results import TokenScores


def token_logprobs(
    logits: Tensor,
    targets: Tensor,
    mask: Tensor | None = None,
    *,
    temperature: float | Tensor = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    entropy: bool = False,
    inplace_backward: bool = False,
    process_group: "torch.distributed.ProcessGroup | None" = None,
) -> TokenScores:
    """Each target's log-prob, and the entropy if asked for, from one read of the logits.

    `logits` is `[..., V]` and `targets` `[...]`, already shifted; -100 counts as masked. The
    distribution is the softmax of `softcap * tanh(logit_scale * x / softcap) / temperature`, where
    `temperature` may be a tensor with a value per token.
    `inplace_backward` lets backward overwrite the logits with their gradient. With a
    `process_group`, each rank passes its slice of the vocabulary and the same global targets.
    """
    logits = _inputs.vectors("logits", logits)
    targets, live = _inputs.targets_and_mask(targets, mask, logits)
    logprobs, entropies, _, _ = _op(
        logits,
        targets,
        live,
        *_inputs.softmax(temperature, logit_scale, softcap, logits),
        _inputs.switch("entropy", entropy),
        _inputs.switch("inplace_backward", inplace_backward),
        _shards.group_name(process_group),
        backends.requested(),
    )
    return TokenScores(logprobs=logprobs, entropy=entropies if entropy else None, mask=live)


def allocate_scores(like: Tensor, targets: Tensor, entropy: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Log-probs, entropy (empty unless asked for) and the rows' stats."""
    dtype = _inputs.working_dtype(like)
    return (
        like.new_empty(targets.shape, dtype=dtype),
        like.new_empty(targets.shape if entropy else (0,), dtype=dtype),
        like.new_empty((targets.numel(), 3), dtype=dtype),
    )


def _forward(
    logits: Tensor,
    targets: Tensor,
    mask: Tensor,
    temperatures: Tensor | None,
    squash: float,
    scale: float,
    entropy: bool,
    inplace_backward: bool,
    group: str,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    softmax = _inputs.tempered(squash, scale, temperatures, mask)
    width, live = logits.shape[-1], mask.flatten()
    _, local = _shards.locate(targets, mask, width, group)
    logprobs, entropies, stats = allocate_scores(logits, targets, entropy)
    outputs = logprobs.view(-1), entropies.view(-1) if entropy else None, stats
    kernels = backends.select(backend, logits)
    kernels.logprobs_forward(_inputs.as_3d(logits), local, live, softmax, *outputs)
    if group:
        _shards.combine(local, live, width, softmax, group, *outputs)
    return logprobs, entropies, stats, local


def _fake(logits: Tensor, targets: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *_, entropy, _, _, _ = rest
    return *allocate_scores(logits, targets, entropy), targets.new_empty(targets.numel())


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, _, mask, temperatures, *options = inputs
    ctx.squash, ctx.scale, ctx.entropy, ctx.inplace, _, ctx.backend = options
    _, _, stats, local = output
    ctx.mark_non_differentiable(stats, local)
    ctx.save_for_backward(logits, local, mask, temperatures, stats)


def _backward(
    ctx: Any, saved: tuple[Tensor, ...], grad: Tensor | None, grad_entropy: Tensor | None, *_: None
) -> tuple[Tensor]:
    logits, targets, mask, temperatures, stats = saved
    with_entropy = ctx.entropy and grad_entropy is not None
    arguments = (
        targets,
        mask.flatten(),
        temperatures,
        ctx.squash,
        ctx.scale,
        stats,
        _inputs.flat_gradient(grad, stats),
        _inputs.flat_gradient(grad_entropy, stats) if with_entropy else None,
        ctx.backend,
    )
    if ctx.inplace and not _library.is_traced(logits) and _rows_are_apart(logits):
        rows = _inputs.as_3d(logits.detach())
        _fill_gradient(rows, rows, *arguments)
        # Another op that saved these logits must fail, not read a gradient in their place.
        torch.autograd.graph.increment_version(rows)
        return (rows.view(logits.shape),)
    return (_gradient_op(logits, *arguments),)


def _rows_are_apart(x: Tensor) -> bool:
    """False for a tensor whose elements may share memory, as an expanded one's do."""
    reach = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < reach:
            return False
        reach += (size - 1) * stride
    return True


def _fill_gradient(
    rows: Tensor,
    out: Tensor,
    targets: Tensor,
    mask: Tensor,
    temperatures: Tensor | None,
    squash: float,
    scale: float,
    stats: Tensor,
    grad: Tensor,
    grad_entropy: Tensor | None,
    backend: str,
) -> None:
    softmax = _inputs.tempered(squash, scale, temperatures, mask)
    backends.select(backend, rows).logprobs_backward(
        rows, targets, mask, softmax, stats, grad, grad_entropy, out
    )


def allocate_gradient(logits: Tensor, *_: Any) -> Tensor:
    return backends.recycled(logits, logits.shape, logits.dtype)


def _gradient(
    logits: Tensor,
    targets: Tensor,
    mask: Tensor,
    temperatures: Tensor | None,
    squash: float,
    scale: float,
    stats: Tensor,
    grad: Tensor,
    grad_entropy: Tensor | None,
    backend: str,
) -> Tensor:
    out = allocate_gradient(logits)
    rows = _inputs.as_3d(logits), _inputs.as_3d(out)
    _fill_gradient(
        *rows, targets, mask, temperatures, squash, scale, stats, grad, grad_entropy, backend
    )
    return out


_op = _library.define("token_logprobs", _forward, _fake, _save, _backward)
_gradient_op = _library.define("token_logprobs_backward", _gradient, allocate_gradient)
