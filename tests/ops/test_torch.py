"""The ops among PyTorch's other features."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import rlfuse
from rlfuse.ops import _library
from support.accuracy import assert_identical, assert_same, run
from support.batches import HeadBatch, flatten
from support.counting import Work

KL = rlfuse.KLPenalty(coef=0.1)
ADPO = rlfuse.ADPO(beta_anchor_kl=0.1)


def custom(t):
    return -t.advantages * t.sequence_mean(t.ratio)


def packed(x, b, **options):
    flat = [y.flatten() for y in (x, b.old, b.advantages, b.mask)]
    bounds = torch.arange(x.shape[0] + 1) * x.shape[1]
    return flatten(rlfuse.policy_loss(*flat, cu_seqlens=bounds, **options))


def both(scores):
    return [scores.logprobs, scores.entropy]


# Functions of a `[B, T]` or `[B, T, H]` leaf and a HeadBatch.
TOKEN_OPS = {
    "policy_loss": lambda x, h: flatten(
        rlfuse.policy_loss(
            x,
            h.tokens.old,
            h.tokens.advantages,
            h.tokens.mask,
            ref_logprobs=h.tokens.ref,
            kl=rlfuse.KLPenalty(coef=0.1),
            objective=rlfuse.PPO(dual_clip=3.0),
            denominator=h.tokens.mask.sum(),
        )
    ),
    "packed": lambda x, h: packed(x, h.tokens, objective=rlfuse.GSPO(), reduction="none"),
    "custom": lambda x, h: flatten(
        rlfuse.policy_loss(x, h.tokens.old, h.tokens.rewards, objective=custom)
    ),
    "packed custom": lambda x, h: packed(x, h.tokens, objective=custom),
    "token_kl": lambda x, h: [rlfuse.token_kl(x, h.tokens.ref, h.tokens.mask)],
    "value_loss": lambda x, h: flatten(
        rlfuse.value_loss(x, h.tokens.ref, old_values=h.tokens.old, clip=0.2)
    ),
    "adpo_loss": lambda x, h: flatten(
        rlfuse.adpo_loss(x, h.tokens.old, h.tokens.rewards, h.tokens.groups * 0, objective=ADPO)
    ),
}
VOCABULARY_OPS = {
    "token_logprobs": lambda x, h: both(
        rlfuse.token_logprobs(
            x[:, 1:], h.targets[:, 1:] % 16, h.tokens.mask[:, 1:], entropy=True, softcap=9.0
        )
    ),
    "inplace": lambda x, h: [
        rlfuse.token_logprobs(x * 2, h.targets % 16, inplace_backward=True).logprobs
    ],
    "full_kl": lambda x, h: [rlfuse.full_kl(x, h.hidden.flip(2), h.tokens.mask)],
}
LINEAR_OPS = {
    "linear_logprobs": lambda x, h: both(
        rlfuse.linear_logprobs(x, h.weight, h.targets, h.tokens.mask, bias=h.bias, entropy=True)
    ),
    "linear_policy_loss": lambda x, h: flatten(
        rlfuse.linear_policy_loss(
            x, h.weight, h.targets, h.tokens.old, h.tokens.rewards, h.tokens.mask
        )
    ),
    "linear_adpo_loss": lambda x, h: flatten(
        rlfuse.linear_adpo_loss(x, h.weight, h.targets, None, h.tokens.rewards, 3)
    ),
}
CONSTANT_OPS = {
    "group_advantages": lambda x, h: [
        rlfuse.group_advantages(x[:, 0], h.tokens.groups * 0),
        rlfuse.group_advantages(x[:, 0], 2),
    ],
    "robust_weights": lambda x, h: [rlfuse.robust_weights(x[:, 0], h.tokens.groups)],
    "gae": lambda x, h: rlfuse.gae(x, h.tokens.ref, h.tokens.mask, gamma=0.9),
    "shaping": lambda x, h: [
        rlfuse.masked_whiten(x, h.tokens.mask),
        rlfuse.kl_penalized_rewards(h.tokens.rewards, x, h.tokens.ref, h.tokens.mask, kl=KL),
        rlfuse.importance_weights(x, h.tokens.old, h.tokens.mask).weights,
    ],
}
DIFFERENTIABLE = TOKEN_OPS | VOCABULARY_OPS | LINEAR_OPS
OPS = DIFFERENTIABLE | CONSTANT_OPS


def call(name, **shape):
    h = HeadBatch.random(**shape)
    leaf = h.hidden if name in VOCABULARY_OPS | LINEAR_OPS else h.tokens.logprobs
    return (lambda x: OPS[name](x, h)), leaf


class Registered(TorchDispatchMode):
    """Records the calls of rlfuse's registered ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "rlfuse":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


def test_every_registered_op_passes_opcheck(monkeypatch):
    with monkeypatch.context() as patch, Registered() as mode:
        patch.setattr(_library, "is_traced", lambda x: True)
        for name in OPS:
            run(*call(name))
    assert {op.name().split("::")[1] for op, _ in mode.calls} == set(torch.ops.rlfuse) - {"name"}
    for op, (lead, *rest) in mode.calls:
        rest = [x.detach() if isinstance(x, torch.Tensor) else x for x in rest]
        forward = not any(word in op.name() for word in ("backward", "gae", "group"))
        if "token_loss" in op.name():
            forward = rest[-2]
        torch.library.opcheck(op, (lead.detach().requires_grad_(forward), *rest))


