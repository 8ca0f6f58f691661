import math

import numpy as np
import pytest
import torch

import rlfuse
from rlfuse.backends._reference import ReferenceBackend
from rlfuse.ops import group_numbers
from support import oracle
from support.accuracy import assert_accurate, assert_identical, assert_same, assert_within
from support.batches import Batch

ESTIMATORS = ["grpo", "dr_grpo", "rloo"]


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_group_advantages_match_float64(backend, dtype, estimator):
    groups = torch.tensor([5] * 70 + [-(2**40)] * 9 + [0, 1, 1])[torch.randperm(82)]
    rewards = (torch.randn(82) + 3).to(dtype)
    rewards[:3] = torch.tensor([math.nan, math.inf, -math.inf])
    ours = rlfuse.group_advantages(rewards, groups, estimator=estimator, eps=1e-4)
    expected = (
        oracle.group_advantages(x, groups, estimator, 1e-4)
        for x in (rewards.double(), rewards.float())
    )
    assert_within(ours, *expected)
    assert ours.dtype == torch.float32


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_float64_rewards_are_fused_and_keep_their_digits(backend, monkeypatch, estimator):
    if backend.name != "reference":
        monkeypatch.delattr(ReferenceBackend, "group_advantages")
    small = torch.randint(1000, (14,)).double() / 2**16
    small[3] = math.nan
    ours = rlfuse.group_advantages(small + 1e9, 7, estimator=estimator, eps=1e-3)
    exact = oracle.group_advantages(small, torch.arange(14) // 7, estimator, 1e-3)
    torch.testing.assert_close(ours, exact, rtol=1e-12, atol=1e-15)
    beyond_fp32 = torch.tensor([1e100, -1e100], dtype=torch.float64)
    assert rlfuse.group_advantages(beyond_fp32, 2, estimator="dr_grpo").equal(beyond_fp32)


@pytest.mark.parametrize(
    "groups", [4, np.int64(4), list("bbbbaa"), torch.tensor([7, 7, 7, 7, 2, 2]), np.arange(6) // 4]
)
def test_groups_mean_the_same_on_the_host_and_the_last_may_be_short(groups):
    assert group_numbers(groups, 6) == [0, 0, 0, 0, 1, 1]
    ours = rlfuse.group_advantages(torch.arange(6.0), groups, estimator="dr_grpo")
    assert ours.tolist() == [-1.5, -0.5, 0.5, 1.5, -0.5, 0.5]


def test_a_small_spread_on_a_large_reward_survives(backend):
    rewards, groups = 1e4 + torch.randn(8) / 100, torch.zeros(8, dtype=torch.long)
    assert_within(
        rlfuse.group_advantages(rewards, 8), oracle.group_advantages(rewards.double(), groups)
    )


def test_every_form_of_group_ids(backend):
    rewards = torch.randn(7)
    expected = rlfuse.group_advantages(rewards, torch.tensor([0, 0, 0, 1, 1, 1, 2]))
    forms = [3, np.int64(3), list("bbbaaac"), np.array(list("bbbaaac"), dtype=object)]
    forms += [
        [(1, 2)] * 3 + [None] * 3 + [0],
        torch.tensor([9, 9, 9, 4, 4, 4, 0], dtype=torch.uint8),
    ]
    assert_identical([rlfuse.group_advantages(rewards, ids) for ids in forms], [expected] * 6)


def test_integer_rewards_and_no_rewards(backend):
    advantages = rlfuse.group_advantages(torch.tensor([True, False]), 2, estimator="dr_grpo")
    assert advantages.tolist() == [0.5, -0.5]
    assert rlfuse.group_advantages(torch.zeros(0), []).shape == (0,)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_equal_and_lone_rewards_give_zero_even_without_eps(backend, estimator):
    rewards = torch.tensor([0.1, 0.1, 0.1, 7.0])
    assert not rlfuse.group_advantages(rewards, 3, estimator=estimator, eps=0).any()


@pytest.mark.parametrize(("gamma", "lam"), [(1.0, 1.0), (0.99, 0.95), (0.9, 0.0), (0.0, 0.5)])
def test_gae_matches_float64(backend, dtype, gamma, lam):
    b = Batch.random(3, 41, dtype)
    assert_accurate(
        lambda r: rlfuse.gae(r, b.ref, b.mask, gamma=gamma, lam=lam),
        lambda r: oracle.gae(r.detach(), b.ref, b.mask, gamma, lam),
        b.advantages,
    )


def test_gae_carries_across_blocks(backend):
    b = Batch.random(1, 1100)
    b.mask[0, 250:600] = False
    ours = rlfuse.gae(b.advantages, b.ref, b.mask, gamma=1.0, lam=0.998046875)
    assert_same(ours, oracle.gae(b.advantages.double(), b.ref, b.mask, 1.0, 0.998046875), ulps=32)


@pytest.mark.parametrize(
    "given", [["terminated"], ["next_values"], ["next_values", "terminated", "truncated"]], ids=str
)
def test_gae_for_control_matches_float64(backend, given):
    b = Batch.random(2, 40)
    extras = {
        "next_values": b.old,
        "terminated": torch.rand(2, 40) < 0.15,
        "truncated": (torch.rand(2, 40) < 0.15).float(),
    }
    extras = {key: extras[key] for key in given}
    assert_accurate(
        lambda r: rlfuse.gae(r, b.ref, b.mask, gamma=0.9, lam=0.8, **extras),
        lambda r: oracle.gae(r.detach(), b.ref, b.mask, 0.9, 0.8, **extras),
        b.advantages,
    )


def test_gae_keeps_a_nan_within_its_episode(backend):
    rewards, next_values = torch.tensor([1, 1, 1, math.nan]), torch.tensor([0, math.nan, 0, 0])
    ended = torch.tensor([0, 1, 0, 0])
    advantages, _ = rlfuse.gae(rewards, torch.zeros(4), next_values=next_values, terminated=ended)
    assert_identical([advantages], [torch.tensor([2, 1, math.nan, math.nan])])


def test_discounted_returns_step_over_masked_tokens(backend):
    rewards, mask = torch.tensor([[1.0, 99, 2, 4]]), torch.tensor([[1, 0, 1, 1]])
    assert rlfuse.discounted_returns(rewards, mask, gamma=0.5).tolist() == [[3, 0, 4, 4]]


def test_robust_weights_lift_the_worst_domain(backend):
    returns, domains = torch.tensor([1.0, -1, 3, 0, math.nan, 5]), list("ababbc")
    a, b, c = 6 / 3 / 2, 6 * (1 / 3 + 0.5) / 3, 6 / 3
    weights = rlfuse.robust_weights(returns, domains, robustness_coef=0.5)
    assert_within(weights, torch.tensor([a, b, a, b, b, c]))
    losses = torch.randn(6)
    means = torch.stack([losses[[0, 2]].mean(), losses[[1, 3, 4]].mean(), losses[5]])
    torch.testing.assert_close((weights * losses).mean(), means.mean() + 0.5 * means[1])


def test_robust_weights_share_a_tie(backend):
    weights = rlfuse.robust_weights(torch.full((10,), 0.35), 7, robustness_coef=0.2)
    assert_within(weights, torch.tensor([6 / 7] * 7 + [2.0] * 3))
    assert rlfuse.robust_weights(torch.full((2,), math.nan), 1).tolist() == [1, 1]
    assert rlfuse.robust_weights(torch.zeros(0), []).shape == (0,)
