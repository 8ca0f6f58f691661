"""Whole seeded runs: GRPO against TRL's trainer, and ADPO against a plain whole-batch loop."""

import math
import warnings
from unittest import mock

import pytest
import torch
import trl
from peft import LoraConfig, PromptTuningConfig
from trl.kernels import ChunkedLogProbFunction

import rlfuse
from rlfuse.integrations.trl import ADPOConfig, ADPOTrainer, GRPOTrainer
from support.launch import run_ranks
from support.tiny_models import save_checkpoint, tiny_model
from support.trl_runs import (
    PROMPTS,
    assert_same_change,
    assert_same_run,
    check_adpo,
    check_grpo,
    digits,
    letters,
    make_trainer,
    only_for,
    scored_tokens,
    train,
    weights,
)

LORA = LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"], task_type="CAUSAL_LM")
TWO_REWARDS = {"rewards": [letters, digits], "reward_weights": [1.0, 0.4]}
ONE_PASS = {  # a quicker step on as many rows
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "activation_checkpointing": False,
}
RUNS = {
    "defaults": {},
    "sampling mask, no checkpointing": {"activation_checkpointing": False, "masked": True},
    "kl, reused, sampling mask": {"beta": 0.2, "num_iterations": 2, "masked": True},
    "kl, reused": {"beta": 0.2, "num_iterations": 2, "epsilon": 0.02, "loss_type": "grpo"},
    "lora": {"peft_config": LORA, "beta": 0.2},
    "gspo, two steps a generation": {
        "importance_sampling_level": "sequence",
        "loss_type": "grpo",
        "steps_per_generation": 4,
        "scale_rewards": "batch",
        **TWO_REWARDS,
    },
    "unscored and truncated rows": {
        "rewards": digits,
        "scale_rewards": "none",
        "mask_truncated_completions": True,
    },
    "normalize then sum": {"multi_objective_aggregation": "normalize_then_sum", **TWO_REWARDS},
    "entropy terms": {"entropy_coef": 0.1, "top_entropy_quantile": 0.6, "max_steps": 1},
    # A generation of 3 micro-batches, and an epoch of 9, both end inside a step of 4.
    "steps across generations and epochs": {
        "steps_per_generation": 3,
        "gradient_accumulation_steps": 4,
        "num_generations": 6,
        "max_steps": 5,
        "rewards": only_for(*PROMPTS[1:]),
    },
}


@pytest.mark.filterwarnings("error:rlfuse", "error:prompts run unshared")
@pytest.mark.parametrize("name", RUNS)
def test_sgd_steps_give_trls_weights_and_logs(checkpoint, tmp_path, name):
    check_grpo(checkpoint, tmp_path, **RUNS[name])


def test_every_pass_computes_a_prompt_once(checkpoint, tmp_path, caplog):
    prompts = [f"{i}{'.' * 60}" for i in range(2)]
    trainer = make_trainer(
        GRPOTrainer, checkpoint, tmp_path, beta=0.1, num_iterations=2, max_steps=2
    )
    trainer.train_dataset = trainer.train_dataset.from_dict({"prompt": prompts})
    with scored_tokens(trainer.model) as policy, scored_tokens(trainer.ref_model) as reference:
        trainer.train()
    assert (len(policy), len(reference)) == (2 + 4, 2)
    assert all(61 <= tokens <= 61 + 4 * 5 for tokens in policy + reference)
    assert [x.message for x in caplog.records if x.name == "rlfuse"] == [
        "rlfuse accelerates: the head, the loss, shared prompts, groups kept together. Not "
        "accelerated: no backward for rows without an advantage (the KL penalty)."
    ]


@pytest.mark.parametrize("loss_type", ["dapo", "bnpo"])
def test_rows_without_an_advantage_are_skipped(checkpoint, tmp_path, loss_type):
    """With momentum, a step whose rows are all skipped must still move the weights."""

    def momentum(cls):
        class Trainer(cls):
            def create_optimizer(self, *_):
                self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.9)
                return self.optimizer

        return Trainer

    rewards = only_for(*PROMPTS[1:4])
    tokens = check_grpo(
        checkpoint, tmp_path, momentum, rewards=rewards, shuffle_dataset=False, loss_type=loss_type
    )
    assert sum(tokens[:2]) <= 2 * len(PROMPTS[1]) + 4 * 5
    assert tokens[-2:] == [1, 1]


