"""Allocating large outputs."""

import collections
import contextlib
import math
import mmap
import sys
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rlfuse import _native

_HUGE_PAGE_THRESHOLD = 4 << 20
# Above this size malloc hands freed memory straight back to the system.
_RECYCLING_THRESHOLD = 32 << 20

_freed: collections.deque[mmap.mmap] = collections.deque(maxlen=1)


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An uninitialised tensor on `like`'s device.

    Faulting in a fresh buffer 4 KiB at a time costs several times the arithmetic that fills it,
    so large CPU buffers ask for huge pages.
    """
    out = like.new_empty(shape, dtype=dtype)
    if type(out) is Tensor and out.is_cpu and out.nbytes >= _HUGE_PAGE_THRESHOLD:
        _native.advise_huge_pages(out.data_ptr(), out.nbytes)
    return out


def recycled(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`empty`, in the memory of the last such tensor to be freed. Its storage can't be resized.

    For a large result that is made and dropped at every step, where the system would otherwise
    clear fresh pages each time. While they wait, it may take the pages back if it needs them.
    """
    if type(like) not in (Tensor, torch.nn.Parameter) or not like.is_cpu or sys.platform != "linux":
        return empty(like, shape, dtype)
    size = math.prod(shape) * dtype.itemsize
    if size < _RECYCLING_THRESHOLD:
        return empty(like, shape, dtype)
    region = None
    with contextlib.suppress(IndexError):
        region = _freed.pop()
    if region is None or len(region) < size:
        region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    owner = np.frombuffer(region, np.uint8, size)
    weakref.finalize(owner, _release, region).atexit = False
    _native.advise_huge_pages(owner.ctypes.data, size)
    return (
        like.new_empty(0, dtype=dtype)
        .set_(torch.from_numpy(owner).untyped_storage())
        .resize_(shape)
    )


def _release(region: mmap.mmap) -> None:
    with contextlib.suppress(OSError):  # A system that can't take pages lazily gets them now.
        region.madvise(mmap.MADV_FREE)
        _freed.append(region)
