"""What each of several learners computes, to be compared with a lone one."""

import math
from dataclasses import asdict
from unittest.mock import patch

import torch
import torch.distributed as dist

from rlfuse.rollout import _weights, load_model
from rlfuse.train import _checkpoint
from rlfuse.train._ranks import local
from support.learners import (
    assert_identical,
    episodes,
    group,
    learner_of,
    replayed,
    state_of,
    watch_steps,
    weights_of,
)

CASES = {
    "grpo": {"micro_batch_tokens": 16, "max_grad_norm": 0.1, "weight_decay": 0.1},
    "dapo": {"name": "dapo", "max_staleness": 1, "gradient_checkpointing": True},
    "dr_grpo": {"name": "dr_grpo", "kl_coef": 0.5, "offload": True},
    "rloo": {"name": "rloo", "kl_coef": 0.5, "kl_in_reward": True},
    "gspo": {"name": "gspo", "epochs": 2, "clip_low": 0.5, "clip_high": 0.5, "entropy_coef": 0.1},
    "cispo": {"name": "cispo", "epochs": 3, "target_kl": 1e-12},
    "robust_grpo": {"name": "robust_grpo", "group_key": "topic", "micro_batch_rows": 2},
    "ppo": {"name": "ppo", "epochs": 1, "mini_batch_prompts": 2, "kl_coef": 0.5},
    "adpo": {"name": "adpo", "anchor_update_mode": "ema", "ema_alpha": 0.5},
    "lora": {
        "name": "ppo",
        "epochs": 1,
        "lora_rank": 1,
        "kl_coef": 0.5,
        "gradient_checkpointing": True,
    },
    "distill": {"name": "distill", "distill_loss": "exact", "advantage": "grpo"},
    "distill_sampled": {"name": "distill"},
    "bf16": {"name": "ppo", "epochs": 1, "kl_coef": 0.5, "dtype": "bfloat16"},
    "adpo_bf16": {"name": "adpo", "anchor_update_mode": "fixed", "dtype": "bfloat16"},
}
# The three-rank run, which is slow, has all the cases.
QUICK = ("dr_grpo", "gspo", "ppo", "adpo", "lora", "distill")
RESUMED = ("ppo", "adpo", "lora")  # of whose adapters some ranks have no row


def cases_for(ranks):
    return QUICK if ranks == 2 else tuple(CASES)


def make(folder, case, **keys):
    teacher = str(folder / "teacher") if case.startswith("distill") else None
    return learner_of(folder / "model", lr=1e-4, teacher=teacher, **CASES[case] | keys)


def train(learner):
    """Return the `updates`, each optimizer step's `gradients`, the `weights` and the `state`."""
    critic = getattr(learner._algorithm, "_critic", None)
    watched = [watch_steps(network) for network in (learner._policy, critic) if network]
    # The last batch has one row: it leaves some ranks, or under GRPO all of them, with none.
    updates = [asdict(learner.update(groups)) for groups in (episodes(), replayed(), [group(1)])]
    return {
        "updates": updates,
        "gradients": [step.gradients for steps in watched for step in steps],
        "weights": weights_of(learner),
        "state": state_of(learner),
    }


def save(learner, folder):
    (shards := folder / "shards/1-a").mkdir(parents=True, exist_ok=True)
    _checkpoint._dump(learner, folder / "checkpoint.pt", shards, {"step": 1})
    if dist.is_initialized():
        dist.barrier()


def load(learner, folder):
    assert _checkpoint.verified_step(folder / "checkpoint.pt") == 1
    _checkpoint._load(learner, folder / "checkpoint.pt")


def resume(folder, case, unbroken):
    """Go on from these ranks' state, after parking; then load a lone learner's in each format."""
    save(unbroken, folder / f"{case}.ranks")
    resumed = make(folder, case)
    load(resumed, folder / f"{case}.ranks")
    resumed._offload.move_out(resumed._release())
    assert resumed.update(episodes()) == unbroken.update(episodes())
    assert_identical(state_of(resumed), state_of(unbroken))
    resumed.load_state_dict(torch.load(folder / f"{case}.alone.pt", mmap=True)["state"])
    whole = state_of(resumed)
    resumed.update(episodes())
    load(resumed, folder / f"{case}.alone")
    assert_identical(state_of(resumed), whole)
    return whole


def poisoned(folder, rank):
    """Only the last rank's shard of one gradient isn't finite."""
    learner = make(folder, "grpo")
    before, optimizer = state_of(learner), learner._policy.optimizer
    step = optimizer.step

    def poisoned_step():
        if rank == dist.get_world_size() - 1:
            local(learner._policy.model.model.norm.weight.grad)[0] = math.inf
        return step()

    optimizer.step = poisoned_step
    update = learner.update(episodes())
    assert_identical(state_of(learner), before | {"steps": 1})
    return asdict(update)


def repeat_sampled(folder):
    """Each rank draws for its own rows. In the second batch, some rank has only blank passes."""
    keys = {"sample_below": 0.5, "entropy_coef": 0.1}
    first, second = (learner_of(folder / "model", **keys) for _ in range(2))
    for groups in (episodes(), [group(1)]):
        assert first.update(groups) == second.update(groups)


def read_own_rows(folder):
    """No rank makes a whole model, whatever transformers does to a family's tensors as it loads."""
    path = folder / "experts"
    with (
        patch("rlfuse.rollout._reader.load_model", None),
        patch("rlfuse.train._ranks.load_model", None),
    ):
        learner = learner_of(path)
    assert_identical(weights_of(learner), load_model(path, "cpu").state_dict())


def main(rank, folder):
    _weights.BUCKET_BYTES = 20_000
    read_own_rows(folder)
    repeat_sampled(folder)
    extras = {"poisoned": poisoned(folder, rank)}
    for case in cases_for(dist.get_world_size()):
        learner = make(folder, case)
        torch.save(train(learner), folder / f"{case}.{rank}.pt")
        learner.save(folder / case)
        if case in RESUMED:
            extras[case] = resume(folder, case, learner)
    torch.save(extras, folder / f"extras.{rank}.pt")
