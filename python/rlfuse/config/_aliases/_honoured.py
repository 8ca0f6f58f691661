"""The keys of verl that set ours. They apply in order, so one that others need comes first."""

from rlfuse.config._aliases import _needs as needs
from rlfuse.config._aliases import _values as values
from rlfuse.config._aliases._rules import (
    ACTOR,
    KL_LOSS,
    KL_REWARD,
    MODEL,
    ROLLOUT,
    Alias,
    Fallback,
    Ignored,
    Need,
    Refused,
    Rule,
    each,
)
from rlfuse.config._presets import ALGORITHMS

_CAP = Fallback(2.0, even_ours=True)  # verl's default
_ESTIMATORS = {
    **values.same(*ALGORITHMS),
    "gae": "ppo",
    "grpo_vectorized": "grpo",
    "rloo_vectorized": "rloo",
}
_BY_SEQUENCE = {"algorithm.reduction": Fallback("seq-mean-token-mean", even_ours=True)}
_LOSS_MODES = {
    "vanilla": {},
    **values.same("gspo", "cispo", "dro"),
    "gpg": "reinforce",
    "sapo": {"algorithm.objective": "sapo", **_BY_SEQUENCE},
    "geo_mean": {"algorithm.objective": "gmpo", **_BY_SEQUENCE},
    "dppo_tv": "dppo",
    "dppo_kl": {"algorithm.objective": "dppo", "algorithm.objective_kwargs.divergence": "kl"},
    "adpo": {"algorithm.name": "adpo"},
}
_KL_TYPES = {
    name + suffix: ours + suffix
    for suffix in ("", "+")
    for name, ours in {
        **values.same("k1", "k2", "k3", "abs"),
        "kl": "k1",
        "mse": "k2",
        "low_var_kl": "k3",
    }.items()
}
_BOTH_CLIPS = Alias(
    "algorithm.clip_low algorithm.clip_high",
    values.both_clips,
    need=needs.option("clip_low"),
    note="`clip_ratio_low` and `clip_ratio_high` come first",
)
_KL_NOTE = "on, the coefficient is 0.001 unless it is given"


