"""Choosing the backend for a call."""

import contextlib
import functools
import importlib.util
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from rlfuse.backends import _compiled
from rlfuse.backends._interface import Backend
from rlfuse.backends._reference import ReferenceBackend

_NAMES = ("auto", "reference", "cpu", "triton", "cuda")


class _RequestedBackend(threading.local):
    """Thread-local, because torch.compile cannot trace a ContextVar."""

    def __init__(self) -> None:
        self.name = ""


_request = _RequestedBackend()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's ops on `auto`, `reference`, `cpu`, `triton` or `cuda`."""
    _check_name(name, "backend")
    previous, _request.name = _request.name, name
    try:
        yield
    finally:
        _request.name = previous


def active_backend(device: torch.device | str = "cpu") -> str:
    """The name of the backend that ops on `device` use now."""
    return _resolve(_request.name, torch.device(device).type)[0]


def requested() -> str:
    """The name given to `use_backend`, or "". Ops carry it from forward to backward."""
    return _request.name


def select(request: str, tensor: torch.Tensor, *, fuses_fp64: bool = False) -> Backend:
    """The backend that serves `request` for an op whose leading input is `tensor`."""
    if tensor.dtype == torch.float64 and not fuses_fp64:
        return ReferenceBackend()
    return _resolve(request, "cpu" if tensor.is_cpu else tensor.device.type)[1]


def _check_name(name: str, source: str) -> None:
    if name not in _NAMES:
        raise ValueError(f"{source} must be one of {', '.join(_NAMES)}, got {name!r}")


def _resolve(request: str, device_type: str) -> tuple[str, Backend]:
    name = request or os.environ.get("RLFUSE_BACKEND") or "auto"
    _check_name(name, "RLFUSE_BACKEND")
    # A program on a GPU also calls ops on CPU tensors, such as its rewards.
    for_gpu = not request and name in ("triton", "cuda")
    if name == "auto" or (for_gpu and device_type == "cpu" and torch.cuda.is_available()):
        name = _automatic(device_type)
    if name == "reference":
        return name, ReferenceBackend()
    if name == "triton":
        return name, _triton(device_type)
    if device_type != name:
        raise RuntimeError(f"the {name} backend cannot run on {device_type} tensors")
    if name == "cuda":
        return name, _compiled.cuda_backend()
    return name, _compiled.cpu_backend()


@functools.cache
def _automatic(device_type: str) -> str:
    if device_type == "cpu":
        return "cpu"
    if device_type != "cuda":
        return "reference"
    if importlib.util.find_spec("triton"):
        return "triton"
    if _compiled.has_cuda():
        return "cuda"
    warnings.warn(
        "Triton is not installed, so rlfuse runs unfused on the GPU. Install rlfuse[gpu].",
        stacklevel=2,
    )
    return "reference"


@functools.cache
def _triton(device_type: str) -> Backend:
    if not importlib.util.find_spec("triton"):
        raise RuntimeError("the triton backend needs Triton: install rlfuse[gpu]")
    triton_kernels: Any = importlib.import_module("rlfuse.triton_kernels")
    if device_type != "cuda" and not (device_type == "cpu" and triton_kernels.INTERPRETED):
        raise RuntimeError(
            f"the triton backend cannot run on {device_type} tensors: it needs a GPU, "
            "or CPU tensors and TRITON_INTERPRET=1 set before Triton is imported"
        )
    return triton_kernels
