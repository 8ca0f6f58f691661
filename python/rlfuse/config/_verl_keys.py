"""What each key of verl 0.9.1, and each that ADPO's configs add, means here.

`*` matches anything, and a key takes the first entry of `TABLE` that matches it.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from rlfuse.config._algorithm import ALGORITHMS, AlgorithmSection, option_defaults
from rlfuse.config._common import LoopSection

ALL = "actor_rollout_ref"
ACTOR, MODEL, ROLLOUT = f"{ALL}.actor", f"{ALL}.model", f"{ALL}.rollout"
KL_LOSS, KL_REWARD = f"{ACTOR}.use_kl_loss", "algorithm.use_kl_in_reward"

Given = Mapping[str, Any]
"""By dotted key: the user's settings, verl's among them, and what earlier entries have set."""


@dataclass(frozen=True)
class Need:
    holds: Callable[[Given], Any]
    text: str  # completes "needs ..."


@dataclass(frozen=True)
class Fallback:
    """A value for a key that no other of verl's keys sets. With `even_ours`, that no key sets."""

    value: Any
    even_ours: bool = False


@dataclass(frozen=True)
class Alias:
    """Sets our keys. A `*` in a target stands for what the `*` of verl's key matched."""

    targets: str  # separated by spaces
    # Returns values by target, or raises `ValueError`. Without it, each target gets the value.
    convert: Callable[[Any, Given], Mapping[str, Any]] | None = None
    need: Need | None = field(default=None, kw_only=True)  # without it, the key is ignored
    note: str = field(default="", kw_only=True)
    kind: Any = field(default=None, kw_only=True)  # its type, where that isn't its target's


@dataclass(frozen=True)
class Ignored:
    """Changes the speed or what is logged, or does nothing unless a refused key is on."""

    reason: str


@dataclass(frozen=True)
class Refused:
    """Would change what is learned, so only the values that describe this trainer pass."""

    reason: str
    harmless: tuple[Any, ...] = (False,)
    unless: Need | None = None  # with it, the key is ignored


Rule = Alias | Ignored | Refused


def _each(prefix: str, names: str, rule: Rule) -> dict[str, Rule]:
    return {f"{prefix}.{name}" if prefix else name: rule for name in names.split()}


def _is_on(value: Any) -> bool:
    if str(value).lower() not in ("true", "false", "1", "0", "none"):
        raise ValueError("expected true or false")
    return str(value).lower() in ("true", "1")


def _algorithm(given: Given, key: str) -> Any:
    """Return an `algorithm` key that the algorithm's name has a default for."""
    preset = ALGORITHMS.get(str(given.get("algorithm.name", AlgorithmSection.name)))
    value = given.get(f"algorithm.{key}")
    return getattr(preset, key, None) if value is None else value


def _option(name: str) -> Need:
    return Need(
        lambda given: name in option_defaults(str(_algorithm(given, "objective"))),
        f"an objective with `{name}`",
    )


def _setting(key: str, value: Any = None) -> Need:
    if value is None:
        return Need(lambda given: given.get(key), f"`{key}`")
    return Need(lambda given: given.get(key) == value, f"`{key}={value}`")


def _has_kl_loss(given: Given) -> bool:
    return _is_on(given.get(KL_LOSS, not _is_on(given.get("algorithm.kl_in_reward"))))


CRITIC = Need(lambda given: _algorithm(given, "advantage") == "gae", "a critic")
GRPO = Need(lambda given: _algorithm(given, "advantage") in ("grpo", "dr_grpo"), "GRPO")
NOT_ADPO = Need(lambda given: given.get("algorithm.name") != "adpo", "a loss other than ADPO")
DYNAMIC = Need(lambda given: _algorithm(given, "dynamic_sampling"), "dynamic sampling")
IN_LOSS = Need(_has_kl_loss, "the KL in the loss")
IN_REWARD = Need(lambda given: _is_on(given.get("algorithm.kl_in_reward")), "the KL in the reward")
LORA = _setting("model.lora_rank")
VLLM = _setting("rollout.engine", "vllm")


