import re
from functools import reduce
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlfuse import cli, train
from rlfuse.config import _yaml, schema_for
from rlfuse.config._loading import _flatten, build_config, read_settings
from rlfuse.config._verl import entry_for
from rlfuse.config._verl_keys import TABLE, Alias
from support.in_process import make_job, run_here
from support.tiny_models import save_checkpoint

SCHEMA = schema_for({})


def expand(words):
    return re.sub(r"(?<![\w.])@", "actor_rollout_ref.", words).split()


def config(words, source=None):
    return build_config(read_settings(source, expand(words)))


# verl's words, with @ for `actor_rollout_ref.`, and ours for the same run.
SAME = {
    "algorithm.adv_estimator=gae critic.optim.lr=2e-5 critic.cliprange_value=0.5": (
        "algorithm.name=ppo algorithm.critic_lr=2e-5 algorithm.value_clip=0.5"
    ),
    "algorithm.norm_adv_by_std_in_grpo=False @actor.loss_agg_mode=seq-mean-token-sum-norm": (
        "algorithm.advantage=dr_grpo algorithm.reduction=seq-mean-token-sum-norm"
    ),
    "algorithm.adv_estimator=gae critic.model.path=1.50 critic.ppo_epochs=3 data.shuffle=False": (
        "algorithm.name=ppo algorithm.critic_path=1.50 algorithm.critic_epochs=3 data.shuffle=false"
    ),
    "algorithm.adv_estimator=gae critic.model.path=a @model.path=a": (
        "algorithm.name=ppo model.path=a"
    ),
    "custom_reward_function.path=verl/trainer/adpo/reward.py "
    "custom_reward_function.name=good_accuracy": "reward.name=good_accuracy",
    "algorithm.epsilon=0.1": "algorithm.clip_low=0.1 algorithm.clip_high=0.1",
    "@actor.clip_ratio_high=0.3 @actor.clip_ratio=0.1 @actor.clip_ratio_c=10": (
        "algorithm.clip_low=0.1 algorithm.clip_high=0.3 algorithm.dual_clip=10"
    ),
    "@actor.clip_ratio_low=0.1 @actor.policy_loss.loss_mode=dppo_kl": (
        "algorithm.clip_low=0.1 algorithm.objective=dppo algorithm.objective_kwargs.divergence=kl"
    ),
    "@actor.tau_pos=2 @actor.tau_neg=3 @actor.policy_loss.loss_mode=sapo": (
        "algorithm.objective=sapo algorithm.objective_kwargs.tau_pos=2 "
        "algorithm.objective_kwargs.tau_neg=3 algorithm.reduction=seq-mean-token-mean"
    ),
    "@actor.policy_loss.loss_mode=dro @actor.policy_loss.dro_beta=0.1": (
        "algorithm.objective=dro algorithm.objective_kwargs.beta=0.1"
    ),
    "@actor.entropy_coeff=0.01 @actor.ppo_epochs=3 @actor.ppo_mini_batch_size=2 @rollout.n=5": (
        "algorithm.entropy_coef=0.01 algorithm.epochs=3 algorithm.mini_batch_prompts=2 "
        "algorithm.num_generations=5"
    ),
    "@actor.kl_loss_coef=0.04": "algorithm.kl_coef=0.04",
    "@actor.use_kl_loss=True @actor.kl_loss_type=mse algorithm.kl_ctrl.kl_coef=0.5": (
        "algorithm.kl_coef=0.001 algorithm.kl_estimator=k2"
    ),
    "@actor.use_kl_loss=True algorithm.kl_coef=0.2": "algorithm.kl_coef=0.2",
    "@actor.kl_loss_coef=0.04 @actor.kl_loss_type=low_var_kl @actor.use_kl_loss=False": "",
    "algorithm.use_kl_in_reward=True algorithm.kl_ctrl.kl_coef=0.5 algorithm.kl_penalty=abs "
    "@actor.use_kl_loss=False @actor.kl_loss_coef=0.04": (
        "algorithm.kl_in_reward=true algorithm.kl_coef=0.5 algorithm.kl_estimator=abs"
    ),
    "algorithm.filter_groups.enable=True algorithm.filter_groups.max_num_gen_batches=3": (
        "algorithm.dynamic_sampling=true algorithm.max_sampling_rounds=3"
    ),
    "algorithm.rollout_correction.rollout_is=token "
    "algorithm.rollout_correction.rollout_is_threshold=3": "algorithm.importance_cap=3",
    "algorithm.reward_score_fn=numeric +reward_model.reward_kwargs.tolerance=0.1": (
        "reward.name=numeric reward.kwargs.tolerance=0.1"
    ),
    "custom_reward_function.path=r.py ++custom_reward_function.reward_kwargs.a.b=1": (
        "reward.name=r.py:compute_score reward.kwargs.a.b=1"
    ),
    "custom_reward_function.name=good_accuracy": "reward.name=good_accuracy",
    "reward.custom_reward_function.name=f reward.custom_reward_function.path=r.py "
    "reward.custom_reward_function.reward_kwargs.a=1": "reward.name=r.py:f reward.kwargs.a=1",
    "data.train_files=['a.csv',b.csv] data.val_files=007 data.val_max_samples=9 data.seed=3": (
        "data.train=a.csv,b.csv data.val=007 data.val_size=9 run.seed=3"
    ),
    "data.train_batch_size=16 data.max_response_length=64 data.max_prompt_length=32": (
        "train.prompts_per_step=16 rollout.max_new_tokens=64 data.max_prompt_length=32"
    ),
    "@rollout.prompt_length=32 @rollout.response_length=64 @rollout.max_num_seqs=9 "
    "+data.apply_chat_template_kwargs.enable_thinking=False": (
        "data.max_prompt_length=32 rollout.max_new_tokens=64 rollout.batch_size=9 "
        "data.chat_template_kwargs.enable_thinking=false"
    ),
    "@model.path=1.50 @model.lora_alpha=4 @model.lora_rank=8 @model.target_modules=[q_proj]": (
        "model.path=1.50 model.lora_rank=8 model.lora_alpha=4 model.lora_targets=q_proj"
    ),
    "@model.enable_gradient_checkpointing=True @model.override_config.attn_implementation=sdpa "
    "@actor.fsdp_config.dtype=bfloat16 @actor.fsdp_config.offload_policy=True": (
        "model.gradient_checkpointing=true model.attention=sdpa model.dtype=bfloat16 "
        "model.offload=true"
    ),
    "@rollout.tensor_model_parallel_size=2 @rollout.gpu_memory_utilization=0.6 @rollout.name=vllm "
    "@rollout.temperature=0.7 @rollout.top_p=0.9 @rollout.top_k=50": (
        "rollout.engine=vllm rollout.tensor_parallel_size=2 rollout.gpu_memory_utilization=0.6 "
        "rollout.temperature=0.7 rollout.top_p=0.9 rollout.top_k=50"
    ),
    "@actor.optim.lr_warmup_steps_ratio=0.1 @actor.optim.lr_warmup_steps=-1 "
    "trainer.total_training_steps=200 trainer.total_epochs=15 @actor.optim.warmup_style=cosine": (
        "train.steps=200 train.warmup_steps=20 train.schedule=cosine"
    ),
    "trainer.total_epochs=15 @actor.optim.lr_warmup_steps_ratio=0.1 @actor.optim.min_lr_ratio=0.1 "
    "@actor.optim.warmup_style=cosine trainer.max_actor_ckpt_to_keep=2": (
        "train.epochs=15 train.warmup_ratio=0.1 train.min_lr_ratio=0.1 train.schedule=cosine "
        "train.keep_checkpoints=2"
    ),
    "@actor.optim.lr=1e-6 @actor.optim.weight_decay=0.1 @actor.optim.lr_warmup_steps=5 "
    "@actor.optim.lr_scheduler_type=linear @actor.optim.clip_grad=2 @actor.grad_clip=2.0": (
        "train.lr=1e-6 train.weight_decay=0.1 train.warmup_steps=5 train.schedule=linear "
        "train.max_grad_norm=2"
    ),
    "trainer.per_device_train_batch_size=2 @actor.ppo_micro_batch_size_per_gpu=2 "
    "@actor.ppo_max_token_len_per_gpu=99 trainer.test_freq=5 trainer.save_freq=-1": (
        "train.micro_batch_rows=2 train.micro_batch_tokens=99 train.val_every=5 "
        "train.checkpoint_every=0"
    ),
    'trainer.logger=["console","wandb"] trainer.project_name=p trainer.experiment_name=e '
    "trainer.default_local_dir=out/${trainer.project_name} trainer.log_val_generations=9": (
        "log.wandb=true log.wandb_project=p log.wandb_name=e run.dir=out/p log.samples=9"
    ),
}


