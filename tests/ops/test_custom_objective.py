import math

import pytest
import torch

import rlfuse
from support.accuracy import assert_accurate, assert_same, run
from support.batches import REDUCTIONS, Batch, HeadBatch
from support.counting import Work


def ppo(t):
    return torch.maximum(-t.advantages * t.ratio, -t.advantages * t.ratio.clamp(0.8, 1.2))


def geometric(t):
    return -t.advantages * t.sequence_mean(t.log_ratio).exp() + t.sequence_sum(t.logprobs) / 10


@pytest.mark.parametrize("reduction", [*REDUCTIONS, "none"])
def test_a_function_equals_the_built_in_objective(backend, reduction):
    b = Batch.random(4, 13)
    options = {"ref_logprobs": b.ref, "kl": rlfuse.KLPenalty(coef=0.2), "token_weights": b.weights}

    def using(objective):
        def call(lp):
            out = rlfuse.policy_loss(
                lp, b.old, b.advantages, b.mask, objective=objective, reduction=reduction, **options
            )
            return out.loss, out.metrics["kl"], out.metrics["approx_kl"]

        return run(call, b.logprobs)

    assert_same(using(ppo), using(rlfuse.PPO()), scale=1)


def test_gradients_flow_through_sequence_sums(backend):
    b = Batch.random(2, 9)

    def expected(lp):
        mean = ((lp - b.old) * b.mask).sum(1, keepdim=True) / b.mask.sum(1, keepdim=True)
        loss = -b.advantages * mean.exp() + (lp * b.mask).sum(1, keepdim=True) / 10
        return loss[b.mask].mean()

    def padded(lp):
        return rlfuse.policy_loss(lp, b.old, b.advantages, b.mask, objective=geometric).loss

    def packed(lp):
        flat = (x.flatten() for x in (lp, b.old, b.advantages, b.mask))
        return rlfuse.policy_loss(
            *flat, objective=geometric, cu_seqlens=torch.tensor([0, 9, 18])
        ).loss

    assert_accurate(padded, expected, b.logprobs)
    assert_accurate(packed, expected, b.logprobs)


def test_works_from_hidden_states_without_full_logits(backend):
    h = HeadBatch.random(rows=3, width=4, size=2, vocabulary=500)
    b = h.tokens

    def using(objective):
        options = {"objective": objective, "entropy_coef": 0.1, "chunk_bytes": 2 * 500 * 4}
        return run(
            lambda x, w: (
                rlfuse.linear_policy_loss(
                    x, w, h.targets, b.old, b.advantages, b.mask, **options
                ).loss
            ),
            h.hidden,
            h.weight,
        )

    with Work() as work:
        ours = using(ppo)
    assert max(work.allocations) <= 2 * 500 * 4
    assert_same(ours, using(rlfuse.PPO()), scale=1)


def test_the_mask_shields_the_function_and_a_live_nan_does_not_hide(backend):
    def careless(t):
        return -t.advantages * (-t.logprobs).log().nan_to_num()

    lp, advantages = torch.tensor([-2.0, math.nan]), torch.ones(2)
    loss, gradient = run(
        lambda x: (
            rlfuse.policy_loss(x, None, advantages, torch.tensor([1, 0]), objective=careless).loss
        ),
        lp,
    )
    assert loss.item() == pytest.approx(-math.log(2))
    assert gradient[1] == 0
    assert rlfuse.policy_loss(lp, None, advantages, objective=careless).loss.isnan()
