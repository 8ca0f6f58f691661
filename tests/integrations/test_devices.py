"""The drop-ins under `simulated_gpu`, which finds tensors on the wrong device. No GPU is used."""

import numpy as np
import pytest
import torch
import trl
from accelerate.state import AcceleratorState, PartialState
from datasets import Dataset
from transformers import TrainingArguments
from verl.trainer.ppo.core_algos import get_adv_estimator_fn, get_policy_loss_fn
from verl.workers.config import ActorConfig

from rlfuse.integrations import liger
from rlfuse.integrations.openrlhf import PolicyLoss
from rlfuse.integrations.trl import ADPOTrainer, GRPOTrainer, patch, unpatch
from support.batches import HeadBatch
from support.host_batches import assert_same, token_batch
from support.simulated_gpu import DEVICE, HOST, moved, simulated_gpu
from support.trl_runs import PLAIN_SGD, PROMPTS, assert_same_run, make_trainer, train

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")


def verl_loss(name, b, _):
    config = ActorConfig(strategy="fsdp", rollout_n=4, use_dynamic_bsz=True)
    operands = b.old, b.logprobs, b.row_advantages, b.mask
    loss = get_policy_loss_fn(name)
    return loss(*operands, config=config, rollout_is_weights=b.weights)[0]


def verl_advantages(b, _):
    estimator = get_adv_estimator_fn("rlfuse_grpo")
    groups = np.array(list("aabbaabb"), dtype=object)
    advantages, _ = estimator(token_level_rewards=b.old, response_mask=b.mask, index=groups)
    return (advantages * b.logprobs).sum()


CALLS = {
    "verl vanilla": lambda *x: verl_loss("rlfuse_vanilla", *x),
    "verl gspo": lambda *x: verl_loss("rlfuse_gspo", *x),
    "verl grpo": verl_advantages,
    "openrlhf": lambda b, _: PolicyLoss(is_correction_level="seq")(
        b.logprobs, b.old, b.row_advantages, b.mask, b.other
    )[0],
    "liger grpo": lambda _, h: liger.LigerFusedLinearGRPOLoss(beta=0.1)(
        h.hidden,
        h.weight,
        h.targets,
        h.tokens.mask,
        h.tokens.rewards,
        ref_per_token_logps=h.tokens.ref,
    )[0],
    "liger cross-entropy": lambda _, h: liger.LigerFusedLinearCrossEntropyLoss()(
        h.weight, h.hidden[0], h.targets[0]
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_losses(name):
    def results(device):
        b, h = (moved(x, device) for x in batches)
        leaves = [x.requires_grad_() for x in (b.logprobs, h.hidden)]
        loss = CALLS[name](b, h)
        return loss, torch.autograd.grad(loss, leaves, materialize_grads=True)

    batches = token_batch(), HeadBatch.random()
    with simulated_gpu():
        ours = results(DEVICE)
    assert_same(ours, results(HOST))


@pytest.fixture
def on_both(monkeypatch):
    def run(make):
        expected = train(make())
        with simulated_gpu(), monkeypatch.context() as context:
            # accelerate keeps its device for the whole process.
            for state in (PartialState, AcceleratorState):
                context.setattr(state, "device", property(lambda _: DEVICE, lambda *_: None), False)
            context.setattr(
                TrainingArguments, "device", property(lambda x: x._setup_devices and DEVICE)
            )
            trainer = make()
            assert trainer.model.device == DEVICE
            ours = train(trainer)
        assert_same_run(ours, expected)

    return run


@pytest.mark.parametrize(
    ("cls", "options"), [(GRPOTrainer, {"beta": 0.1, "masked": True}), (ADPOTrainer, {})]
)
def test_trls_trainers(checkpoint, tmp_path, on_both, cls, options):
    on_both(lambda: make_trainer(cls, checkpoint, tmp_path, max_steps=1, **options))


def test_trls_dpo_under_the_patch(checkpoint, tmp_path, on_both):
    pairs = Dataset.from_dict({"prompt": PROMPTS, "chosen": ["yes"] * 6, "rejected": ["no"] * 6})
    settings = PLAIN_SGD | {"max_steps": 1}
    patch()
    try:
        on_both(
            lambda: trl.DPOTrainer(
                checkpoint, args=trl.DPOConfig(str(tmp_path), **settings), train_dataset=pairs
            )
        )
    finally:
        unpatch()
