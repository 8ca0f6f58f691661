"""Sampled gradients, supports and per-token temperatures in the linear ops."""

import math

import pytest
import torch
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

import rlfuse
from rlfuse.ops import _inputs, _sparse_head
from support import oracle
from support.accuracy import (
    assert_head_accurate,
    assert_identical,
    assert_same,
    run,
)
from support.batches import THETA, HeadBatch, flatten
from support.calls import custom
from support.counting import Work
from support.oracle import OBJECTIVES


def seeded(function, seed=7):
    def call(*leaves):
        torch.manual_seed(seed)
        return function(*leaves)

    return call


def scores_of(h, **options):
    def call(hidden, weight, bias=None):
        out = rlfuse.linear_logprobs(
            hidden, weight, h.targets, h.tokens.mask, bias=bias, entropy=True, **options
        )
        return out.logprobs, out.entropy

    return call


def expected_scores(h, **options):
    return lambda *x: oracle.token_logprobs(linear(*x), h.targets, h.tokens.mask, **options)


def loss_of(h, op=rlfuse.linear_policy_loss, **options):
    def call(hidden, weight, bias=None):
        b = h.tokens
        return flatten(
            op(hidden, weight, h.targets, b.old, b.advantages, b.mask, bias=bias, **options)
        )

    return call


def gspo_of(h, **options):
    return loss_of(h, objective=OBJECTIVES["sapo-sequence"], **options)


def adpo_of(h, on_policy=False, **options):
    def call(hidden, weight, bias=None):
        operands = None if on_policy else h.tokens.old, h.tokens.rewards, 3, h.tokens.mask
        return flatten(
            rlfuse.linear_adpo_loss(hidden, weight, h.targets, *operands, bias=bias, **options)
        )

    return call


def on_policy_adpo_of(h, **options):
    return adpo_of(h, on_policy=True, **options)


def custom_of(h, **options):
    return loss_of(h, objective=custom, **options)


CALLS = [scores_of, loss_of, gspo_of, custom_of, adpo_of, on_policy_adpo_of]


def rows_of(h, count):
    return count * h.weight.shape[0] * 4


def ragged(sets):
    present = sets >= 0
    return sets[present], torch.nn.functional.pad(present.sum(-1).flatten().cumsum(0), (1, 0))


def check(ours, expected, h):
    leaves = h.hidden, h.weight, h.bias
    seed = oracle.clear_seed(expected, *leaves)
    return assert_head_accurate(
        seeded(ours, seed), seeded(expected, seed), *leaves, ulps=16, scale=1
    )


def cost(function, h, trained=(True, True)):
    """Rows multiplied by the whole weight, syncs and bytes saved, in forward and backward."""
    leaves = [
        x.clone().requires_grad_(t) for x, t in zip((h.hidden, h.weight), trained, strict=True)
    ]
    saved = []

    def note(x):
        saved.append(0 if any(x is leaf for leaf in leaves) else x.untyped_storage().nbytes())
        return x

    with Work() as work, torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        function(*leaves)[0].sum().backward()
    return work.multiply_adds / h.weight.numel(), work.syncs, sum(saved)


@pytest.fixture
def like_a_gpu(monkeypatch):
    """The ops may not look at values."""
    monkeypatch.setattr(_inputs, "on_host", lambda x: False)


@pytest.fixture(params=["looking", "blind"])
def either_way(request):
    if request.param == "blind":
        request.getfixturevalue("like_a_gpu")


@pytest.mark.parametrize("capped", [False, True])
def test_a_sampled_gradient_is_the_float64_estimate_of_the_same_draw(backend, dtype, capped):
    h = HeadBatch.peaked(dtype=dtype)
    options = {"sample_below": THETA, "temperature": 0.9}
    if capped:
        options |= {"softcap": 25.0, "logit_scale": 1.2, "temperature": 0.6 + torch.rand(3, 4) / 2}
    ours = check(
        scores_of(h, chunk_bytes=rows_of(h, 5), **options), expected_scores(h, **options), h
    )
    assert 12 < ours[-1].count_nonzero() < 12 / THETA


@pytest.mark.parametrize("objective", ["dual", "gspo"])
def test_the_loss_with_all_options_matches_float64(backend, either_way, objective):
    h = HeadBatch.peaked()
    options = {"objective": OBJECTIVES[objective], "token_weights": h.tokens.weights}
    options |= {"sample_below": THETA, "temperature": 0.7 + torch.rand(3, 1) / 3, "softcap": 30.0}
    options |= {"entropy_coef": 0.3, "ref_logprobs": h.tokens.ref, "kl": rlfuse.KLPenalty(coef=0.2)}
    expected = loss_of(h, oracle.linear_policy_loss, **options)
    check(loss_of(h, chunk_bytes=rows_of(h, 3), **options), expected, h)


