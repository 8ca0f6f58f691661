"""Run a module of this package as the ranks of a gloo group, on loopback."""

import os
import subprocess
import sys
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import torch.distributed as dist

_SECONDS = 1200


def run_ranks(module, folder, *arguments, count=2):
    """Each rank calls the module's `main(rank, folder, *arguments)`, and all must succeed."""
    env = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "MASTER_ADDR": "127.0.0.1",
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, module, str(rank), str(count), folder, *arguments],
            cwd=Path(__file__).parents[1],
            env=env,
        )
        for rank in range(count)
    ]
    try:
        assert [rank.wait(timeout=_SECONDS) for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()


def _be_a_rank(module, rank, count, folder, *arguments):
    main = import_module(f"support.{module}").main
    store, timeout = Path(folder, "rendezvous").as_uri(), timedelta(seconds=_SECONDS)
    dist.init_process_group("gloo", store, timeout, world_size=int(count), rank=int(rank))
    main(int(rank), Path(folder), *arguments)
    dist.destroy_process_group()


if __name__ == "__main__":
    _be_a_rank(*sys.argv[1:])
