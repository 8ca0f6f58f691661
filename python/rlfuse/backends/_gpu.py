"""What both GPU backends need to know about the card."""

import contextlib
import functools

import torch

_BLOCKS_PER_PROCESSOR = 8


@functools.cache
def blocks_to_fill(device: torch.device) -> int:
    """With fewer rows than this, the vocabulary kernels split each row across blocks."""
    if device.type != "cuda":
        return _BLOCKS_PER_PROCESSOR
    return _BLOCKS_PER_PROCESSOR * torch.cuda.get_device_properties(device).multi_processor_count


def made_current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
