"""Steps of verl's FSDP engine, as verl builds it, on two CPU ranks: with the patch and without."""

import contextlib
import os
import warnings
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from torch.distributed.fsdp import _init_utils
from transformers import PreTrainedModel, Qwen3ForCausalLM
from verl.models.transformers import monkey_patch
from verl.plugin.platform import platform_cuda, platform_manager
from verl.trainer.config import CheckpointConfig
from verl.utils.tensordict_utils import assign_non_tensor
from verl.workers import config as configs
from verl.workers.engine.fsdp import transformer_impl as fsdp
from verl.workers.utils.losses import ppo_loss, value_loss

from rlfuse.integrations.verl import _plugin
from support import verl_engine
from support.flash_attention import use_stand_in
from support.tiny_models import VOCAB

FAMILY = {"family": "qwen3", "sliding_window": 6, "use_sliding_window": True}
FAMILY["layer_types"] = ["sliding_attention", "full_attention"]
# Untied, verl loads on the meta device, which our transformers refuses.
FAMILY["tie_word_embeddings"] = True
FUSED = {"use_fused_kernels": True, "fused_kernel_options": {"impl_backend": "torch"}}
PADDED = {"use_remove_padding": False}
TOP_K = {"distillation_use_topk": True, "use_dynamic_bsz": True}

# The model's config, the engine's, and what the batch carries.
CASES = {
    "padded": (PADDED, {}, {}),
    "fused": (FUSED, {"strategy": "fsdp2"}, {}),
    "padded, fused": (PADDED | FUSED, {}, {}),
    "lora, temperatures": (
        {"lora_rank": 2},
        {"strategy": "fsdp2"},
        {"temperature": [0.7, 1.3, 0.7, 0.7] * 2, "calculate_sum_pi_squared": True},
    ),
    "top-k": ({}, {}, TOP_K),
    "top-k, fused": (FUSED, {}, TOP_K),
    "critic": ({"model_type": "value_model"}, {}, {}),
    "bf16": ({}, {"mixed_precision": None}, {}),
    "pad_to_length": ({}, {"pad_to_length": True, "pad_to_length_bucket": 16}, {}),
    "ulysses": ({}, {"ulysses_sequence_parallel_size": 2}, {}),
    "dropout": ({"override_config": {"attention_dropout": 1e-12}}, {}, {}),
    "positions": (PADDED, {}, {"first_position": 3}),
    "defaults": ({}, {}, {}),  # Last, since it takes the patch by its variable, for good.
}


def rows_of(rank):
    """Two micro-batches of (prompt, answer). One of rank 1's has nothing to share."""
    generator = torch.Generator().manual_seed(rank)
    sizes = 9, 7, 4, 3, 2, 5
    p, q, a, b, c, d = (
        [first, *torch.randint(4, VOCAB, (size - 1,), generator=generator).tolist()]
        for first, size in enumerate(sizes, 4)
    )
    branching = [(p, a + b), (p, d), (p, a + c), (p, d)]
    if rank == 0:
        return [*branching, (q + a + b, c), (p, a), (q, a), (q, d)]
    return [(p, a), (q, b), (a, d), (d, c), *branching]


class Cpu(platform_cuda.PlatformCUDA):
    """verl has no CPU platform, but takes one as a plugin."""

    device_name, device_module = "cpu", torch.cpu

    def current_device(self):
        return torch.device("cpu")


def build_engine(patch, folder, model_options, engine_options):
    patch.setattr(platform_manager, "_current_platform", Cpu())
    patch.setattr(fsdp, "device_name", "cpu")
    patch.setattr(torch.cpu, "empty_cache", lambda: None, raising=False)
    patch.setattr(fsdp, "log_gpu_memory_usage", lambda *_, **__: None)
    # FSDP1 would broadcast the first rank's weights only from a GPU.
    patch.setattr(_init_utils, "_check_module_states_for_sync_module_states", lambda _: None)
    # verl would import a class that our TRL no longer has.
    patch.setattr(monkey_patch, "is_trl_available", lambda: False)
    patch.setattr(Qwen3ForCausalLM, "forward", Qwen3ForCausalLM.forward)  # which verl may replace
    patch.setattr(PreTrainedModel, "_check_and_adjust_attn_implementation", lambda *_, **__: "sdpa")
    config = configs.HFModelConfig(path=str(folder / "model"), **model_options)
    options = {"mixed_precision": {"param_dtype": "fp32"}, "use_torch_compile": False}
    critic = config.model_type == "value_model"
    torch.manual_seed(0)
    engine = (fsdp.FSDPEngineWithValueHead if critic else fsdp.FSDPEngineWithLMHead)(
        config,
        configs.FSDPEngineConfig(**options | engine_options),
        configs.FSDPOptimizerConfig(total_training_steps=1),
        CheckpointConfig(),
    )
    engine.initialize()
    use_stand_in(patch, engine.module)
    return engine