HONOURED: dict[str, Rule] = {
    "algorithm.adv_estimator": values.named("algorithm.name", _ESTIMATORS),
    f"{ACTOR}.policy_loss.loss_mode": values.named("algorithm.objective", _LOSS_MODES),
    "algorithm.norm_adv_by_std_in_grpo": Alias(
        "algorithm.advantage", values.no_std, need=needs.GRPO, note="false is `dr_grpo`", kind=bool
    ),
    f"{ACTOR}.loss_agg_mode": Alias("algorithm.reduction", need=needs.NOT_ADPO),
    "algorithm.epsilon": _BOTH_CLIPS,
    f"{ACTOR}.clip_ratio": _BOTH_CLIPS,
    f"{ACTOR}.clip_ratio_low": Alias("algorithm.clip_low", need=needs.option("clip_low")),
    f"{ACTOR}.clip_ratio_high": Alias("algorithm.clip_high", need=needs.option("clip_high")),
    f"{ACTOR}.clip_ratio_c": Alias(
        "algorithm.dual_clip",
        need=Need(
            lambda given: needs.algorithm(given, "objective") == "ppo", "the `ppo` objective"
        ),
    ),
    f"{ACTOR}.tau_pos": Alias("algorithm.objective_kwargs.tau_pos", need=needs.option("tau_pos")),
    f"{ACTOR}.tau_neg": Alias("algorithm.objective_kwargs.tau_neg", need=needs.option("tau_neg")),
    f"{ACTOR}.policy_loss.dro_beta": Alias(
        "algorithm.objective_kwargs.beta", need=needs.option("beta")
    ),
    f"{ACTOR}.entropy_coeff": Alias("algorithm.entropy_coef"),
    f"{ACTOR}.ppo_epochs": Alias("algorithm.epochs"),
    f"{ACTOR}.ppo_mini_batch_size": Alias("algorithm.mini_batch_prompts"),
    KL_REWARD: Alias("algorithm.kl_in_reward", values.kl_reward, note=_KL_NOTE),
    "algorithm.kl_ctrl.kl_coef": Alias("algorithm.kl_coef", need=needs.IN_REWARD),
    "algorithm.kl_penalty": values.named(
        "algorithm.kl_estimator", _KL_TYPES, needs.with_kl(needs.IN_REWARD)
    ),
    KL_LOSS: Alias("algorithm.kl_coef", values.kl_loss, note=_KL_NOTE, kind=bool),
    f"{ACTOR}.kl_loss_coef": Alias(
        "algorithm.kl_coef",
        need=needs.IN_LOSS,
        note="given without either switch, it turns the KL on",
    ),
    f"{ACTOR}.kl_loss_type": values.named(
        "algorithm.kl_estimator", _KL_TYPES, needs.with_kl(needs.IN_LOSS)
    ),
    "algorithm.filter_groups.enable": Alias("algorithm.dynamic_sampling"),
    "algorithm.filter_groups.max_num_gen_batches": values.if_positive(
        "algorithm.max_sampling_rounds", need=needs.DYNAMIC
    ),
    "algorithm.rollout_correction.rollout_is": values.named(
        "algorithm.importance_cap", {"token": {"algorithm.importance_cap": _CAP}}
    ),
    "algorithm.rollout_correction.rollout_is_threshold": Alias(
        "algorithm.importance_cap",
        need=needs.setting("algorithm.rollout_correction.rollout_is", "token"),
    ),
    "critic.optim.lr": Alias("algorithm.critic_lr", need=needs.CRITIC),
    "critic.cliprange_value": Alias("algorithm.value_clip", need=needs.CRITIC),
    "algorithm.reward_score_fn": Alias(
        "reward.name", values.score_function, note="`agentgym` is the reward of `env.name` itself"
    ),
    **{
        f"{prefix}.{name}": rule
        for prefix in ("custom_reward_function", "reward.custom_reward_function")
        for name, rule in {
            "path": Alias("reward.name", values.reward_file(prefix), note="as `path:name`"),
            "name": Alias(
                "reward.name", values.reward_name(prefix), note="without a path, a built-in"
            ),
            "reward_kwargs.*": Alias("reward.kwargs.*"),
        }.items()
    },
    "reward_model.reward_kwargs.overlong_buffer_cfg.enable": Refused(
        "there is no graded length penalty; see `rollout.truncated`"
    ),
    **each(
        "reward_model.reward_kwargs",
        "overlong_buffer_cfg.* max_resp_len",
        Ignored("it belongs to a feature that is off"),
    ),
    "reward_model.reward_kwargs.*": Alias("reward.kwargs.*"),
    "data.train_files": values.files("data.train"),
    "data.val_files": values.files("data.val"),
    "data.val_max_samples": values.if_positive("data.val_size"),
    "data.train_batch_size": Alias("train.prompts_per_step"),
    "data.max_response_length": Alias("rollout.max_new_tokens"),
    "data.apply_chat_template_kwargs.*": Alias("data.chat_template_kwargs.*"),
    "data.seed": Alias("run.seed"),
    f"{MODEL}.path": Alias("model.path"),
    f"{MODEL}.enable_gradient_checkpointing": Alias("model.gradient_checkpointing"),
    f"{MODEL}.override_config.attn_implementation": Alias("model.attention"),
    f"{MODEL}.lora_rank": Alias("model.lora_rank"),
    f"{MODEL}.lora_alpha": Alias("model.lora_alpha", need=needs.LORA),
    f"{MODEL}.target_modules": Alias("model.lora_targets", need=needs.LORA),
    f"{ACTOR}.fsdp_config.dtype": Alias("model.dtype"),
    f"{ACTOR}.fsdp_config.offload_policy": Alias("model.offload"),
    f"{ROLLOUT}.n": Alias("algorithm.num_generations"),
    f"{ROLLOUT}.temperature": Alias("rollout.temperature"),
    f"{ROLLOUT}.top_k": values.if_positive("rollout.top_k", 0),
    f"{ROLLOUT}.top_p": Alias("rollout.top_p"),
    f"{ROLLOUT}.prompt_length": Alias("data.max_prompt_length"),
    f"{ROLLOUT}.response_length": Alias("rollout.max_new_tokens"),
    f"{ROLLOUT}.max_num_seqs": Alias("rollout.batch_size"),
    f"{ROLLOUT}.name": values.named("rollout.engine", {"vllm": "vllm", "hf": "transformers"}),
    f"{ROLLOUT}.tensor_model_parallel_size": Alias("rollout.tensor_parallel_size", need=needs.VLLM),
    f"{ROLLOUT}.gpu_memory_utilization": Alias("rollout.gpu_memory_utilization", need=needs.VLLM),
    "trainer.total_training_steps": values.if_positive("train.steps"),
    f"{ACTOR}.optim.lr": Alias("train.lr"),
    f"{ACTOR}.optim.weight_decay": Alias("train.weight_decay"),
    f"{ACTOR}.optim.lr_warmup_steps": values.if_positive("train.warmup_steps"),
    f"{ACTOR}.optim.lr_warmup_steps_ratio": Alias(
        "train.warmup_steps", values.warmup_ratio, note="times `train.steps`"
    ),
    **each(f"{ACTOR}.optim", "lr_scheduler_type warmup_style", Alias("train.schedule")),
    f"{ACTOR}.optim.clip_grad": Alias("train.max_grad_norm"),
    f"{ACTOR}.grad_clip": Alias("train.max_grad_norm"),
    "trainer.per_device_train_batch_size": Alias("train.micro_batch_rows"),
    f"{ACTOR}.ppo_micro_batch_size_per_gpu": Alias("train.micro_batch_rows"),
    f"{ACTOR}.ppo_max_token_len_per_gpu": Alias("train.micro_batch_tokens"),
    "trainer.test_freq": values.if_positive("train.val_every", 0),
    "trainer.save_freq": values.if_positive("train.checkpoint_every", 0),
    "trainer.default_local_dir": Alias("run.dir"),
    "trainer.logger": Alias("log.tensorboard log.wandb", values.loggers, kind=list[str]),
    "trainer.project_name": Alias("log.wandb_project", need=needs.setting("log.wandb")),
    "trainer.experiment_name": Alias("log.wandb_name", need=needs.setting("log.wandb")),
    "trainer.log_val_generations": values.if_positive("log.samples"),
}
