"""This learner's place among the others, and tensors that FSDP2 has sharded between them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlfuse.config import ModelSection
from rlfuse.rollout import CheckpointReader, as_array, buckets, load_model
from rlfuse.train._shards import StoredTensor, read_into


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

    @contextmanager
    def loading(self, path: str, dtype: str, long_rope: bool) -> Iterator[Any]:
        """Give a model to adapt and `place`. Of several ranks, each then reads its rows."""
        if self.size == 1:
            yield load_model(path, "cpu", dtype=dtype, long_rope=long_rope)
            return
        checkpoint = CheckpointReader(path, dtype)
        lm = checkpoint.blank_model(long_rope=long_rope)
        # FSDP2 replaces parameters and adapters rename them, but their modules stay.
        owners = {
            name: lm.get_submodule(name.rpartition(".")[0]) for name, _ in lm.named_parameters()
        }
        yield lm
        for name, module in owners.items():
            parameter = getattr(module, name.rpartition(".")[2])
            if _is_sharded(parameter):  # a critic has dropped the head
                local(parameter).copy_(checkpoint.read(name, self._rows(parameter)))

    def _rows(self, tensor: Tensor) -> slice:
        count = math.ceil(len(tensor) / self.size)
        return slice(self.rank * count, (self.rank + 1) * count)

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

    def whole(self, tensor: Any) -> Tensor:
        tensor = tensor.detach()
        return tensor.to(self.device).full_tensor() if _is_sharded(tensor) else tensor

    @torch.no_grad()
    def scatter(self, tensors: Mapping[str, Tensor], wholes: Mapping[str, Any]) -> None:
        """Copy in this rank's part of each of a state's tensors."""
        for name in sorted({*tensors, *wholes}):
            ours, theirs = (list(x[name].shape) if name in x else None for x in (tensors, wholes))
            if ours != theirs:
                raise ValueError(
                    f"the checkpoint is of another model: {name} is {theirs or 'absent'} there "
                    f"and {ours or 'absent'} here"
                )
        if any(isinstance(whole, StoredTensor) for whole in wholes.values()):
            return read_into(tensors, wholes)
        for name, tensor in tensors.items():
            whole = wholes[name]
            local(tensor).copy_(whole[self._rows(whole)] if _is_sharded(tensor) else whole)

    @contextmanager
    def gathered(
        self, tensors: Iterable[tuple[str, Tensor]], folder: Path
    ) -> Iterator[dict[str, Tensor]]:
        """Give the first rank the tensors whole. Of several, it keeps them in files in `folder`."""
        from safetensors.torch import load_file, save_file

        if self.size == 1:
            yield {name: self.whole(tensor).cpu() for name, tensor in tensors}
            return
        state: dict[str, Tensor] = {}
        with ExitStack() as stack:
            failure = None
            for bucket in buckets((name, self.whole(x)) for name, x in tensors):
                if self.rank == 0 and not failure:
                    try:
                        file = stack.enter_context(
                            NamedTemporaryFile(suffix=".partial", dir=folder)
                        )
                        save_file(bucket, file.name)
                        state |= load_file(file.name)
                    except Exception as error:  # the others wait for it at the next tensor
                        failure = error
            if failure:
                raise failure
            yield state


class OwnRows(Mapping[str, np.ndarray]):
    """This rank's rows of each tensor, cast and brought to the host only as they are asked for."""

    def __init__(self, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        self.tensors, self._dtype = tensors, dtype

    def __getitem__(self, name: str) -> np.ndarray:
        return as_array(local(self.tensors[name]).to(self._dtype))

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)


def local(tensor: Any) -> Tensor:
    """Return this rank's part, as a view."""
    tensor = tensor.detach()
    return tensor.to_local() if _is_sharded(tensor) else tensor


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")
