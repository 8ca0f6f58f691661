import os
import subprocess
import sys
from pathlib import Path


def test_sharded_vocabularies_and_data_parallel_scale_on_two_ranks(tmp_path):
    loopback = "lo" if sys.platform == "linux" else "lo0"
    env = os.environ | {
        "GLOO_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": "1",
        "TRITON_INTERPRET": "1",
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "support.ranks", str(rank), tmp_path / "rendezvous"],
            cwd=Path(__file__).parents[1],
            env=env,
        )
        for rank in range(2)
    ]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
