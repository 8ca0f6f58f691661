"""This learner's place among the others, and tensors that FSDP2 has sharded between them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlfuse.config import ModelSection


class Ranks:
    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        total = tensor.to(self.device, copy=True)
        dist.all_reduce(total)
        return total.to(tensor.device)

    def first(self, tensor: Tensor) -> Tensor:
        """Return rank 0's value. Ranks that decided differently would wait for each other."""
        return self.sum(tensor if self.rank == 0 else torch.zeros_like(tensor))

    def place(self, model: nn.Module, layers: Sequence[nn.Module], keys: ModelSection) -> bool:
        """Bring `model` to the device, and return whether it is under FSDP2 there."""
        sharded = self.size > 1 or (keys.offload and self.device.type != "cpu")
        if sharded:
            self.shard(model, layers, getattr(torch, keys.dtype), keys.offload)
        else:
            model.to(self.device)
        return sharded

    def shard(
        self, model: nn.Module, layers: Sequence[nn.Module], dtype: torch.dtype, offload: bool
    ) -> None:
        """Put `model` under FSDP2, which moves it to the device one layer at a time."""
        from torch.distributed import fsdp
        from torch.distributed.device_mesh import init_device_mesh

        if not dist.is_initialized():  # One learner, which offloads.
            backend = dist.get_default_backend_for_device(self.device)
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        options: dict[str, Any] = {
            "mesh": init_device_mesh(self.device.type, (self.size,)),
            # Also for the root, or a swap of weights would miss the copy that stays gathered.
            "reshard_after_forward": True,
        }
        if dtype != torch.float32:
            options["mp_policy"] = fsdp.MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32)
        if offload:
            options["offload_policy"] = fsdp.CPUOffloadPolicy(self.device.type == "cuda")
        for module in (*reversed(layers), model):
            fsdp.fully_shard(module, **options)

    @torch.no_grad()
    def gather(self, tensors: Iterable[tuple[str, Any]], *, copy: bool) -> dict[str, Tensor]:
        """Return the tensors whole and on the CPU on rank 0, and nothing on the others."""
        gathered = {}
        for name, tensor in tensors:
            whole = self.whole(tensor)
            if self.rank == 0:
                gathered[name] = whole.to("cpu", copy=copy)
        return gathered

    def whole(self, tensor: Any) -> Tensor:
        tensor = tensor.detach()
        return tensor.to(self.device).full_tensor() if _is_sharded(tensor) else tensor

    @torch.no_grad()
    def scatter(self, tensors: Mapping[str, Tensor], wholes: Mapping[str, Tensor]) -> None:
        """Copy this rank's part of each whole tensor in."""
        for name in sorted({*tensors, *wholes}):
            ours, theirs = (list(x[name].shape) if name in x else None for x in (tensors, wholes))
            if ours != theirs:
                raise ValueError(
                    f"the checkpoint is of another model: {name} is {theirs or 'absent'} there "
                    f"and {ours or 'absent'} here"
                )
        for name, tensor in tensors.items():
            whole = wholes[name]
            if _is_sharded(tensor):
                rows = math.ceil(len(whole) / self.size)
                whole = whole[self.rank * rows : (self.rank + 1) * rows]
            local(tensor).copy_(whole)


def local(tensor: Any) -> Tensor:
    """Return this rank's part, as a view."""
    tensor = tensor.detach()
    return tensor.to_local() if _is_sharded(tensor) else tensor


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")
