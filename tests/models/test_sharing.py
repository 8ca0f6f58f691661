import copy
import warnings
from functools import partial

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    apply_activation_checkpointing,
    checkpoint_wrapper,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from rlfuse.models import (
    ValueModel,
    _attention,
    checkpoint_layers,
    lay_out,
    policy_loss,
    score,
    trie_order,
)
from rlfuse.models._sharing import FAMILIES
from support.counting import Work
from support.flash_attention import use_stand_in
from support.tiny_models import (
    assert_same_gradients,
    branching_batch,
    gradients,
    grouped_batch,
    own_gradients,
    own_scores,
    tiny_model,
)

pytestmark = pytest.mark.filterwarnings("error:prompts run unshared")

# Given to every family, since some heed these keys and some ignore them.
WINDOW = {
    "sliding_window": 6,
    "use_sliding_window": True,
    "layer_types": ["sliding_attention", "full_attention"],
}


@pytest.fixture
def small_blocks(monkeypatch):
    """So that a small tree is cut into many blocks, of both kinds."""
    monkeypatch.setattr(_attention, "_CPU_BLOCK", 8)


def count_tokens(model):
    counts = []
    embedding = model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, args, output: counts.append(args[0].numel()))
    return counts


def assert_shared_and_exact(model):
    ids, masks, unique, advantages = branching_batch()
    logprobs, _ = own_scores(model, ids, **masks)
    expected = gradients(model, -(advantages * logprobs).sum() / masks["loss_mask"].sum())
    counts = count_tokens(model)
    result = policy_loss(model, ids, None, advantages, **masks, groups="auto")
    assert counts[-1] == unique
    torch.testing.assert_close(result.logprobs, logprobs)
    assert_same_gradients(gradients(model, result.loss), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_token_is_computed_once_with_the_models_own_gradients(family, small_blocks):
    assert_shared_and_exact(tiny_model(family, **WINDOW))


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "deepseek_v3", "gemma3_text"])
def test_eager_attention(family, small_blocks):
    assert_shared_and_exact(tiny_model(family, **WINDOW, attn_implementation="eager"))


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("llama", {"rope_type": "dynamic", "factor": 4.0}),
        ("phi3", {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}),
        ("ministral3", {"rope_type": "yarn", "factor": 2.0, "llama_4_scaling_beta": 0.5}),
    ],
)
def test_scaling_by_position_or_by_the_longest_row_is_the_unshared_calls(family, rope):
    rope = {"rope_theta": 100.0, "original_max_position_embeddings": 8, **rope}
    limits = {"max_position_embeddings": 16, "original_max_position_embeddings": 8}
    ids, masks, _, _ = branching_batch()
    shared, unshared = (
        score(tiny_model(family, rope_parameters=dict(rope), **limits), ids, **masks, groups=groups)
        for groups in ("auto", None)
    )
    torch.testing.assert_close(shared.logprobs, unshared.logprobs)


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen2", **WINDOW | {"sliding_window": 3}).double()


@settings(max_examples=60)
@given(st.data())
def test_any_rows_and_masks_score_as_they_do_unshared(model, data):
    rows, width = data.draw(st.integers(1, 6)), data.draw(st.integers(1, 12))

    def grid(*values):
        cells = st.lists(st.sampled_from(values), min_size=rows * width, max_size=rows * width)
        return torch.tensor(data.draw(cells)).view(rows, width)

    ids = grid(5, 5, 5, 6)
    masks = {"attention_mask": grid(1, 1, 1, 0), "loss_mask": grid(1, 0)}
    names = st.lists(st.sampled_from("aab"), min_size=rows, max_size=rows)
    groups = data.draw(st.just("auto") | names)
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        expected = score(model, ids, **masks).logprobs
        patch.setattr(_attention, "_CPU_BLOCK", data.draw(st.integers(1, 5)))
        if data.draw(st.booleans()):
            use_stand_in(patch, model)
        torch.testing.assert_close(score(model, ids, **masks, groups=groups).logprobs, expected)


@given(st.lists(st.lists(st.sampled_from([0, 1, 256, 2**40]), max_size=5), max_size=8))
def test_any_stretch_of_the_trie_order_counts_its_unique_tokens(rows):
    order, shared = trie_order(rows)
    assert sorted(order) == list(range(len(rows)))
    for start in range(len(rows)):
        stretch = [rows[i] for i in order[start:]]
        unique = {tuple(row[: n + 1]) for row in stretch for n in range(len(row))}
        assert sum(map(len, stretch)) - sum(shared[start + 1 :]) == len(unique)


