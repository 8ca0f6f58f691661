"""The clipped policy loss from hidden states."""

from functools import cache, partial
from types import SimpleNamespace as Inputs

import torch
from torch import Tensor

import rlfuse
from works.base import (
    DEVICE,
    ON_GPU,
    Contestant,
    Work,
    clipped_loss,
    ours,
    plain,
    sized,
    with_one_thread,
)

ROWS, LENGTH, HIDDEN, VOCABULARY = sized(
    cpu=(8, 128, 576, 49_152), gpu=(8, 512, 4096, 131_072), tiny=(8, 4, 16, 1000)
)
DTYPE = torch.bfloat16 if ON_GPU else torch.float32


def make_inputs(rows: int = ROWS, dtype: torch.dtype = DTYPE) -> Inputs:
    with torch.device(DEVICE):
        hidden = torch.randn(rows, LENGTH, HIDDEN).to(dtype)
        weight = (torch.randn(VOCABULARY, HIDDEN) / HIDDEN**0.5).to(dtype)
        return with_advantages(hidden, weight, torch.randint(VOCABULARY, (rows, LENGTH)))


def with_advantages(hidden: Tensor, weight: Tensor, targets: Tensor) -> Inputs:
    """No token is near a clip, so no row's work can be skipped."""
    x = Inputs(hidden=hidden, weight=weight, targets=targets)
    x.old = rlfuse.linear_logprobs(hidden, weight, targets).logprobs + 0.02 * torch.randn(
        targets.shape
    )
    x.advantages, x.mask = torch.randn(len(targets), 1) + 0.5, torch.ones(targets.shape)
    x.leaves = [hidden.requires_grad_(), weight.requires_grad_()]
    return x


def fused(x: Inputs) -> Tensor:
    return rlfuse.linear_policy_loss(
        x.hidden, x.weight, x.targets, x.old, x.advantages, x.mask
    ).loss


def formula(x: Inputs) -> Tensor:
    log_p = (x.hidden @ x.weight.T).float().log_softmax(-1)
    return clipped_loss(log_p.gather(-1, x.targets[..., None])[..., 0], x)


def verl(chunk: int, x: Inputs) -> Tensor:
    from verl.utils.experimental.torch_functional import FusedLinearForPPO

    return clipped_loss(FusedLinearForPPO(chunk)(x.hidden, x.weight, x.targets)[0], x)


def trl_logprobs(chunk: int, x: Inputs) -> Tensor:
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction

    operands = x.hidden.flatten(0, 1), x.weight, None, x.targets.flatten()
    logprobs = ChunkedLogProbFunction.apply(*operands, 1.0, chunk, None, 1.0, (), None, None)[0]
    return logprobs.view_as(x.old)


def trl(chunk: int, x: Inputs) -> Tensor:
    return clipped_loss(trl_logprobs(chunk, x), x)


def liger(chunk: int, x: Inputs) -> Tensor:
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

    loss = LigerFusedLinearGRPOLoss(beta=0.0, use_ref_model=False, chunk_size=chunk)
    return loss(
        x.hidden, x.weight, x.targets, x.mask, x.advantages[:, 0], old_per_token_logps=x.old
    )[0]


def liger_scaled(x: Inputs) -> Tensor:
    """Liger's Hopper kernel where the card has one."""
    from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction as Function

    return clipped_loss(
        -Function.apply(x.hidden.flatten(0, 1), x.weight, x.targets.flatten()).view_as(x.old), x
    )


def peers() -> dict[str, Contestant]:
    return {
        **plain(formula),
        **{f"verl, chunk {n}": partial(verl, n) for n in (128, 512, 2048)},
        **{f"TRL, chunk {n}": partial(trl, n) for n in (1024, 4096, 32_768)},
        **{f"Liger, chunk {n}": partial(liger, n) for n in (1, 8)},
        "Liger, scaled cross entropy": liger_scaled,
    }


@cache
def buffers() -> list[Tensor]:
    shapes = (ROWS * LENGTH, VOCABULARY), (ROWS * LENGTH, HIDDEN), (VOCABULARY, HIDDEN)
    return [torch.zeros(shape, dtype=DTYPE, device=DEVICE) for shape in shapes]


def three_matmuls(x: Inputs) -> Tensor:
    hidden, weight = x.hidden.detach().flatten(0, 1), x.weight.detach()
    logits, hidden_grad, weight_grad = buffers()
    torch.mm(hidden, weight.T, out=logits)
    torch.mm(logits, weight, out=hidden_grad)
    return torch.mm(logits.T, hidden, out=weight_grad)


@cache
def variant_inputs(name: str) -> Inputs:
    if name == "bf16":
        return make_inputs(dtype=torch.bfloat16)
    if name == "ten times the tokens":
        return make_inputs(rows=10 * ROWS)
    x = make_inputs()
    x.mask[:, round(0.65 * LENGTH) :] = 0
    x.advantages = x.advantages.repeat(1, LENGTH)
    x.advantages.view(-1)[: round(0.4 * ROWS * LENGTH)] = 0
    return x


def variant(name: str, _: Inputs) -> Tensor:
    x = variant_inputs(name)
    return torch.autograd.grad(fused(x), x.leaves)[0]


VARIANTS = [
    "35% padding, 40% at zero advantage",
    *([] if ON_GPU else ["bf16", "ten times the tokens"]),
]
WORKS = {
    "linear": Work(
        f"`linear_policy_loss`, exact gradient, random {ROWS * LENGTH:,} x {HIDDEN:,} x "
        f"{VOCABULARY:,}, " + ("bf16" if ON_GPU else "fp32"),
        make_inputs,
        {
            **ours(fused),
            **peers(),
            "(three matmuls)": three_matmuls,
            **{f"({name})": partial(variant, name) for name in VARIANTS},
            **with_one_thread(fused),
        },
    )
}
