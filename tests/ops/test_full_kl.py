import math

import pytest
import torch

import rlfuse
from support import oracle
from support.accuracy import assert_accurate, run
from support.counting import Work


def check(logits, ref, mask, temperature=1.0, scale=1.0):
    return assert_accurate(
        lambda x: rlfuse.full_kl(x, ref, mask, temperature=temperature),
        lambda x: oracle.full_kl(x, ref, mask, temperature),
        logits,
        scale=scale,
    )


@pytest.mark.parametrize("vocabulary", [1, 129, 50_257, 151_936])
def test_matches_float64(backend, dtype, vocabulary):
    logits = 3 * torch.randn(3, vocabulary)
    ref = logits + torch.tensor([[2.0], [0.05], [1.0]]) * torch.randn(3, vocabulary)
    check(logits.to(dtype), ref.to(dtype), torch.tensor([True, True, False]), temperature=0.8)


def test_takes_views_and_mixed_dtypes(backend):
    logits, ref = torch.randn(2, 3, 300)[:, :-1], torch.randn(2, 2, 310).bfloat16()[..., 10:]
    check(logits, ref, torch.ones(2, 2, dtype=torch.bool))


def test_offsets_and_banned_tokens_cost_no_precision(backend):
    logits = torch.randn(3, 40_000) + torch.linspace(0, 30, 40_000)
    ref = logits + 0.1 * torch.randn(3, 40_000) + 5000
    logits[:2, :20_000], ref[0, :20_000] = -math.inf, -math.inf
    check(logits, ref, torch.ones(3, dtype=torch.bool))


def test_a_token_that_only_the_reference_bans_is_infinitely_far(backend):
    assert rlfuse.full_kl(torch.zeros(3), torch.tensor([0, 0, -math.inf])) == math.inf


def test_equal_logits_give_exactly_zero(backend):
    logits = torch.randn(2, 5000)
    assert all((x == 0).all() for x in run(lambda x: rlfuse.full_kl(x, logits), logits))


@pytest.mark.parametrize("side", [0, 1])
def test_a_nan_counts_only_where_live(backend, side):
    pair = torch.randn(2, 3, 40)
    pair[side, :2, 17] = math.nan
    for result in run(lambda x: rlfuse.full_kl(x, pair[1], torch.tensor([1, 0, 1])), pair[0]):
        assert result[0].isnan().all()
        assert (result[1] == 0).all()
        assert result[2].isfinite().all()


def test_kernels_make_no_vocabulary_sized_temporary(backend):
    if backend.name == "reference":
        pytest.skip("the reference is unfused")
    logits, ref = torch.randn(3, 4096, requires_grad=True), torch.randn(3, 4096)
    with Work() as work:
        torch.autograd.grad(rlfuse.full_kl(logits, ref).sum(), logits)
    assert [size for size in work.allocations if size > 4096] == [logits.nbytes]