def make_batch(rows, model_options, first_position=0, temperature=0.7, **options):
    def nested(rows):
        return torch.nested.as_nested_tensor(list(map(torch.as_tensor, rows)), layout=torch.jagged)

    torch.manual_seed(0)
    prompts, answers = zip(*rows, strict=True)
    teacher = [torch.randn(len(p + a), VOCAB).log_softmax(1).topk(verl_engine.K) for p, a in rows]
    fields = {
        "prompts": prompts,
        "responses": answers,
        "input_ids": [p + a for p, a in rows],
        "position_ids": [first_position + torch.arange(len(p + a)) for p, a in rows],
        "teacher_ids": [x.indices for x in teacher],
        "teacher_logprobs": [x.values for x in teacher],
    }
    for name in ("loss_mask", "response_mask"):
        fields[name] = [[1] * len(a) for a in answers]
    for name in ("old_log_probs", "advantages", "values", "returns"):
        fields[name] = [torch.randn(len(a)) for a in answers]
    fields["old_log_probs"] = [x - 4 for x in fields["old_log_probs"]]
    batch = TensorDict({name: nested(x) for name, x in fields.items()}, batch_size=[len(rows)])
    settings = {
        "use_remove_padding": model_options.get("use_remove_padding", True),
        "use_fused_kernels": model_options.get("use_fused_kernels", False),
        "use_dynamic_bsz": False,
        "micro_batch_size_per_gpu": 4,
        "max_token_len_per_gpu": 200,
        "global_batch_size": 16,
        "calculate_entropy": True,
    }
    if isinstance(temperature, list):
        batch["temperature"] = torch.tensor(temperature)
    else:
        settings["temperature"] = temperature
    assign_non_tensor(batch, **settings | options)
    return batch


def run(engine, batch):
    """The old policy's pass, and the update's."""
    common, top_k = {"strategy": "fsdp", "use_dynamic_bsz": True}, "distillation_use_topk" in batch
    if top_k:
        loss = verl_engine.make_loss()
    elif engine.model_config.model_type == "value_model":
        loss = partial(value_loss, configs.CriticConfig(**common))
    else:
        loss = partial(ppo_loss, configs.ActorConfig(**common, rollout_n=4, entropy_coeff=0.1))
    counts = []
    embedding = engine.module.get_input_embeddings()
    with (
        embedding.register_forward_hook(lambda _, args, output: counts.append(args[0].numel())),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        with engine.eval_mode():
            outputs = engine.infer_batch(batch.clone(False), loss if top_k else None)
        with engine.train_mode():
            counts.clear()
            losses = engine.forward_backward_batch(batch.clone(False), loss)["loss"]
            grads = [p.grad for p in engine.module.parameters() if p.grad is not None]
            grads = torch.cat([getattr(x, "_local_tensor", x).flatten() for x in grads])
    return {
        # A row's last position has no next token.
        "outputs": {
            name: [row[:-1].double() for row in x.unbind()]
            for name, x in outputs["model_output"].items()
        },
        "losses": losses,
        "gradient": grads,
        "tokens": counts,
        "warnings": {str(x.message) for x in caught if "unshared" in str(x.message)},
    }


@contextlib.contextmanager
def switched_on():
    os.environ["RLFUSE_VERL_PATCH"] = "1"
    _plugin._install()
    yield


def run_case(case, folder, earlier):
    """With the patch, and without."""
    model_options, engine_options, options = CASES[case]
    with pytest.MonkeyPatch.context() as patch:
        engine = build_engine(patch, folder, model_options, engine_options)
        batch = make_batch(rows_of(engine.get_data_parallel_rank()), model_options, **options)
        # verl's own fused head can't distil.
        theirs = earlier["top-k"][1] if case == "top-k, fused" else run(engine, batch)
        with switched_on() if case == "defaults" else verl_engine.patched():
            return run(engine, batch), theirs


def main(rank, folder):
    verl_engine.check_megatron_head(rank)
    verl_engine.check_sharded_engines()
    verl_engine.ulysses.set_ulysses_sequence_parallel_group(None)
    results = {}
    for case in CASES:
        results[case] = run_case(case, folder, results)
    torch.save(results, folder / f"{rank}.pt")
