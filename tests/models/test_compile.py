"""`policy_loss` on a compiled model, over batches of changing lengths."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from rlfuse.models import _attention, policy_loss
from support.tiny_models import assert_same_gradients, gradients, grouped_batch, tiny_model

SHAPES = [((9, 5), (4, 2, 3)), ((12, 7), (9, 2, 5)), ((20, 3), (6, 8, 30)), ((6, 16), (2, 2, 7))]


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    monkeypatch.setattr(_attention, "_CPU_BLOCK", 8)
    torch.compiler.reset()


def losses(model, groups):
    for shape in SHAPES:
        ids, masks, _, advantages = grouped_batch(*shape)
        count = int(masks["loss_mask"].sum())
        yield policy_loss(model, ids, None, advantages, **masks, groups=groups, denominator=count)


@pytest.mark.parametrize("groups", [None, "auto"])
def test_a_model_compiles_once_for_its_first_length_and_once_for_all_others(groups):
    model, counter = tiny_model(num_hidden_layers=1), CompileCounterWithBackend("eager")
    compiled = torch.compile(copy.deepcopy(model), backend=counter, fullgraph=True)
    for ours, plain in zip(losses(compiled, groups), losses(model, None), strict=True):
        assert_same_gradients(
            gradients(compiled._orig_mod, ours.loss), gradients(model, plain.loss)
        )
    assert counter.frame_count == 2


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_layers_share_a_graph_and_keep_their_trees_until_backward(family):
    model = tiny_model(family, sliding_window=6, layer_types=["sliding_attention"] * 2).train()
    compiled, counter = copy.deepcopy(model), CompileCounterWithBackend("aot_eager")
    if family == "gpt_oss":
        compiled.activation_checkpointing_enable()
    for layer in compiled.model.layers:
        layer.self_attn.compile(backend=counter, fullgraph=True)
    ours, plain = (sum(x.loss for x in losses(*run)) for run in ((compiled, "auto"), (model, None)))
    with torch.inference_mode(), torch.compiler.set_stance("force_eager"):
        next(losses(compiled, "auto"))
    assert_same_gradients(gradients(compiled, ours), gradients(model, plain))
    assert counter.frame_count == 2
