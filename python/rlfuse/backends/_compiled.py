"""The CPU and CUDA kernels.

`csrc/bindings.cpp` takes each call's tensors and numbers in the order given here.
"""

import functools
import os
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

# After torch, so that the extension finds torch's OpenMP runtime already loaded.
from rlfuse import _native
from rlfuse.backends import _gpu
from rlfuse.backends._interface import (
    AdpoConstants,
    Backend,
    Constants,
    Denominator,
    Formula,
    GaeInputs,
    Groups,
    Softmax,
    SparseRows,
    TdInputs,
    TokenInputs,
)

_CPU_KERNELS = dict(_native.usable_cpu_kernels())
_FASTEST_ISA = list(_CPU_KERNELS)[-1]
_ROUNDINGS = (torch.float32, torch.bfloat16, torch.float16)


def cpu_isa() -> str:
    isa = os.environ.get("RLFUSE_CPU_ISA") or _FASTEST_ISA
    if isa not in _CPU_KERNELS:
        usable = ", ".join(_CPU_KERNELS)
        raise ValueError(
            f"RLFUSE_CPU_ISA must be one that this machine runs ({usable}), got {isa!r}"
        )
    return isa


def cpu_backend() -> Backend:
    return CompiledBackend(_CPU_KERNELS[cpu_isa()])


@functools.cache
def cuda_backend() -> Backend:
    built = dict(_native.cuda_kernels())
    if "cuda" not in built:
        raise RuntimeError("the cuda backend was not built: reinstall rlfuse with nvcc on the PATH")
    if torch.version.hip:
        raise RuntimeError("the cuda backend cannot run on an AMD GPU: use triton")
    return CudaBackend(built["cuda"])


def has_cuda() -> bool:
    return "cuda" in dict(_native.cuda_kernels()) and not torch.version.hip


def _sums(like: Tensor, count: int) -> Tensor:
    return like.new_empty((count, _native.SUMS_WIDTH), dtype=torch.float64)


def _sequence_sums(inputs: TokenInputs) -> Tensor:
    bounds = inputs.current if inputs.cu_seqlens is None else inputs.cu_seqlens
    return _sums(inputs.current, bounds.shape[0])


def _capsules(tensors: Sequence[Tensor | None]) -> list[object]:
    return [None if x is None else to_dlpack(x) for x in tensors]