@pytest.mark.parametrize("theirs", SAME)
def test_verls_words_give_the_same_config_as_ours(theirs):
    assert config(theirs) == config(SAME[theirs])


def test_every_alias_is_tried_above_and_lands_on_a_real_key():
    tried = {entry_for(word.lstrip("+").partition("=")[0]) for word in expand(" ".join(SAME))}
    for name, rule in TABLE.items():
        assert name not in SCHEMA.keys
        assert entry_for(name) == name  # no earlier entry hides it
        if isinstance(rule, Alias):
            assert name in tried
            assert all(SCHEMA.type_of(target) for target in rule.targets.split())


@pytest.mark.skipif(not find_spec("verl"), reason="needs verl")
def test_every_key_of_verls_own_config_has_an_entry_and_its_defaults_pass():
    folder = Path(find_spec("verl").origin).parent / "trainer" / "config"
    theirs = dict(_flatten(_yaml.read_file(folder / "_generated_ppo_trainer.yaml")[0], SCHEMA))
    assert len(theirs) > 500
    result = config("@rollout.name=vllm train.steps=9 trainer.logger=console", theirs)
    assert (result.algorithm.name, result.algorithm.kl_coef) == ("ppo", 0)
    assert (result.rollout.max_new_tokens, result.data.max_prompt_length) == (512, 512)
    assert (result.train.lr, result.run.dir) == (1e-6, "checkpoints/verl_examples/gsm8k")