def test_clipped_and_idle_rows_keep_nothing(backend):
    h = HeadBatch.peaked(rows=4)
    h.tokens.advantages[0] = 0
    h.tokens.advantages[2], h.tokens.old[2, :2] = 1, -50
    expected = loss_of(h, oracle.linear_policy_loss, sample_below=THETA)
    ours = check(loss_of(h, sample_below=THETA, chunk_bytes=rows_of(h, 3)), expected, h)
    assert not ours[-3][:2].any()
    assert not ours[-3][2, :2].any()


@pytest.mark.parametrize("call", CALLS)
def test_results_stay_exact_and_a_seed_repeats_the_gradient(call):
    h = HeadBatch.peaked()
    exact = run(call(h), h.hidden, h.weight)
    first, again, other = (
        run(seeded(call(h, sample_below=THETA), seed), h.hidden, h.weight) for seed in (1, 1, 2)
    )
    assert_identical(first[:-2], exact[:-2])
    assert_identical(first, again)
    assert not torch.equal(first[-1], other[-1])


@pytest.mark.parametrize("call", CALLS)
def test_the_mean_of_draws_closes_in_on_the_exact_gradient(call):
    h = HeadBatch.peaked(rows=6, width=8, size=8, vocabulary=1024)
    exact = run(call(h), h.hidden, h.weight)[-2:]
    sampled = call(h, sample_below=THETA)
    draws = [run(sampled, h.hidden, h.weight)[-2:] for _ in range(100)]
    for i, expected in enumerate(exact):
        errors = torch.stack([draw[i] - expected for draw in draws])
        one = errors.flatten(1).norm(dim=1).mean()
        assert 0.06 * one < errors.mean(0).norm() < 0.14 * one


@pytest.mark.parametrize("call", CALLS)
def test_one_matmul(call):
    h = HeadBatch.peaked()
    live = h.tokens.mask.sum().item()
    sampled = call(h, sample_below=THETA, chunk_bytes=rows_of(h, 4))
    assert cost(sampled, h)[:2] == (live, 1)


@pytest.mark.usefixtures("like_a_gpu")
@pytest.mark.parametrize("call", CALLS)
def test_a_gpu_syncs_once_and_never_looks(call, monkeypatch):
    h = HeadBatch.peaked()
    sets = h.sets()
    sets[0, 0], h.tokens.mask[0, 0] = -1, True
    live = h.tokens.mask.sum().item()
    monkeypatch.setattr(torch.Tensor, "numpy", None, raising=False)
    sampled = call(h, sample_below=THETA, chunk_bytes=rows_of(h, 4), temperature=torch.ones(3, 4))
    assert cost(sampled, h)[:2] == (live + _sparse_head._PROBED_ROWS, 1)
    both = call(h, sample_below=THETA, support=ragged(sets))
    assert cost(both, h)[:2] == (1 + _sparse_head._PROBED_ROWS, 1)


@pytest.mark.parametrize("call", [scores_of, loss_of])
def test_flat_rows_take_the_dense_path_at_its_cost(either_way, call):
    h = HeadBatch.random(vocabulary=4099, spread=0.1)
    sampled, exact = (call(h, chunk_bytes=rows_of(h, 3), sample_below=x) for x in (2**-12, None))
    assert_identical(run(sampled, h.hidden, h.weight), run(exact, h.hidden, h.weight))
    (rows, _, saved), (exact_rows, _, exact_saved) = cost(sampled, h), cost(exact, h)
    assert rows <= exact_rows + _sparse_head._PROBED_ROWS * (not _inputs.on_host(h.hidden))
    assert saved < exact_saved + 20 * h.targets.numel()


@pytest.mark.parametrize("call", [scores_of, loss_of])
def test_dense_and_sampled_chunks_add_up(backend, call):
    if backend.device != "cpu":
        pytest.skip("a GPU chooses once for the whole call")
    h = HeadBatch.peaked(rows=2)
    h.hidden[0] /= 100
    h.hidden[1] *= 2
    h.tokens.advantages.fill_(1), h.tokens.mask.fill_(True), h.tokens.old.fill_(0)

    def gradients(rows, sample_below):
        h.tokens.mask.copy_(torch.tensor(rows)[:, None])
        options = {"denominator": 8} if call is loss_of else {}
        function = call(h, chunk_bytes=rows_of(h, 4), sample_below=sample_below, **options)
        return run(seeded(function), h.hidden, h.weight, h.bias)[-3:]

    flat, peaked = gradients([True, False], None), gradients([False, True], 2**-10)
    assert peaked[-1].count_nonzero() < 1024
    total = [a + b for a, b in zip(flat, peaked, strict=True)]
    assert_same(gradients([True, True], 2**-10), total)


