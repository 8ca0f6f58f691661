import warnings
from functools import partial

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from rlfuse.models import policy_loss, score
from rlfuse.models._sharing import FAMILIES
from support.tiny_models import (
    assert_same_gradients,
    gradients,
    grouped_batch,
    own_gradients,
    tiny_model,
)

pytestmark = pytest.mark.filterwarnings("error:prompts run unshared")

# The first attends to prompts and answers apart, and the second to whole rows.
SHAPES = {"long prompts": ((19, 14), (4, 1, 3)), "long answers": ((3, 5), (12, 1, 7))}


def count_tokens(model):
    counts = []
    embedding = model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, args, output: counts.append(args[0].numel()))
    return counts


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_prompt_is_computed_once_with_the_unshared_gradients(family, shape):
    model = tiny_model(family)
    prompts, answers = SHAPES[shape]
    ids, masks, groups, advantages = grouped_batch(prompts, answers)
    expected = own_gradients(model, ids, masks, advantages)
    counts = count_tokens(model)
    loss = policy_loss(model, ids, None, advantages, **masks, groups=groups).loss

    assert_same_gradients(gradients(model, loss), expected)
    assert counts[-1] <= sum(prompts) + len(prompts) * sum(answer - 1 for answer in answers)


@settings(deadline=None, max_examples=150)
@given(st.data())
def test_any_rows_and_masks_score_as_they_do_unshared(model, data):
    rows, width = data.draw(st.integers(1, 5)), data.draw(st.integers(1, 10))

    def grid(*values):
        cells = st.lists(st.sampled_from(values), min_size=rows * width, max_size=rows * width)
        return torch.tensor(data.draw(cells)).view(rows, width)

    ids = grid(5, 5, 5, 6)
    masks = {"attention_mask": grid(1, 1, 1, 0), "loss_mask": grid(1, 0)}
    groups = data.draw(st.lists(st.sampled_from("aab"), min_size=rows, max_size=rows))
    torch.testing.assert_close(
        score(model, ids, **masks, groups=groups).logprobs, score(model, ids, **masks).logprobs
    )


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def flops(prompt, answer, shared):
    model = tiny_model(attn_implementation="eager")  # whose matmuls the counter sees
    ids, masks, groups, advantages = grouped_batch((prompt,), (answer,) * 8)
    with FlopCounterMode(display=False) as counter:
        groups = groups if shared else None
        policy_loss(model, ids, None, advantages, **masks, groups=groups).loss.backward()
    return counter.get_total_flops(), counter.get_flop_counts()["Global"][torch.ops.aten.bmm]


@pytest.mark.parametrize(("prompt", "answer"), [(2, 200), (40, 160), (100, 100), (120, 80)])
def test_long_answers_cost_no_more_than_unshared(prompt, answer):
    total, attention = flops(prompt, answer, shared=True)
    unshared_total, unshared_attention = flops(prompt, answer, shared=False)
    assert total < unshared_total
    assert attention <= unshared_attention


def test_a_long_prompt_costs_a_fraction():
    for shared, unshared in zip(flops(200, 4, True), flops(200, 4, False), strict=True):
        assert shared < unshared / 6


def checkpointed(reentrant):
    model = tiny_model().train()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    return model


def with_prefix_tuning():
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(tiny_model(), config)


def wrapped_in_checkpoints():
    model = tiny_model()
    apply_activation_checkpointing(model, check_fn=lambda module: hasattr(module, "self_attn"))
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (partial(checkpointed, False), "gradient checkpointing"),
        (partial(checkpointed, True), "gradient checkpointing"),
        (wrapped_in_checkpoints, "gradient checkpointing"),
        (partial(tiny_model, "mistral", sliding_window=4), "sliding window of 4"),
        (with_prefix_tuning, "other than plain LoRA"),
        (partial(tiny_model, "mamba"), "MambaForCausalLM"),
        (partial(tiny_model, "bloom"), "BloomForCausalLM"),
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


def test_rows_that_just_fit_the_sliding_window_are_shared():
    model = tiny_model("mistral", sliding_window=12)
    ids, masks, groups, advantages = grouped_batch(prompts=(9, 5), answers=(4, 1, 3))
    loss = policy_loss(model, ids, None, advantages, **masks, groups=groups).loss
    assert_same_gradients(gradients(model, loss), own_gradients(model, ids, masks, advantages))


@pytest.mark.parametrize(
    ("family", "overrides"), [("gpt2", {}), ("llama", {"attention_dropout": 0.2})]
)
def test_dropout_stays_independent_between_rows(family, overrides):
    model = tiny_model(family, **overrides).train()
    with pytest.warns(UserWarning, match="dropout"):
        first, second = score(model, torch.tensor([[5, 6, 7, 8]] * 2), groups=2).logprobs
    assert not torch.equal(first, second)


def test_checkpointing_that_cannot_be_seen_in_advance_is_refused():
    model = tiny_model()
    layer = model.model.layers[1]
    forward = layer.forward
    layer.forward = lambda x, **kw: checkpoint(partial(forward, **kw), x, use_reentrant=True)
    ids, masks, groups, advantages = grouped_batch()
    with pytest.raises(ValueError, match="gradient checkpointing"):
        policy_loss(model, ids, None, advantages, **masks, groups=groups)