@pytest.mark.parametrize("groups", ["auto", 3, torch.arange(10) % 2], ids=["auto", "int", "ids"])
def test_the_tree_is_built_in_one_host_sync(model, groups):
    ids, masks, _, _ = branching_batch()
    with Work() as work:
        batch = lay_out(model, ids, *masks.values(), groups)
        _attention.TreeAttention(batch.tree, model.config, [])
    # The ids are read on the host, where they arrived with the lengths.
    assert work.syncs == 1 + isinstance(groups, torch.Tensor)


def test_only_rows_of_a_group_share():
    model, ids = tiny_model(), torch.tensor([[5, 6, 7, 8]] * 4)
    counts = count_tokens(model)
    for groups in ("auto", 2, 3, torch.tensor([7, 3, 7, 1]), ["a", "b", "c", "d"]):
        score(model, ids, groups=groups)
    assert counts == [3, 6, 6, 9, 12]


def test_a_share_too_short_to_pay_runs_as_it_does_without_groups():
    model = tiny_model()
    ids, masks, groups, _ = grouped_batch(prompts=(2,), answers=(60,) * 4)
    counts = count_tokens(model)
    shared, unshared = (score(model, ids, **masks, groups=x).logprobs for x in (groups, None))
    assert counts[0] == counts[1]
    assert torch.equal(shared, unshared)


def test_the_critic_shares_too():
    critic = ValueModel(tiny_model("qwen2", **WINDOW))
    torch.nn.init.normal_(critic.weight)
    checkpoint_layers(critic.body)
    ids, masks, groups, weights = grouped_batch(prompts=(9, 9))
    counts = count_tokens(critic.body)
    shared, unshared = (critic(ids, masks["loss_mask"], x) for x in (groups, None))
    assert counts[0] < counts[1] / 2
    torch.testing.assert_close(shared, unshared)
    assert_same_gradients(*(gradients(critic, (weights * x).sum()) for x in (shared, unshared)))


def by_transformers(model, reentrant):
    model.activation_checkpointing_enable({"use_reentrant": reentrant})


def by_torch(model, reentrant, around="self_attn"):
    kind = CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT
    wrap = partial(checkpoint_wrapper, checkpoint_impl=kind)
    apply_activation_checkpointing(model, wrap, lambda module: around in module._modules)


def by_hand(model, reentrant):
    layer = model.model.layers[1]
    forward = layer.forward
    layer.forward = lambda x, **kw: checkpoint(partial(forward, **kw), x, use_reentrant=reentrant)


