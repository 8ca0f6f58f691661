"""Weights on their way to a sampler: arrays by name, made and read a few at a time.

numpy has no bfloat16, so such an array is `uint16`. Under LoRA only the adapters come.
"""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlfuse.config import ModelSection
from rlfuse.rollout._reader import CheckpointReader

BUCKET_BYTES = 128 << 20
LORA_A, LORA_B = ".lora_A.default.weight", ".lora_B.default.weight"


def buckets(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Cut named tensors into runs of at most `BUCKET_BYTES`. A larger one is alone."""
    bucket: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if bucket and sum(x.nbytes for x in (*bucket.values(), tensor)) > BUCKET_BYTES:
            yield bucket
            bucket = {}
        bucket[name] = tensor
    if bucket:
        yield bucket


def as_array(tensor: Tensor) -> np.ndarray:
    tensor = tensor.cpu()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def as_tensor(array: np.ndarray) -> Tensor:
    with warnings.catch_warnings():
        # Arrays in Ray's store are read-only, and samplers only read them.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor


def merged(weight: Tensor, a: Tensor, b: Tensor, scale: float, layer: Any) -> Tensor:
    """Return `layer`'s weight with an adapter added, in fp32."""
    from transformers.pytorch_utils import Conv1D

    change = (b @ a).T if isinstance(layer, Conv1D) else b @ a
    return weight.float().add(change, alpha=scale).contiguous()


class Adapters:
    """Adds adapters to the checkpoint's weights, as a sampler's own have the last ones in them."""

    def __init__(self, config: ModelSection, device: str) -> None:
        self._checkpoint = CheckpointReader(config.path)
        self._scale, self._device = config.lora_scale, device

    def merged(self, layer: str, a: Tensor, b: Tensor) -> Tensor:
        own, a, b = (x.to(self._device) for x in (self._checkpoint.read(f"{layer}.weight"), a, b))
        return merged(own, a, b, self._scale, self._checkpoint.skeleton.get_submodule(layer))


def parameters_of(
    weights: Mapping[str, np.ndarray], adapters: Adapters | None
) -> Iterator[tuple[str, Tensor]]:
    """Yield the plain model's parameters that `weights` change."""
    for name in weights:
        if adapters and name.endswith(LORA_A):
            layer = name.removesuffix(LORA_A)
            a, b = (as_tensor(weights[layer + end]) for end in (LORA_A, LORA_B))
            yield f"{layer}.weight", adapters.merged(layer, a, b)
        elif not (adapters and name.endswith(LORA_B)):
            yield name, as_tensor(weights[name])
