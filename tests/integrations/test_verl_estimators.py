import shlex

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from verl import DataProto
from verl.trainer.ppo.core_algos import get_policy_loss_fn
from verl.trainer.ppo.ray_trainer import compute_advantage
from verl.workers.config import ActorConfig

import rlfuse
from rlfuse.config import AlgorithmSection, build_config, read_settings
from support.host_batches import assert_same, grid, poisoned, token_batch

NAMES = ["grpo", "rloo", "reinforce_plus_plus", "reinforce_plus_plus_baseline"]
UIDS = ["b", "a", "b", "c", "a", "a", "b", "a"]  # "c" is a group of one


def estimate(name, rewards, mask, uids=UIDS, **options):
    """Through the trainer's own dispatch, with the kind of config that it passes."""
    config = OmegaConf.create({"gamma": 1.0, "norm_adv_by_std_in_grpo": True, **options})
    data = DataProto.from_dict(
        {"token_level_rewards": rewards.clone(), "response_mask": mask.long()},
        {"uid": np.array(uids, dtype=object)},
    )
    by_std = config.norm_adv_by_std_in_grpo
    batch = compute_advantage(data, name, norm_adv_by_std_in_grpo=by_std, config=config).batch
    return batch["advantages"], batch["returns"]


@pytest.mark.parametrize("options", grid(gamma=[1.0, 0.9], norm_adv_by_std_in_grpo=[True, False]))
@pytest.mark.parametrize("name", NAMES)
def test_advantages_and_returns_agree(name, options):
    b = token_batch()
    args = b.token_advantages, b.mask
    assert_same(estimate(f"rlfuse_{name}", *args, **options), estimate(name, *args, **options))


@pytest.mark.parametrize("name", NAMES)
def test_nan_under_the_mask_is_not_used(name):
    b = token_batch()
    dirty = poisoned(b.token_advantages, b.mask)
    expected = estimate(name, b.token_advantages * b.mask, b.mask)
    assert_same(estimate(f"rlfuse_{name}", dirty, b.mask), expected)
    assert estimate(name, dirty, b.mask)[0].isnan().any()


def test_equal_rewards_give_no_signal():
    args = torch.full((8, 1), 0.35), torch.ones(8, 1), ["a"] * 8
    assert estimate("grpo", *args)[0].abs().max() > 0.01
    for name in NAMES:
        assert not estimate(f"rlfuse_{name}", *args)[0].any()


@pytest.mark.parametrize("options", [{}, {"tau": 0.3, "length_normalize": True}])
def test_adpo_gradient_survives_reordering_and_splitting(options):
    b = token_batch()
    rewards = b.token_advantages * b.mask
    logprobs = b.logprobs.clone().requires_grad_()
    whole = rlfuse.adpo_loss(
        logprobs, None, rewards.sum(1), UIDS, b.mask, objective=rlfuse.ADPO(**options)
    )
    (expected,) = torch.autograd.grad(whole.loss, logprobs)

    advantages, _ = estimate("rlfuse_adpo", rewards, b.mask, adpo=options)
    info = {"dp_size": 2, "batch_num_tokens": int(b.mask.sum()), "global_batch_size": 8}
    config = ActorConfig(strategy="fsdp", rollout_n=4, use_dynamic_bsz=True, global_batch_info=info)
    for rows in ([5, 0, 3], [7], [2, 4], [6, 1]):
        loss, _ = get_policy_loss_fn("rlfuse_adpo")(
            old_log_prob=b.logprobs[rows],
            log_prob=logprobs[rows],
            advantages=advantages[rows],
            response_mask=b.mask[rows],
            loss_agg_mode=config.loss_agg_mode,
            config=config,
        )
        (loss / info["dp_size"]).backward()
    assert expected.abs().max() > 0.05
    assert_same(logprobs.grad, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"anchor_update_mode": "ema"}, r"anchor_update_mode=ema .*trl\.ADPOTrainer"),
        ({"beta_anchor_kl": 0.1}, r"beta_anchor_kl has no effect on-policy"),
        ({"tua": 1}, "takes tau, .* got tua"),
    ],
)
def test_adpo_refuses_what_it_cannot_do(options, message):
    b = token_batch()
    with pytest.raises(ValueError, match=message):
        estimate("rlfuse_adpo", b.token_advantages, b.mask, adpo=options)


def test_another_anchor_gets_the_command_that_trains_with_it():
    b, options = token_batch(), {"anchor_update_mode": "ema", "tau": 0.4, "ema_alpha": 0.9}
    with pytest.raises(ValueError, match="rlfuse train") as error:
        estimate("rlfuse_adpo", b.token_advantages, b.mask, adpo=options)
    words = shlex.split(str(error.value).splitlines()[-1])[2:]
    expected = AlgorithmSection(name="adpo", **options)
    expected.resolve()
    assert build_config(read_settings(None, words)).algorithm == expected