def _with_kl(need: Need) -> Need:
    return Need(lambda given: need.holds(given) and given.get("algorithm.kl_coef"), need.text)


_KL_COEF = Fallback(0.001, even_ours=True)  # verl's default

Convert = Callable[[Any, Given], Mapping[str, Any]]


def _named(target: str, names: Mapping[str, Any], need: Need | None = None) -> Alias:
    """A name stands for a value of `target`, or for a dict of settings."""

    def convert(value: Any, _: Given) -> Mapping[str, Any]:
        if str(value) not in names:
            raise ValueError(f"expected one of {', '.join(names)}")
        meaning = names[value]
        return meaning if isinstance(meaning, dict) else {target: meaning}

    renamed = [
        f"`{name}` is `{value}`" if isinstance(value, str) else f"takes `{name}`"
        for name, value in names.items()
        if value != name and not name.endswith("+")
    ]
    return Alias(target, convert, need=need, note=", ".join(renamed))


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def _if_positive(target: str, otherwise: Any = None, need: Need | None = None) -> Alias:
    """verl turns an option off with 0 or -1."""

    def convert(value: Any, _: Given) -> Mapping[str, Any]:
        if isinstance(value, int | float) and value <= 0:
            return {} if otherwise is None else {target: otherwise}
        return {target: value}

    return Alias(target, convert, need=need)


def _files(target: str) -> Alias:
    def convert(value: Any, _: Given) -> Mapping[str, Any]:
        files = value if isinstance(value, list | tuple) else [value]
        return {target: ",".join(map(str, files))}

    return Alias(target, convert, note="a list is joined by commas", kind=list[str])


def _reward_spec(path: Any, name: Any) -> Mapping[str, Any]:
    """The ADPO fork's own reward is built in, for where its file can't be imported."""
    is_forks = str(path).endswith(_ADPO_REWARDS) and name == "good_accuracy"
    if is_forks and not (os.path.isfile(path) and find_spec("verl")):
        return {"reward.name": name}
    return {"reward.name": f"{path}:{name}"}


def _reward_file(prefix: str) -> Convert:
    return lambda path, given: _reward_spec(path, given.get(f"{prefix}.name", "compute_score"))


def _reward_name(prefix: str) -> Convert:
    def convert(name: Any, given: Given) -> Mapping[str, Any]:
        if path := given.get(f"{prefix}.path"):
            return _reward_spec(path, name)
        return {} if name == "compute_score" else {"reward.name": name}

    return convert


def _of_critic(target: str, policys: str) -> Alias:
    """The policy's own value, or a reference to it, is the default."""

    def convert(value: Any, given: Given) -> Mapping[str, Any]:
        is_same = str(value) == str(given.get(policys)) or str(value).startswith("${")
        return {} if is_same else {target: value}

    return Alias(target, convert, need=CRITIC)


def _score_function(name: Any, given: Given) -> Mapping[str, Any]:
    if name == "agentgym" and not given.get("env.name"):
        raise ValueError("name the environment with env.name")
    return {} if name == "agentgym" else {"reward.name": name}


def _kl_loss(value: Any, given: Given) -> Mapping[str, Any]:
    if not _is_on(value):
        return {} if IN_REWARD.holds(given) else {"algorithm.kl_coef": 0.0}
    if _is_on(given.get(KL_REWARD)):
        raise ValueError(f"the KL goes in the loss or in the reward, and {KL_REWARD} is on")
    return {"algorithm.kl_in_reward": False, "algorithm.kl_coef": _KL_COEF}


def _kl_reward(value: Any, _: Given) -> Mapping[str, Any]:
    coefficient = {"algorithm.kl_coef": _KL_COEF} if _is_on(value) else {}
    return {"algorithm.kl_in_reward": _is_on(value), **coefficient}


def _both_clips(value: Any, _: Given) -> Mapping[str, Any]:
    return dict.fromkeys(("algorithm.clip_low", "algorithm.clip_high"), Fallback(value))


def _no_std(value: Any, _: Given) -> Mapping[str, Any]:
    return {} if _is_on(value) else {"algorithm.advantage": "dr_grpo"}


