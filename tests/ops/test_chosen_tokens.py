"""`top_k` and `score_ids`."""

import math

import pytest
import torch
from torch.nn.functional import linear

import rlfuse
from rlfuse.ops import _chosen
from support import oracle
from support.accuracy import (
    assert_accurate,
    assert_head_accurate,
    assert_identical,
    assert_within,
    run,
)
from support.batches import THETA, HeadBatch
from support.counting import Work

SOFTMAX = {"temperature": 0.9, "logit_scale": 1.2, "softcap": 6.0}


def results(out):
    return out.logprobs, out.entropy, out.scored, out.top_logprobs, out.top_ids


def from_head(h, ids, top_k=3, **options):
    def call(hidden, weight, bias):
        given = {"entropy": True, "score_ids": ids, "top_k": top_k, "bias": bias, **options}
        return results(rlfuse.linear_logprobs(hidden, weight, h.targets, h.tokens.mask, **given))

    return call


def expected(h, ids, top_k=3, **options):
    return lambda *x: oracle.chosen(linear(*x), h.targets, h.tokens.mask, ids, top_k, **options)


def test_from_logits_matches_float64(backend, dtype):
    inplace, softmax = dtype != torch.float16, {} if dtype == torch.bfloat16 else SOFTMAX
    h = HeadBatch.random(rows=2, width=2, vocabulary=515)
    ids, mask = h.sets(), torch.tensor([[1, 0], [1, 1]]).bool()
    logits = 2 * torch.randn(2, 3, 515).clamp(max=1.5)
    logits[..., [7, 514, 300]] = torch.tensor([5.0, 4.5, 4.0])
    options = {"entropy": True, "score_ids": ids, "top_k": 3, "inplace_backward": inplace}
    assert_accurate(
        lambda x: results(
            rlfuse.token_logprobs((1 * x)[:, 1:], h.targets, mask, **options, **softmax)
        ),
        lambda x: oracle.chosen(x[:, 1:], h.targets, mask, ids, 3, **softmax),
        logits.to(dtype),
    )


@pytest.mark.parametrize(("dtype", "capped"), [(torch.float32, True), (torch.bfloat16, False)])
def test_from_hidden_states_matches_float64(backend, dtype, capped):
    h = HeadBatch.random(width=2, vocabulary=515, dtype=dtype)
    ids, softmax = (
        h.sets(),
        {"temperature": 0.5 + torch.rand(3, 2), "softcap": 6.0} if capped else {},
    )
    ours = from_head(h, ids.int(), chunk_bytes=4 * 515 * 2, **softmax)
    assert_head_accurate(ours, expected(h, ids, **softmax), h.hidden, h.weight, h.bias, ulps=8)


@pytest.mark.parametrize("top_k", [1, 2, 40, 5003])
def test_top_k_is_torchs(top_k):
    logits = torch.randn(4, 5003)
    logits[0, -1], logits[1, :50], logits[2, 64:] = 9, 9 + torch.rand(50), -9 - torch.rand(4939)
    out = rlfuse.token_logprobs(logits, torch.zeros(4, dtype=torch.long), top_k=top_k)
    assert_identical([logits.gather(1, out.top_ids)], [logits.topk(top_k).values])
    assert all(len(row.unique()) == top_k for row in out.top_ids)
    assert out.scored is None


def test_the_top_token_among_equals_is_the_first():
    logits = torch.randint(3, (8, 5003)).float()
    logits[:, :700] = 0
    out = rlfuse.token_logprobs(logits, torch.zeros(8, dtype=torch.long), top_k=1)
    assert_identical([out.top_ids[:, 0]], [logits.argmax(1)])


def test_gradients_that_sum_to_zero_are_not_skipped():
    h = HeadBatch.random()
    ids = torch.tensor([3, 5]).expand(3, 4, 2)

    def gap(hidden, weight):
        return rlfuse.linear_logprobs(hidden, weight, h.targets, score_ids=ids).scored.diff()

    assert_accurate(gap, lambda x, w: linear(x, w[[3, 5]]).diff(), h.hidden, h.weight, scale=10)


def test_a_support_is_the_softmax_of_the_chosen_tokens_too():
    h = HeadBatch.random()
    sets = h.sets()
    sets[0, 0], sets[0, 1], h.tokens.mask[0, :2] = -1, h.targets[0, 1], True
    ids = sets[..., :4].clone()
    ids[0, 0], ids[0, 1, 0] = torch.arange(4), (h.targets[0, 1] + 1) % 67
    options = {"support": sets, **SOFTMAX}
    leaves = h.hidden, h.weight, h.bias
    ours = assert_accurate(
        from_head(h, ids, **options), expected(h, ids, **options), *leaves, ulps=8
    )
    assert ours[2][0, 1, 0] == ours[3][0, 1, 1] == -math.inf
    assert ours[4][0, 1].tolist() == [h.targets[0, 1], -1, -1]


