"""What each of several learners computes, to be compared with a lone one."""

import math
from dataclasses import asdict

import torch
import torch.distributed as dist

from rlfuse.train._ranks import local
from support.learners import (
    assert_identical,
    episodes,
    group,
    learner_of,
    replayed,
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
RESUMED = ("ppo", "adpo")


def cases_for(ranks):
    return QUICK if ranks == 2 else tuple(CASES)


def make(folder, case):
    teacher = str(folder / "teacher") if case.startswith("distill") else None
    return learner_of(folder / "model", lr=1e-4, teacher=teacher, **CASES[case])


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
        "state": learner.state_dict(),
    }


def resume(folder, case, unbroken):
    """Go on from this number of ranks' state, after parking; then load a lone learner's."""
    dist.barrier()
    resumed = make(folder, case)
    resumed.load_state_dict(torch.load(folder / f"{case}.0.pt", mmap=True)["state"])
    resumed._offload.move_out(resumed._release())
    assert resumed.update(episodes()) == unbroken.update(episodes())
    assert_identical(resumed.state_dict(), unbroken.state_dict())
    resumed.load_state_dict(torch.load(folder / f"{case}.alone.pt", mmap=True)["state"])
    return resumed.state_dict()


def poisoned(folder, rank):
    """Only the last rank's shard of one gradient isn't finite."""
    learner = make(folder, "grpo")
    before, optimizer = learner.state_dict(), learner._policy.optimizer
    step = optimizer.step

    def poisoned_step():
        if rank == dist.get_world_size() - 1:
            local(learner._policy.model.model.norm.weight.grad)[0] = math.inf
        return step()

    optimizer.step = poisoned_step
    update = learner.update(episodes())
    assert_identical(learner.state_dict(), before | {"steps": 1})
    return asdict(update)


def repeat_sampled(folder):
    """Each rank draws for its own rows. In the second batch, some rank has only blank passes."""
    keys = {"sample_below": 0.5, "entropy_coef": 0.1}
    first, second = (learner_of(folder / "model", **keys) for _ in range(2))
    for groups in (episodes(), [group(1)]):
        assert first.update(groups) == second.update(groups)


def main(rank, folder):
    repeat_sampled(folder)
    extras = {"poisoned": poisoned(folder, rank)}
    for case in cases_for(dist.get_world_size()):
        learner = make(folder, case)
        torch.save(train(learner), folder / f"{case}.{rank}.pt")
        learner.save(folder / case)
        if case in RESUMED:
            extras[case] = resume(folder, case, learner)
    torch.save(extras, folder / f"extras.{rank}.pt")
