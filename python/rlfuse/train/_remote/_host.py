"""What runs inside each actor."""

import ipaddress
import math
import os
import resource
import socket
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import ray
import torch
import torch.distributed as dist

from rlfuse._user_code import add_import_paths
from rlfuse.train._placement import Seat


@dataclass(frozen=True, order=True)
class Peak:
    """The most bytes that a process has held."""

    host: int = 0
    gpu: int = 0


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    address: tuple[str, int]
    rank: int
    size: int
    timeout: float


class Host:
    """Its work is done in methods: Ray buries an error of `__init__` in a report of death."""

    def __init__(self, seat: Seat, paths: Sequence[str]) -> None:
        add_import_paths(paths)
        os.environ.update(seat.environment)
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        self._device = seat.device if torch.cuda.is_available() else "cpu"
        self._store: dist.TCPStore | None = None

    def listen(self) -> tuple[str, int]:
        """Open the learners' meeting point. Left to itself, torch listens on every interface."""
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

    def start(self, make: Callable[..., Any], peers: int, group: Rendezvous | None) -> Peak:
        """`peers` actors, spread over the nodes, compute at the same time."""
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        cores = int(nodes[ray.get_runtime_context().get_node_id()]["Resources"].get("CPU", 1))
        torch.set_num_threads(max(cores // math.ceil(peers / len(nodes)), 1))
        if group:
            self._join(group)
        self._inner = make(device=self._device)
        return _peak()

    def call(self, function: Callable[..., Any], *args: Any) -> tuple[Any, Peak]:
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


def _peak() -> Peak:
    unit = 1 if sys.platform == "darwin" else 1024
    gpu = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
    return Peak(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit, gpu)
