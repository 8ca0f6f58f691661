import math

import pytest
import torch

import rlfuse
from support import oracle
from support.accuracy import assert_within
from support.batches import Batch


def test_whitening_matches_float64(backend, dtype):
    b = Batch.random(3, 20, dtype)
    x = b.advantages.double() + 50
    expected = (x - x[b.mask].mean()) / (x[b.mask].var() + 1e-3).sqrt() * b.mask
    assert_within(rlfuse.masked_whiten(b.advantages, b.mask, eps=1e-3), expected)


@pytest.mark.parametrize("shape", [(9000,), (3, 4100), (40, 3)], ids=str)
def test_whitening_pools_runs_of_any_length_far_from_zero(backend, shape):
    mask = torch.rand(shape) > 0.3
    values = 1e6 + torch.randn(shape) + torch.linspace(0, 9, mask.numel()).view(shape)
    x = values.double()
    expected = (x - x[mask].mean()) / x[mask].std() * mask
    values = values.masked_fill(~mask, math.nan)
    assert_within(rlfuse.masked_whiten(values, mask.long(), eps=0), expected)
    strided = torch.stack([values, values], -1)[..., 0]
    assert_within(rlfuse.masked_whiten(strided, mask, eps=0), expected)


def test_whitening_makes_no_signal_from_nothing(backend):
    for values in (torch.full((3, 7), 0.35), torch.full((7,), 0.35).double(), torch.ones(1)):
        assert not rlfuse.masked_whiten(values, eps=0).any()
    assert not rlfuse.masked_whiten(torch.randn(4), torch.zeros(4)).any()
    assert rlfuse.masked_whiten(torch.tensor([1, math.nan])).isnan().all()


def test_kl_is_folded_into_rewards(backend):
    b = Batch.random(3, 6)
    kl = rlfuse.KLPenalty(coef=0.3, estimator="k1", max_value=0.2)
    penalty = 0.3 * oracle.token_kl(b.logprobs.double(), b.ref, "k1", 0.2)
    ours = rlfuse.kl_penalized_rewards(
        b.advantages, b.logprobs.requires_grad_(), b.ref, b.mask, kl=kl
    )
    assert_within(ours, (b.advantages - penalty) * b.mask)
    assert not ours.requires_grad

    placed = torch.zeros(3, 6)
    for row in (0, 2):
        placed[row, b.mask[row].nonzero().max()] = b.rewards[row]
    ours = rlfuse.kl_penalized_rewards(b.rewards, b.logprobs, b.ref, b.mask, kl=kl)
    assert_within(ours, (placed - penalty) * b.mask)


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("mode", ["truncate", "mask"])
def test_importance_weights_match_float64(backend, level, mode):
    b = Batch.random(12, 4)
    out = rlfuse.importance_weights(
        b.logprobs, b.old, b.mask, level=level, mode=mode, min_ratio=0.7, max_ratio=1.4
    )
    gap = (b.logprobs.double() - b.old) * b.mask
    ratio = (gap if level == "token" else gap.sum(1, keepdim=True).expand_as(gap)).exp()
    outside = (ratio < 0.7) | (ratio > 1.4)
    expected = (ratio.clamp(0.7, 1.4) if mode == "truncate" else ratio * ~outside) * b.mask
    assert_within(out.weights, expected)
    means = {"mean_weight": expected, "clip_fraction": outside.double(), "logprob_gap": gap.abs()}
    for key, x in means.items():
        assert_within(out.metrics[key], x[b.mask].mean())
    assert 0 < out.metrics["clip_fraction"] < 1


@pytest.mark.parametrize("mode", ["truncate", "mask"])
def test_importance_weights_do_not_hide_the_learners_nan(backend, mode):
    out = rlfuse.importance_weights(
        torch.tensor([math.nan, 0]), torch.tensor([-1.0, -500]), mode=mode
    )
    assert out.weights[0].isnan()
    assert out.weights[1] == {"truncate": 2, "mask": 0}[mode]