def test_files_and_dicts_take_the_same_keys(tmp_path):
    path = tmp_path / "verl.yaml"
    path.write_text(
        "actor_rollout_ref:\n  actor: {optim: {lr: 1e-6}}\n  ref:\ntrainer:\n"
        "reward_model: {reward_kwargs: {a: {b: 1}}}\ndata: {train_files: [a.jsonl]}\n"
    )
    nested = {
        "actor_rollout_ref.actor": {"optim": {"lr": 1e-6}},
        "+reward_model.reward_kwargs": {"a": {"b": 1}},
        "data": {"train_files": (Path("a.jsonl"),), "val_files": None},
    }
    ours = config("train.lr=1e-6 reward.kwargs.a.b=1 data.train=a.jsonl")
    assert config("", path) == build_config(nested) == ours


@pytest.mark.parametrize(
    ("source", "words", "key", "value"),
    [
        ({"train.lr": 1}, "@actor.optim.lr=2", "train.lr", 2),
        ({"actor_rollout_ref.actor.optim.lr": 1}, "train.lr=2", "train.lr", 2),
        ({"algorithm.kl_coef": 0.1}, "@actor.use_kl_loss=False", "algorithm.kl_coef", 0),
        ({"algorithm.kl_coef": 0.0}, "@actor.use_kl_loss=True", "algorithm.kl_coef", 0.001),
        ({"algorithm.kl_coef": 0.1}, "@actor.use_kl_loss=True", "algorithm.kl_coef", 0.1),
        (
            {"custom_reward_function.path": "r.py"},
            "custom_reward_function.name=f",
            "reward.name",
            "r.py:f",
        ),
    ],
)
def test_a_word_overrides_the_file_under_either_name(source, words, key, value):
    assert reduce(getattr, key.split("."), config(words, source)) == value


def test_ignored_keys_are_listed_once_with_their_reasons(capsys):
    words = "trainer.nnodes=1 trainer.n_gpus_per_node=8 critic.optim.lr=1 @rollout.top_k=-1"
    assert config(words) == config("")
    assert capsys.readouterr().err.splitlines() == [
        "Ignoring these keys of verl:",
        "  critic.optim.lr: it needs a critic",
        "  trainer.n_gpus_per_node, trainer.nnodes: train.learners and rollout.workers decide how "
        "many GPUs are used",
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("@rollout.n=4 algorithm.num_generations=8", "rollout.n and algorithm.num_generations dis"),
        ("algorithm.epsilon=0.1 algorithm.clip_high=0.3", "disagree"),
        ("@actor.grad_clip=1 @actor.optim.clip_grad=2", "disagree"),
        ('reward_model.reward_kwargs.a=1 reward.kwargs={"a":2}', "disagree"),
        ("@actor.use_kl_loss=True algorithm.use_kl_in_reward=True", "in the loss or in the reward"),
        ("@actor.use_kl_loss=maybe", "expected true or false"),
        ("algorithm.adv_estimator=remax", "adv_estimator=remax: expected one of grpo"),
        ("@rollout.do_sample=False reward_model.enable=True", "samples\n  reward_model.enable="),
        ("@actor.optim.lrr=1", "did you mean actor_rollout_ref.actor.optim.lr?"),
        ("algorithm.adv_estimater=grpo", "did you mean algorithm.adv_estimator?"),
        ("+algorithm.tua=1", "did you mean algorithm.tau?"),
    ],
)
def test_a_mistake_is_explained(words, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        config(words)


@settings(max_examples=100)
@given(
    st.dictionaries(
        st.sampled_from([name for name, rule in TABLE.items() if isinstance(rule, Alias)]),
        st.sampled_from([None, True, -1, 0, 0.5, float("inf"), "", "gae", "${a}", [], [[1]]]),
        max_size=3,
    )
)
def test_any_values_give_our_keys_or_a_value_error(theirs):
    try:
        ours = read_settings(theirs)
    except ValueError:
        return
    assert all(map(SCHEMA.type_of, ours))


def test_the_adpo_command_trains_as_typed(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(train, "fit", seen.append)
    command = (
        "train algorithm.adv_estimator=adpo algorithm.tau=0.8 algorithm.num_generations=8 "
        "algorithm.anchor_update_mode=ema"
    )
    assert cli.main(command.split()) == 0
    small = {"model.path": save_checkpoint(tmp_path), "train.steps": 2, "data.val_size": 1}
    job = make_job({**seen[0], **small})
    algorithm = job.config.algorithm
    assert (algorithm.name, algorithm.tau, algorithm.anchor_update_mode) == ("adpo", 0.8, "ema")
    run = run_here(job)
    assert len(run.steps[0].rollouts.attempts) == 4 * 8
    assert run.metrics[0]["adpo/anchor_kl"] == 0
    assert run.metrics[1]["adpo/anchor_updates"] == 2