def _warmup_ratio(ratio: Any, given: Given) -> Mapping[str, Any]:
    if not float(ratio):
        return {}
    if given.get("train.epochs"):  # the steps are known only once the tasks are read
        return {} if given.get("train.warmup_steps") else {"train.warmup_ratio": ratio}
    steps = int(float(ratio) * int(given.get("train.steps") or LoopSection.steps))
    return {"train.warmup_steps": Fallback(steps)}


def _loggers(value: Any, _: Given) -> Mapping[str, Any]:
    names = list(value) if isinstance(value, list | tuple) else [value]
    if any(name not in ("console", "file", "tensorboard", "wandb") for name in names):
        raise ValueError("the loggers are console, file, tensorboard and wandb")
    return {f"log.{name}": name in names for name in ("tensorboard", "wandb")}


_ADPO_REWARDS = "verl/trainer/adpo/reward.py"
_CAP = Fallback(2.0, even_ours=True)  # verl's default
_ESTIMATORS = {
    **_same(*(name for name in ALGORITHMS if name != "distill")),
    "gae": "ppo",
    "grpo_vectorized": "grpo",
    "rloo_vectorized": "rloo",
}
_BY_SEQUENCE = {"algorithm.reduction": Fallback("seq-mean-token-mean", even_ours=True)}
_LOSS_MODES = {
    "vanilla": {},
    **_same("gspo", "cispo", "dro"),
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
        **_same("k1", "k2", "k3", "abs"),
        "kl": "k1",
        "mse": "k2",
        "low_var_kl": "k3",
    }.items()
}
_BOTH_CLIPS = Alias(
    "algorithm.clip_low algorithm.clip_high",
    _both_clips,
    need=_option("clip_low"),
    note="`clip_ratio_low` and `clip_ratio_high` come first",
)
_KL_NOTE = "on, the coefficient is 0.001 unless it is given"


