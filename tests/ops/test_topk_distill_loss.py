import math

import pytest
import torch

import rlfuse
from support import oracle
from support.accuracy import assert_accurate, assert_identical, run
from support.batches import Batch

FORMS = ["tail", "renormalized", "truncated"]


def a_batch():
    student, teacher = (2 * torch.randn(2, 3, 4, 30)).log_softmax(-1)
    teacher, ids = teacher.topk(5)
    return student.gather(2, ids), ids, teacher, Batch.random(3, 4)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_matches_float64(form, beta):
    scored, ids, teacher, b = a_batch()

    def expected(scored):
        s, t = scored.exp(), teacher.to(scored.dtype).exp()
        if form == "tail":
            s, t = (torch.cat([p, 1 - p.sum(2, keepdim=True)], 2) for p in (s, t))
        if form == "renormalized":
            s, t = (p / p.sum(2, keepdim=True) for p in (s, t))
        losses = oracle.divergence(s.log(), t.log(), beta) * b.mask * b.weights
        return (losses.sum(1) / b.mask.sum(1).clamp(min=1)).sum() / 7

    options = {"token_weights": b.weights, "reduction": "seq-mean-token-mean", "denominator": 7}
    assert_accurate(
        lambda x: (
            rlfuse.topk_distill_loss(x, ids, teacher, b.mask, form=form, beta=beta, **options).loss
        ),
        expected,
        scored,
        ulps=16,
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_padding_repeats_and_masked_tokens_are_left_out(form, beta):
    scored, ids, teacher, b = a_batch()
    b.mask[0, :2], teacher = True, teacher.bfloat16()

    def losses(scored, ids, teacher, mask):
        options = {"form": form, "beta": beta, "reduction": "none"}
        return run(
            lambda x: rlfuse.topk_distill_loss(x, ids, teacher, mask, **options).loss, scored
        )

    ids[0, 0] = -1
    clean = losses(scored, ids, teacher, b.mask)
    assert clean[0][0, 0] == 0 != clean[0][0, 1]

    more_ids = torch.tensor([-1, 0, 31, 32]).repeat(3, 4, 1)
    more_ids[..., 1] = ids[..., 2]
    more = torch.tensor([math.nan, -1, -9999, -math.inf]).expand(3, 4, 4)
    scored = torch.cat([scored, torch.full((3, 4, 4), math.nan)], 2)
    teacher = torch.cat([teacher, more.bfloat16()], 2)
    scored[~b.mask], teacher[~b.mask] = math.nan, math.nan
    loss, gradient = losses(scored, torch.cat([ids, more_ids], 2), teacher, b.mask)
    torch.testing.assert_close([loss, gradient[..., :5]], clean)
    assert not gradient[..., 5:].any()
    assert not gradient[~b.mask].any()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_a_sure_student_stays_finite_and_a_live_nan_shows(form, beta):
    ids, options = torch.arange(2)[None], {"form": form, "beta": beta}
    teacher = torch.tensor([[-0.1, -3.0]])
    scored = torch.tensor([[0.0, -math.inf if beta else -200.0]])
    results = run(lambda x: rlfuse.topk_distill_loss(x, ids, teacher, **options).loss, scored)
    assert all(x.isfinite().all() for x in results)
    for side in (0, 1):
        pair = torch.stack([scored, teacher])
        pair[side, 0, 1] = math.nan
        assert rlfuse.topk_distill_loss(pair[0], ids, pair[1], **options).loss.isnan()


def test_packed_tokens_and_metrics():
    scored, ids, teacher, b = a_batch()
    flat = (x.flatten(0, 1) for x in (scored, ids, teacher, b.mask))
    options = {"reduction": "seq-mean-token-sum"}
    padded = rlfuse.topk_distill_loss(scored, ids, teacher, b.mask, **options)
    packed = rlfuse.topk_distill_loss(*flat, cu_seqlens=4 * torch.arange(4), **options)
    torch.testing.assert_close([packed.loss, packed.metrics], [padded.loss, padded.metrics])
    means = {
        "divergence": padded.loss * 2 / b.mask.sum(),
        "student_mass": scored.exp().sum(2)[b.mask].mean(),
        "teacher_mass": teacher.exp().sum(2)[b.mask].mean(),
    }
    torch.testing.assert_close({name: padded.metrics[name] for name in means}, means)
    nothing = run(lambda x: rlfuse.topk_distill_loss(x, ids, teacher, 0 * b.mask).loss, scored)
    assert_identical(nothing, [torch.zeros(()), 0 * scored])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"form": "bucket"}, "form must be one of 'tail', 'renormalized', 'truncated'"),
        ({"beta": 1.5}, "beta must be at most 1"),
        ({"teacher_ids": torch.zeros(3, 4).long()}, r"teacher_ids must have shape \[3, 4, 5\]"),
        ({"denominator": torch.tensor(-1)}, "denominator must be at least 0"),
    ],
)
def test_bad_input(options, message):
    scored, ids, teacher, _ = a_batch()
    with pytest.raises(ValueError, match=message):
        rlfuse.topk_distill_loss(
            scored, teacher_logprobs=teacher, **{"teacher_ids": ids, **options}
        )
