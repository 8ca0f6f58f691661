"""Log-probs and entropy from logits."""

from functools import partial
from types import SimpleNamespace as Inputs

import torch
from torch import Tensor

import rlfuse
from works.base import ON_GPU, Work, ours, plain, sized, with_one_thread

ROWS, VOCABULARY = sized(cpu=(1024, 151_936), gpu=(4096, 151_936), tiny=(16, 1000))


def make_inputs(dtype: torch.dtype, backward: bool) -> Inputs:
    logits = torch.randn(8, ROWS // 8, VOCABULARY, dtype=dtype).requires_grad_(backward)
    targets = torch.randint(VOCABULARY, logits.shape[:2])
    return Inputs(logits=logits, targets=targets, leaves=[logits], copy=torch.zeros_like(logits))


def mix(logprobs: Tensor, entropy: Tensor) -> Tensor:
    return (0.5 * entropy.float() - logprobs.float()).mean()


def fused(x: Inputs) -> Tensor:
    out = rlfuse.token_logprobs(x.logits, x.targets, entropy=True)
    return mix(out.logprobs, out.entropy)


def formula(x: Inputs) -> Tensor:
    log_p = x.logits.float().log_softmax(-1)
    return mix(log_p.gather(-1, x.targets[..., None])[..., 0], -(log_p.exp() * log_p).sum(-1))


def verl(x: Inputs) -> Tensor:
    from verl.utils.torch_functional import entropy_from_logits, logprobs_from_logits

    logprobs = logprobs_from_logits(x.logits, x.targets, inplace_backward=False)
    return mix(logprobs, entropy_from_logits(x.logits))


def trl(x: Inputs) -> Tensor:
    from trl.trainer.utils import selective_log_softmax_and_entropy

    return mix(*selective_log_softmax_and_entropy(x.logits, x.targets))


def flash_attn(x: Inputs) -> Tensor:
    from flash_attn.ops.triton.cross_entropy import cross_entropy_loss

    return cross_entropy_loss(x.logits.flatten(0, 1), x.targets.flatten())[0].mean()


def liger(x: Inputs) -> Tensor:
    from liger_kernel.transformers.grpo_loss import triton_grpo_loss

    targets = x.targets[:, 1:].contiguous()
    advantages = torch.ones(len(targets), device=targets.device)
    options = {"temperature": 1.0, "beta": 0.0, "inplace": False, "reduce": True}
    return triton_grpo_loss(
        x.logits, None, None, targets, advantages, torch.ones_like(targets), **options
    )[0]


def work(dtype: torch.dtype, backward: bool) -> Work:
    contestants = {**ours(fused), **plain(formula), "verl": verl, "TRL": trl}
    contestants["(one read)"] = lambda x: x.logits.detach().view(torch.float32).sum()
    if backward:
        contestants["(one copy)"] = lambda x: x.copy.copy_(x.logits.detach())
        contestants |= with_one_thread(fused)
    if ON_GPU:
        contestants |= {"(flash-attn, no entropy)": flash_attn, "(Liger Triton, no entropy)": liger}
    name = {torch.float32: "fp32", torch.bfloat16: "bf16"}[dtype]
    title = f"`token_logprobs` with entropy, {ROWS:,} x {VOCABULARY:,}, {name}"
    return Work(
        title + ("" if backward else ", forward only"),
        partial(make_inputs, dtype, backward),
        contestants,
    )


WORKS = {
    "logprobs-forward": work(torch.float32, backward=False),
    "logprobs-fp32": work(torch.float32, backward=True),
    "logprobs-bf16": work(torch.bfloat16, backward=True),
}
