from functools import partial
from unittest.mock import patch

import pytest
import torch
from verl.trainer.distillation.fsdp import losses as on_logits

from support.host_batches import assert_same
from support.verl_engine import Engine, fused, make_loss, parallel, patched, step


@pytest.mark.parametrize(
    ("backend", "loss", "flags"),
    [
        ("torch", {}, {"calculate_entropy": True}),
        ("triton", {"use_task_rewards": False}, {"distillation_only": True}),
        ("torch", {"log_prob_min_clamp": -4.5, "loss_max_clamp": 1.5}, {}),
        ("torch", {"use_policy_gradient": True}, {"use_remove_padding": False}),
        ("torch", {}, {"use_remove_padding": False}),
    ],
    ids=str,
)
def test_topk_distillation_without_logits_equals_verls_with_them(backend, loss, flags):
    theirs = step(None, make_loss(**loss), **flags)
    assert 0 < theirs[1]["distillation/overlap_ratio"] < 1
    with patched():
        assert_same(step(backend, make_loss(**loss), **flags), theirs)


def test_a_subclass_of_the_engine_acts_as_without_the_patch():
    class Reweighted(Engine):
        def prepare_model_inputs(self, micro_batch):
            micro_batch["teacher_ids"] = (micro_batch["teacher_ids"] + 1).clamp(max=50)
            return super().prepare_model_inputs(micro_batch)

        def prepare_model_outputs(self, *args, **kwargs):
            outputs = super().prepare_model_outputs(*args, **kwargs)
            return outputs | {"distillation_losses": 3 * outputs["distillation_losses"]}

    theirs = step(None, cls=Reweighted)
    assert theirs[0] > 2 * step(None)[0]
    with patched():
        assert_same(step("torch", cls=Reweighted), theirs)


def test_a_subclass_of_the_head_acts_as_without_the_patch():
    class Cooled(fused.FusedLinearForPPO):
        def forward(self, hidden, weight, ids):
            return super().forward(hidden, weight, ids, temperature=0.5)

    operands = torch.randn(2, 3, 8), torch.randn(20, 8), torch.randint(20, (2, 3))
    theirs = Cooled()(*operands)
    with patched():
        assert_same(Cooled()(*operands), theirs)


@pytest.mark.parametrize("changed", ["loss", "logits processor", "engine", "model"])
def test_other_code_in_verls_place_is_not_bypassed(changed, monkeypatch):
    """The KeyError is verl's own, for fused kernels that give it no distillation loss."""

    class Sharpened(Engine):
        def prepare_model_outputs(self, logits_processor_func, **x):
            def sharpen(student_logits, data):
                return logits_processor_func(student_logits=2 * student_logits, data=data)

            return super().prepare_model_outputs(logits_processor_func=sharpen, **x)

    loss, cls, reason = make_loss(), Engine, "the loss is not verl's own"
    with patched(), monkeypatch.context() as change:
        if changed == "loss":
            loss = partial(lambda **x: make_loss().func(**x), **loss.keywords)
        elif changed == "logits processor":
            change.setattr(on_logits, "compute_forward_kl_topk", lambda **_: {})
        elif changed == "engine":
            cls, reason = Sharpened, "a logits processor of its own"
        else:
            reason = "the model didn't call the fused head"
            change.setattr(fused.FusedLinearForPPO, "forward", VERLS_HEAD)
        with pytest.warns(UserWarning, match=reason), pytest.raises(KeyError, match="distillation"):
            step("torch", loss, cls)


VERLS_HEAD = fused.FusedLinearForPPO.forward


@pytest.mark.parametrize(
    ("owner", "name"), [(Engine, "prepare_model_outputs"), (parallel.LinearCrossEntropy, "forward")]
)
def test_a_moved_seam_is_reported_and_left_to_verl(owner, name, caplog):
    def seams():
        return Engine.forward_step, parallel.linear_cross_entropy

    before = seams()
    with patch.object(owner, name, lambda self, batch: None), patched():
        kept = [a is b for a, b in zip(seams(), before, strict=True)]
    assert kept == [owner is Engine, owner is not Engine]
    assert "is left as it is" in caplog.text
    assert f"{name} takes (self, batch)" in caplog.text


def test_the_parallel_head_reduces_only_its_logprobs():
    hidden, weight, labels = torch.randn(2, 3, 8), torch.randn(20, 8), torch.randint(20, (2, 3))
    logprobs, entropy = (x.flatten() for x in fused.FusedLinearForPPO()(hidden, weight, labels))
    with patched():
        head = partial(parallel.linear_cross_entropy, hidden, weight, labels, 1.0)
        assert_same(head("sum"), (logprobs.sum(), entropy))
        assert_same(head("Mean"), (logprobs.mean(), entropy))
        with pytest.raises(ValueError, match="reduction must be"):
            head("max")
