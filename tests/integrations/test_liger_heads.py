"""The JSD and cross-entropy classes. Liger's Triton kernels run in Triton's interpreter."""

import inspect
import math

import pytest
import torch
from liger_kernel import chunked_loss, transformers
from torch.nn.functional import cross_entropy, linear

from rlfuse.integrations import liger
from support.host_batches import assert_same, assert_sampled

ORIGINALS = {
    liger.LigerFusedLinearJSDLoss: chunked_loss.LigerFusedLinearJSDLoss,
    liger.LigerFusedLinearJSD: transformers.LigerFusedLinearJSD,
    liger.LigerFusedLinearCrossEntropyLoss: transformers.LigerFusedLinearCrossEntropyLoss,
}
CLASS_WEIGHTS = torch.linspace(0.2, 2, 37)
REPORTS = {"return_z_loss": True, "return_token_accuracy": True, "return_predicted_tokens": True}


def a_head(width, vocabulary=37):
    generator = torch.Generator().manual_seed(width)
    shapes = (6, width), (vocabulary, width), (vocabulary,)
    return [0.5 * torch.randn(shape, generator=generator) for shape in shapes]


def labels(ignored=-100):
    likeliest = linear(*a_head(16)).argmax(1)
    return torch.tensor([3, ignored, likeliest[2], 36, ignored, likeliest[5]])


def run(call, head=None):
    leaves = [x.clone().requires_grad_() for x in head or a_head(16)]
    out = call(*leaves)
    results = [out] if torch.is_tensor(out) else out if type(out) is tuple else vars(out).values()
    loss, *rest = results
    upstream = torch.linspace(3, 1, loss.numel()).view(loss.shape)
    return loss, rest, torch.autograd.grad(loss, leaves, upstream, allow_unused=True)


def assert_agrees(ours, options, call):
    assert_same(*(run(lambda *x, c=cls: call(c(**options), *x)) for cls in (ours, ORIGINALS[ours])))


@pytest.mark.parametrize(
    ("options", "teacher_vocabulary"),
    [
        ({}, 37),
        ({"beta": 0.0, "weight_hard_loss": 0.0, "temperature": 2.0}, 37),
        ({"beta": 1.0, "weight_soft_loss": 0.0, "return_soft_hard_loss": True}, 37),
        ({"beta": 0.2, "weight_hard_loss": 0.3, "temperature": 2.0, "ignore_index": 5}, 37),
        ({"temperature": 2.0, "return_soft_hard_loss": True}, 40),
    ],
)
def test_the_chunked_jsd_loss_agrees(options, teacher_vocabulary):
    *teacher, teacher_bias = a_head(24, teacher_vocabulary)
    targets = labels(options.get("ignore_index", -100))
    assert_agrees(
        liger.LigerFusedLinearJSDLoss,
        options | {"compiled": False},
        lambda loss, x, w, b: loss(x, w, *teacher, targets, b, teacher_bias),
    )