def test_the_sampled_gradient_is_unbiased():
    """The second chunk's rows are flat, and take the dense path."""
    h = HeadBatch.random(rows=1, width=4, size=4, vocabulary=640, spread=6)
    h.hidden[0, :2] *= 3 / h.hidden[0, :2].norm(dim=1, keepdim=True)
    h.tokens.mask[:], h.hidden[0, 2:], draws = True, 0, 64
    ids, leaves, softmax = h.sets(), (h.hidden, h.weight, h.bias), {**SOFTMAX, "softcap": 50.0}
    exact = run(expected(h, ids, **softmax), *leaves)[-1]
    ours = from_head(h, ids, sample_below=2**-7, chunk_bytes=4 * 640 * 2, **softmax)
    biases = torch.stack([run(ours, *leaves)[-1] for _ in range(draws)])
    spread = biases.std(0).norm() / draws**0.5
    assert (biases.mean(0) - exact).norm() < 2 * spread < 0.02 * exact.norm()


def test_sampling_still_takes_one_matmul():
    h = HeadBatch.peaked()
    with Work() as work:
        run(from_head(h, h.sets(), sample_below=THETA), h.hidden, h.weight, h.bias)
    assert work.multiply_adds == h.tokens.mask.sum() * h.weight.numel()


@pytest.mark.parametrize("sparse", [{}, {"sample_below": 1.0}], ids=["exact", "sampled"])
def test_nothing_under_the_mask_or_the_padding_is_used(sparse):
    h = HeadBatch.random()
    ids, dead = h.sets(), ~h.tokens.mask

    def gradients():
        torch.manual_seed(0)
        hidden, weight = (x.clone().requires_grad_() for x in (h.hidden, h.weight))
        _, _, scored, top, top_ids = from_head(h, ids, **sparse)(hidden, weight, h.bias)
        upstream = torch.where(dead[..., None] | (ids < 0), math.nan, 1.0)
        assert (top_ids[dead] == -1).all()
        return scored, top, *torch.autograd.grad(scored, [hidden, weight], upstream)

    clean = gradients()
    h.hidden[dead], ids[dead] = math.nan, 10**12
    assert_identical(gradients(), clean)
    assert all(x.isfinite().all() for x in clean)


def test_a_half_precision_gradient_does_not_cancel():
    """The student nearly agrees with the teacher, so p is nearly the upstream gradient."""
    logits = torch.tensor([4.0, 3.5, 3.0, -9.0]).bfloat16().requires_grad_()
    teacher = logits.detach().double().softmax(0)[:3] + torch.tensor([1e-4, -1e-4, 0])
    scored = rlfuse.token_logprobs(logits, torch.tensor(3), score_ids=torch.arange(3)).scored
    scored.backward(teacher.float())
    assert_within(logits.grad[:2].float(), torch.tensor([1e-4, -1e-4]), scale=4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"top_k": 0}, ValueError, "top_k must be at least 1"),
        ({"top_k": 68}, ValueError, "top_k must be at most 67"),
        ({"top_k": 2.0}, TypeError, "top_k must be an int"),
        ({"score_ids": torch.zeros(3, 4)}, TypeError, "score_ids must be an integer"),
        ({"score_ids": torch.zeros(3, 4).long()}, ValueError, r"shape \[3, 4, K\]"),
        ({"score_ids": torch.full((3, 4, 1), 67)}, ValueError, r"in \[0, 67\) or -1, got 67"),
        ({"score_ids": torch.full((3, 4, 1), -2)}, ValueError, r"in \[0, 67\) or -1, got -2"),
    ],
)
def test_bad_input(options, error, message):
    h = HeadBatch.random()
    with pytest.raises(error, match=message):
        rlfuse.linear_logprobs(h.hidden, h.weight, h.targets, **options)
    with pytest.raises(error, match=message):
        rlfuse.token_logprobs(h.hidden @ h.weight.T, h.targets, **options)


def test_an_id_that_the_host_cannot_check_gives_nan(monkeypatch):
    monkeypatch.setattr(_chosen._inputs, "on_host", lambda _: False)
    ids = torch.tensor([0, 5, -2, -1])
    scored = rlfuse.token_logprobs(torch.zeros(5), torch.tensor(0), score_ids=ids).scored
    assert scored.isnan().tolist() == [False, True, True, False]


@pytest.mark.parametrize("rows", [0, 2])
def test_no_live_token(rows):
    h = HeadBatch.random()
    h.targets, h.tokens.mask = h.targets[:rows], torch.zeros(rows, 4)
    ids = torch.zeros(rows, 4, 2, dtype=torch.long)
    *_, gradient, _ = run(from_head(h, ids), h.hidden[:rows], h.weight, h.bias)
    assert not gradient.any()
    options = {"mask": h.tokens.mask, "score_ids": ids, "top_k": 1}
    scored, gradient = run(
        lambda x: rlfuse.token_logprobs(x, h.targets, **options).scored, torch.ones(rows, 4, 999)
    )
    assert not scored.any()
    assert not gradient.any()
