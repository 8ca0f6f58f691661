import math

import pytest
import torch

import rlfuse
from support import oracle
from support.accuracy import assert_accurate, assert_same, run
from support.batches import Batch, HeadBatch, flatten
from support.counting import Work

VARIANTS = {
    "default": rlfuse.ADPO(),
    "fixed": rlfuse.ADPO(use_adaptive_tau=False, tau=0.03, length_normalize=True),
    "warming": rlfuse.ADPO(adaptive_tau_alpha=-0.5, beta_reward=2.0, beta_anchor_kl=0.3),
    "floored": rlfuse.ADPO(adaptive_tau_alpha=3.0, adaptive_tau_min=0.4),
    "dropping": rlfuse.ADPO(drop_all_failed_prompts=True, beta_anchor_kl=0.1),
}


def uneven_batch(width=6, dtype=torch.float32):
    """Mixed rewards, equal ones, all failed, a group of one, and one that shrinks to one."""
    b = Batch.random(13, width, dtype)
    b.groups = torch.tensor([0, 0, 0, 0, 1, 1, 1, 2, 2, 3, 4, 4, 0])
    b.rewards = torch.tensor([1, 9, 0, 0.5, 0.35, 0.35, 0.35, 0, -1, 1, 1, math.nan, math.inf])
    return b.take(torch.randperm(13))


def loss_of(b, op=rlfuse.adpo_loss, on_policy=False, **options):
    anchor = None if on_policy else b.old
    return lambda lp: flatten(op(lp, anchor, b.rewards, b.groups, b.mask, **options))


def test_the_check_values(backend):
    u = torch.tensor([[0.2], [-0.1], [0.0], [0.1]], requires_grad=True)
    out = rlfuse.adpo_loss(u, torch.zeros(4, 1), torch.tensor([1.0, 0, 0, 0]), 4)
    out.loss.backward()
    assert out.metrics["mean_tau"].item() == pytest.approx(0.7245, abs=5e-5)
    assert out.loss.item() == pytest.approx(1.2055, abs=5e-5)
    assert u.grad[:, 0].tolist() == pytest.approx([-0.8890, 0.2533, 0.2943, 0.3414], abs=5e-5)


@pytest.mark.parametrize("objective", VARIANTS.values(), ids=VARIANTS)
def test_matches_float64(backend, dtype, objective):
    b = uneven_batch(dtype=dtype)
    options = {"objective": objective}
    assert_accurate(
        loss_of(b, **options), loss_of(b, oracle.adpo_loss, **options), b.logprobs, ulps=8
    )


@pytest.mark.parametrize(("rows", "width"), [(70, 1), (3, 1100)])
def test_large_groups_long_rows_and_given_counts(backend, rows, width):
    b = Batch.random(rows, width)
    b.groups.zero_()
    options = {
        "objective": VARIANTS["warming"],
        "group_count": 2.5,
        "token_count": torch.tensor(99),
    }
    assert_accurate(
        loss_of(b, **options), loss_of(b, oracle.adpo_loss, **options), b.logprobs, ulps=8
    )


def test_on_policy_the_loss_is_log_n_and_the_gradient_is_not_zero(backend):
    b = Batch.random(2, 5)
    b.groups.zero_()
    options = {"objective": VARIANTS["warming"], "on_policy": True}
    ours = assert_accurate(
        loss_of(b, **options), loss_of(b, oracle.adpo_loss, **options), b.logprobs
    )
    assert ours[0].item() == pytest.approx(math.log(2))
    assert ours[-1].abs().max() > 0.1


@pytest.mark.parametrize("reward", [1.0, math.nan])
def test_a_live_nan_reaches_the_loss_even_from_a_row_left_out(backend, reward):
    lp = torch.tensor([[-1.0], [-1.0], [math.nan]])
    assert rlfuse.adpo_loss(lp, torch.zeros(3, 1), torch.tensor([1, 0, reward]), 3).loss.isnan()


@pytest.mark.parametrize("objective", ["warming", "fixed"])
def test_advantages_give_the_exact_gradient_when_groups_are_split(backend, objective):
    b = uneven_batch()
    options = {"objective": VARIANTS[objective]}
    advantages, result = rlfuse.adpo_advantages(
        b.logprobs, b.old, b.rewards, b.groups, b.mask, **options
    )

    def in_pieces(lp):
        pieces = zip(lp.split(5), advantages.split(5), b.mask.split(5), strict=True)
        reinforce = {"objective": rlfuse.Reinforce(), "denominator": 1}
        return sum(rlfuse.policy_loss(x, None, a, m, **reinforce).loss for x, a, m in pieces)

    whole = run(loss_of(b, **options), b.logprobs)
    assert_same([*flatten(result), run(in_pieces, b.logprobs)[1]], whole)


@pytest.mark.parametrize(("on_policy", "matmuls"), [(False, 4), (True, 3)])
def test_from_hidden_states(backend, on_policy, matmuls):
    h = HeadBatch.random(rows=5, width=3, size=2, vocabulary=400)
    b = h.tokens
    b.groups = torch.tensor([0, 0, 1, 0, 1])
    b.mask[2:, 0] = True
    anchor, objective = None if on_policy else b.old, VARIANTS["warming"]

    def fused(hidden, weight):
        options = {"objective": objective, "temperature": 0.9, "chunk_bytes": 2 * 400 * 4}
        return flatten(
            rlfuse.linear_adpo_loss(
                hidden, weight, h.targets, anchor, b.rewards, b.groups, b.mask, **options
            )
        )

    def expected(hidden, weight):
        lp, entropy = oracle.token_logprobs(hidden @ weight.T, h.targets, b.mask, temperature=0.9)
        out = oracle.adpo_loss(lp, anchor, b.rewards, b.groups, b.mask, objective=objective)
        return [*flatten(out), lp.detach(), entropy.detach()]

    assert_accurate(fused, expected, h.hidden, h.weight, scale=1.0, ulps=8)
    with Work() as work:
        run(fused, h.hidden, h.weight)
    assert max(work.allocations) <= 2 * 400 * 4
    assert work.multiply_adds == matmuls * b.mask.sum() * h.weight.numel()