@pytest.mark.parametrize(("beta", "targets"), [(0.0, None), (0.2, labels(5)), (1.0, labels(5))])
def test_the_triton_jsd_agrees(beta, targets):
    """With the chunked loss, which has the same formula and runs on the CPU."""
    teacher, options = a_head(24)[:2], {"ignore_index": 5, "temperature": 2.0}
    ours = liger.LigerFusedLinearJSD(beta, **options)
    theirs = chunked_loss.LigerFusedLinearJSDLoss(0.0, 1.0, beta, compiled=False, **options)
    every = torch.zeros(6, dtype=torch.long) if targets is None else targets
    assert_same(
        run(lambda x, w, _: ours(x, w, *teacher, targets)),
        run(lambda x, w, _: theirs(x, w, *teacher, every)),
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ce_weight": CLASS_WEIGHTS, "ignore_index": 5},
        {"label_smoothing": 0.2, "lse_square_scale": 0.1},
        {
            "label_smoothing": 0.2,
            "lse_square_scale": 0.1,
            "ce_weight": CLASS_WEIGHTS,
            "use_token_scaling": True,
            **REPORTS,
        },
    ],
    ids=["plain", "weighted", "smoothed", "everything"],
)
def test_cross_entropy_agrees(options, reduction):
    targets = labels(options.get("ignore_index", -100))
    assert_agrees(
        liger.LigerFusedLinearCrossEntropyLoss,
        options | {"reduction": reduction},
        lambda loss, x, w, b: loss(w, x, targets, b),
    )


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_cross_entropy_follows_the_formula_under_autocast_and_ignores_padding(softcap):
    """Liger's softcap needs a GPU."""
    head, targets = [x.bfloat16().float() for x in a_head(16)], labels()
    options = {"label_smoothing": 0.2}

    def formula(*head):
        z = linear(*head) if softcap is None else softcap * (linear(*head) / softcap).tanh()
        z_loss = 0.1 * z.logsumexp(1)[targets >= 0].square().mean()
        return cross_entropy(z, targets, CLASS_WEIGHTS, **options) + z_loss

    expected = run(formula, head)
    loss = liger.LigerFusedLinearCrossEntropyLoss(
        CLASS_WEIGHTS, lse_square_scale=0.1, softcap=softcap, **options
    )
    head[0][targets < 0] = math.nan
    assert_same(run(lambda x, w, b: loss(w, x, targets, b), head), expected)
    with torch.autocast("cpu"):
        assert_same(loss(head[1], head[0], targets, head[2]), expected[0])
    assert loss(head[1], head[0], torch.full((6,), -100)) == 0


def test_sample_below_changes_only_the_gradient():
    head = a_head(16, 256)

    def results(**options):
        loss = liger.LigerFusedLinearCrossEntropyLoss(**options)
        return run(lambda x, w, b: loss(w, x, labels(), b), head)

    assert_same(results(sample_below=0.25)[0], results()[0])
    assert_sampled(lambda: results(sample_below=0.25)[2], results()[2])


@pytest.mark.parametrize("ours", ORIGINALS)
def test_same_arguments_and_attributes(ours):
    for method in ("__init__", "forward"):
        names = [
            [
                name
                for name in inspect.signature(getattr(cls, method)).parameters
                if name != "sample_below"
            ]
            for cls in (ours, ORIGINALS[ours])
        ]
        assert names[0] == names[1]
    assert vars(ORIGINALS[ours]()).items() <= vars(ours()).items()
    # Any other method of Liger's would be one that a subclass could override in vain.
    methods = {name for name, x in vars(ORIGINALS[ours]).items() if callable(x)}
    assert methods == {"__init__", "forward"}


def test_a_subclass_overrides_options_and_forward():
    def annealed(base):
        class Annealed(base):
            temperature = property(lambda self: 4 / self.calls, lambda self, _: None)
            calls = 0

            def forward(self, *operands):
                self.calls += 1
                self.beta = 1 / self.calls
                return 2 * super().forward(*operands)

        loss = Annealed(compiled=False)
        return [run(lambda x, w, _: loss(x, w, *a_head(24)[:2], labels())) for _ in range(2)]

    assert_same(
        annealed(liger.LigerFusedLinearJSDLoss), annealed(chunked_loss.LigerFusedLinearJSDLoss)
    )


def test_a_subclass_of_cross_entropy_changes_options_between_calls():
    def smoothed(base):
        class Smoothed(base):
            def forward(self, weight, hidden, targets):
                self.label_smoothing += 0.1
                self.reduction, self.ignore_index = "sum", 5
                return super().forward(weight, 2 * hidden, targets)

        loss = Smoothed()
        return [run(lambda x, w, _: loss(w, x, labels(5))) for _ in range(2)]

    ours = liger.LigerFusedLinearCrossEntropyLoss
    assert_same(smoothed(ours), smoothed(ORIGINALS[ours]))


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (liger.LigerFusedLinearJSDLoss, {"beta": 2}, "beta must be between 0 and 1"),
        (liger.LigerFusedLinearJSD, {"temperature": 0}, "temperature must be above 0"),
        (liger.LigerFusedLinearCrossEntropyLoss, {"reduction": "batchmean"}, "reduction must be"),
        (liger.LigerFusedLinearCrossEntropyLoss, {"label_smoothing": 2}, "label_smoothing must"),
    ],
)
def test_bad_options(cls, options, message):
    with pytest.raises(ValueError, match=message):
        cls(**options)
