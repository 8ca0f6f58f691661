"""A checkpoint's tensors, in a folder of safetensors files to which each rank writes its own rows.

torch.distributed.checkpoint does the writing, and the reading onto any number of ranks.
"""

import errno
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from rlfuse.rollout import buckets
from rlfuse.train._job import State

_SHAPES = "sharded_shapes"


class Shards(dict[str, Tensor]):
    """In a learner's state: its own tensors by name, of which a rank may hold some rows only."""


@dataclass(frozen=True)
class StoredTensor:
    """What a loaded state has in place of each tensor of `Shards`."""

    folder: Path
    key: str
    shape: list[int]


def write_shards(state: State, folder: Path) -> tuple[State, dict[str, int]]:
    """Return `state` with shapes in place of its `Shards`, and the CRC-32 of each rank's files."""
    tensors: dict[str, Tensor] = {}

    def without_shards(part: Any, path: str) -> Any:
        if isinstance(part, Shards):
            tensors.update({path + name: x.detach() for name, x in part.items()})
            return {_SHAPES: {name: list(x.shape) for name, x in part.items()}}
        if type(part) is dict:
            return {name: without_shards(x, f"{path}{name}/") for name, x in part.items()}
        return part

    rest = without_shards(state, "")
    if not tensors:
        return rest, {}
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if not all(_from_each_rank(folder.is_dir(), size)):
        raise OSError(errno.ENOENT, "run.dir isn't on a disk that all the learners' nodes share")
    # The writer holds a whole file in memory.
    runs = buckets(tensors.items())
    numbers = {key: number for number, run in enumerate(runs, 1) for key in run}
    with _distributed_checkpoint() as dcp:
        writer = dcp.HuggingFaceStorageWriter(str(folder), numbers, save_distributed=True)
        dcp.save(tensors, storage_writer=writer, no_dist=size == 1)
    own = {file.name: _checksum(file) for file in folder.glob(f"shard-{rank + 1:05}-*")}
    return rest, {name: x for one in _from_each_rank(own, size) for name, x in one.items()}


def with_stored_tensors(part: Any, folder: Path, path: str = "") -> Any:
    """Undo `write_shards`, without reading a tensor yet."""
    if type(part) is not dict:
        return part
    if part.keys() == {_SHAPES}:
        return {name: StoredTensor(folder, path + name, x) for name, x in part[_SHAPES].items()}
    return {name: with_stored_tensors(x, folder, f"{path}{name}/") for name, x in part.items()}


def read_into(tensors: Mapping[str, Tensor], stored: Mapping[str, StoredTensor]) -> None:
    """Each rank reads its own rows only."""
    (folder,) = {one.folder for one in stored.values()}
    targets = {stored[name].key: tensor.detach() for name, tensor in tensors.items()}
    with _distributed_checkpoint() as dcp:
        dcp.load(targets, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)


def check_files(folder: Path, checksums: Mapping[str, int]) -> None:
    for name, checksum in checksums.items():
        if not (folder / name).is_file():
            raise ValueError(f"{folder / name} is missing")
        if _checksum(folder / name) != checksum:
            raise ValueError(f"{folder / name} is damaged: its contents don't match their checksum")


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _from_each_rank(value: Any, size: int) -> list[Any]:
    values = [value] * size
    if size > 1:
        dist.all_gather_object(values, value)
    return values


@contextmanager
def _distributed_checkpoint() -> Iterator[Any]:
    """Give the module, which is slow to import. It wraps the ranks' errors in a BaseException."""
    import torch.distributed.checkpoint as dcp

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield dcp
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from error