@pytest.mark.usefixtures("like_a_gpu")
def test_rows_that_outgrow_a_gpus_estimate_are_sampled_more_coarsely(backend, monkeypatch):
    monkeypatch.setattr(_sparse_head, "estimate_kept", lambda *_: torch.tensor(1))
    # With these hidden states, the weight's gradient is that of the logits.
    hidden, weight = torch.eye(4), (torch.randn(4099, 4) / 10).requires_grad_()
    scores = rlfuse.linear_logprobs(hidden, weight, torch.zeros(4).long(), sample_below=2**-12)
    others = torch.autograd.grad(scores.logprobs.sum(), weight)[0][1:]
    kept = _sparse_head._LEAST_ROOM - _sparse_head._SPARE
    assert ((others.count_nonzero(0) - kept).abs() <= 1).all()
    torch.testing.assert_close(others[others != 0].unique(), torch.tensor([-1 / kept]))


def test_what_is_saved_is_small():
    h = HeadBatch.peaked(rows=8, width=16)
    assert cost(scores_of(h, sample_below=THETA), h)[2] < 12 * h.targets.numel() / THETA


@pytest.mark.parametrize("call", [scores_of, loss_of])
def test_the_weights_gradient_is_written_once(call):
    h = HeadBatch.peaked()
    leaves = h.hidden.requires_grad_(), h.weight.requires_grad_()

    def large_allocations(trained):
        h.weight.requires_grad_(trained)
        with Work() as work:
            call(h, sample_below=THETA, chunk_bytes=rows_of(h, 2))(*leaves)[0].sum().backward()
        assert "addmm" not in work.launches
        return sum(size >= h.weight.nbytes for size in work.allocations)

    assert [large_allocations(False), large_allocations(True)] == [0, 1]


@pytest.mark.parametrize("as_pair", [False, True])
def test_a_support_matches_float64(backend, dtype, as_pair):
    h = HeadBatch.random(size=75, dtype=dtype)
    sets = h.sets()
    h.tokens.mask[0] = True
    sets[0, 0], sets[0, 1] = -1, h.targets[0, 1]
    options = {"temperature": 0.5 + torch.rand(3, 4), "softcap": 6.0} if as_pair else {}
    given = ragged(sets) if as_pair else sets.int()
    ours = check(
        scores_of(h, support=given, **options), expected_scores(h, support=sets, **options), h
    )
    assert not any(x[0, 1].any() for x in ours[:3])  # a set of one


@pytest.mark.parametrize("objective", ["ppo", "gspo"])
def test_a_loss_over_supports_with_the_other_rows_sampled(backend, either_way, objective):
    h = HeadBatch.peaked()
    sets = h.sets()
    sets[0] = -1
    options = {"support": sets, "sample_below": THETA, "entropy_coef": 0.2}
    options["objective"] = OBJECTIVES[objective]
    check(loss_of(h, **options), loss_of(h, oracle.linear_policy_loss, **options), h)


@pytest.mark.parametrize("call", [scores_of, loss_of])
def test_a_support_reads_only_its_rows_of_the_weight(backend, call):
    h = HeadBatch.random(vocabulary=300)
    sets = h.sets()
    function = call(h, support=sets)
    expected = run(function, h.hidden, h.weight, h.bias)
    unread = torch.ones(300, dtype=torch.bool).index_fill(0, sets[sets >= 0], False)
    h.weight[unread], h.bias[unread], h.hidden[~h.tokens.mask] = math.nan, math.nan, math.nan
    sets[~h.tokens.mask] = 10**12
    assert_identical(run(function, h.hidden, h.weight, h.bias), expected)


@pytest.mark.parametrize("call", CALLS)
def test_a_support_needs_no_matmul(call):
    h = HeadBatch.random()
    assert cost(call(h, support=h.sets()), h)[:2] == (0, 1)


@pytest.mark.parametrize("call", CALLS)
def test_whole_and_empty_supports_are_the_plain_head(call):
    h = HeadBatch.random()
    expected = run(call(h), h.hidden, h.weight)
    nothing = torch.zeros(0, dtype=torch.long)
    supports = [torch.arange(67).expand(3, 4, 67), torch.full((3, 4, 2), -1)]
    for support in [*supports, nothing.view(3, 4, 0), (nothing, torch.zeros(13).long())]:
        assert_same(run(call(h, support=support), h.hidden, h.weight), expected, ulps=32, scale=1)


