import dataclasses
import math

import pytest
import torch

import rlfuse
from rlfuse.ops import _inputs
from support import oracle
from support.accuracy import assert_accurate, assert_same, run
from support.batches import REDUCTIONS, Batch, HeadBatch, flatten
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


def test_metrics_are_the_functions_own_or_absent():
    def counting(t):
        free, held = -t.advantages * t.ratio, -t.advantages * t.ratio.clamp(0.8, 1.2)
        metrics = {"clip_fraction": held > free, "log": t.mask.log(), "top": t.ratio.max(), "n": 3}
        return ppo(t), metrics

    b = Batch.random(4, 13)
    own, silent, built_in = (
        rlfuse.policy_loss(b.logprobs.requires_grad_(), b.old, b.advantages, b.mask, objective=x)
        for x in (counting, ppo, rlfuse.PPO())
    )
    assert set(silent.metrics) == {"live_tokens", "live_sequences", "approx_kl"}
    assert own.loss == silent.loss
    assert own.metrics["clip_fraction"] == built_in.metrics["clip_fraction"] > 0
    assert (own.metrics["log"], own.metrics["n"]) == (0, 3)
    assert own.metrics["top"] == (b.logprobs - b.old)[b.mask].max().exp()
    assert all(x.dim() == 0 and not x.requires_grad for x in own.metrics.values())


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("linear", [False, True])
def test_a_function_reads_the_entropy_the_reference_and_extras(linear, packed):
    h = HeadBatch.random(rows=4, width=5)
    b, turns = h.tokens, torch.randint(3, (4, 5))

    def formula(lp, entropy, ref, by_token, by_row, turn, gain):
        scale = torch.tensor([1.0, -2.0, 0.5])[turn] * gain
        return scale * by_token * lp * entropy + by_row * (lp - ref) ** 2

    def objective(t):
        extras = map(t.extra, ("by token", "by row", "turn", "gain"))
        return formula(t.logprobs, t.entropy, t.ref_logprobs, *extras)

    def lay(x, filler=math.nan):
        x = x.masked_fill(~b.mask, filler)
        return x.flatten() if packed else x

    def ours(hidden, gain):
        hidden, targets = hidden.flatten(0, 1) if packed else hidden, lay(h.targets, -100)
        by_row = b.rewards[:, None] if packed else b.rewards
        extras = {"by token": lay(b.weights), "by row": by_row, "turn": lay(turns, 9), "gain": gain}
        options = {"objective": objective, "ref_logprobs": lay(b.ref), "extras": extras}
        options["cu_seqlens"] = torch.arange(5) * 5 if packed else None
        if linear:
            return rlfuse.linear_policy_loss(
                hidden, h.weight, targets, None, by_row, **options
            ).loss
        s = rlfuse.linear_logprobs(hidden, h.weight, targets, entropy=True)
        return rlfuse.policy_loss(
            s.logprobs, None, by_row, s.mask, entropy=s.entropy, **options
        ).loss

    def plain(hidden, gain):
        scores = oracle.token_logprobs(hidden @ h.weight.T.to(hidden.dtype), h.targets)
        return formula(*scores, b.ref, b.weights, b.rewards[:, None], turns, gain)[b.mask].mean()

    assert_accurate(ours, plain, h.hidden, torch.tensor(0.7), scale=4)


@pytest.mark.parametrize(
    ("objective", "options", "message"),
    [
        (lambda t: t.entropy, {}, "reads entropy, which the loss was not given"),
        (lambda t: t.ref_logprobs, {}, "reads ref_logprobs"),
        (lambda t: t.extra("b"), {"extras": {"a": torch.ones(2)}}, r"'b', but extras has \['a'"),
        (ppo, {"extras": {"a": torch.ones(3)}}, r"extras\['a'\] must have shape \[2, 3\]"),
        (ppo, {"extras": {"a": 1.0}}, "must be a tensor"),
        (ppo, {"extras": torch.ones(2)}, "extras must be a dict"),
        (ppo, {"entropy": torch.ones(2)}, "entropy must have shape"),
        (lambda t: (t.ratio, t.ratio), {}, "metrics must be a dict"),
        (lambda t: (t.ratio, {"a": t.ratio[0]}), {}, "metric 'a' must be a number or have"),
        (lambda t: (t.ratio, {"live_tokens": 1}), {}, "need names other than"),
        (rlfuse.PPO(clip_low=torch.ones(3)), {}, "clip_low must have shape"),
        (
            rlfuse.GMPO(clip_low=torch.tensor([1, -0.5])),
            {},
            "clip_low must be at least 0, got -0.5",
        ),
        (rlfuse.PPO(dual_clip=torch.tensor(0.5)), {}, "dual_clip must be at least 1"),
        (rlfuse.PPO(clip_high=torch.ones(2), max_ratio=1.5), {}, "at most max_ratio - 1, got 1"),
    ],
)
def test_bad_input_is_named(objective, options, message):
    x = torch.zeros(2, 3)
    with pytest.raises((ValueError, TypeError), match=message):
        rlfuse.policy_loss(x, x, x, objective=objective, **options)