@pytest.mark.parametrize("name", OPS)
def test_traces_without_a_break_at_any_shape(name):
    torch.compiler.reset()
    compiled = torch.compile(OPS[name], fullgraph=True, backend="aot_eager")
    for shape in [(3, 4), (5, 7)]:
        h = HeadBatch.random(*shape)
        leaf = h.hidden if name in VOCABULARY_OPS | LINEAR_OPS else h.tokens.logprobs
        expected = run(lambda x, h=h: OPS[name](x, h), leaf)
        assert_same(run(lambda x, h=h: compiled(x, h), leaf), expected)


def test_a_whole_step_compiles_with_inductor_and_options_may_change(backend):
    h = HeadBatch.random()
    b = h.tokens

    def step(hidden, coef):
        lp = rlfuse.token_logprobs(
            hidden @ h.weight.T, h.targets, b.mask, temperature=1 + coef
        ).logprobs
        advantages = rlfuse.group_advantages(b.rewards, b.groups * 0)
        options = {
            "ref_logprobs": b.ref,
            "kl": rlfuse.KLPenalty(coef=coef),
            "denominator": 10 * coef,
        }
        return rlfuse.policy_loss(lp, b.old, advantages, b.mask, **options).loss

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True)
    for coef in (0.1, 0.3):
        ours, expected = (run(lambda x, f=f, c=coef: f(x, c), h.hidden) for f in (compiled, step))
        assert_same(ours, expected, scale=1)


@pytest.mark.parametrize("name", [name for name in OPS if name not in LINEAR_OPS])
def test_autocast_changes_nothing(backend, name):
    function, leaf = call(name)
    with torch.autocast(backend.device, dtype=torch.bfloat16):
        ours = run(function, leaf)
    assert_identical(ours, run(function, leaf))


@pytest.mark.parametrize("name", OPS)
def test_inference_mode(backend, name):
    function, leaf = call(name)
    expected = function(leaf)
    with torch.inference_mode():
        assert_identical(function(leaf.clone()), expected)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(backend, name, reentrant):
    function, leaf = call(name)
    x, y = leaf.clone().requires_grad_(), leaf.clone().requires_grad_()
    checkpoint(lambda x: function(x)[0].sum(), x, use_reentrant=reentrant).backward()
    function(y)[0].sum().backward()
    assert_identical([x.grad], [y.grad])


@pytest.mark.parametrize("name", [name for name in DIFFERENTIABLE if name != "inplace"])
def test_retain_graph(backend, name):
    function, leaf = call(name)
    loss = 3 * function(leaf.requires_grad_())[0].sum()
    (first,) = torch.autograd.grad(loss, leaf, retain_graph=True)
    assert_identical(torch.autograd.grad(loss, leaf), [first.clone()])
    assert first.any()


@pytest.mark.parametrize(
    "name", [name for name in DIFFERENTIABLE if "custom" not in name and name != "inplace"]
)
def test_a_second_derivative_is_an_error_not_a_zero(name):
    function, leaf = call(name)
    loss = function(leaf.requires_grad_().tanh())[0].sum()
    (gradient,) = torch.autograd.grad(loss, leaf, create_graph=True)
    with pytest.raises(RuntimeError, match="has no second derivative"):
        torch.autograd.grad(gradient.square().sum(), leaf)


@pytest.mark.parametrize("name", OPS)
def test_host_syncs(backend, name):
    function, leaf = call(name)
    with Work() as forward:
        loss = function(leaf.requires_grad_())[0].sum()
    with Work() as backward:
        if loss.requires_grad:
            loss.backward()
    assert (forward.syncs, backward.syncs) == (name in LINEAR_OPS, name == "linear_logprobs")


@pytest.mark.parametrize("name", [name for name in OPS if name not in LINEAR_OPS])
def test_runs_on_a_device_whose_values_cannot_be_read(name):
    h = HeadBatch.random()
    tokens = h.tokens.map(lambda x: x.to("meta"), lambda x: x.to("meta"))
    h = HeadBatch(*(x.to("meta") for x in (h.hidden, h.weight, h.bias, h.targets)), tokens)
    with torch.device("meta"):
        outputs = run(
            lambda x: OPS[name](x, h), h.hidden if name in VOCABULARY_OPS else tokens.logprobs
        )
    assert [x.shape for x in outputs] == [x.shape for x in run(*call(name))]


def test_python_threads_do_not_disturb_each_other():
    calls = [call(name, rows=6, width=700) for name in OPS if name not in LINEAR_OPS]
    expected = [run(*x) for x in calls]
    with ThreadPoolExecutor(4) as pool:
        for ours, alone in zip(pool.map(lambda x: run(*x), calls * 3), expected * 3, strict=True):
            assert_identical(ours, alone)
