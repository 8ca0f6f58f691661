import math

import pytest
import torch
from torch.nn.functional import linear

import rlfuse
from support import oracle
from support.accuracy import (
    assert_head_accurate,
    assert_identical,
    assert_same,
    head_ulps,
    run,
)
from support.batches import REDUCTIONS, HeadBatch, flatten
from support.counting import Work
from support.oracle import OBJECTIVES

SOFTMAX = {"temperature": 0.9, "logit_scale": 1.2, "softcap": 6.0}


def rows_of(h, count):
    return count * h.weight.shape[0] * 4


def loss_of(h, op=rlfuse.linear_policy_loss, on_policy=False, **options):
    b = h.tokens
    old = None if on_policy else b.old

    def call(hidden, weight, bias=None):
        return flatten(
            op(hidden, weight, h.targets, old, b.advantages, b.mask, bias=bias, **options)
        )

    return call


def scores_of(h, **options):
    def call(hidden, weight, bias=None):
        out = rlfuse.linear_logprobs(
            hidden, weight, h.targets, h.tokens.mask, bias=bias, entropy=True, **options
        )
        return out.logprobs, out.entropy

    return call


def check_loss(h, rows=5, **options):
    ours = loss_of(h, chunk_bytes=rows_of(h, rows), **options)
    expected = loss_of(h, oracle.linear_policy_loss, **options)
    return assert_head_accurate(ours, expected, h.hidden, h.weight, h.bias, scale=1.0, ulps=8)


@pytest.mark.parametrize(("vocabulary", "rows"), [(67, 1), (67, 100), (50_257, 3)])
@pytest.mark.parametrize("softmax", [{}, SOFTMAX], ids=["plain", "capped"])
def test_logprobs_match_float64(backend, dtype, vocabulary, rows, softmax):
    h = HeadBatch.random(rows=3, width=3, vocabulary=vocabulary, dtype=dtype)
    ours = assert_head_accurate(
        scores_of(h, chunk_bytes=rows_of(h, rows), **softmax),
        lambda *x: oracle.token_logprobs(linear(*x), h.targets, h.tokens.mask, **softmax),
        h.hidden,
        h.weight,
        h.bias,
        ulps=8,
    )
    assert [x.dtype for x in ours] == [torch.float32] * 2 + [dtype] * 3


@pytest.mark.parametrize("objective", OBJECTIVES.values(), ids=OBJECTIVES)
@pytest.mark.parametrize("on_policy", [False, True])
def test_every_objective_matches_float64(backend, objective, on_policy):
    h = HeadBatch.random()
    h.tokens.advantages[0, :2] = 0
    check_loss(h, objective=objective, on_policy=on_policy, reduction="seq-mean-token-mean")


@pytest.mark.parametrize(
    ("dtype", "reduction"),
    list(zip([torch.bfloat16, torch.float32, torch.float16], REDUCTIONS, strict=True)),
)
@pytest.mark.parametrize("objective", ["dual", "gspo"])
def test_all_options_together_match_float64(backend, dtype, reduction, objective):
    h = HeadBatch.random(dtype=dtype)
    check_loss(
        h,
        objective=OBJECTIVES[objective],
        ref_logprobs=h.tokens.ref,
        kl=rlfuse.KLPenalty(coef=0.2, ratio_weighted=True),
        token_weights=h.tokens.weights,
        entropy_coef=0.05,
        reduction=reduction,
        denominator=torch.tensor(3.5),
        **SOFTMAX,
    )


@pytest.mark.parametrize("extra", ["kl", "entropy", "dro"])
def test_rows_at_zero_advantage_keep_their_other_gradients(backend, extra):
    h = HeadBatch.random()
    h.tokens.advantages.zero_()
    options = {
        "kl": {"ref_logprobs": h.tokens.ref, "kl": rlfuse.KLPenalty(coef=1.0)},
        "entropy": {"entropy_coef": 1.0},
        "dro": {"objective": rlfuse.DRO(beta=1.0)},
    }
    assert check_loss(h, **options[extra])[-2].abs().max() > 0.01


def matmuls(h, call, trained=(True, True)):
    """The work of a call and its backward, in matmuls of one row."""
    leaves = [
        x.clone().requires_grad_(t) for x, t in zip((h.hidden, h.weight), trained, strict=True)
    ]
    with Work() as work:
        loss = call(*leaves)[0].sum()
        if loss.requires_grad:
            loss.backward()
    return work.multiply_adds / h.weight.numel()


def test_matmul_counts(backend):
    h = HeadBatch.random()
    h.tokens.advantages.fill_(1)
    live = h.tokens.mask.sum().item()
    unclipped = loss_of(h, objective=OBJECTIVES["unclipped"], chunk_bytes=rows_of(h, 3))
    assert matmuls(h, unclipped) == 3 * live
    assert matmuls(h, unclipped, trained=(True, False)) == 2 * live
    with torch.no_grad():
        assert matmuls(h, unclipped) == live
    assert matmuls(h, loss_of(h, objective=rlfuse.GSPO(), on_policy=True)) == 3 * live
    assert matmuls(h, loss_of(h, objective=OBJECTIVES["sapo-sequence"])) == 4 * live
    assert matmuls(h, scores_of(h)) == 4 * live


