import pytest
import torch

from support import model_ranks
from support.launch import run_ranks
from support.tiny_models import assert_same_gradients, own_gradients


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_ranks("model_ranks", folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("entry", ["score", "policy_loss"])
@pytest.mark.parametrize("case", model_ranks.CASES)
def test_two_ranks_get_the_one_rank_gradient(results, case, entry):
    make, _ = model_ranks.CASES[case]
    ids, masks, _, advantages = model_ranks.batch()
    expected = own_gradients(make(), ids, masks, advantages)
    for rank in results:
        assert_same_gradients(rank[case, entry], expected)