def test_an_objective_replaces_the_loss_type(checkpoint, tmp_path):
    def without(run, prefix):
        return run[0], [{k: v for k, v in x.items() if not k.startswith(prefix)} for x in run[1]]

    def clipped(t):
        ratio = t.ratio.clamp(0.98, 1.02)
        return torch.maximum(-t.advantages * t.ratio, -t.advantages * ratio)

    options = {"num_iterations": 2, "beta": 0.1, "max_steps": 2}
    theirs = train(make_trainer(trl.GRPOTrainer, checkpoint, tmp_path, epsilon=0.02, **options))
    clipped_by_trl = [log.pop("clip_ratio/region_mean") for log in theirs[1]]
    for objective in (clipped, rlfuse.PPO(clip_low=0.02, clip_high=0.02)):
        ours = train(
            make_trainer(GRPOTrainer, checkpoint, tmp_path, objective=objective, **options)
        )
        assert_same_run(without(ours, "objective/"), without(theirs, "clip_ratio/"))
    assert [log["objective/clip_fraction"] for log in ours[1]] == pytest.approx(clipped_by_trl)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"objective": rlfuse.PPO}, TypeError, "objective must be an instance"),
        ({"objective": abs, "use_adaptive_entropy": True}, ValueError, "use_adaptive_entropy"),
    ],
)
def test_an_objective_that_cannot_run_is_refused(checkpoint, tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        make_trainer(GRPOTrainer, checkpoint, tmp_path, **options)


CHANGES = {
    "_prepare_inputs": lambda batch: batch | {"advantages": batch["advantages"].sort()[0]},
    "training_step": torch.exp,
    "compute_loss": torch.exp,
    "get_high_entropy_mask": torch.logical_not,
    "_calculate_rewards": lambda rewards: -rewards,
    "_generate_and_score_completions": lambda batch: (
        batch | {"advantages": batch["advantages"] - 1}
    ),
    "_get_per_token_logps_and_entropies": lambda scores: (2 * scores[0], *scores[1:]),
    "_compute_loss": torch.exp,
    "get_gamma_weights": lambda weights: 2 * weights,
}
NEEDS = {
    "get_gamma_weights": {"loss_type": "vespo"},
    "get_high_entropy_mask": {"top_entropy_quantile": 0.6},
}
STEPS_ASIDE = {
    "above": ["get_gamma_weights"],
    "beneath": ["get_gamma_weights", "_generate_and_score_completions", "_compute_loss"],
}


def overriding(name, place):
    def subclass(cls):
        class Mixin(cls if place == "above" else trl.GRPOTrainer):
            pass

        def method(self, *args, **kwargs):
            return CHANGES[name](getattr(super(Mixin, self), name)(*args, **kwargs))

        setattr(Mixin, name, method)
        return Mixin if issubclass(Mixin, cls) else type("Both", (cls, Mixin), {})

    return subclass


@pytest.mark.parametrize("name", CHANGES)
def test_a_subclass_trains_as_the_same_subclass_of_trls(checkpoint, tmp_path, recwarn, name):
    def run(cls, place):
        options = {"max_steps": 1, "activation_checkpointing": False, **NEEDS.get(name, {})}
        return train(make_trainer(overriding(name, place)(cls), checkpoint, tmp_path, **options))

    theirs = run(trl.GRPOTrainer, "above")
    warnings.simplefilter("always")
    for place, names in STEPS_ASIDE.items():
        recwarn.clear()
        assert_same_run(run(GRPOTrainer, place), theirs)
        assert sum(f"an override of {name}" in str(w.message) for w in recwarn) == (name in names)


def test_adpo_follows_overridden_rewards_and_names_what_it_cannot_call(checkpoint, tmp_path):
    def negated(completions, **_):
        return [-reward for reward in letters(completions)]

    subclass = overriding("_calculate_rewards", "above")(ADPOTrainer)
    ours = train(make_trainer(subclass, checkpoint, tmp_path, max_steps=1))[0]
    expected = train(make_trainer(ADPOTrainer, checkpoint, tmp_path, negated, max_steps=1))[0]
    assert_same_change(ours, expected)
    with pytest.warns(UserWarning, match="doesn't call the override of _compute_loss"):
        make_trainer(overriding("_compute_loss", "beneath")(ADPOTrainer), checkpoint, tmp_path)


@pytest.mark.filterwarnings("error:rlfuse")
@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("mixtral", {"router_aux_loss_coef": 0.5, "beta": 0.1}, "the router's auxiliary loss"),
        (
            "llama",
            {"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)},
            "a prompt-learning adapter",
        ),
    ],
)
def test_trls_forward_runs_our_head_and_loss(tmp_path, caplog, family, options, reason):
    checkpoint = save_checkpoint(tmp_path / "model", tiny_model(family))

    def run(cls):
        trainer = make_trainer(cls, checkpoint, tmp_path, max_steps=2, **options)
        with scored_tokens(trainer.model) as tokens:
            return train(trainer), sum(tokens)

    with (
        mock.patch.object(ChunkedLogProbFunction, "apply", side_effect=AssertionError),
        mock.patch.object(trl.GRPOTrainer, "_compute_loss", autospec=True) as trls_loss,
    ):
        ours, our_tokens = run(GRPOTrainer)
    theirs, their_tokens = run(trl.GRPOTrainer)
    assert not trls_loss.called
    assert_same_run(ours, theirs)
    assert (our_tokens < 0.8 * their_tokens) == (family == "mixtral")
    assert f"The head runs in TRL's forward ({reason})" in caplog.text