def test_no_backward_work_for_rows_without_a_gradient(backend):
    h = HeadBatch.random(rows=4)
    b = h.tokens
    b.advantages.fill_(1)
    b.advantages[0], b.weights[2, :2] = 0, 0
    live, useful = b.mask.sum().item(), (b.mask * b.advantages * b.weights).count_nonzero().item()
    options = {"token_weights": b.weights, "chunk_bytes": rows_of(h, 3)}
    assert matmuls(h, loss_of(h, on_policy=True, **options)) == live + 2 * useful
    summed = loss_of(h, objective=OBJECTIVES["sapo-sequence"], **options)
    assert matmuls(h, summed) == live + 3 * useful
    if backend.device == "cpu":
        b.old -= 5  # Every token is clipped.
        assert matmuls(h, loss_of(h, **options)) == live


@pytest.mark.parametrize("call", [loss_of, scores_of])
def test_holds_one_chunk_of_logits(backend, dtype, call):
    h = HeadBatch.random(rows=2, width=8, size=2, vocabulary=1000, dtype=dtype)
    with Work() as work:
        run(call(h, chunk_bytes=rows_of(h, 3)), h.hidden, h.weight)
    assert rows_of(h, 2) <= max(work.allocations) <= rows_of(h, 3)


@pytest.mark.parametrize("call", [loss_of, scores_of])
def test_takes_views(backend, call):
    h = HeadBatch.random()
    shifted = torch.cat([h.hidden, h.hidden], 1)[:, :4]
    assert_same(run(call(h), shifted, h.weight.T.contiguous().T), run(call(h), h.hidden, h.weight))


def test_a_scaled_loss_and_a_second_backward(backend):
    h = HeadBatch.random()
    leaves = [x.requires_grad_() for x in (h.hidden, h.weight, h.bias)]
    expected = torch.autograd.grad(loss_of(h)(*leaves)[0], leaves)
    loss = loss_of(h)(*leaves)[0]
    for factor, retain in [(4.0, True), (-0.5, True), (1024.0, False)]:
        gradients = torch.autograd.grad(loss * factor, leaves, retain_graph=retain)
        assert_identical(gradients, [factor * x for x in expected])


@pytest.mark.parametrize("call", [loss_of, scores_of])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_autocast_rounds_the_operands_and_nothing_else(backend, call, half):
    h = HeadBatch.random()
    with torch.autocast(backend.device, dtype=half):
        ours = run(call(h), h.hidden.to(half).float(), h.weight, h.bias)
    rounded = [x.to(half).float() for x in (h.hidden, h.weight, h.bias)]
    expected = run(call(h), *rounded)
    assert_same(ours[:-3], expected[:-3], scale=1)
    assert_same(ours[-3:], expected[-3:], scale=1, ulps=head_ulps(h.weight, half) or 8)
    assert all(x.dtype == torch.float32 for x in ours)


def test_round_logits_scores_as_a_plain_head(backend):
    h = HeadBatch.random(dtype=torch.bfloat16, vocabulary=300)
    logits = linear(h.hidden.float(), h.weight.float(), h.bias.float()).bfloat16()
    plain = rlfuse.token_logprobs(logits, h.targets, h.tokens.mask).logprobs
    assert_same([scores_of(h, round_logits=True)(h.hidden, h.weight, h.bias)[0]], [plain])
    assert (scores_of(h)(h.hidden, h.weight, h.bias)[0] - plain).abs().max() > 1e-3


@pytest.mark.parametrize("operand", ["hidden", "old"])
def test_a_skipped_row_does_not_hide_a_nan(backend, operand):
    h = HeadBatch.random()
    h.tokens.mask[0, 0], h.tokens.advantages[0, 0] = True, 0
    (h.hidden if operand == "hidden" else h.tokens.old)[0, 0] = math.nan
    assert run(loss_of(h), h.hidden, h.weight)[0].isnan()


def assert_near_in_norm(ours, exact, half):
    for a, b in zip(ours, exact, strict=True):
        assert (a.double() - b).norm() <= torch.finfo(half).eps * b.norm()


@pytest.mark.usefixtures("gpu_style_matmuls")
def test_the_chosen_tokens_gradient_fits_in_fp16():
    h = HeadBatch.random(rows=1, width=2, dtype=torch.float16)
    ids, leaves = h.sets(), (h.hidden.float(), h.weight.float())
    with torch.autocast(h.hidden.device.type, dtype=torch.float16):
        ours = run(
            lambda *x: 1e6 * rlfuse.linear_logprobs(*x, h.targets, score_ids=ids).scored, *leaves
        )
    exact = run(
        lambda *x: 1e6 * oracle.chosen(linear(*x), h.targets, h.targets >= 0, ids, 1)[2], *leaves
    )
    assert_near_in_norm(ours, exact, torch.float16)


@pytest.mark.usefixtures("gpu_style_matmuls")
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("objective", ["ppo", "sapo-sequence"])
@pytest.mark.parametrize("size", [1e-6, 1.0, 1e6])
def test_half_precision_logit_gradients_neither_vanish_nor_overflow(half, objective, size):
    h = HeadBatch.random(vocabulary=20_000, dtype=half)
    h.tokens.advantages *= size
    options = {"objective": OBJECTIVES[objective], "entropy_coef": 0.1 * size}
    leaves = [x.float() for x in (h.hidden, h.weight, h.bias)]
    with torch.autocast(h.hidden.device.type, dtype=half):
        ours = run(loss_of(h, chunk_bytes=rows_of(h, 4), **options), *leaves)
    exact = run(loss_of(h, oracle.linear_policy_loss, **options), *(x.double() for x in leaves))
    assert_near_in_norm(ours[-3:], exact[-3:], half)
    # Tokens that are never a target get the softmax's small terms only.
    others = torch.ones(20_000, dtype=torch.bool).index_fill(0, h.targets.flatten(), False)
    assert_near_in_norm([ours[-2][others]], [exact[-2][others]], half)
