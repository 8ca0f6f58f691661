import importlib
import inspect
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import pytest
import torch

from rlfuse.integrations.openrlhf import PolicyLoss
from support.host_batches import assert_same, grid, poisoned, token_batch

CORRECTIONS = [
    {},
    *grid(is_correction_level=["token", "seq"], is_correction_threshold=[(0.8, 1.3)]),
    {"is_correction_level": "token", "is_correction_mode": "clip"},
    *grid(
        is_correction_level=["token", "seq"],
        is_correction_gating=["binary_kl", "tv"],
        is_correction_threshold=[(0, 0.22)],
    ),
]


@pytest.fixture(scope="module")
def original():
    """OpenRLHF's own loss.py. Its package needs flash-attn and DeepSpeed, but the loss doesn't."""
    package = ModuleType("openrlhf_models")
    package.__path__ = [str(Path(find_spec("openrlhf").origin).with_name("models"))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "openrlhf_models", package)
        patch.setitem(sys.modules, "deepspeed", ModuleType("deepspeed"))
        return importlib.import_module("openrlhf_models.loss").PolicyLoss


def run(module, logprobs, *args, **kwargs):
    logprobs = logprobs.clone().requires_grad_()
    outputs = module(logprobs, *args, **kwargs)
    return *outputs, *torch.autograd.grad(outputs[0], logprobs)


@pytest.mark.parametrize("correction", CORRECTIONS, ids=str)
@pytest.mark.parametrize("kind", ["ppo", "gspo"])
def test_outputs_and_gradient_agree(original, kind, correction):
    b = token_batch()
    counts = [{}, {"dp_size": 2, "batch_num_tokens": 131.0, "global_batch_size": 19.0}]
    for options in grid(dual_clip=[None, 1.5], token_level_loss=[True, False]):
        options |= {"policy_loss_type": kind, "clip_eps_low": 0.1, "clip_eps_high": 0.15}
        for case in grid(advantages=[b.row_advantages, b.token_advantages], info=counts):
            args = b.logprobs, b.old, case["advantages"], b.mask, b.other
            ours, theirs = (
                run(cls(**options, **correction), *args, **case["info"])
                for cls in (PolicyLoss, original)
            )
            assert_same(ours, theirs, options)


def test_a_subclass_acts_as_the_same_subclass_of_openrlhfs(original):
    def subclass(base):
        class Scheduled(base):
            def forward(self, logprobs, old, advantages, mask):
                self.clip_eps_high, self.dual_clip, self.token_level_loss = 0.05, 1.1, False
                return super().forward(logprobs, old, -advantages, mask)

        return Scheduled()

    b = token_batch()
    args = b.logprobs, b.old, b.token_advantages, b.mask
    assert_same(*(run(subclass(cls), *args) for cls in (PolicyLoss, original)))
    assert vars(original()).items() <= vars(PolicyLoss()).items()
    # Any other method of OpenRLHF's would be one that a subclass could override in vain.
    assert {name for name, x in vars(original).items() if callable(x)} == {"__init__", "forward"}


def test_no_mask(original):
    b = token_batch()
    args = b.logprobs, b.old, b.token_advantages
    assert_same(run(PolicyLoss(), *args), run(original(), *args))


def test_nothing_live(original):
    b = token_batch()
    args = b.logprobs, b.old, b.token_advantages, torch.zeros_like(b.mask)
    loss, *_, gradient = run(PolicyLoss(), *args)
    assert loss == 0
    assert not gradient.any()
    assert run(original(), *args)[0].isnan()


@pytest.mark.parametrize("method", ["__init__", "forward"])
def test_same_arguments(original, method):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(getattr(cls, method)).parameters.values()]
        for cls in (PolicyLoss, original)
    )
    assert ours == theirs


@pytest.mark.parametrize("kind", ["ppo", "gspo"])
def test_nan_under_the_mask_is_not_used(original, kind):
    b, options = token_batch(), {"policy_loss_type": kind, "is_correction_level": "seq"}
    clean = b.logprobs, b.old, b.token_advantages, b.other
    *dirty, sampled = (poisoned(x, b.mask) for x in clean)
    expected = run(original(**options), *clean[:3], b.mask, b.other)
    assert_same(run(PolicyLoss(**options), *dirty, b.mask, sampled), expected)
    assert run(original(**options), *dirty, b.mask, sampled)[0].isnan()


def test_a_token_that_the_sampler_did_not_score_has_weight_one(original):
    b, options = token_batch(), {"is_correction_level": "token", "is_correction_mode": "clip"}
    missing, equal = b.other.clone(), b.other.clone()
    missing[0, 0], equal[0, 0] = torch.nan, b.old[0, 0]
    args = b.logprobs, b.old, b.row_advantages, b.mask
    assert_same(run(PolicyLoss(**options), *args, missing), run(original(**options), *args, equal))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy_loss_type": "dpo"}, "policy_loss_type must be one of"),
        ({"dual_clip": 1.0}, "dual_clip"),
        ({"is_correction_level": "seq", "is_correction_mode": "clip"}, "each token's ratio"),
        ({"is_correction_level": "seq", "is_correction_gating": "tv"}, "must start at 0"),
        ({"is_correction_level": "token"}, "rollout_log_probs must be given"),
    ],
)
def test_bad_options(options, message):
    b = token_batch()
    with pytest.raises(ValueError, match=message):
        PolicyLoss(**options)(b.logprobs, b.old, b.row_advantages, b.mask)
