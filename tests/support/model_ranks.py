"""The gradients that each of two ranks gets through a wrapped model."""

import warnings

import peft
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from rlfuse.models import policy_loss, score
from support.tiny_models import grouped_batch, tiny_model

# The ranks differ in tokens, and in which of their micro-batches have a prompt to share.
MICRO_BATCHES = ([[0, 2, 4], [1]], [[3], [5, 7, 6]])


def batch():
    return grouped_batch(answers=(4, 1, 3, 2))


def with_lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(tiny_model(), config)


def fsdp(model, head=False):
    for module in list(model.modules()):
        if hasattr(module, "self_attn"):
            fully_shard(module)
    if head:
        fully_shard(model.lm_head)
    return fully_shard(model, reshard_after_forward=True)


def checkpointed(wrap, reentrant=False):
    def apply(model):
        model.train().activation_checkpointing_enable({"use_reentrant": reentrant})
        return wrap(model)

    return apply


def with_sinks():
    return tiny_model("gpt_oss", sliding_window=4)


CASES = {
    "ddp": (lambda: tiny_model("gemma2"), DistributedDataParallel),
    "ddp, finding unused parameters": (
        tiny_model,
        lambda model: DistributedDataParallel(model, find_unused_parameters=True),
    ),
    "ddp, lora": (with_lora, DistributedDataParallel),
    "fsdp2, tied and capped": (lambda: tiny_model("gemma2"), fsdp),
    "fsdp2, head apart": (lambda: tiny_model("granite"), lambda model: fsdp(model, head=True)),
    "fsdp2, lora": (with_lora, fsdp),
    "fsdp2, checkpointing": (tiny_model, checkpointed(fsdp)),
    "fsdp2, reentrant checkpointing, sinks": (with_sinks, checkpointed(fsdp, reentrant=True)),
    "ddp, checkpointing, sinks": (with_sinks, checkpointed(DistributedDataParallel)),
}


def rank_gradients(case, entry, rank):
    make, wrap = CASES[case]
    model = make()
    wrapped = wrap(model)
    ids, masks, groups, advantages = batch()
    denominator = masks["loss_mask"].sum() / 2
    for rows in MICRO_BATCHES[rank]:
        options = {"groups": groups[rows], **{name: mask[rows] for name, mask in masks.items()}}
        if entry == "score":
            logprobs = score(wrapped, ids[rows], **options).logprobs
            loss = -(advantages[rows] * logprobs).sum() / denominator
        else:
            options["denominator"] = denominator
            loss = policy_loss(wrapped, ids[rows], None, advantages[rows], **options).loss
        loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: g.full_tensor() if hasattr(g, "full_tensor") else g for name, g in grads.items()}


def main(rank, folder):
    warnings.filterwarnings("error", "prompts run unshared")
    entries = ("score", "policy_loss")
    results = {(c, entry): rank_gradients(c, entry, rank) for c in CASES for entry in entries}
    torch.save(results, folder / f"{rank}.pt")
