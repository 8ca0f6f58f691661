"""The keys of verl that stop a run, and those that are listed and passed over."""

from rlfuse.config._aliases import _needs as needs
from rlfuse.config._aliases._rules import (
    ACTOR,
    ALL,
    MODEL,
    ROLLOUT,
    Ignored,
    Need,
    Refused,
    Rule,
    each,
)

_NO_CRITIC = Need(lambda given: not needs.CRITIC.holds(given), "no critic")
_NO_KL_REWARD = Need(lambda given: not needs.IN_REWARD.holds(given), "no KL in the reward")
_ADAMW = "the optimizer is torch's AdamW, with its default betas"
_DECAY = "a schedule decays once, to 0, over `train.steps`"
_ONE_MODEL = Refused("the model, its config and its tokenizer are those of `model.path`", ())
REFUSED: dict[str, Rule] = {
    "trainer.total_epochs": Refused(
        "a run is counted in steps: set `train.steps` to epochs x tasks / prompts per step",
        (),
        needs.setting("train.steps"),
    ),
    "trainer.val_only": Refused("use `rlfuse eval`"),
    "trainer.critic_warmup": Refused("the critic has no warm-up", (0,), _NO_CRITIC),
    "trainer.resume_mode": Refused("the run in `run.dir` is always resumed", ("auto",)),
    "trainer.resume_from_path": Refused("the run in `run.dir` is always resumed", ()),
    "algorithm.kl_ctrl.type": Refused("the coefficient is fixed", ("fixed",), _NO_KL_REWARD),
    "algorithm.rollout_correction.rollout_rs": Refused("there is no rejection sampling", ()),
    "data.train_max_samples": Refused("all of `data.train` is used", (-1,)),
    "data.reward_fn_key": Refused("rewards get the column `data_source`", ("data_source",)),
    f"{ACTOR}.optim.optimizer": Refused(_ADAMW, ("AdamW",)),
    f"{ACTOR}.optim.betas": Refused(_ADAMW, ([0.9, 0.999],)),
    f"{ACTOR}.optim.override_optimizer_config*": Refused(_ADAMW, ()),
    f"{ACTOR}.optim.min_lr_ratio": Refused(_DECAY, (0,)),
    f"{ACTOR}.optim.num_cycles": Refused(_DECAY, (0.5,)),
    f"{ACTOR}.optim.total_training_steps": Refused(_DECAY, (-1,)),
    f"{ACTOR}.loss_scale_factor": Refused("the factor is `rollout.max_new_tokens`", ()),
    f"{ROLLOUT}.do_sample": Refused("training always samples", (True,)),
    f"{ROLLOUT}.ignore_eos": Refused("an end token always ends an answer"),
    f"{ROLLOUT}.multi_turn.enable": Refused("episodes have keys of their own: `env`, `tools`"),
    f"{ROLLOUT}.agent.default_agent_loop": Refused(
        "episodes have keys of their own: `env`, `tools`", ("single_turn_agent",)
    ),
    f"{MODEL}.lora.rank": Refused("use `model.lora_rank`", (0,)),
    **each(MODEL, "hf_config_path tokenizer_path custom_chat_template", _ONE_MODEL),
    **each(MODEL, "external_lib override_config.* lora_adapter_path", _ONE_MODEL),
    "data.tokenizer": _ONE_MODEL,
    f"{MODEL}.exclude_modules": Refused("name the layers in `model.lora_targets`", ()),
    f"{ALL}.ref.model.path": Refused("the reference is the first policy", ()),
    **each(
        "",
        "reward_model.enable reward.reward_model.enable",
        Refused("rewards are functions; one can call a model"),
    ),
    **each(
        "",
        "reward_model.reward_manager reward.reward_manager.name",
        Refused("a reward function gets one answer at a time", ("naive", "dapo", "prime")),
    ),
    **each(
        "",
        "data.custom_cls.path reward.reward_manager.module.path sandbox_fusion.url "
        "reward.sandbox_fusion.url algorithm.use_pf_ppo algorithm.rollout_correction.bypass_mode "
        "algorithm.rollout_correction.rollout_is_batch_normalize distillation.enabled "
        f"{ACTOR}.qat.enable {ACTOR}.fsdp_config.qat.enable {MODEL}.mtp.enable "
        f"{ROLLOUT}.quantization",
        Refused("there is no such feature"),
    ),
}

