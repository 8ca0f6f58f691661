"""Allocating large outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlfuse import _native

_HUGE_PAGE_THRESHOLD = 4 << 20


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An uninitialised tensor on `like`'s device.

    Faulting in a fresh buffer 4 KiB at a time costs several times the arithmetic that fills it,
    so large CPU buffers ask for huge pages.
    """
    out = like.new_empty(shape, dtype=dtype)
    if type(out) is Tensor and out.is_cpu and out.nbytes >= _HUGE_PAGE_THRESHOLD:
        _native.advise_huge_pages(out.data_ptr(), out.nbytes)
    return out
