import math
from dataclasses import dataclass

import pytest
import torch

import rlfuse
from support.accuracy import assert_accurate, assert_identical, assert_same, run
from support.batches import REDUCTIONS, THETA, HeadBatch, flatten

MIS = rlfuse.MIS(min_ratio=0.7, max_ratio=1.5)
# Each objective's weight, as a function of the ratio.
WEIGHTS = {
    "mis": (MIS, lambda r: r * ((r >= 0.7) & (r <= 1.5))),
    "reinforce": (rlfuse.Reinforce(), torch.ones_like),
    "truncated": (rlfuse.CISPO(clip_low=None, clip_high=0.25), lambda r: r.clamp(max=1.25)),
}


@dataclass
class Sampled:
    h: HeadBatch
    old: torch.Tensor
    centering: rlfuse.ScoreCentering

    @classmethod
    def of(cls, h, k=4):
        logits = h.hidden @ h.weight.T
        q = (logits + 0.5 * torch.randn(logits.shape)).log_softmax(2)
        top = q.topk(k)
        old = q.gather(2, h.targets[..., None])[..., 0]
        return cls(h, old, rlfuse.ScoreCentering(top.indices, top.values))

    def fused(self, hidden, weight, **options):
        b, options = self.h.tokens, {"objective": MIS, "centering": self.centering} | options
        return rlfuse.linear_policy_loss(
            hidden, weight, self.h.targets, self.old, b.advantages, b.mask, **options
        )

    def in_two_steps(self, hidden, weight, head=(), **options):
        b, options = self.h.tokens, {"objective": MIS, "centering": self.centering} | options
        head = dict(head, score_ids=options["centering"].ids)
        s = rlfuse.linear_logprobs(hidden, weight, self.h.targets, b.mask, **head)
        return rlfuse.policy_loss(
            s.logprobs, self.old, b.advantages, b.mask, scored=s.scored, **options
        )


@pytest.mark.parametrize("name", WEIGHTS)
def test_both_ops_match_the_formula_in_float64(backend, name):
    s, (objective, w) = Sampled.of(HeadBatch.random(rows=3, width=5)), WEIGHTS[name]
    b = s.h.tokens

    def plain(hidden, weight):
        log_p = (hidden @ weight.T).log_softmax(2)
        drawn, listed = (log_p.gather(2, x) for x in (s.h.targets[..., None], s.centering.ids))
        with torch.no_grad():
            p, q = listed.exp(), s.centering.logprobs.to(hidden.dtype).exp()
            rho = (1 - q.sum(2, keepdim=True)) / (1 - p.sum(2, keepdim=True))
            c, own = q * w(p / q) - rho * w(1 / rho) * p, w((drawn[..., 0] - s.old).exp())
        losses = -b.advantages * b.weights * (own * drawn[..., 0] - (c * listed).sum(2))
        return losses[b.mask].mean(), q.sum(2)[b.mask].mean()

    for op, more in ((s.fused, {"chunk_bytes": 6 * 67 * 4}), (s.in_two_steps, {})):

        def ours(hidden, weight, op=op, more=more):
            out = op(hidden, weight, objective=objective, token_weights=b.weights, **more)
            return out.loss, out.metrics["sampler_mass"]

        assert_accurate(ours, plain, s.h.hidden, s.h.weight, scale=2)