_SPEED = Ignored("it tunes verl's own engines")
_OFF = Ignored("it belongs to a feature that is off")
_MICRO = Ignored("`train.micro_batch_tokens` sizes every pass")
_ORDER = Ignored("tasks are shuffled every epoch, and `run.seed` decides all that is random")
IGNORED: dict[str, Rule] = {
    **each("", "defaults hydra.* *._target_", Ignored("Hydra's files and classes aren't read")),
    **each(
        "",
        f"trainer.n_gpus_per_node trainer.nnodes trainer.device {ROLLOUT}.nnodes "
        f"{ROLLOUT}.n_gpus_per_node {ROLLOUT}.data_parallel_size",
        Ignored("`train.learners` and `rollout.workers` decide how many GPUs are used"),
    ),
    **each(
        "data",
        "truncation filter_overlong_prompts*",
        Ignored("over-long prompts are always left out and counted"),
    ),
    **each(
        "",
        f"data.shuffle data.validation_shuffle {ACTOR}.shuffle {ACTOR}.data_loader_seed "
        f"{ROLLOUT}.seed",
        _ORDER,
    ),
    **each(
        "",
        f"trainer.val_before_train {ROLLOUT}.val_kwargs.*",
        Ignored("validation is greedy, and runs before training too; `rlfuse eval` samples"),
    ),
    **each(
        "",
        f"{ACTOR}.ppo_micro_batch_size {ACTOR}.use_dynamic_bsz {ROLLOUT}.log_prob_* "
        "trainer.gradient_accumulation_steps",
        _MICRO,
    ),
    **each("", f"{ROLLOUT}.dtype {ACTOR}.fsdp_config.model_dtype", Ignored("see `model.dtype`")),
    **each(
        f"{ACTOR}.fsdp_config",
        "param_offload optimizer_offload",
        Ignored("learners always leave a shared GPU to the samplers; see `model.offload`"),
    ),
    "*.trust_remote_code": Ignored("a checkpoint's own code is never run"),
    "critic.*": Ignored("the critic starts from `model.path`, and trains as the policy does"),
    f"{ALL}.ref.*": Ignored("the learners score the reference themselves"),
    **each(
        "algorithm.filter_groups",
        "metric max_inflight_gen_batches",
        Ignored("dynamic sampling compares rewards, a step's prompts at a time"),
    ),
    **each(
        "",
        f"{ACTOR}.checkpoint.* trainer.*ckpt* trainer.checkpoint_callback_class "
        "trainer.default_hdfs_dir trainer.*_data_dir",
        Ignored("`run.dir` holds the latest checkpoint and the samples"),
    ),
    **each(
        "",
        "*profiler.* ray_kwargs.* transfer_queue.* skip.* trainer.v1.* trainer.use_v1 "
        "trainer.balance_batch trainer.esi_redundant_time trainer.ray_wait_* "
        f"trainer.use_legacy_worker_impl {ALL}.hybrid_engine {ALL}.nccl_timeout "
        "reward.num_workers reward_model.num_workers",
        _SPEED,
    ),
    **each(
        "data",
        "use_shm gen_batch_size val_batch_size return_* dataloader_num_workers",
        _SPEED,
    ),
    **each(
        ACTOR,
        "fsdp_config.* megatron.* strategy rollout_n calculate_* use_prefix_grouper "
        "use_torch_compile use_fused_kernels use_remove_padding ulysses_* entropy_from_logits_* "
        "entropy_checkpointing pad_to_length optim.optimizer_impl optim.zero_indexed_step",
        _SPEED,
    ),
    **each(
        MODEL,
        "use_shm use_remove_padding use_liger use_fused_kernels fused_kernel_options.* "
        "tiled_mlp.* enable_activation_offload",
        _SPEED,
    ),
    **each(
        ROLLOUT,
        "mode engine_kwargs.* checkpoint_engine.* trace.* prometheus.* disaggregation.* enable_* "
        "enforce_eager cudagraph_* free_cache_engine expert_parallel_size full_determinism "
        "pipeline_model_parallel_size max_num_batched_tokens max_model_len logprobs_mode "
        "scheduling_policy load_format layered_summon disable_log_stats over_sample_rate "
        "multi_stage_wake_up router_config_path calculate_log_probs skip_tokenizer_init moe_*",
        _SPEED,
    ),
    **each(
        "",
        "algorithm.kl_ctrl.horizon algorithm.kl_ctrl.target_kl algorithm.pf_ppo.* "
        "algorithm.rollout_correction.rollout_rs_threshold algorithm.rollout_correction.loss_type "
        "distillation.* sandbox_fusion.* reward.sandbox_fusion.* reward.reward_model.* "
        "reward.reward_manager.* reward_model.model.* reward_model.rollout.* "
        "reward_model.reward_loop_* reward_model.enable_resource_pool reward_model.nnodes "
        "reward_model.n_gpus_per_node data.custom_cls.name data.*tool_*path data.image_* "
        "data.video_key data.audio_key data.mm_processor_kwargs.*",
        _OFF,
    ),
    **each(
        ACTOR,
        "qat.* freeze_vision_tower policy_loss.*_cov_* policy_loss.ppo_kl_coef",
        _OFF,
    ),
    **each(MODEL, "mtp.* lora.*", _OFF),
    **each(ROLLOUT, "multi_turn.* agent.* mtp* qat* quantization_config_file", _OFF),
}
