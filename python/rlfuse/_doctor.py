"""`rlfuse doctor`: which backends run here, and whether they agree with the reference."""

import importlib.metadata
import platform
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import rlfuse
from rlfuse.backends import cpu_isa

_ROWS, _TOKENS, _HIDDEN = 4, 3, 16
# One is split across blocks and unaligned, the other takes the wide loads.
_VOCABULARIES = (50_257, 1024)

_Check = tuple[Callable[[Tensor], Sequence[Tensor | None]], Tensor]


def doctor() -> bool:
    """Prints the report. False if a backend that should run is wrong or fails."""
    print(f"rlfuse {_version('rlfuse')}, Python {platform.python_version()}", end=", ")
    print(f"torch {torch.__version__}, Triton {_version('triton')}")
    gpu = torch.cuda.is_available()
    print(f"CPU: {platform.machine()}, {cpu_isa()}, {torch.get_num_threads()} threads")
    print(f"GPU: {torch.cuda.get_device_name() if gpu else 'none'}")
    healthy = True
    for name in ("reference", "cpu", "triton", "cuda"):
        device = "cuda" if gpu and name != "cpu" else "cpu"
        try:
            with rlfuse.use_backend(name):
                rlfuse.active_backend(device)
        except RuntimeError as error:
            print(f"{name:10} not usable: {error}")
            continue
        problems = find_problems(name, device)
        print(f"{name:10} {'FAILED' if problems else 'ok'} on {device}")
        for problem in problems:
            print(f"  {problem}")
        healthy &= not problems
    return healthy


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def find_problems(backend: str, device: str) -> list[str]:
    problems = []
    for name, (function, leaf) in _checks(device).items():
        with rlfuse.use_backend("reference"):
            exact = _results(function, leaf.double())
        try:
            with rlfuse.use_backend(backend):
                ours = _results(function, leaf)
            errors = [(a - b).norm() / b.norm() for a, b in zip(ours, exact, strict=True)]
            error = torch.stack(errors).max().item()
        except Exception as failure:
            problems.append(f"{name}: {type(failure).__name__}: {failure}")
            continue
        if not error <= max(1e-5, torch.finfo(leaf.dtype).eps):
            problems.append(f"{name}: relative error {error:.2g}")
    return problems


def _results(function: Callable[[Tensor], Sequence[Tensor | None]], leaf: Tensor) -> list[Tensor]:
    leaf = leaf.clone().requires_grad_()
    outputs = [x for x in function(leaf) if x is not None]
    if outputs[0].requires_grad:
        outputs += torch.autograd.grad([x.sum() for x in outputs], leaf)
    return [x.detach() for x in outputs]


def _checks(device: str) -> dict[str, _Check]:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn((_ROWS, *shape), generator=generator).to(device)

    targets = torch.arange(_ROWS * _TOKENS, device=device).view(_ROWS, _TOKENS) * 77
    mask = targets % 5 != 4
    logprobs = -1 - normal(_TOKENS).abs()
    old, ref = logprobs + normal(_TOKENS) / 4, logprobs + normal(_TOKENS) / 4
    rewards = normal()
    weight = normal(_VOCABULARIES[1] // _ROWS, _HIDDEN).flatten(0, 1).bfloat16() / 4
    kl = rlfuse.KLPenalty(coef=0.1)

    def scores(x: Tensor) -> list[Tensor | None]:
        out = rlfuse.token_logprobs(x, targets, mask, temperature=0.8, entropy=True)
        return [out.logprobs, out.entropy]

    def full_kl(x: Tensor) -> list[Tensor]:
        return [rlfuse.full_kl(x, x.detach().flip(0), mask)]

    def linear(x: Tensor) -> list[Tensor]:
        operands = x, weight.to(x.dtype), targets, None, rewards, mask
        return [rlfuse.linear_policy_loss(*operands, entropy_coef=0.1, chunk_bytes=1 << 15).loss]

    def distill(x: Tensor) -> list[Tensor]:
        heads = x, weight.to(x.dtype), hidden.flip(0).bfloat16(), weight
        return [rlfuse.linear_distill_loss(*heads, mask, beta=beta).loss for beta in (0, 0.3, 1)]

    def sampled(x: Tensor) -> list[Tensor | None]:
        # Each token is too likely or too unlikely for the draw to matter.
        likely = torch.arange(_VOCABULARIES[1], device=device) % 256 == 77
        options: dict[str, Any] = {"bias": -60.0 * ~likely, "sample_below": 2**-20}
        out = rlfuse.linear_logprobs(x, weight.to(x.dtype), targets, mask, entropy=True, **options)
        return [out.logprobs, out.entropy]

    def supported(x: Tensor) -> list[Tensor | None]:
        sets = torch.stack([targets, targets + 1, targets // 2, targets.clamp(max=-1)], -1)
        options: dict[str, Any] = {"support": sets, "temperature": -old.clamp(max=-0.5)}
        out = rlfuse.linear_logprobs(x, weight.to(x.dtype), targets, mask, entropy=True, **options)
        return [out.logprobs, out.entropy]

    def policy(x: Tensor) -> list[Tensor]:
        return [
            rlfuse.policy_loss(x, old, rewards, mask, objective=o, ref_logprobs=ref, kl=kl).loss
            for o in (rlfuse.PPO(), rlfuse.GSPO())
        ]

    def critics(x: Tensor) -> list[Tensor]:
        options: dict[str, Any] = {
            "terminated": mask[:, 1],
            "next_logprobs": old[:, 2],
            "alpha": 0.2,
        }
        return [rlfuse.twin_td_loss(x.T[:2], ref.T[:2], rewards, mask[:, 0], **options).loss]

    hidden = normal(_TOKENS, _HIDDEN)
    odd, even = (3 * normal(_TOKENS, size) for size in _VOCABULARIES)
    return {
        "token_logprobs in fp32": (scores, odd),
        "token_logprobs in bf16": (scores, even.bfloat16()),
        "full_kl": (full_kl, odd.half()),
        "linear_policy_loss in fp32": (linear, hidden),
        "linear_policy_loss in bf16": (linear, hidden.bfloat16()),
        "linear_distill_loss": (distill, hidden.bfloat16()),
        "linear_logprobs with sample_below": (sampled, hidden),
        "linear_logprobs with a support": (supported, hidden.bfloat16()),
        "masked_whiten": (lambda x: [rlfuse.masked_whiten(x, mask)], logprobs),
        "policy_loss": (policy, logprobs),
        "value_loss": (lambda x: [rlfuse.value_loss(x, ref, mask).loss], logprobs),
        "twin_td_loss": (critics, logprobs),
        "adpo_loss": (lambda x: [rlfuse.adpo_loss(x, old, rewards, _ROWS, mask).loss], logprobs),
        "group_advantages": (lambda x: [rlfuse.group_advantages(x, _ROWS)], rewards),
        "gae": (lambda x: rlfuse.gae(x, ref, mask, gamma=0.9, lam=0.8), logprobs),
    }
