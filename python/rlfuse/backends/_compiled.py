"""The CPU and CUDA kernels of `csrc/`."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# After torch, so that the extension finds torch's OpenMP runtime already loaded.
from rlfuse import _native
from rlfuse.backends import _gpu
from rlfuse.backends._interface import Backend, Launch

_CPU_KERNELS = dict(_native.usable_cpu_kernels())
_FASTEST_ISA = list(_CPU_KERNELS)[-1]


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


class CompiledBackend:
    """Each kernel takes the arguments of the `Backend` method of its name, and a `Launch`."""

    def __init__(self, kernels: _native.Kernels) -> None:
        self._kernels = kernels

    def __getattr__(self, name: str) -> Callable[..., None]:
        return functools.partial(self._run, getattr(self._kernels, name))

    def _run(self, kernel: Callable[..., None], *arguments: Any) -> None:
        kernel(*arguments, Launch(torch.get_num_threads()))


class CudaBackend(CompiledBackend):
    """The same calls, on the tensors' device and its current stream."""

    def _run(self, kernel: Callable[..., None], *arguments: Any) -> None:
        first = arguments[0]  # a tensor, or a record that begins with one
        device = (first if isinstance(first, Tensor) else first[0]).device
        blocks, stream = _gpu.blocks_to_fill(device), _gpu.stream(device)
        with _gpu.made_current(device):
            kernel(*arguments, Launch(blocks, device.index or 0, stream, splits_rows=True))