# They apply in order, so one that others need comes first.
HONOURED: dict[str, Rule] = {
    "algorithm.adv_estimator": _named("algorithm.name", _ESTIMATORS),
    f"{ACTOR}.policy_loss.loss_mode": _named("algorithm.objective", _LOSS_MODES),
    "algorithm.norm_adv_by_std_in_grpo": Alias(
        "algorithm.advantage", _no_std, need=GRPO, note="false is `dr_grpo`", kind=bool
    ),
    f"{ACTOR}.loss_agg_mode": Alias("algorithm.reduction", need=NOT_ADPO),
    "algorithm.epsilon": _BOTH_CLIPS,
    f"{ACTOR}.clip_ratio": _BOTH_CLIPS,
    f"{ACTOR}.clip_ratio_low": Alias("algorithm.clip_low", need=_option("clip_low")),
    f"{ACTOR}.clip_ratio_high": Alias("algorithm.clip_high", need=_option("clip_high")),
    f"{ACTOR}.clip_ratio_c": Alias(
        "algorithm.dual_clip",
        need=Need(lambda given: _algorithm(given, "objective") == "ppo", "the `ppo` objective"),
    ),
    f"{ACTOR}.tau_pos": Alias("algorithm.objective_kwargs.tau_pos", need=_option("tau_pos")),
    f"{ACTOR}.tau_neg": Alias("algorithm.objective_kwargs.tau_neg", need=_option("tau_neg")),
    f"{ACTOR}.policy_loss.dro_beta": Alias("algorithm.objective_kwargs.beta", need=_option("beta")),
    f"{ACTOR}.entropy_coeff": Alias("algorithm.entropy_coef"),
    f"{ACTOR}.ppo_epochs": Alias("algorithm.epochs"),
    f"{ACTOR}.ppo_mini_batch_size": Alias("algorithm.mini_batch_prompts"),
    KL_REWARD: Alias("algorithm.kl_in_reward", _kl_reward, note=_KL_NOTE),
    "algorithm.kl_ctrl.kl_coef": Alias("algorithm.kl_coef", need=IN_REWARD),
    "algorithm.kl_penalty": _named("algorithm.kl_estimator", _KL_TYPES, _with_kl(IN_REWARD)),
    KL_LOSS: Alias("algorithm.kl_coef", _kl_loss, note=_KL_NOTE, kind=bool),
    f"{ACTOR}.kl_loss_coef": Alias(
        "algorithm.kl_coef",
        need=IN_LOSS,
        note="given without either switch, it turns the KL on",
    ),
    f"{ACTOR}.kl_loss_type": _named("algorithm.kl_estimator", _KL_TYPES, _with_kl(IN_LOSS)),
    "algorithm.filter_groups.enable": Alias("algorithm.dynamic_sampling"),
    "algorithm.filter_groups.max_num_gen_batches": _if_positive(
        "algorithm.max_sampling_rounds", need=DYNAMIC
    ),
    "algorithm.rollout_correction.rollout_is": _named(
        "algorithm.importance_cap", {"token": {"algorithm.importance_cap": _CAP}}
    ),
    "algorithm.rollout_correction.rollout_is_threshold": Alias(
        "algorithm.importance_cap",
        need=_setting("algorithm.rollout_correction.rollout_is", "token"),
    ),
    "critic.optim.lr": Alias("algorithm.critic_lr", need=CRITIC),
    "critic.cliprange_value": Alias("algorithm.value_clip", need=CRITIC),
    "algorithm.reward_score_fn": Alias(
        "reward.name", _score_function, note="`agentgym` is the reward of `env.name` itself"
    ),
    **{
        f"{prefix}.{name}": rule
        for prefix in ("custom_reward_function", "reward.custom_reward_function")
        for name, rule in {
            "path": Alias("reward.name", _reward_file(prefix), note="as `path:name`"),
            "name": Alias("reward.name", _reward_name(prefix), note="without a path, a built-in"),
            "reward_kwargs.*": Alias("reward.kwargs.*"),
        }.items()
    },
    "reward_model.reward_kwargs.overlong_buffer_cfg.enable": Refused(
        "there is no graded length penalty; see `rollout.truncated`"
    ),
    **_each(
        "reward_model.reward_kwargs",
        "overlong_buffer_cfg.* max_resp_len",
        Ignored("it belongs to a feature that is off"),
    ),
    "reward_model.reward_kwargs.*": Alias("reward.kwargs.*"),
    "data.train_files": _files("data.train"),
    "data.val_files": _files("data.val"),
    "data.val_max_samples": _if_positive("data.val_size"),
    "data.train_batch_size": Alias("train.prompts_per_step"),
    "data.max_response_length": Alias("rollout.max_new_tokens"),
    "data.apply_chat_template_kwargs.*": Alias("data.chat_template_kwargs.*"),
    "data.seed": Alias("run.seed"),
    f"{MODEL}.path": Alias("model.path"),
    "critic.model.path": _of_critic("algorithm.critic_path", "model.path"),
    "critic.ppo_epochs": _of_critic("algorithm.critic_epochs", "algorithm.epochs"),
    f"{MODEL}.enable_gradient_checkpointing": Alias("model.gradient_checkpointing"),
    f"{MODEL}.override_config.attn_implementation": Alias("model.attention"),
    f"{MODEL}.lora_rank": Alias("model.lora_rank"),
    f"{MODEL}.lora_alpha": Alias("model.lora_alpha", need=LORA),
    f"{MODEL}.target_modules": Alias("model.lora_targets", need=LORA),
    f"{ACTOR}.fsdp_config.dtype": Alias("model.dtype"),
    f"{ACTOR}.fsdp_config.offload_policy": Alias("model.offload"),
    f"{ROLLOUT}.n": Alias("algorithm.num_generations"),
    f"{ROLLOUT}.temperature": Alias("rollout.temperature"),
    f"{ROLLOUT}.top_k": _if_positive("rollout.top_k", 0),
    f"{ROLLOUT}.top_p": Alias("rollout.top_p"),
    f"{ROLLOUT}.prompt_length": Alias("data.max_prompt_length"),
    f"{ROLLOUT}.response_length": Alias("rollout.max_new_tokens"),
    f"{ROLLOUT}.max_num_seqs": Alias("rollout.batch_size"),
    f"{ROLLOUT}.name": _named("rollout.engine", {"vllm": "vllm", "hf": "transformers"}),
    f"{ROLLOUT}.tensor_model_parallel_size": Alias("rollout.tensor_parallel_size", need=VLLM),
    f"{ROLLOUT}.gpu_memory_utilization": Alias("rollout.gpu_memory_utilization", need=VLLM),
    "trainer.total_training_steps": _if_positive("train.steps"),
    "trainer.total_epochs": Alias(
        "train.epochs", need=Need(lambda given: not given.get("train.steps"), "`train.steps` unset")
    ),
    f"{ACTOR}.optim.lr": Alias("train.lr"),
    f"{ACTOR}.optim.weight_decay": Alias("train.weight_decay"),
    f"{ACTOR}.optim.lr_warmup_steps": _if_positive("train.warmup_steps"),
    f"{ACTOR}.optim.lr_warmup_steps_ratio": Alias(
        "train.warmup_steps train.warmup_ratio",
        _warmup_ratio,
        note="the first, times `train.steps`; the second with `train.epochs`",
    ),
    **_each(f"{ACTOR}.optim", "lr_scheduler_type warmup_style", Alias("train.schedule")),
    f"{ACTOR}.optim.min_lr_ratio": Alias(
        "train.min_lr_ratio", need=_setting("train.schedule", "cosine")
    ),
    f"{ACTOR}.optim.clip_grad": Alias("train.max_grad_norm"),
    f"{ACTOR}.grad_clip": Alias("train.max_grad_norm"),
    "trainer.per_device_train_batch_size": Alias("train.micro_batch_rows"),
    f"{ACTOR}.ppo_micro_batch_size_per_gpu": Alias("train.micro_batch_rows"),
    f"{ACTOR}.ppo_max_token_len_per_gpu": Alias("train.micro_batch_tokens"),
    "trainer.test_freq": _if_positive("train.val_every", 0),
    "trainer.save_freq": _if_positive("train.checkpoint_every", 0),
    "trainer.max_actor_ckpt_to_keep": _if_positive("train.keep_checkpoints"),
    "trainer.default_local_dir": Alias("run.dir"),
    "trainer.logger": Alias("log.tensorboard log.wandb", _loggers, kind=list[str]),
    "trainer.project_name": Alias("log.wandb_project", need=_setting("log.wandb")),
    "trainer.experiment_name": Alias("log.wandb_name", need=_setting("log.wandb")),
    "trainer.log_val_generations": _if_positive("log.samples"),
}


