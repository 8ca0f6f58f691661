import math
from dataclasses import dataclass

import pytest
import torch

import rlfuse
from support import oracle
from support.accuracy import (
    assert_head_accurate,
    assert_identical,
    assert_same,
    run,
)
from support.batches import HeadBatch
from support.counting import Work

BETAS = [0, 0.3, 1]


@dataclass
class Pair:
    student: HeadBatch
    teacher: HeadBatch

    @classmethod
    def random(cls, rows=3, width=2, vocabulary=67, dtype=torch.float32):
        return cls(*(HeadBatch.random(rows, width, size, vocabulary, dtype) for size in (16, 24)))

    @property
    def leaves(self):
        return self.student.hidden, self.student.weight, self.student.bias

    def loss(self, op=rlfuse.linear_distill_loss, **options):
        t, mask = self.teacher, self.student.tokens.mask

        def call(hidden, weight, bias=None):
            given = {"bias": bias, "teacher_bias": t.bias, **options}
            out = op(hidden, weight, t.hidden, t.weight, mask, **given)
            scores = [x for x in (out.entropy, out.logprobs) if x is not None]
            return out.loss, *(out.metrics[key] for key in sorted(out.metrics)), *scores

        return call

    def check(self, rows=2, **options):
        ours = self.loss(chunk_bytes=4 * rows * len(self.student.weight), **options)
        expected = self.loss(oracle.linear_distill_loss, **options)
        return assert_head_accurate(
            ours, expected, *self.leaves, ulps=8 if self.student.weight.is_cpu else 16
        )

    def everything(self):
        h = self.student
        return {
            "temperature": 0.5 + torch.rand(h.targets.shape),
            "logit_scale": 1.2,
            "softcap": 6.0,
            "teacher_logit_scale": 0.8,
            "teacher_softcap": 4.0,
            "targets": h.targets,
            "cross_entropy_coef": 0.4,
            "token_weights": h.tokens.weights * (torch.arange(h.targets.shape[1]) > 0),
        }


@pytest.mark.parametrize("beta", BETAS)
def test_matches_float64(backend, beta):
    pair = Pair.random(rows=1, vocabulary=50_257)
    pair.student.tokens.mask[:] = True
    pair.check(beta=beta, temperature=1.5)


@pytest.mark.parametrize(
    ("beta", "dtype", "reduction"),
    [
        (0, torch.bfloat16, "seq-mean-token-mean"),
        (0.8, torch.float32, "none"),
        (1, torch.float16, "seq-mean-token-sum"),
    ],
)
def test_all_options_together_match_float64(backend, beta, dtype, reduction):
    pair = Pair.random(rows=2, dtype=dtype)
    pair.student.tokens.mask[:] = torch.tensor([[0, 1], [1, 1]])
    divisor = {} if reduction == "none" else {"denominator": torch.tensor(3.5)}
    pair.check(rows=9, beta=beta, reduction=reduction, **divisor, **pair.everything())


def of_logits(student, teacher, beta):
    """The loss and the gradient of one row's logits, given as biases."""
    ones, zeros = torch.ones(1, 1, dtype=student.dtype), student.new_zeros(len(student), 1)
    options = {"teacher_bias": teacher, "beta": beta}
    return run(
        lambda x: rlfuse.linear_distill_loss(ones, zeros, ones, zeros, bias=x, **options).loss,
        student,
    )


def test_known_values(backend):
    """s is (1/2, 1/2, 0, 0) and t is (1, 0, 0, 0), by banned tokens and by underflow."""
    s, t = torch.tensor([[7, 7, -math.inf, -1e4], [-3, -math.inf, -math.inf, -1e5]])
    half = math.log(4 / 3) / 2 + math.log(2 / 3) / 4 + math.log(2) / 4
    for beta, value, slope in [(0, math.log(2), 0.5), (0.5, half, math.log(3) / 8)]:
        loss, gradient = of_logits(s, t, beta)
        factor = run(lambda x: x, torch.ones(()))[1]
        assert_same(
            [loss, gradient / factor], [torch.tensor(value), slope * torch.tensor([-1.0, 1, 0, 0])]
        )
    assert of_logits(s, t, 1)[0] == of_logits(t, s, 0)[0] == math.inf
    assert of_logits(t, s, 1)[0].item() == pytest.approx(math.log(2))


