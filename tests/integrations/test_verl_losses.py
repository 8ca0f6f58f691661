from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict
from verl.trainer.ppo.core_algos import get_policy_loss_fn
from verl.utils import tensordict_utils
from verl.workers.config import ActorConfig, PolicyLossConfig
from verl.workers.utils.losses import ppo_loss

from support.counting import Work
from support.host_batches import assert_same, grid, poisoned, token_batch

NAMES = ["vanilla", "gspo", "cispo", "sapo", "gpg", "geo_mean", "dppo_tv", "dppo_kl", "dro"]
MODES = [
    "token-mean",
    "token-sum",
    "seq-mean-token-sum",
    "seq-mean-token-sum-norm",
    "seq-mean-token-mean",
]
GLOBAL = {"dp_size": 2, "batch_num_tokens": 131, "global_batch_size": 19}
INFOS = [{}, {**GLOBAL, "loss_scale_factor": None}, {**GLOBAL, "loss_scale_factor": 64}]
CLIPS = [
    {"clip_ratio": 0.1, "clip_ratio_low": None, "clip_ratio_high": None, "clip_ratio_c": 1.5},
    {"clip_ratio_low": 0.15, "clip_ratio_high": 0.28, "tau_pos": 0.7, "tau_neg": 1.6},
]


def actor(loss_mode="vanilla", dro_beta=0.3, **options):
    policy_loss = PolicyLossConfig(loss_mode=loss_mode, dro_beta=dro_beta)
    return ActorConfig(
        strategy="fsdp", rollout_n=4, use_dynamic_bsz=True, policy_loss=policy_loss, **options
    )


def run(name, b, config, **arguments):
    logprobs = b.logprobs.clone().requires_grad_()
    arguments = {"advantages": b.row_advantages, "rollout_is_weights": None} | arguments
    loss, metrics = get_policy_loss_fn(name)(
        old_log_prob=b.old, log_prob=logprobs, response_mask=b.mask, config=config, **arguments
    )
    assert all(type(value) is float for value in metrics.values())
    return loss, metrics, torch.autograd.grad(loss, logprobs)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", NAMES)
def test_loss_metrics_and_gradient_agree(name, mode):
    b = token_batch()
    cases = grid(
        advantages=[b.row_advantages, b.token_advantages], rollout_is_weights=[None, b.weights]
    )
    for options in grid(info=INFOS, clips=CLIPS):
        config = actor(global_batch_info=options["info"], **options["clips"])
        for case in cases:
            ours, theirs = (
                run(n, b, config, loss_agg_mode=mode, **case) for n in (f"rlfuse_{name}", name)
            )
            assert_same(ours, theirs, options)


@pytest.mark.parametrize("name", NAMES)
def test_one_sync(name):
    b, config = token_batch(), actor(global_batch_info=GLOBAL)
    with Work() as work:
        _, metrics, _ = run(f"rlfuse_{name}", b, config, rollout_is_weights=b.weights)
    assert work.syncs == (1 if metrics else 0)


@pytest.mark.parametrize("name", NAMES)
def test_nan_under_the_mask_is_not_used(name):
    b = token_batch()
    dirty = SimpleNamespace(**{k: poisoned(x, b.mask) for k, x in vars(b).items() if k != "mask"})
    dirty.mask = b.mask

    def step(name, x):
        mode = "seq-mean-token-mean"
        return run(name, x, actor(), loss_agg_mode=mode, rollout_is_weights=x.weights)

    assert_same(step(f"rlfuse_{name}", dirty), step(name, b))
    assert step(name, dirty)[0].isnan()


@pytest.mark.parametrize("name", NAMES)
def test_inside_the_workers_loss_which_changes_ours_in_place(name):
    b = token_batch()
    tensors = {
        "prompts": torch.ones(8, 1),
        "responses": torch.ones(8, 9),
        "attention_mask": torch.ones(8, 10, dtype=torch.long),
        "response_mask": b.mask,
        "old_log_probs": b.old,
        "ref_log_prob": b.other,
        "advantages": b.row_advantages,
        "rollout_is_weights": b.weights,
    }
    data = TensorDict(tensors, batch_size=[8])
    tensordict_utils.assign_non_tensor(data, **GLOBAL)

    def step(loss_mode):
        logprobs = torch.nn.functional.pad(b.logprobs, (0, 1)).flatten().requires_grad_()
        config = actor(loss_mode, use_kl_loss=True, kl_loss_coef=0.2, entropy_coeff=0.1)
        loss, metrics = ppo_loss(config, {"log_probs": logprobs, "entropy": logprobs**2}, data)
        return loss, torch.autograd.grad(loss, logprobs), dict.fromkeys(metrics)

    assert_same(step(f"rlfuse_{name}"), step(name))


@pytest.mark.parametrize(
    ("name", "options", "mode", "message"),
    [
        ("vanilla", {}, "mean", "loss_agg_mode must be one of"),
        ("gspo", {"global_batch_info": {"dp_size": 2}}, "token-mean", "batch_num_tokens"),
        ("dro", {"dro_beta": None}, "token-mean", "dro_beta"),
    ],
)
def test_bad_config(name, options, mode, message):
    with pytest.raises(ValueError, match=message):
        run(f"rlfuse_{name}", token_batch(), actor(**options), loss_agg_mode=mode)
