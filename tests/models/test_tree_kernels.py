"""The tree on each attention kernel. On a GPU the bf16 cases run there, with real flash-attn."""

import copy

import pytest
import torch

from rlfuse.models import _attention, policy_loss
from support.flash_attention import use_stand_in
from support.tiny_models import (
    assert_same_gradients,
    branching_batch,
    gradients,
    grouped_batch,
    own_gradients,
    tiny_model,
)

pytestmark = pytest.mark.filterwarnings("error:prompts run unshared")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYER_TYPES = ["sliding_attention", "full_attention"]
# The first has few enough keys for one variable-length call, and the second needs several.
BATCHES = {
    "short prompts": lambda: grouped_batch((7, 5), (12, 9, 11)),
    "deep": branching_batch,
}


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "deepseek_v3"])
def test_flash_attentions_variable_length_call(family, batch, monkeypatch):
    model = tiny_model(family, sliding_window=6, layer_types=LAYER_TYPES).train()
    ids, masks, _, advantages = BATCHES[batch]()
    expected = own_gradients(model, ids, masks, advantages)
    use_stand_in(monkeypatch, model)
    model.activation_checkpointing_enable()
    loss = policy_loss(model, ids, None, advantages, **masks, groups="auto").loss
    assert_same_gradients(gradients(model, loss), expected)


@pytest.mark.parametrize("autocast", [False, True], ids=["bf16 weights", "autocast"])
@pytest.mark.parametrize(
    ("family", "attention"),
    [("qwen2", "sdpa"), ("gemma2", "eager"), ("qwen2", "flash"), ("gemma2", "flash")],
)
def test_bf16_is_as_close_to_float64_as_it_is_unshared(family, attention, autocast, monkeypatch):
    scale = 120 if DEVICE == "cuda" else 2  # several blocks
    monkeypatch.setattr(_attention, "_CPU_BLOCK", 24)
    model = tiny_model(
        family, sliding_window=6 * scale, use_sliding_window=True, layer_types=LAYER_TYPES
    )
    model = model.bfloat16().to(DEVICE).train()
    ids, masks, _, advantages = branching_batch(scale)
    ids, advantages = ids.to(DEVICE), advantages.to(DEVICE)
    masks = {name: mask.to(DEVICE) for name, mask in masks.items()}

    def run(model, groups, autocast=False):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            result = policy_loss(model, ids, None, advantages, **masks, groups=groups)
        slopes = gradients(model, result.loss).values()
        return result.logprobs.double(), torch.cat([x.flatten() for x in slopes]).double()

    exact = run(copy.deepcopy(model).double(), None)
    if autocast:
        model.float()
    if attention == "flash" and DEVICE == "cuda":
        pytest.importorskip("flash_attn")
        model.config._attn_implementation = "flash_attention_2"
    elif attention == "flash":
        use_stand_in(monkeypatch, model)
    model.activation_checkpointing_enable()
    results = run(model, "auto", autocast), run(model, None, autocast)
    for shared, unshared, right in zip(*results, exact, strict=True):
        assert (shared - right).norm() < 2 * (unshared - right).norm() < 0.2 * right.norm()