@pytest.mark.parametrize("listed", [3, 9])
@pytest.mark.parametrize(
    "objective",
    [
        *(objective for objective, _ in WEIGHTS.values()),
        rlfuse.PPO(dual_clip=1.5),
        rlfuse.PPO(clip_low=torch.tensor(0.05), clip_high=torch.tensor(0.1)),
        rlfuse.SAPO(),
    ],
)
def test_the_gradient_has_mean_zero_under_the_sampler(objective, listed):
    """Each of the nine rows draws another token, and is weighted by that token's probability."""
    logits, change = torch.linspace(1, -1, 9).double(), torch.full((9,), -0.3).double()
    change[:listed] = torch.linspace(-1.5, 1, listed)
    q = (logits + change).log_softmax(0)
    top = rlfuse.ScoreCentering(torch.arange(listed).expand(9, -1), q[:listed].expand(9, -1))

    def mean_gradient(advantage, centering):
        def loss(z):
            ids = centering and centering.ids
            s = rlfuse.token_logprobs(z.expand(9, 9), torch.arange(9), score_ids=ids)
            options = {"centering": centering, "scored": s.scored, "token_weights": q.exp()}
            advantages = torch.full_like(q, advantage)
            return rlfuse.policy_loss(
                s.logprobs, q, advantages, objective=objective, **options
            ).loss

        return run(loss, logits)[1].abs().max()

    assert max(mean_gradient(x, None) for x in (1.0, -1.0)) > 1e-4
    assert max(mean_gradient(x, top) for x in (1.0, -1.0)) < 1e-15


@pytest.mark.triton
@pytest.mark.parametrize(
    ("objective", "correction"),
    [
        (rlfuse.MIS(), {"low": 0.5, "high": 5.0}),
        (rlfuse.Reinforce(), None),
        (rlfuse.CISPO(clip_low=None, clip_high=1), {"high": 2.0, "outside": "clamp"}),
        (rlfuse.PPO(dual_clip=3), {"low": 0.8, "high": 1.2, "sign": "ppo"}),
    ],
)
def test_the_gradient_is_ligers(objective, correction):
    liger = pytest.importorskip("liger_kernel.ops.fused_linear_score_centering")
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        s = Sampled.of(HeadBatch.random(rows=3, width=5))
    b, top = s.h.tokens, s.centering
    b.advantages = b.rewards
    rest = s.h.targets, b.mask, b.rewards, s.old, top.ids, top.logprobs, None, True
    correction = correction and liger.ISCorrection(**correction)

    def theirs(hidden, weight):
        function = liger.LigerFusedLinearScoreCenteringFunction
        return function.apply(hidden, weight, *rest, correction, 1.0, 1e-6, None, None)[0]

    ours = run(lambda *x: s.fused(*x, objective=objective).loss, s.h.hidden, s.h.weight)
    assert_same(ours[1:], run(theirs, s.h.hidden, s.h.weight)[1:], ulps=32)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_the_fused_op_keeps_three_matmuls_with_every_option(reduction):
    s = Sampled.of(HeadBatch.random(rows=4, width=5))
    b = s.h.tokens
    head = {"temperature": 0.5 + b.weights, "softcap": 5.0, "bias": s.h.bias}
    options = {"reduction": reduction, "ref_logprobs": b.ref, "kl": rlfuse.KLPenalty(coef=0.2)}
    options["objective"] = rlfuse.PPO(clip_high=b.weights / 4)

    def packed(hidden, weight):
        top = rlfuse.ScoreCentering(*(x.flatten(0, 1) for x in vars(s.centering).values()))
        own = options | head | {"centering": top, "cu_seqlens": torch.arange(5) * 5}
        own |= {name: own[name].flatten() for name in ("temperature", "ref_logprobs")}
        own["objective"] = rlfuse.PPO(clip_high=b.weights.flatten() / 4)
        tokens = (x.flatten() for x in (s.h.targets, s.old, b.advantages, b.mask))
        loss = rlfuse.linear_policy_loss(hidden.flatten(0, 1), weight, *tokens, **own).loss
        assert "linear_policy_loss" in str(loss.grad_fn.next_functions)
        return loss

    expected = run(lambda *x: s.in_two_steps(*x, head, **options).loss, s.h.hidden, s.h.weight)
    assert_same(run(packed, s.h.hidden, s.h.weight), expected, scale=2)