@pytest.mark.parametrize("beta", [1e-9, 1 - 1e-9])
def test_a_beta_near_its_ends_keeps_its_digits(backend, beta):
    s, t = 3 * torch.randn(2, 300)
    t[:2], s[2:4] = -40, -40
    for ours, exact in zip(
        of_logits(s, t, beta), of_logits(s.double(), t.double(), beta), strict=True
    ):
        assert (ours - exact).norm() < 1e-5 * exact.norm()


@pytest.mark.parametrize("beta", BETAS)
def test_equal_models_give_exactly_zero_and_a_live_nan_shows(backend, beta):
    logits = 3 * torch.randn(100)
    assert not any(x.any() for x in of_logits(logits, logits, beta))
    broken = logits.index_fill(0, torch.tensor(17), math.nan)
    for sides in [(logits, broken), (broken, logits)]:
        assert all(x.isnan().all() for x in of_logits(*sides, beta))


@pytest.mark.parametrize("reduction", ["token-mean", "none"])
def test_nothing_under_the_mask_is_used(reduction):
    pair = Pair.random()
    mask, options = pair.student.tokens.mask, {"reduction": reduction, **pair.everything()}
    clean = run(pair.loss(**options), *pair.leaves)
    for x in (
        pair.student.hidden,
        pair.teacher.hidden,
        options["temperature"],
        options["token_weights"],
    ):
        x[~mask] = math.nan
    assert_identical(run(pair.loss(**options), *pair.leaves), clean)
    mask[:] = False
    assert not any(x.any() for x in run(pair.loss(**options), *pair.leaves))


def test_packing_and_micro_batches_change_nothing():
    pair = Pair.random(width=4)
    t, mask, options = pair.teacher, pair.student.tokens.mask, {"reduction": "seq-mean-token-mean"}

    def loss(hidden, weight, take, **more):
        operands = take(hidden), weight, take(t.hidden), t.weight, take(mask)
        out = rlfuse.linear_distill_loss(*operands, **options, **more)
        return out.loss, *out.metrics.values()

    def parts(*x):
        return sum(
            loss(*x, lambda y, i=i: y[i], denominator=mask.any(1).sum())[0] for i in range(3)
        )

    def packed(*x):
        return loss(*x, lambda y: y.flatten(0, 1), cu_seqlens=4 * torch.arange(4))

    whole = run(lambda *x: loss(*x, lambda y: y), *pair.leaves[:2])
    assert_same(run(packed, *pair.leaves[:2]), whole)
    assert_same(run(parts, *pair.leaves[:2]), [whole[0], *whole[-2:]])


@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.float32, torch.bfloat16),
        (torch.float64, torch.float16),
        (torch.bfloat16, torch.float64),
    ],
)
def test_the_teacher_has_its_own_dtype_and_no_gradient(dtypes):
    pair = Pair(*(HeadBatch.random(dtype=dtype) for dtype in dtypes))
    teacher = [
        x.requires_grad_() for x in (pair.teacher.hidden, pair.teacher.weight, pair.teacher.bias)
    ]
    assert not pair.loss()(*pair.leaves)[0].requires_grad
    for x in teacher:
        x.requires_grad_(False)
    pair.check()


@pytest.mark.slow
def test_unreduced_losses_compile():
    pair = Pair.random()
    function = pair.loss(reduction="none", **pair.everything())
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_same(run(compiled, *pair.leaves), run(function, *pair.leaves))