@pytest.mark.parametrize("call", [scores_of, loss_of])
def test_a_temperature_for_each_token_in_the_dense_head(backend, call):
    h = HeadBatch.random()
    options = {"temperature": 0.5 + torch.rand(3, 4), "softcap": 6.0}
    expected = expected_scores(h, **options)
    if call is loss_of:
        expected = loss_of(h, oracle.linear_policy_loss, **options)
    options["temperature"] = options["temperature"].masked_fill(~h.tokens.mask, 0)
    check(call(h, chunk_bytes=rows_of(h, 3), **options), expected, h)


def sparsity(h, kind):
    return {"sample_below": THETA} if kind == "sampled" else {"support": h.sets()}


KINDS = pytest.mark.parametrize("kind", ["sampled", "support"])


@KINDS
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_autocast_rounds_the_operands_and_nothing_else(backend, kind, half):
    h = HeadBatch.peaked()
    function = seeded(scores_of(h, **sparsity(h, kind)))
    with torch.autocast(backend.device, dtype=half):
        ours = run(function, h.hidden, h.weight, h.bias)
    rounded = [x.to(half).float() for x in (h.hidden, h.weight, h.bias)]
    assert_same(ours, run(function, *rounded), ulps=64, scale=1)


def test_round_logits_reaches_a_support():
    h = HeadBatch.random(dtype=torch.bfloat16)
    everything = scores_of(h, round_logits=True, support=torch.arange(67).expand(3, 4, 67))
    leaves = h.hidden, h.weight, h.bias
    assert_same(everything(*leaves), scores_of(h, round_logits=True)(*leaves))


@KINDS
def test_views_wide_rows_and_banned_tokens(backend, kind):
    h = HeadBatch.peaked(rows=2, width=2, size=1100, vocabulary=1500)
    h.hidden *= 3
    options = sparsity(h, kind)
    h.bias[::2] = -math.inf
    h.bias[h.targets] = 0
    ours, expected = scores_of(h, **options), expected_scores(h, **options)
    h.hidden = torch.cat([h.hidden, h.hidden], 1)[:, :2]
    h.weight = torch.cat([h.weight, h.weight], 1)[:, 1:1101]
    check(ours, expected, h)


@KINDS
def test_float64_and_a_transposed_weight(kind):
    h = HeadBatch.peaked(dtype=torch.float64)
    options = sparsity(h, kind)
    seed = oracle.clear_seed(expected_scores(h, **options), h.hidden, h.weight)
    ours = run(seeded(scores_of(h, **options), seed), h.hidden, h.weight.T.contiguous().T)
    expected = run(seeded(expected_scores(h, **options), seed), h.hidden, h.weight)
    torch.testing.assert_close(ours, expected, rtol=1e-10, atol=1e-12)


@KINDS
@pytest.mark.parametrize("call", [scores_of, loss_of])
def test_a_live_nan_reaches_the_loss_and_the_gradient(backend, kind, call):
    h = HeadBatch.peaked()
    h.tokens.mask[0, 0], h.tokens.advantages[0, 0], h.hidden[0, 0, 0] = True, 1, math.nan
    first, *_, hidden, weight = run(call(h, **sparsity(h, kind)), h.hidden, h.weight)
    assert first.isnan().any()
    assert hidden[0, 0].isnan().all()
    assert hidden[2].isfinite().all()
    assert weight.isnan().any()


@KINDS
@pytest.mark.parametrize("call", [scores_of, loss_of])
@pytest.mark.parametrize("rows", [0, 3])
def test_nothing_live(either_way, kind, call, rows):
    h = HeadBatch.peaked()
    h = HeadBatch(h.hidden[:rows], h.weight, h.bias, h.targets[:rows], h.tokens.take(slice(rows)))
    h.tokens.mask.fill_(False)
    results = run(call(h, **sparsity(h, kind)), h.hidden * math.nan, h.weight, h.bias)
    assert not any(x.any() for x in results)


@KINDS
@pytest.mark.parametrize("call", [scores_of, loss_of])
def test_the_thread_count_changes_no_bit(kind, call):
    h = HeadBatch.peaked(rows=40, width=100, size=8, vocabulary=1024)
    # Whole numbers, so that BLAS's own order of adding does not matter.
    leaves = (2 * h.hidden).round(), (4 * h.weight).round() / 8, h.bias
    options = {"sample_below": THETA} if kind == "sampled" else {"support": h.sets(30)}
    function, threads, results = (
        seeded(call(h, softcap=40.0, **options)),
        torch.get_num_threads(),
        [],
    )
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(run(function, *leaves))
    finally:
        torch.set_num_threads(threads)
    assert_identical(*results)


