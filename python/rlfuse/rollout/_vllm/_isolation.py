"""Prepare a process to start vLLM."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def isolated() -> Iterator[None]:
    """vLLM started within talks over loopback only, reports nothing and can't see our kernels."""
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    os.environ.update(
        VLLM_HOST_IP="127.0.0.1",  # else it asks for its route to a public DNS server
        GLOO_SOCKET_IFNAME=loopback,
        NCCL_SOCKET_IFNAME=loopback,
        VLLM_NO_USAGE_STATS="1",
        # In this process the engine ends when it does, and takes weights without a copy.
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_WORKER_MULTIPROC_METHOD="spawn",  # a Ray actor has threads
    )
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    sys.path[:] = [entry for entry in sys.path if not _is_our_checkout(entry)]
    if inherited := os.environ.get("PYTHONPATH"):
        kept = [entry for entry in inherited.split(os.pathsep) if not _is_our_checkout(entry)]
        os.environ["PYTHONPATH"] = os.pathsep.join(kept)

    # This keeps the working directory off the path of vLLM's children. Users' scripts may need it.
    was_set = "PYTHONSAFEPATH" in os.environ
    os.environ.setdefault("PYTHONSAFEPATH", "1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ["PYTHONSAFEPATH"]


def _is_our_checkout(entry: str) -> bool:
    """vLLM imports any top-level `triton_kernels` in place of its own."""
    return Path(entry, "triton_kernels").is_dir() and Path(entry, "python", "rlfuse").is_dir()