CHECKPOINTING = {
    "transformers": partial(by_transformers, reentrant=False),
    "transformers, reentrant": partial(by_transformers, reentrant=True),
    "torch": partial(by_torch, reentrant=False),
    "torch, reentrant": partial(by_torch, reentrant=True),
    "torch, around attention": partial(by_torch, reentrant=False, around="q_proj"),
    "by hand, reentrant": partial(by_hand, reentrant=True),
    "ours": checkpoint_layers,
}


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
@pytest.mark.parametrize("kind", CHECKPOINTING)
def test_checkpointing_with_other_calls_before_backward(family, kind, small_blocks):
    model = tiny_model(family, **WINDOW).train()
    ids, masks, unique, advantages = branching_batch()
    other_ids, other_masks, groups, other_advantages = grouped_batch()

    def total(model, first, second):
        loss = policy_loss(model, ids, None, advantages, **masks, groups=first).loss
        loss = loss + model(other_ids, use_cache=False).logits.square().mean()
        other = policy_loss(model, other_ids, None, other_advantages, **other_masks, groups=second)
        with torch.no_grad():
            score(model, ids.flip(1), groups=first)
        return list(gradients(model, loss + other.loss).values())

    expected = total(model, None, None)
    CHECKPOINTING[kind](model)
    counts = count_tokens(model)
    actual = total(model, "auto", groups)
    assert counts[0] == unique
    assert_same_gradients(dict(enumerate(actual)), dict(enumerate(expected)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_under_checkpointing(reentrant, small_blocks):
    model = tiny_model("gpt_oss", **WINDOW).train()
    by_transformers(model, reentrant)
    targets = ["q_proj", "v_proj"]
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
    assert_shared_and_exact(peft.get_peft_model(model, config))


def test_a_model_that_has_shared_still_compiles_whole():
    model = tiny_model()
    ids, masks, _, _ = branching_batch()
    before = model(ids, use_cache=False).logits
    score(model, ids, **masks, groups="auto")
    compiled = torch.compile(copy.deepcopy(model), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(ids, use_cache=False).logits, before)


class Sizes(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("attention", ["sdpa", "eager", "flash"])
def test_memory_grows_with_the_unique_tokens(attention, monkeypatch):
    model = tiny_model(attn_implementation="eager" if attention == "eager" else "sdpa")
    if attention == "flash":
        use_stand_in(monkeypatch, model)

    def kept_bytes(prompt, answers):
        ids, masks, groups, advantages = grouped_batch((prompt,), (4,) * answers)
        storages = {}

        def note(x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            policy_loss(model, ids, None, advantages, **masks, groups=groups)
        return sum(storages.values())

    base = kept_bytes(300, 8)
    assert kept_bytes(300, 24) < 1.25 * base
    assert kept_bytes(600, 8) < 2 * base


def test_no_mask_has_all_tokens_by_all_tokens():
    model = tiny_model("qwen2", **WINDOW)
    ids, masks, groups, advantages = grouped_batch((1000,), (600, 600))
    with Sizes() as sizes:
        policy_loss(model, ids, None, advantages, **masks, groups=groups).loss.backward()
    assert sizes.largest < 2200**2 / 4


def flops(prompt, answer, shared):
    model = tiny_model(attn_implementation="eager")  # whose matmuls the counter sees
    ids, masks, groups, advantages = grouped_batch((prompt,), (answer,) * 8)
    with FlopCounterMode(display=False) as counter:
        groups = groups if shared else None
        policy_loss(model, ids, None, advantages, **masks, groups=groups).loss.backward()
    return counter.get_total_flops(), counter.get_flop_counts()["Global"][torch.ops.aten.bmm]


@pytest.mark.parametrize(("prompt", "answer"), [(20, 180), (40, 160), (100, 100), (120, 80)])
def test_long_answers_cost_no_more_than_unshared(prompt, answer):
    total, attention = flops(prompt, answer, shared=True)
    unshared_total, unshared_attention = flops(prompt, answer, shared=False)
    assert total < unshared_total
    assert attention <= unshared_attention


def test_a_long_prompt_costs_a_fraction():
    for shared, unshared in zip(flops(200, 4, True), flops(200, 4, False), strict=True):
        assert shared < unshared / 6


def with_prefix_tuning():
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(tiny_model(), config)


def averaging_attention(self, hidden_states, **_):
    counts = torch.arange(1, hidden_states.shape[1] + 1)[:, None]
    return self.o_proj(hidden_states.cumsum(1) / counts), None


def with_other_attention(subclass):
    model = tiny_model()
    attention = model.model.layers[0].self_attn
    if subclass:
        attention.__class__ = type("Other", (type(attention),), {"forward": averaging_attention})
    else:
        attention.forward = partial(averaging_attention, attention)
    return model


def with_registered_attention():
    from transformers import AttentionInterface

    AttentionInterface.register("someones_own", AttentionInterface()["sdpa"])
    return tiny_model(attn_implementation="someones_own")


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (with_prefix_tuning, "other than plain LoRA"),
        (partial(tiny_model, "mamba"), "MambaForCausalLM has linear_attention layers"),
        (partial(tiny_model, "bloom"), "BloomForCausalLM"),
        (partial(tiny_model, "mixtral", output_router_logits=True), "auxiliary loss"),
        (partial(with_other_attention, subclass=True), "the forward of Other"),
        (partial(with_other_attention, subclass=False), "LlamaAttention has been replaced"),
        (with_registered_attention, "the attention is someones_own"),
        (
            partial(tiny_model, "gpt2", reorder_and_upcast_attn=True, attn_implementation="eager"),
            "reorder_and_upcast_attn",
        ),
    ],
)
def test_where_sharing_is_not_exact_it_runs_unshared_and_says_so_once(make, reason):
    model = make()
    ids, masks, groups, advantages = grouped_batch()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            loss = policy_loss(model, ids, None, advantages, **masks, groups=groups).loss
    (said,) = [warning for warning in caught if "unshared" in str(warning.message)]

    assert reason in str(said.message)
    assert said.filename == __file__
    assert_same_gradients(gradients(model, loss), own_gradients(model, ids, masks, advantages))


@pytest.mark.parametrize("window", [1, 2, 19, 20, 21, 34, 35])
def test_windows_at_the_edges_of_rows(window, small_blocks):
    assert_shared_and_exact(tiny_model("mistral", sliding_window=window))


@pytest.mark.parametrize(
    ("family", "overrides"), [("gpt2", {}), ("llama", {"attention_dropout": 0.2})]
)
def test_dropout_stays_independent_between_rows(family, overrides):
    model = tiny_model(family, **overrides).train()
    with pytest.warns(UserWarning, match="dropout"):
        first, second = score(model, torch.tensor([[5, 6, 7, 8]] * 2), groups=2).logprobs
    assert not torch.equal(first, second)


def test_a_layer_that_hides_the_tree_from_its_attention_is_refused():
    model = tiny_model()
    layer = model.model.layers[1]
    forward = layer.forward
    layer.forward = lambda x, **kw: forward(x, position_embeddings=kw["position_embeddings"])
    ids, masks, groups, advantages = grouped_batch()
    with pytest.raises(ValueError, match="don't pass their keyword arguments"):
        policy_loss(model, ids, None, advantages, **masks, groups=groups)
