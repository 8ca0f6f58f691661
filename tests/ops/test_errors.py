"""Bad input is refused with the argument's name. What only a sync could check gives NaN."""

import math

import pytest
import torch

import rlfuse
from rlfuse.ops import _inputs
from support.accuracy import run

X, FLAT = torch.zeros(2, 3), torch.zeros(6)
IDS, W = torch.zeros(2, dtype=torch.long), torch.zeros(5, 3)
KL = rlfuse.KLPenalty(coef=1.0)

BAD_CALLS = {
    "logits must be a tensor, got list": lambda: rlfuse.token_logprobs([1.0], IDS),
    "logits must be float32.*got torch.int64": lambda: rlfuse.token_logprobs(X.long(), IDS),
    "logits must be a dense": lambda: rlfuse.token_logprobs(X.to_sparse(), IDS),
    "logits must have a non-empty": lambda: rlfuse.token_logprobs(X[:, :0], IDS),
    "targets must be an integer": lambda: rlfuse.token_logprobs(X, IDS.float()),
    r"targets must have shape \[2\], got \[1\]": lambda: rlfuse.token_logprobs(X, IDS[:1]),
    "targets must be on cpu.*got meta": lambda: rlfuse.token_logprobs(X, IDS.to("meta")),
    r"targets must be in \[0, 3\).*got 3": lambda: rlfuse.token_logprobs(X, IDS + 3),
    r"targets must be in \[0, 5\).*got -1": lambda: rlfuse.linear_logprobs(X, W, IDS - 1),
    r"targets must be in \[0, 5\).*got 5": lambda: rlfuse.linear_policy_loss(
        X.clone().requires_grad_(), W, IDS + 5, None, X[:, 0]
    ),
    "mask must have shape": lambda: rlfuse.token_logprobs(X, IDS, X),
    "temperature must be greater than 0": lambda: rlfuse.token_logprobs(X, IDS, temperature=0),
    "softcap must be finite": lambda: rlfuse.token_logprobs(X, IDS, softcap=math.nan),
    "logit_scale must be a number": lambda: rlfuse.token_logprobs(X, IDS, logit_scale="2"),
    "entropy must be True or False": lambda: rlfuse.token_logprobs(X, IDS, entropy="no"),
    "process_group must be": lambda: rlfuse.token_logprobs(X, IDS, process_group="world"),
    "ref_logits must have shape": lambda: rlfuse.full_kl(X, W),
    "weight must be torch.float32": lambda: rlfuse.linear_logprobs(X, W.half(), IDS),
    "bias must have shape": lambda: rlfuse.linear_logprobs(X, W, IDS, bias=FLAT),
    "chunk_bytes must be at least 1": lambda: rlfuse.linear_logprobs(X, W, IDS, chunk_bytes=0),
    "reduction must not be 'none'": lambda: rlfuse.linear_policy_loss(
        X, W, IDS, None, X[:, 0], reduction="none"
    ),
    r"logprobs must have shape \[B, T\] or": lambda: rlfuse.policy_loss(X[None], None, X),
    "old_logprobs must have shape": lambda: rlfuse.policy_loss(X, X[:1], X),
    r"advantages must have shape.*got \[3\]": lambda: rlfuse.policy_loss(X, X, X[0]),
    r"advantages must have shape.*got \[2\]": lambda: rlfuse.policy_loss(
        FLAT, None, X[:, 0], cu_seqlens=torch.tensor([0, 2, 6])
    ),
    "ref_logprobs must be given": lambda: rlfuse.policy_loss(X, X, X, kl=KL),
    "kl must be a KLPenalty": lambda: rlfuse.policy_loss(X, X, X, ref_logprobs=X, kl=0.1),
    "objective must be an instance": lambda: rlfuse.policy_loss(X, X, X, objective=rlfuse.PPO),
    "objective's result must have shape": lambda: rlfuse.policy_loss(
        X, X, X, objective=lambda t: t.ratio.sum()
    ),
    "reduction must be one of.*got 'mean'": lambda: rlfuse.policy_loss(X, X, X, reduction="mean"),
    "denominator must be at least 0, got -1": lambda: rlfuse.policy_loss(X, X, X, denominator=-1),
    "denominator must be at least 0, got -2": lambda: rlfuse.policy_loss(
        X, X, X, denominator=torch.tensor(-2)
    ),
    "denominator must be a number or": lambda: rlfuse.policy_loss(X, X, X, denominator=FLAT),
    "denominator must be None": lambda: rlfuse.policy_loss(
        X, X, X, reduction="none", denominator=2
    ),
    "with cu_seqlens, logprobs must": lambda: rlfuse.policy_loss(X, X, X, cu_seqlens=IDS),
    "cu_seqlens must have shape": lambda: rlfuse.gae(FLAT, FLAT, cu_seqlens=IDS[:1]),
    "estimator must be one of 'k1'": lambda: rlfuse.token_kl(X, X, estimator="k4"),
    "old_values must be given": lambda: rlfuse.value_loss(X, X, clip=0.2),
    "dual_clip must be greater than 1": lambda: rlfuse.PPO(dual_clip=1.0),
    "max_ratio must be at least 1 \\+ clip_high": lambda: rlfuse.PPO(max_ratio=1.1),
    "clip_low must be at least 0": lambda: rlfuse.GSPO(clip_low=-0.1),
    "level must be one of": lambda: rlfuse.CISPO(level="batch"),
    "divergence must be one of": lambda: rlfuse.DPPO(divergence="js"),
    "ratio_weighted must be False with": lambda: rlfuse.KLPenalty(
        coef=1, estimator="k3+", ratio_weighted=True
    ),
    "tau must be greater than 0": lambda: rlfuse.ADPO(tau=0),
    r"rewards must have shape \[B\]": lambda: rlfuse.group_advantages(X, 2),
    r"rewards must have shape \[2\]": lambda: rlfuse.adpo_loss(X, X, FLAT, 2),
    "objective must be an ADPO": lambda: rlfuse.adpo_loss(X, X, X[:, 0], 2, objective=rlfuse.PPO()),
    r"groups must have shape \[6\]": lambda: rlfuse.group_advantages(FLAT, ["a"]),
    "groups must be an integer tensor, got": lambda: rlfuse.group_advantages(FLAT, FLAT),
    "groups must be an integer tensor, a list": lambda: rlfuse.group_advantages(FLAT, "aabbcc"),
    "groups must hold hashable": lambda: rlfuse.group_advantages(FLAT[:2], list(IDS)),
    "groups must be at least 1": lambda: rlfuse.group_advantages(FLAT, 0),
    "gamma must be at most 1": lambda: rlfuse.gae(X, X, gamma=1.5),
    "next_values must be given": lambda: rlfuse.gae(X, X, truncated=X),
    "max_ratio must be at least 3": lambda: rlfuse.importance_weights(X, X, min_ratio=3),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_names_its_cause(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_CALLS[message]()


PACKED = {
    "policy_loss": lambda x, cu: rlfuse.policy_loss(x, None, x, cu_seqlens=cu).loss,
    "unreduced": lambda x, cu: rlfuse.value_loss(x, x * 2, reduction="none", cu_seqlens=cu).loss,
    "adpo_loss": lambda x, cu: rlfuse.adpo_loss(x, None, x[:3], 3, cu_seqlens=cu).loss,
    "gae": lambda x, cu: rlfuse.gae(x, x, cu_seqlens=cu)[0],
    "importance_weights": lambda x, cu: rlfuse.importance_weights(x, x, cu_seqlens=cu).weights,
}
BAD_BOUNDS = [[1, 2, 4, 6], [0, 2, 4, 5], [0, 5, 3, 6], [0, 2, 4, 10**9], [0, -(10**9), 4, 6]]


@pytest.mark.parametrize("op", PACKED.values(), ids=PACKED)
@pytest.mark.parametrize("bounds", BAD_BOUNDS, ids=str)
def test_bad_bounds_raise_on_the_cpu(op, bounds):
    with pytest.raises(ValueError, match="cu_seqlens must run from 0 to the number of tokens, 6"):
        op(FLAT, torch.tensor(bounds))


@pytest.fixture
def unchecked(monkeypatch):
    """As on a GPU, where the host does not look at values."""
    monkeypatch.setattr(_inputs, "on_host", lambda x: False)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("op", PACKED.values(), ids=PACKED)
@pytest.mark.parametrize("bounds", BAD_BOUNDS, ids=str)
def test_unchecked_bad_bounds_give_nan(backend, op, bounds):
    for result in run(lambda x: op(x, torch.tensor(bounds)), torch.randn(6)):
        assert result.isnan().all()


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("target", [-1, 9, 2**32, -(2**62)])
def test_an_unchecked_bad_target_gives_nan(backend, target):
    logprobs = rlfuse.token_logprobs(torch.zeros(2, 9), torch.tensor([target, 0])).logprobs
    assert logprobs.isnan().tolist() == [True, False]


@pytest.mark.usefixtures("unchecked")
def test_an_unchecked_negative_denominator_gives_nan(backend):
    x = torch.ones(2)
    assert rlfuse.policy_loss(x, x, x, denominator=torch.tensor(-1.0)).loss.isnan()
