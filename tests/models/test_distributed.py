import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import two_ranks
from support.tiny_models import assert_same_gradients, own_gradients


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "support.two_ranks", str(rank), folder],
            cwd=Path(two_ranks.__file__).parents[1],
            env={
                **os.environ,
                "OMP_NUM_THREADS": "1",
                "GLOO_SOCKET_IFNAME": loopback,
                "CUDA_VISIBLE_DEVICES": "",
            },
        )
        for rank in range(2)
    ]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("entry", ["score", "policy_loss"])
@pytest.mark.parametrize("case", two_ranks.CASES)
def test_two_ranks_get_the_one_rank_gradient(results, case, entry):
    make, _ = two_ranks.CASES[case]
    ids, masks, _, advantages = two_ranks.batch()
    expected = own_gradients(make(), ids, masks, advantages)
    for rank in results:
        assert_same_gradients(rank[case, entry], expected)