def test_a_sampled_gradient_is_that_of_the_two_steps():
    s = Sampled.of(HeadBatch.peaked())

    def seeded(function):
        torch.manual_seed(3)
        return run(lambda *x: function(*x).loss, s.h.hidden, s.h.weight)

    ours = seeded(lambda *x: s.fused(*x, sample_below=THETA))
    assert_same(ours, seeded(lambda *x: s.in_two_steps(*x, {"sample_below": THETA})), scale=2)
    assert (ours[2] == 0).all(1).float().mean() > 0.5


def test_a_kept_set_that_is_all_listed_has_no_tail():
    s = Sampled.of(HeadBatch.random())
    b, ids = s.h.tokens, s.centering.ids
    s.h.targets, log_q = ids[..., 1], s.centering.logprobs.log_softmax(2)
    s.old, s.centering = log_q[..., 1], rlfuse.ScoreCentering(ids, log_q)

    def plain(hidden, weight):
        log_p = (hidden @ weight.T).gather(2, ids).log_softmax(2)
        return (-b.advantages * (log_p[..., 1] - (log_q.exp() * log_p).sum(2)))[b.mask].mean()

    def ours(hidden, weight):
        return s.fused(hidden, weight, objective=rlfuse.Reinforce(), support=ids).loss

    assert_accurate(ours, plain, s.h.hidden, s.h.weight, scale=2)


@pytest.mark.parametrize("op", ["fused", "in_two_steps"])
def test_padding_repeats_and_the_mask_change_nothing_and_a_live_nan_shows(op):
    s = Sampled.of(HeadBatch.random())
    (ids, logprobs), live = vars(s.centering).values(), s.h.tokens.mask[..., None]

    def using(ids, logprobs):
        top = rlfuse.ScoreCentering(ids, logprobs)
        return run(lambda x: flatten(getattr(s, op)(x, s.h.weight, centering=top)), s.h.hidden)

    more_ids = torch.cat([ids, ids[..., :1] * 0 - 1, ids[..., :1], ids[..., :1] * 0 + 5], 2)
    more = torch.cat([logprobs, logprobs[..., :2] * math.nan, logprobs[..., :1] * 0 - 9999], 2)
    padded = using(more_ids.where(live, 10**6), more.where(live, math.nan))
    assert_same(padded, using(ids, logprobs), scale=1)
    logprobs[(*live.nonzero()[0],)] = math.nan
    assert using(ids, logprobs)[0].isnan()


def test_on_policy_is_reinforce():
    s = Sampled.of(HeadBatch.random())
    s.old = None
    first, second = (
        run(lambda x, o=objective: s.fused(x, s.h.weight, objective=o).loss, s.h.hidden)[1:]
        for objective in (rlfuse.GSPO(), rlfuse.Reinforce())
    )
    assert_identical(first, second)


X, IDS = torch.zeros(2, 3), torch.zeros(2, 3, 1, dtype=torch.long)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": rlfuse.GSPO()}, "centering needs a built-in objective"),
        ({"objective": rlfuse.DRO(beta=1)}, "centering needs a built-in objective"),
        ({"objective": lambda t: t.ratio}, "centering needs a built-in objective"),
        ({"scored": None}, "centering needs scored"),
        ({"centering": None}, "centering needs scored"),
        ({"scored": X}, r"scored must have shape \[2, 3, 1\]"),
        ({"centering": (IDS, X)}, "centering must be a ScoreCentering"),
        ({"centering": rlfuse.ScoreCentering(IDS[0], X)}, "centering.ids must have shape"),
        ({"centering": rlfuse.ScoreCentering(IDS, X)}, "centering.logprobs must have shape"),
        ({"centering": rlfuse.ScoreCentering(X[..., None], IDS)}, "ids must be an integer tensor"),
    ],
)
def test_bad_input_is_named(options, message):
    good = {"centering": rlfuse.ScoreCentering(IDS, X[..., None]), "scored": X[..., None]}
    with pytest.raises((ValueError, TypeError), match=message):
        rlfuse.policy_loss(X, X, X, **good | options)