def test_adaptive_entropy_runs_trls_own_loss(checkpoint, tmp_path):
    options = {"use_adaptive_entropy": True, "entropy_coef": 0.1, "entropy_target": 9.0}
    with pytest.warns(UserWarning, match="use_adaptive_entropy"):
        check_grpo(checkpoint, tmp_path, **options)


@pytest.mark.parametrize("masked", [False, True])
def test_mixed_precision_follows_trl(checkpoint, tmp_path, masked):
    ours, theirs = (
        train(make_trainer(cls, checkpoint, tmp_path, masked=masked, bf16=True, max_steps=1))[0]
        for cls in (GRPOTrainer, trl.GRPOTrainer)
    )
    ours, theirs = (torch.cat([x.flatten() for x in run.values()]) for run in (ours, theirs))
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


def test_equal_rewards_leave_the_weights_alone(checkpoint, tmp_path):
    def constant(completions, **_):
        return [0.35] * len(completions)

    ours, theirs = (
        train(make_trainer(cls, checkpoint, tmp_path, constant, num_generations=8, max_steps=1))[0]
        for cls in (GRPOTrainer, trl.GRPOTrainer)
    )
    assert not any(change.any() for change in ours.values())
    assert any(change.any() for change in theirs.values())


@pytest.mark.parametrize(
    "options",
    [
        {"tau": 0.5},
        {"num_iterations": 2, "beta_anchor_kl": 0.5},
        {"anchor_update_mode": "fixed", "beta_anchor_kl": 0.5},
        {"anchor_update_mode": "fixed", "peft_config": LORA},
        {"anchor_update_mode": "ema", "ema_alpha": 0.6},
        {"anchor_update_mode": "fixed", "beta_anchor_kl": 0.5, "masked": True},
    ],
    ids=["on_policy", "on_policy, reused", "fixed", "fixed, lora", "ema", "sampling mask"],
)
def test_adpo_is_the_whole_batch_update(checkpoint, tmp_path, options):
    gaps = check_adpo(checkpoint, tmp_path, learning_rate=0.01, **options)
    assert gaps[0] < 1e-5