class CompiledBackend:
    def __init__(self, kernels: _native.Kernels) -> None:
        self._kernels = kernels

    def _run(self, name: str, tensors: Sequence[Tensor | None], numbers: Sequence[float]) -> None:
        getattr(self._kernels, name)(_capsules(tensors), numbers, torch.get_num_threads(), 0, 0)

    def _parts(self, logits: Tensor) -> Tensor | None:
        """Scratch for the parts of split rows."""
        return None

    def logprobs_forward(
        self,
        logits: Tensor,
        targets: Tensor,
        mask: Tensor,
        softmax: Softmax,
        logprobs: Tensor,
        entropy: Tensor | None,
        stats: Tensor,
    ) -> None:
        scales, *numbers = softmax.parts()
        tensors = logits, targets, mask, logprobs, entropy, stats, self._parts(logits), scales
        self._run("logprobs_forward", tensors, numbers)

    def logprobs_backward(
        self,
        logits: Tensor,
        targets: Tensor,
        mask: Tensor,
        softmax: Softmax,
        stats: Tensor,
        grad_logprobs: Tensor,
        grad_entropy: Tensor | None,
        out: Tensor,
    ) -> None:
        scales, *numbers = softmax.parts()
        tensors = logits, targets, mask, stats, grad_logprobs, grad_entropy, out, scales
        self._run("logprobs_backward", tensors, numbers)

    def count_kept(
        self, logits: Tensor, softmax: Softmax, stats: Tensor, thresholds: Tensor, counts: Tensor
    ) -> None:
        scales, *numbers = softmax.parts()
        self._run("count_kept", (logits, stats, thresholds, counts, scales), numbers)

    def select_kept(
        self,
        logits: Tensor,
        softmax: Softmax,
        stats: Tensor,
        thresholds: Tensor,
        uniforms: Tensor,
        targets: Tensor,
        offsets: Tensor,
        ids: Tensor,
        kept_logits: Tensor,
    ) -> None:
        scales, *numbers = softmax.parts()
        tensors = logits, stats, thresholds, uniforms, targets, offsets, ids, kept_logits, scales
        self._run("select_kept", tensors, numbers)

    def sampled_dots(
        self, hidden: Tensor, weight: Tensor, rows: Tensor, ids: Tensor, out: Tensor
    ) -> None:
        rounding = _ROUNDINGS.index(hidden.dtype)
        self._run("sampled_dots", (hidden, weight, rows, ids, out), (rounding,))

    def sparse_product(
        self,
        sparse: SparseRows,
        table: Tensor,
        rounding: torch.dtype,
        accumulate: bool,
        out: Tensor,
    ) -> None:
        self._run("sparse_product", (*sparse, table, out), (_ROUNDINGS.index(rounding), accumulate))

    def full_kl_forward(
        self, logits: Tensor, ref: Tensor, mask: Tensor, scale: float, kl: Tensor, stats: Tensor
    ) -> None:
        self._run("full_kl_forward", (logits, ref, mask, kl, stats, self._parts(logits)), (scale,))

    def full_kl_backward(
        self,
        logits: Tensor,
        ref: Tensor,
        mask: Tensor,
        scale: float,
        stats: Tensor,
        grad: Tensor,
        out: Tensor,
    ) -> None:
        self._run("full_kl_backward", (logits, ref, mask, stats, grad, out), (scale,))

    def token_loss(
        self,
        inputs: TokenInputs,
        formula: Formula,
        constants: Constants,
        denominator: Denominator,
        loss: Tensor,
        slopes: Tensor | None,
        summary: Tensor,
    ) -> None:
        tensors = *inputs, denominator.tensor, loss, slopes, summary, _sequence_sums(inputs)
        self._run("token_loss", tensors, (*formula, *constants, denominator.value))

    def group_advantages(
        self, rewards: Tensor, groups: Groups, baseline: int, eps: float, out: Tensor
    ) -> None:
        self._run("group_advantages", (rewards, *groups, out), (baseline, eps))

    def gae(
        self, inputs: GaeInputs, gamma: float, lam: float, advantages: Tensor, returns: Tensor
    ) -> None:
        self._run("gae", (*inputs, advantages, returns), (gamma, lam))

    def whiten(self, values: Tensor, mask: Tensor | None, eps: float, out: Tensor) -> None:
        runs = values.shape[0] * -(-values.shape[1] // _native.WHITEN_RUN)
        self._run("whiten", (values, mask, out, _sums(values, runs + 1)), (eps,))

    def adpo_forward(
        self,
        inputs: TokenInputs,
        rewards: Tensor,
        groups: Groups,
        constants: AdpoConstants,
        group_count: Denominator,
        token_count: Denominator,
        loss: Tensor,
        row_slopes: Tensor,
        summary: Tensor,
    ) -> None:
        operands = *inputs, rewards, *groups, group_count.tensor, token_count.tensor
        scratch = _sequence_sums(inputs), _sums(rewards, groups.offsets.shape[0])
        numbers = *constants, group_count.value, token_count.value
        self._run("adpo_forward", (*operands, loss, row_slopes, summary, *scratch), numbers)

    def adpo_backward(
        self, inputs: TokenInputs, row_slopes: Tensor, summary: Tensor, grad: Tensor, out: Tensor
    ) -> None:
        self._run("adpo_backward", (*inputs, row_slopes, summary, grad, out), ())

    def twin_td_loss(
        self,
        inputs: TdInputs,
        gamma: float,
        fixed_alpha: float,
        denominator: Denominator,
        loss: Tensor,
        slopes: Tensor | None,
        summary: Tensor,
    ) -> None:
        sums = _sums(inputs.values, -(-inputs.values.shape[1] // _native.TD_RUN))
        tensors = *inputs, denominator.tensor, loss, slopes, summary, sums
        self._run("twin_td_loss", tensors, (gamma, fixed_alpha, denominator.value))


class CudaBackend(CompiledBackend):
    """The same calls, on the tensors' device and its current stream."""

    def _run(self, name: str, tensors: Sequence[Tensor | None], numbers: Sequence[float]) -> None:
        assert tensors[0] is not None
        device = tensors[0].device
        launch = _gpu.blocks_to_fill(device), device.index or 0, _gpu.stream(device)
        with _gpu.made_current(device):
            getattr(self._kernels, name)(_capsules(tensors), numbers, *launch)

    def _parts(self, logits: Tensor) -> Tensor:
        shape = 2 * _gpu.blocks_to_fill(logits.device), _native.PART_FLOATS
        return logits.new_empty(shape, dtype=torch.float32)