def test_takes_four_matmuls_and_two_chunks():
    pair = Pair(*(HeadBatch.random(2, 8, 2, 1000) for _ in range(2)))
    h, options = pair.student, {"chunk_bytes": 12_000, **pair.everything()}

    def work_of(**changes):
        with Work() as work:
            run(pair.loss(**options | changes), h.hidden, h.weight)
        assert len([size for size in work.allocations if size > 8000]) <= 2 * (
            1 + ("reduction" in changes)
        )
        assert max(work.allocations) <= 12_000
        return work.multiply_adds / h.weight.numel()

    live = h.tokens.mask.sum()
    assert work_of() == 4 * live
    assert work_of(reduction="none") == 6 * live
    assert work_of(cross_entropy_coef=0) == 2 * live + 2 * h.tokens.mask[:, 1:].sum()


@pytest.mark.usefixtures("gpu_style_matmuls")
@pytest.mark.parametrize(
    ("half", "size", "coef"),
    [(torch.float16, 1e-6, 0), (torch.float16, 1e6, 1e7), (torch.bfloat16, 1, 0)],
)
def test_half_precision_logit_gradients_neither_vanish_nor_overflow(half, size, coef):
    pair = Pair.random(rows=1, vocabulary=2000, dtype=half)
    h = pair.student
    h.tokens.mask[:], pair.teacher.weight = True, 40 * pair.teacher.weight
    options = {"beta": 1, "targets": h.targets, "cross_entropy_coef": coef}
    options["token_weights"] = torch.full((1, 1), float(size))
    with torch.autocast(h.hidden.device.type, dtype=half):
        ours = run(pair.loss(**options), *(x.float() for x in pair.leaves))
    exact = run(
        pair.loss(oracle.linear_distill_loss, **options), *(x.double() for x in pair.leaves)
    )
    for a, b in zip(ours[-3:], exact[-3:], strict=True):
        assert (a - b).norm() <= torch.finfo(half).eps * b.norm()


@pytest.mark.parametrize("beta", BETAS)
def test_matches_trl(beta):
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    pair = Pair.random()
    t, mask = pair.teacher, pair.student.tokens.mask

    def theirs(hidden, weight, bias):
        heads = hidden[mask], weight, bias, t.hidden[mask], t.weight, t.bias
        losses, entropy = ChunkedDivergenceFunction.apply(*heads, beta, 2.0, 1.2, 6.0, 0.8, 4.0)
        return losses.mean(), entropy.mean()

    options = pair.everything() | {"temperature": 2.0, "token_weights": None, "targets": None}
    ours = pair.loss(**options | {"cross_entropy_coef": 0, "beta": beta})
    assert_same(run(lambda *x: ours(*x)[:3:2], *pair.leaves), run(theirs, *pair.leaves), ulps=32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"beta": -0.1}, ValueError, "beta must be at least 0"),
        ({"teacher_weight": torch.ones(64, 24)}, ValueError, "vocabulary of 67 tokens, got 64"),
        ({"teacher_weight": torch.ones(0)}, ValueError, r"teacher_weight must have shape \[V, 24"),
        ({"teacher_weight": torch.ones(67, 24).half()}, TypeError, "like teacher_hidden"),
        ({"teacher_hidden": torch.ones(2, 3, 24)}, ValueError, r"teacher_hidden .* \[3, 2, 24\]"),
        ({"teacher_bias": torch.ones(3)}, ValueError, r"teacher_bias must have shape \[67\]"),
        ({"teacher_softcap": 0}, ValueError, "teacher_softcap must be greater than 0"),
        ({"cross_entropy_coef": 1}, ValueError, "targets must be given"),
        ({"targets": torch.full((3, 2), 67)}, ValueError, r"targets must be in \[0, 67\)"),
    ],
)
def test_bad_input(changes, error, message):
    pair = Pair.random()
    teacher = {"teacher_hidden": pair.teacher.hidden, "teacher_weight": pair.teacher.weight}
    with pytest.raises(error, match=message):
        rlfuse.linear_distill_loss(*pair.leaves[:2], **teacher | changes)