@pytest.mark.parametrize("call", [scores_of, loss_of])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_each_steps_own_draw(call, reentrant):
    h = HeadBatch.peaked()

    def two_steps(wrap):
        torch.manual_seed(3)
        leaves = [h.hidden.clone().requires_grad_() for _ in range(2)]
        for x in leaves:
            wrap(lambda x: call(h, sample_below=THETA)(x, h.weight)[0].sum(), x).backward()
        return [x.grad for x in leaves]

    ours = two_steps(lambda f, x: checkpoint(f, x, use_reentrant=reentrant))
    assert_identical(ours, two_steps(lambda f, x: f(x)))
    assert not torch.equal(*ours)


@pytest.mark.parametrize(
    ("compiler", "fullgraph"), [("aot_eager", True), ("aot_eager", False), ("inductor", True)]
)
def test_compiles(compiler, fullgraph):
    def step(hidden, weight, h, sets):
        heat = 0.5 + h.tokens.weights / 4
        scores = scores_of(h, support=sets, sample_below=THETA, temperature=heat)(hidden, weight)
        return *scores, loss_of(h, sample_below=THETA)(hidden, weight)[0]

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=fullgraph, backend=compiler)
    for shape in [(3, 4), (5, 7)] if compiler == "aot_eager" else [(3, 4)]:
        h = HeadBatch.peaked(*shape)
        sets = h.sets()
        sets[0] = -1
        with torch._inductor.config.patch(fallback_random=True):
            ours, expected = (
                run(seeded(lambda *x, f=f, h=h, s=sets: f(*x, h, s)), h.hidden, h.weight)
                for f in (compiled, step)
            )
        assert_same(ours, expected, ulps=32, scale=1)


def spoiled(h, how):
    sets, heat = h.sets(), torch.ones(3, 4)
    h.tokens.mask[0, 1] = True
    if how in ("high", "negative"):
        sets[0, 1] = torch.tensor([67 if how == "high" else -2] + [h.targets[0, 1]] * 5)
    elif how == "lacking":
        sets[0, 1] = (h.targets[0, 1] + 1) % 67
    elif how == "offsets":
        ids, offsets = ragged(sets)
        sets = ids, offsets + 1
    else:
        heat[0, 1] = how
    return scores_of(h, support=sets, temperature=heat)


BAD_VALUES = {
    "high": r"support must hold ids in \[0, 67\) or -1, got 67",
    "negative": "or -1, got -2",
    "lacking": "the set of token 1 .* lacks its target",
    "offsets": "support's offsets must run from 0 to the number of ids",
    0.0: "temperature must be greater than 0, got 0.0",
    math.inf: "temperature must be finite",
}


@pytest.mark.parametrize("how", BAD_VALUES)
def test_bad_values_raise_on_the_cpu(how):
    h = HeadBatch.random()
    with pytest.raises(ValueError, match=BAD_VALUES[how]):
        spoiled(h, how)(h.hidden, h.weight)


@pytest.mark.usefixtures("like_a_gpu")
@pytest.mark.parametrize("how", BAD_VALUES)
def test_bad_values_give_nan_where_looking_would_sync(backend, how):
    h = HeadBatch.random()
    logprobs = run(spoiled(h, how), h.hidden, h.weight)[0]
    assert logprobs[0, 1].isnan()
    assert logprobs.isnan().sum() == (h.tokens.mask.sum() if how == "offsets" else 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_below": 0}, "sample_below must be greater than 0"),
        ({"sample_below": 12}, "sample_below must be at most 1"),
        ({"sample_below": True}, "sample_below must be a number"),
        ({"support": torch.zeros(3, 4).long()}, r"support must have shape \[3, 4, K\]"),
        ({"support": torch.zeros(3, 4, 67).bool()}, "support must be an integer tensor"),
        ({"support": [[1], [2], [3]]}, "support must be a tensor padded with -1, or a pair"),
        ({"support": (torch.zeros(5).long(),) * 2}, r"offsets must have shape \[13\]"),
        ({"temperature": torch.ones(4)}, r"temperature must have the targets' shape \[3, 4\]"),
    ],
)
def test_bad_arguments(options, message):
    h = HeadBatch.random()
    with pytest.raises((ValueError, TypeError), match=message):
        scores_of(h, **options)(h.hidden, h.weight)