CLIPPED = {name: x for name, x in oracle.OBJECTIVES.items() if hasattr(x, "clip_high")}


@pytest.mark.parametrize("by_token", [False, True])
@pytest.mark.parametrize("objective", CLIPPED.values(), ids=CLIPPED)
def test_a_tensor_gives_each_token_its_own_clip(objective, by_token):
    b = Batch.random(6, 40)
    by_token &= not isinstance(objective, rlfuse.GMPO)  # whose clips enter the sequence's mean
    picked = torch.rand(6, 40) < 0.5 if by_token else (torch.arange(6) % 2 == 0)[:, None]
    clips = {"clip_low": 0.5, "clip_high": 0.0001}
    clips |= {"dual_clip": 1.125} if isinstance(objective, rlfuse.PPO) else {}
    tensors = {
        name: torch.where(picked, x, getattr(objective, name) or math.inf)
        for name, x in clips.items()
    }
    if by_token:
        tensors = {name: x.masked_fill(~b.mask, -1) for name, x in tensors.items()}

    def losses(op, lp, **changes):
        changed = dataclasses.replace(objective, **changes)
        return op(lp, b.old, b.advantages, b.mask, objective=changed, reduction="none").loss

    def expected(lp):
        ones, others = (losses(oracle.policy_loss, lp, **x) for x in (clips, {}))
        assert not ones.equal(others)
        return torch.where(picked, ones, others)

    if isinstance(objective, rlfuse.GMPO):
        b.advantages = b.advantages[:, :1]
    assert_accurate(lambda lp: losses(rlfuse.policy_loss, lp, **tensors), expected, b.logprobs)


def test_tensor_clips_keep_their_metrics_and_the_fused_head(backend):
    h = HeadBatch.random(rows=4, width=6)
    b, high = h.tokens, torch.rand(4, 6) / 4
    objective = rlfuse.PPO(clip_low=torch.tensor(0.1), clip_high=high)

    def ours(x):
        options = {"objective": objective, "chunk_bytes": 5 * 67 * 4, "token_weights": b.weights}
        out = rlfuse.linear_policy_loss(
            x, h.weight, h.targets, b.old, b.advantages, b.mask, **options
        )
        assert "linear_policy_loss" in str(out.loss.grad_fn.next_functions)
        return out.loss, out.metrics["clip_fraction_high"]

    def plain(x):
        ratio = (oracle.token_logprobs(x @ h.weight.T.to(x.dtype), h.targets)[0] - b.old).exp()
        held = ratio.clamp(min=0.9).clamp(max=1 + high)
        losses = b.weights * torch.maximum(-b.advantages * ratio, -b.advantages * held)
        return losses[b.mask].mean(), ((ratio > 1 + high) & (b.advantages > 0))[
            b.mask
        ].float().mean()

    for _ in range(2):
        assert assert_accurate(ours, plain, h.hidden, scale=1)[1] > 0
        high /= 8


def test_a_tensor_clips_values_too():
    b = Batch.random(2, 30)

    def using(clip):
        options = {"old_values": b.old, "clip": clip}
        return run(lambda v: flatten(rlfuse.value_loss(v, b.ref, b.mask, **options)), b.logprobs)

    assert_same(using(torch.full((2,), 0.125)), using(0.125))


@pytest.mark.parametrize("bad", [math.nan, -0.1])
def test_a_clip_that_is_nan_or_cannot_be_checked_reaches_the_loss(monkeypatch, bad):
    monkeypatch.setattr(_inputs, "on_host", lambda x: math.isnan(bad))
    x, objective = torch.zeros(2), rlfuse.PPO(clip_low=torch.tensor([0.2, bad]))
    loss, gradient = run(lambda lp: rlfuse.policy_loss(lp, x, x + 1, objective=objective).loss, x)
    assert loss.isnan()
    assert gradient.isnan().tolist() == [False, True]
