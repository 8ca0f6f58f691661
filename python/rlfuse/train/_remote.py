"""One Ray actor: what runs inside it, the driver's handle on it, and waiting with a time limit."""

import ipaddress
import math
import os
import re
import resource
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import ray
import torch
import torch.distributed as dist
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from rlfuse._user_code import add_import_paths, import_paths
from rlfuse.train._cluster import Placement
from rlfuse.train._job import ActorLostError

# Loading a model may take longer than a tight limit on steps allows.
START_SECONDS = 1800.0
_NODE_CHECK_SECONDS = 5.0
# torch's allocators for a GPU and the CPU; the CUDA runtime, NCCL and cuBLAS.
_OUT_OF_MEMORY = re.compile(
    r"^OutOfMemoryError|DefaultCPUAllocator|(CUDA|HIP) [eE]rror: out of memory|_ALLOC_FAILED"
)


@dataclass(frozen=True, order=True)
class PeakMemory:
    """The most bytes that a process has held."""

    host: int = 0
    gpu: int = 0


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    address: tuple[str, int]
    rank: int
    size: int
    timeout: float


class ActorProcess:
    """Its work is done in methods: Ray reports an error of `__init__` as the actor's death."""

    def __init__(self, placement: Placement, paths: Sequence[str]) -> None:
        add_import_paths(paths)
        os.environ.update(placement.environment)
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        self._device = placement.device if torch.cuda.is_available() else "cpu"
        if self._device == "cpu":  # torch reads it at its first allocation
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        # cuDNN's attention plans anew for each shape, and no two of our batches have the same.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self._store: dist.TCPStore | None = None

    def device(self) -> str:
        return self._device

    def listen(self) -> tuple[str, int]:
        """Open the learners' rendezvous store. Left to itself, torch listens on every interface."""
        address = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, 0), family=family)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            address,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        return address, port

    def start(self, make: Callable[..., Any], peers: int, group: Rendezvous | None) -> PeakMemory:
        """`peers` actors, spread over the nodes, compute at the same time."""
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        cores = int(nodes[ray.get_runtime_context().get_node_id()]["Resources"].get("CPU", 1))
        torch.set_num_threads(max(cores // math.ceil(peers / len(nodes)), 1))
        if group:
            self._join(group)
        self._inner = make(device=self._device)
        return _peak()

    def call(self, function: Callable[..., Any], *args: Any) -> tuple[Any, PeakMemory]:
        return function(self._inner, *args), _peak()

    def _join(self, group: Rendezvous) -> None:
        address = ray.util.get_node_ip_address()
        for name, entries in psutil.net_if_addrs().items():
            if any(entry.address == address for entry in entries):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
                if ipaddress.ip_address(address).is_loopback:
                    os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
        on_gpu = self._device != "cpu"
        if on_gpu:
            torch.cuda.set_device(torch.device(self._device).index or 0)
        timeout = timedelta(seconds=group.timeout)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
            store=self._store or dist.TCPStore(*group.address, timeout=timeout),
            rank=group.rank,
            world_size=group.size,
            timeout=timeout,
        )


def _peak() -> PeakMemory:
    unit = 1 if sys.platform == "darwin" else 1024
    gpu = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
    return PeakMemory(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit, gpu)


# `ps` and Ray's logs show an actor by the name of its class.
_ROLES: dict[str, Any] = {
    role: ray.remote(type(role, (ActorProcess,), {})) for role in ("Learner", "Worker")
}


@dataclass(frozen=True)
class RemoteCall:
    actor: "RemoteActor"
    result: Any  # a reference; large results stay where they are until someone needs them
    receipt: Any  # a small reference that is ready, or has failed, when `result` is


class RemoteActor:
    def __init__(self, role: str, number: int, placement: Placement, memory_advice: str) -> None:
        self.name, self.placement = f"{role.lower()} {number}", placement
        self.memory_advice = memory_advice
        self.peak = PeakMemory()
        self._handle = _ROLES[role].options(**placement.options).remote(placement, import_paths())
        self._call = self._handle.call.options(num_returns=2)

    def misses_its_gpu(self) -> bool:
        if self.placement.device == "cpu":
            return False
        return bool(_get(self, self._handle.device.remote(), START_SECONDS) == "cpu")

    def listen(self) -> tuple[str, int]:
        address: tuple[str, int] = _get(self, self._handle.listen.remote(), START_SECONDS)
        return address

    def start(
        self, make: Callable[..., Any], peers: int, group: Rendezvous | None = None
    ) -> RemoteCall:
        return RemoteCall(self, None, self._handle.start.remote(make, peers, group))

    def call(self, function: Callable[..., Any], *args: Any) -> RemoteCall:
        return RemoteCall(self, *self._call.remote(function, *args))

    def kill(self) -> None:
        ray.kill(self._handle)


def finish(calls: Sequence[RemoteCall], seconds: float) -> None:
    """Raise at the first failure: the other ranks of a dead learner would wait for it."""
    for _, error in outcomes(calls, seconds):
        if error:
            raise error


def outcomes(
    calls: Sequence[RemoteCall], seconds: float
) -> Iterator[tuple[RemoteCall, ActorLostError | None]]:
    """Yield the calls as they end. An error that a new actor would repeat is raised."""
    deadline = time.monotonic() + seconds
    waiting = {call.receipt: call for call in calls}
    while waiting:
        ready: list[Any] = []
        for timeout in _waits(deadline - time.monotonic()) if len(waiting) > 1 else ():
            if ready := ray.wait(list(waiting), timeout=timeout)[0]:
                break
        call = waiting.pop(ready[0] if ready else next(iter(waiting)))
        try:
            call.actor.peak = _get(call.actor, call.receipt, deadline - time.monotonic())
        except ActorLostError as error:
            yield call, error
        else:
            yield call, None


def have_ended(calls: Sequence[RemoteCall], seconds: float) -> bool:
    receipts = [call.receipt for call in calls]
    return not ray.wait(receipts, num_returns=len(calls), timeout=seconds)[1]


def fetch(call: RemoteCall, seconds: float) -> Any:
    return _get(call.actor, call.result, seconds)


def _get(actor: RemoteActor, reference: Any, seconds: float) -> Any:
    try:
        for timeout in _waits(seconds):
            with suppress(GetTimeoutError):
                return ray.get(reference, timeout=timeout)
    except RayTaskError as error:
        cause = error.cause
        if isinstance(cause, MemoryError) or _OUT_OF_MEMORY.search(_first_line(cause)):
            raise ChildProcessError(  # a new actor would run out at the same place
                f"{actor.name} ran out of memory. {actor.memory_advice}. The cause: "
                f"{_first_line(cause)}"
            ) from error
        if isinstance(cause, RuntimeError | RayError):  # as CUDA, NCCL, gloo and vLLM raise
            raise ActorLostError(f"{actor.name} failed: {_first_line(cause)}") from error
        for kind in (ValueError, ImportError):  # messages for the user; Ray's adds a traceback
            if isinstance(cause, kind):
                raise kind(str(cause)) from error
        if isinstance(cause, OSError):
            raise cause from error
        raise
    except RayError as error:
        raise ActorLostError(f"{actor.name} died ({type(error).__name__})") from error
    raise ActorLostError(f"{actor.name} didn't answer within train.timeout")


def _waits(seconds: float) -> Iterator[float]:
    """Cut a wait into parts. Ray leaves calls unanswered once the driver's own node has died."""
    deadline = time.monotonic() + max(seconds, 0.1)
    while (left := deadline - time.monotonic()) > 0:
        yield min(left, _NODE_CHECK_SECONDS)
        here = ray.get_runtime_context().get_node_id()
        if not any(node["Alive"] and node["NodeID"] == here for node in ray.nodes()):
            raise ChildProcessError("Ray's node on this machine has died")


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]
