import math

import pytest
import torch
from torch.nn.functional import cross_entropy, linear

import rlfuse
from support import oracle
from support.accuracy import assert_accurate, assert_head_accurate, assert_same, run
from support.batches import THETA, HeadBatch
from support.counting import Work


@pytest.mark.parametrize(
    ("dtype", "reduction", "ignored"),
    [(torch.bfloat16, "mean", -100), (torch.float16, "sum", 0), (torch.float32, "none", -1)],
)
def test_matches_torch_in_float64(backend, dtype, reduction, ignored):
    h = HeadBatch.random(width=2, dtype=dtype)
    targets = h.targets.masked_fill(~h.tokens.mask, ignored)
    options = {"ignore_index": ignored, "reduction": reduction}
    assert_head_accurate(
        lambda x, w, b: rlfuse.linear_cross_entropy(x, w, targets, bias=b, **options).loss,
        lambda *x: cross_entropy(linear(*x).transpose(1, 2), targets, **options),
        h.hidden,
        h.weight,
        h.bias,
        ulps=8,
    )


@pytest.mark.parametrize("reduction", ["seq-mean-token-mean", "none"])
def test_takes_the_heads_options_packed(reduction):
    h = HeadBatch.random()
    b, softmax = h.tokens, {"temperature": 0.9, "logit_scale": 1.2, "softcap": 6.0}
    sets = h.sets()

    def ours(hidden, weight):
        flat = [x.flatten(0, 1) for x in (hidden, h.targets, b.mask, b.weights, sets)]
        options = {"token_weights": flat[3], "support": flat[4], "cu_seqlens": 4 * torch.arange(4)}
        out = rlfuse.linear_cross_entropy(
            flat[0], weight, *flat[1:3], reduction=reduction, **options, **softmax
        )
        return out.loss, out.logprobs.view(3, 4), out.metrics["entropy"]

    def expected(hidden, weight):
        logprobs, entropy = oracle.token_logprobs(
            hidden @ weight.T, h.targets, b.mask, support=sets, **softmax
        )
        losses = -logprobs * b.weights
        means = losses.sum(1) / b.mask.sum(1).clamp(min=1) / b.mask.any(1).sum()
        loss = losses.flatten() if reduction == "none" else means.sum()
        return loss, logprobs.detach(), entropy.detach().sum() / b.mask.sum()

    assert_accurate(ours, expected, h.hidden, h.weight, ulps=8)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_micro_batches_add_up(reduction):
    h = HeadBatch.random()
    mask = h.tokens.mask
    h.hidden[~mask] = math.nan

    def part(hidden, weight, rows=slice(None), **options):
        return rlfuse.linear_cross_entropy(
            hidden[rows], weight, h.targets[rows], mask[rows], **options
        ).loss

    options = {"reduction": reduction, "denominator": mask.sum()}
    parts = run(lambda *x: sum(part(*x, i, **options) for i in range(3)), h.hidden, h.weight)
    assert_same(parts, run(part, h.hidden, h.weight))
    assert parts[0].isfinite()


@pytest.mark.parametrize(("sample_below", "matmuls"), [(None, 3), (THETA, 1)])
def test_matmul_counts(sample_below, matmuls):
    h = HeadBatch.peaked()
    with Work() as work:
        run(
            lambda *x: rlfuse.linear_cross_entropy(*x, h.targets, sample_below=sample_below).loss,
            h.hidden,
            h.weight,
        )
    assert work.multiply_adds == matmuls * 12 * h.weight.numel()


def test_bad_input():
    h = HeadBatch.random()
    with pytest.raises(ValueError, match="reduction must be one of 'mean', 'sum', 'none'"):
        rlfuse.linear_cross_entropy(h.hidden, h.weight, h.targets, reduction="batchmean")
    with pytest.raises(TypeError, match="ignore_index must be an int"):
        rlfuse.linear_cross_entropy(h.hidden, h.weight, h.targets, ignore_index=None)
