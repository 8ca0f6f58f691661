"""Log-probs and entropy from hidden states, without the full logits."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlfuse.backends import _select
from rlfuse.backends._interface import Softmax
from rlfuse.ops import _checks, _library, _rows, _shards
from rlfuse.ops._head import Head, HeadOptions, Scores, allocate_gradients
from rlfuse.ops._results import TokenScores
from rlfuse.ops._token_logprobs import allocate_scores


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    entropy: bool = False,
    round_logits: bool = False,
    chunk_bytes: int | None = None,
    process_group: "torch.distributed.ProcessGroup | None" = None,
) -> TokenScores:
    """`token_logprobs` of `hidden @ weight.T + bias`, holding one chunk of logits at a time.

    `hidden` is `[..., H]` and `weight` `[V, H]`. Logits stay in fp32 unless `round_logits` asks
    for a plain head's rounding. `chunk_bytes` bounds the chunk, which has at least one row. With a
    `process_group`, each rank passes its rows of the weight and the same hidden states and targets.
    """
    softmax = _rows.softmax(temperature, logit_scale, softcap)
    head = head_inputs(hidden, weight, bias, targets, mask, softmax, round_logits, chunk_bytes)
    return score(head, _checks.switch("entropy", entropy), _shards.group_name(process_group))


class HeadInputs(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    mask: Tensor
    options: HeadOptions


def head_inputs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    mask: Tensor | None,
    softmax: Softmax,
    round_logits: bool,
    chunk_bytes: int | None,
) -> HeadInputs:
    """Checks what the linear ops share."""
    hidden, weight = _rows.vectors("hidden", hidden), _checks.floats("weight", weight, hidden)
    if weight.dim() != 2 or weight.shape[0] == 0 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"weight must have shape [V, {hidden.shape[-1]}], got {list(weight.shape)}. "
            "A weight that FSDP or ZeRO has sharded must be gathered first"
        )
    if bias is not None:
        _checks.shaped("bias", _checks.floats("bias", bias, hidden), weight.shape[:1])
    dtype, device = hidden.dtype, hidden.device.type
    autocast = device != "meta" and torch.is_autocast_enabled(device)
    if autocast and torch.float64 not in (dtype, weight.dtype):
        dtype = torch.get_autocast_dtype(device)
    elif weight.dtype != dtype:
        raise TypeError(f"weight must be {dtype}, like hidden, got {weight.dtype}")
    if chunk_bytes is not None:
        if not isinstance(chunk_bytes, (int, numbers.Integral)):
            raise TypeError(f"chunk_bytes must be an int or None, got {type(chunk_bytes).__name__}")
        _checks.number("chunk_bytes", chunk_bytes, least=1)
    rounded = _checks.switch("round_logits", round_logits)
    options = HeadOptions(*softmax, dtype, rounded, int(chunk_bytes or 0), _select.requested())
    return HeadInputs(hidden, weight, bias, *_rows.targets_and_mask(targets, mask, hidden), options)


def score(head: HeadInputs, entropy: bool, group: str = "") -> TokenScores:
    logprobs, entropies, _, _ = _op(*head[:-1], entropy, group, *head.options)
    return TokenScores(logprobs=logprobs, entropy=entropies if entropy else None, mask=head.mask)


def zero_scores(hidden: Tensor, targets: Tensor, entropy: bool) -> Scores:
    return Scores(*(x.zero_() for x in allocate_scores(hidden, targets, entropy)))


def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    mask: Tensor,
    entropy: bool,
    group: str,
    squash: float,
    scale: float,
    dtype: torch.dtype,
    round_logits: bool,
    chunk_bytes: int,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    options = HeadOptions(squash, scale, dtype, round_logits, chunk_bytes, backend)
    local = _shards.local_targets(targets, mask, weight.shape[0], group)
    out = zero_scores(hidden, targets, entropy)
    live = mask.flatten()
    rows = live.nonzero()[:, 0]
    head = Head(hidden, weight, bias, local, options, rows.shape[0])
    for chunk in head.chunks(rows):
        head.project(chunk)
        head.score(chunk, entropy, out)
    if group:
        flat = out.logprobs.view(-1), out.entropy.view(-1) if entropy else None, out.stats
        _shards.combine(local, live, weight.shape[0], Softmax(squash, scale), group, *flat)
    return *out, local


def _fake(
    hidden: Tensor, _: Tensor, __: Any, targets: Tensor, mask: Tensor, entropy: bool, *rest: Any
) -> tuple[Tensor, ...]:
    return *allocate_scores(hidden, targets, entropy), targets.new_empty(targets.numel())


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    hidden, weight, bias, _, mask, ctx.entropy, ctx.group, *ctx.options = inputs
    _, _, stats, local = output
    ctx.mark_non_differentiable(stats, local)
    ctx.save_for_backward(hidden, weight, bias, local, mask, stats)


def _backward(
    ctx: Any, saved: tuple[Any, ...], grad: Tensor | None, grad_entropy: Tensor | None, *_: None
) -> tuple[Tensor | None, ...]:
    stats = saved[-1]
    wanted = [x is not None and ctx.needs_input_grad[i] for i, x in enumerate(saved[:3])]
    with_entropy = ctx.entropy and grad_entropy is not None
    sums = _gradient_op(
        *saved,
        _rows.flat_gradient(grad, stats),
        _rows.flat_gradient(grad_entropy, stats) if with_entropy else None,
        wanted,
        ctx.group,
        *ctx.options,
    )
    return tuple(sums[i].to(saved[i].dtype) if wanted[i] else None for i in range(3))


def _gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    mask: Tensor,
    stats: Tensor,
    grad: Tensor,
    grad_entropy: Tensor | None,
    wanted: Sequence[bool],
    group: str,
    squash: float,
    scale: float,
    dtype: torch.dtype,
    round_logits: bool,
    chunk_bytes: int,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    options = HeadOptions(squash, scale, dtype, round_logits, chunk_bytes, backend)
    used = grad != 0 if grad_entropy is None else (grad != 0) | (grad_entropy != 0)
    rows = (used & mask.flatten()).nonzero()[:, 0]
    head = Head(hidden, weight, bias, targets, options, rows.shape[0], wanted)
    for chunk in head.chunks(rows):
        head.project(chunk)
        chunk_entropy = None if grad_entropy is None else grad_entropy[chunk]
        head.backpropagate(chunk, stats[chunk], grad[chunk], chunk_entropy)
    sums = head.gradients()
    if group and wanted[0]:
        _shards.add_across(sums[0], group)
    return sums


def _fake_gradients(hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    return allocate_gradients(hidden, weight, wanted=rest[6])


_op = _library.define("linear_logprobs", _forward, _fake, _save, _backward)
_gradient_op = _library.define("linear_logprobs_backward", _gradients, _fake_gradients)