_NO_CRITIC = Need(lambda given: not CRITIC.holds(given), "no critic")
_NO_KL_REWARD = Need(lambda given: not IN_REWARD.holds(given), "no KL in the reward")
_ADAMW = "the optimizer is torch's AdamW, with its default betas"
_DECAY = "a schedule decays once, over `train.steps`"
_ONE_MODEL = Refused("the model, its config and its tokenizer are those of `model.path`", ())
REFUSED: dict[str, Rule] = {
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
    **_each(MODEL, "hf_config_path tokenizer_path custom_chat_template", _ONE_MODEL),
    **_each(MODEL, "external_lib override_config.* lora_adapter_path", _ONE_MODEL),
    "data.tokenizer": _ONE_MODEL,
    f"{MODEL}.exclude_modules": Refused("name the layers in `model.lora_targets`", ()),
    f"{ALL}.ref.model.path": Refused("the reference is the first policy", ()),
    **_each(
        "",
        "reward_model.enable reward.reward_model.enable",
        Refused("rewards are functions; one can call a model"),
    ),
    **_each(
        "",
        "reward_model.reward_manager reward.reward_manager.name",
        Refused("a reward function gets one answer at a time", ("naive", "dapo", "prime")),
    ),
    **_each(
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
_ORDER = Ignored("`data.shuffle` orders the tasks, and `run.seed` decides all that is random")
IGNORED: dict[str, Rule] = {
    **_each("", "defaults hydra.* *._target_", Ignored("Hydra's files and classes aren't read")),
    **_each(
        "",
        f"trainer.n_gpus_per_node trainer.nnodes trainer.device {ROLLOUT}.nnodes "
        f"{ROLLOUT}.n_gpus_per_node {ROLLOUT}.data_parallel_size",
        Ignored("`train.learners` and `rollout.workers` decide how many GPUs are used"),
    ),
    **_each(
        "data",
        "truncation filter_overlong_prompts*",
        Ignored("over-long prompts are always left out and counted"),
    ),
    **_each(
        "",
        f"data.validation_shuffle {ACTOR}.shuffle {ACTOR}.data_loader_seed {ROLLOUT}.seed",
        _ORDER,
    ),
    **_each(
        "",
        f"trainer.val_before_train {ROLLOUT}.val_kwargs.*",
        Ignored("validation is greedy, and runs before training too; `rlfuse eval` samples"),
    ),
    **_each(
        "",
        f"{ACTOR}.ppo_micro_batch_size {ACTOR}.use_dynamic_bsz {ROLLOUT}.log_prob_* "
        "trainer.gradient_accumulation_steps",
        _MICRO,
    ),
    **_each("", f"{ROLLOUT}.dtype {ACTOR}.fsdp_config.model_dtype", Ignored("see `model.dtype`")),
    **_each(
        f"{ACTOR}.fsdp_config",
        "param_offload optimizer_offload",
        Ignored("learners always leave a shared GPU to the samplers; see `model.offload`"),
    ),
    "*.trust_remote_code": Ignored("a checkpoint's own code is never run"),
    "critic.*": Ignored("in all else the critic trains as the policy does"),
    f"{ALL}.ref.*": Ignored("the learners score the reference themselves"),
    **_each(
        "algorithm.filter_groups",
        "metric max_inflight_gen_batches",
        Ignored("dynamic sampling compares rewards, a step's prompts at a time"),
    ),
    **_each(
        "",
        f"{ACTOR}.checkpoint.* trainer.*ckpt* trainer.checkpoint_callback_class "
        "trainer.default_hdfs_dir trainer.*_data_dir",
        Ignored("`run.dir` holds the checkpoints and the samples"),
    ),
    **_each(
        "",
        "*profiler.* ray_kwargs.* transfer_queue.* skip.* trainer.v1.* trainer.use_v1 "
        "trainer.balance_batch trainer.esi_redundant_time trainer.ray_wait_* "
        f"trainer.use_legacy_worker_impl {ALL}.hybrid_engine {ALL}.nccl_timeout "
        "reward.num_workers reward_model.num_workers",
        _SPEED,
    ),
    **_each(
        "data",
        "use_shm gen_batch_size val_batch_size return_* dataloader_num_workers",
        _SPEED,
    ),
    **_each(
        ACTOR,
        "fsdp_config.* megatron.* strategy rollout_n calculate_* use_prefix_grouper "
        "use_torch_compile use_fused_kernels use_remove_padding ulysses_* entropy_from_logits_* "
        "entropy_checkpointing pad_to_length optim.optimizer_impl optim.zero_indexed_step",
        _SPEED,
    ),
    **_each(
        MODEL,
        "use_shm use_remove_padding use_liger use_fused_kernels fused_kernel_options.* "
        "tiled_mlp.* enable_activation_offload",
        _SPEED,
    ),
    **_each(
        ROLLOUT,
        "mode engine_kwargs.* checkpoint_engine.* trace.* prometheus.* disaggregation.* enable_* "
        "enforce_eager cudagraph_* free_cache_engine expert_parallel_size full_determinism "
        "pipeline_model_parallel_size max_num_batched_tokens max_model_len logprobs_mode "
        "scheduling_policy load_format layered_summon disable_log_stats over_sample_rate "
        "multi_stage_wake_up router_config_path calculate_log_probs skip_tokenizer_init moe_*",
        _SPEED,
    ),
    **_each(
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
    **_each(
        ACTOR,
        "qat.* freeze_vision_tower policy_loss.*_cov_* policy_loss.ppo_kl_coef",
        _OFF,
    ),
    **_each(MODEL, "mtp.* lora.*", _OFF),
    **_each(ROLLOUT, "multi_turn.* agent.* mtp* qat* quantization_config_file", _OFF),
}


TABLE: Mapping[str, Rule] = {**HONOURED, **REFUSED, **IGNORED}