@pytest.mark.parametrize(("threshold", "renewed"), [(1e-3, True), (1e3, False)])
def test_adpo_renews_its_anchor_after_a_full_window(checkpoint, tmp_path, threshold, renewed):
    options = {"anchor_update_mode": "kl_triggered", "kl_threshold": threshold, **ONE_PASS}
    gaps = check_adpo(checkpoint, tmp_path, max_steps=12, learning_rate=0.002, **options)
    assert [step for step, gap in enumerate(gaps) if gap == 0] == ([0, 10] if renewed else [0])


def test_adpo_resumes_with_its_anchor(checkpoint, tmp_path):
    def trainer(**options):
        options = {"anchor_update_mode": "ema", "ema_alpha": 0.6, "learning_rate": 0.01} | options
        return make_trainer(ADPOTrainer, checkpoint, tmp_path, **ONE_PASS, **options)

    whole = trainer(save_strategy="steps", save_steps=2)
    whole.train()
    resumed, saved = trainer(), tmp_path / "checkpoint-2"
    resumed.train(resume_from_checkpoint=str(saved))
    torch.testing.assert_close(weights(resumed.model), weights(whole.model))

    path = saved / "adpo_anchor.pt"
    state = torch.load(path)
    torch.save({"weights": state["weights"], "window": state["window"]}, path)  # no version is 1
    resumed = trainer()
    resumed.train(resume_from_checkpoint=str(saved))
    torch.testing.assert_close(weights(resumed.model), weights(whole.model))

    torch.save(state | {"format_version": state["format_version"] + 1}, path)
    with pytest.raises(ValueError, match="has format version 2"):
        trainer().train(resume_from_checkpoint=str(saved))
    path.unlink()
    with pytest.raises(ValueError, match="holds no anchor"):
        trainer().train(resume_from_checkpoint=str(saved))


@pytest.mark.parametrize("cls", [GRPOTrainer, ADPOTrainer])
def test_a_seed_repeats_a_sampled_step(checkpoint, tmp_path, cls):
    exact, first, second = (
        train(make_trainer(cls, checkpoint, tmp_path, max_steps=1, sample_below=threshold))
        for threshold in (None, 0.5, 0.5)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for name in ("loss", "entropy"):
        assert first[1][0][name] == pytest.approx(exact[1][0][name], abs=1e-5)
    # The exact gradient moves every row of the head.
    moved = [run[0]["lm_head.weight"].any(1).sum() for run in (first, exact)]
    assert 0 < moved[0] < moved[1]


def test_adpo_evaluates(checkpoint, tmp_path):
    trainer = make_trainer(ADPOTrainer, checkpoint, tmp_path, num_generations_eval=2)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(math.log(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"anchor_update_mode": "frozen"}, "anchor_update_mode must be one of"),
        ({"tau": 0}, "tau"),
        ({"anchor_update_mode": "ema", "ema_alpha": 2}, r"ema_alpha must be in \[0, 1\]"),
        ({"ema_alpha": 0.5}, "ema_alpha needs anchor_update_mode='ema'"),
        ({"beta": 0.1}, "beta=0.1 is an option of GRPO's loss"),
        ({"loss_type": "grpo"}, "loss_type='grpo' is an option of GRPO's loss"),
        ({"steps_per_generation": 4}, "whole groups"),
        ({"objective": abs}, "ADPO is its own objective"),
    ],
)
def test_adpo_refuses_bad_options(checkpoint, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(ADPOTrainer, checkpoint, tmp_path, **options)


def test_adpo_refuses_a_router_loss(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "model", tiny_model("mixtral"))
    with pytest.raises(ValueError, match="can't run with the router's auxiliary loss"):
        make_trainer(ADPOTrainer, checkpoint, tmp_path)


def test_adpo_needs_its_config(checkpoint, tmp_path):
    with pytest.raises(TypeError, match=f"must be an {ADPOConfig.__name__}, got GRPOConfig"):
        ADPOTrainer(checkpoint, letters, trl.GRPOConfig(str(tmp_path), use_cpu=True))


def test_two_ranks(checkpoint, tmp_path):
    run_ranks("trl_runs", tmp_path, checkpoint)
