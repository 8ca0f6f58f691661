import itertools
import json
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlfuse.backends._reference import ReferenceBackend
from rlfuse.models._tree import arrange
from rlfuse.rollout._checkpoint import load_model
from rlfuse.rollout._records import Completion, SegmentBuilder, Support
from rlfuse.train._batches import MicroBatch, make_batch, micro_batch_rows
from rlfuse.train._ranks import local
from support.learners import (
    PROMPT,
    assert_identical,
    attempt,
    episodes,
    group,
    learner_of,
    plain_scores,
    segment,
    single_turns,
    state_of,
    task_group,
    watch_steps,
    weights_of,
)
from support.tiny_models import assert_same_gradients, gradients, save_checkpoint, tiny_model

STATEFUL = {
    "ppo": {"name": "ppo", "mini_batch_prompts": 2, "kl_coef": 0.1, "schedule": "cosine"},
    "ema": {"name": "adpo", "anchor_update_mode": "ema", "ema_alpha": 0.5, "warmup_steps": 4},
    "kl_triggered": {
        "name": "adpo",
        "anchor_update_mode": "kl_triggered",
        "kl_threshold": 1e-6,
        "epochs": 3,
    },
    "sampled": {"sample_below": 0.5, "epochs": 2, "gradient_checkpointing": True},
    "lora": {"name": "ppo", "lora_rank": 2, "kl_coef": 0.1, "weight_decay": 0.1},
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"))


def first_gradients(path, groups, **keys):
    ours = learner_of(path, **keys)
    steps = watch_steps(ours._policy)
    ours.update(groups)
    return steps[0].gradients


def count_forwards(learner):
    calls = []
    embeddings = learner._policy.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[0].numel()))
    return calls


@pytest.mark.parametrize(
    "limit", [{"micro_batch_tokens": 1}, {"micro_batch_tokens": 8}, {"micro_batch_rows": 2}]
)
def test_micro_batches_change_the_calls_and_not_the_gradient(checkpoint, limit):
    whole = first_gradients(checkpoint, episodes())
    assert_same_gradients(first_gradients(checkpoint, episodes(), **limit), whole)
    ours = learner_of(checkpoint, **limit)
    calls = count_forwards(ours)
    ours.update(episodes())
    assert len(calls) >= 3


def answers_to(*prompts, count=4):
    """A group for each prompt, whose answers of 3 tokens have nothing in common."""
    return [
        task_group(*(attempt(n, segment(tuple(prompt), (60 + n,) * 3)) for n in range(count)))
        for prompt in prompts
    ]


@pytest.mark.parametrize("as_trees", [False, True])
@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
@pytest.mark.parametrize("count", [0, 1, 5, 40])
def test_ranks_get_as_many_micro_batches_within_the_budget_and_each_row_once(
    ranks, count, as_trees
):
    random = np.random.default_rng(0)
    prompts = [(random.random(random.integers(1, 60)) < 0.05).tolist() for _ in range(count)]
    batch = make_batch(answers_to(*prompts, count=2))
    shares = micro_batch_rows(batch, ranks, 50, 5, as_trees=as_trees)
    assert (len(shares), len(set(map(len, shares)))) == (ranks, 1)
    runs = [run for share in shares for run in share]
    assert Counter(row for run in runs for row in run) == Counter(batch.rows)
    for micro in (MicroBatch(batch, run, "cpu") for run in runs if len(run) > 1):
        real = torch.ones_like(micro.loss_mask)
        assert len(micro.input_ids) <= 5
        assert (
            arrange(
                micro.input_ids, real, micro.loss_mask, "auto", as_trees, real.device
            ).input_ids.numel()
            <= 50
        )


@pytest.mark.parametrize(
    ("budget", "expected"),
    [(64, [10 + 3 * 18]), (63, [10 + 2 * 18, 28]), (45, [28] * 3), (24, [24] * 6)],
)
def test_a_pass_is_filled_with_unique_tokens_and_cuts_no_tree_that_fits(
    checkpoint, budget, expected
):
    groups = answers_to(*([*range(10, 20), *[n] * 10] for n in (30, 40, 50)))
    ours = learner_of(checkpoint, micro_batch_tokens=budget)
    calls = count_forwards(ours)
    ours.update(groups)
    assert calls == expected


def test_a_model_that_cannot_share_is_given_padded_rows_within_the_budget(tmp_path):
    ours = learner_of(save_checkpoint(tmp_path, tiny_model("bloom")), micro_batch_tokens=50)
    calls = count_forwards(ours)
    with pytest.warns(UserWarning, match="unshared"):
        ours.update(answers_to(range(10, 30)))
    assert calls == [2 * 22] * 2


@pytest.mark.parametrize(
    ("prompts", "count", "ranks", "budget", "sizes"),
    [
        ([[5] * 90, [6] * 100], 8, 2, 999, [[8], [8]]),
        ([[5] * 90], 8, 4, 999, [[2]] * 4),
        ([[5] * 900], 20, 1, 999, [[17, 3]]),  # the head's padded rows have a limit too
    ],
)
def test_a_tree_is_divided_only_for_a_reason(prompts, count, ranks, budget, sizes):
    batch = make_batch(answers_to(*prompts, count=count))
    shares = micro_batch_rows(batch, ranks, budget, None, as_trees=True)
    assert [list(map(len, share)) for share in shares] == sizes


def test_turns_whose_history_was_rewritten_are_branches_of_one_tree(checkpoint):
    def episode(reward, thought):
        """The history keeps each turn's action, and drops the thought before it."""
        builder, history = SegmentBuilder(), list(range(10, 30))
        for action in (40, 41, 42):
            builder.add(history, Completion([thought, thought, action], [-4.0] * 3))
            history += [action, 9]
        return attempt(reward, *builder.build())

    groups = [task_group(episode(1, 50), episode(0, 51))]
    ours = learner_of(checkpoint, name="rloo", micro_batch_tokens=36)
    calls, steps = count_forwards(ours), watch_steps(ours._policy)
    ours.update(groups)
    assert calls == [20 + 2 * 2 + 6 * 2]
    model = tiny_model()
    right, wrong = plain_scores(model, groups).logprobs.sum(1)
    assert_same_gradients(steps[0].gradients, gradients(model, (wrong - right) / 2))


def test_advantages_come_from_the_fused_kernel_and_keep_small_gaps(checkpoint, monkeypatch):
    monkeypatch.setattr(ReferenceBackend, "group_advantages", None)
    near, far = (first_gradients(checkpoint, [group(x, x + 1, x)]) for x in (0, 1e12))
    assert all(gradient.any() for gradient in near.values())
    assert_identical(far, near)


def test_the_gradient_is_clipped(checkpoint):
    ours = learner_of(checkpoint, max_grad_norm=0.01)
    assert ours.update([group(1, 0)]).grad_norm > 0.1
    norm = torch.nn.utils.get_total_norm(p.grad for p in ours._policy.model.parameters())
    assert norm == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("constant", [0.5, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]),
        ("cosine", [0.5, 1, 1, 0.75, 0.25]),
    ],
)
def test_weights_decay_at_the_scheduled_rate(checkpoint, schedule, factors):
    keys = {"lr": 0.1, "weight_decay": 0.5, "warmup_steps": 2, "steps": 5, "schedule": schedule}
    ours = learner_of(checkpoint, **keys)
    expected = weights_of(ours)
    for factor in factors:
        assert ours.update([group(1, 1)]).metrics["lr"] == pytest.approx(0.1 * factor)
        expected = {name: weight * (1 - 0.05 * factor) for name, weight in expected.items()}
        torch.testing.assert_close(weights_of(ours), expected)


@pytest.mark.parametrize("name", ["grpo", "rloo", "gspo", "robust_grpo", "adpo"])
def test_two_tasks_with_one_prompt_stay_two_groups_and_cost_no_forward(checkpoint, name):
    ours = learner_of(checkpoint, name=name, max_staleness=1)
    calls, before = count_forwards(ours), weights_of(ours)
    update = ours.update([group(0, 0), group(1, 1), group(*[0.35] * 8), group(1, math.nan)])
    assert (update.grad_norm, calls) == (0, [])
    assert update.metrics["entropy"] == 4
    assert "logprob_gap" not in update.metrics
    assert_identical(weights_of(ours), before)


def test_one_update_takes_one_pass_with_the_prompt_once(checkpoint):
    ours = learner_of(checkpoint)
    calls = count_forwards(ours)
    ours.update([group(1, 0), group(1, 1)])
    assert calls == [len(PROMPT) + 1 + 2]


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "ppo", "robust_grpo", "adpo"])
def test_missing_rewards_and_missing_segments_teach_nothing(checkpoint, name):
    ours = learner_of(checkpoint, name=name, kl_coef=0.1, entropy_coef=0.1, importance_cap=2)
    before = weights_of(ours)
    failed, unanswered = attempt(1.0), attempt(0.0, segment(PROMPT))
    for groups in (
        [task_group(failed, failed)],
        [group(math.nan, math.inf), task_group(unanswered)],
    ):
        update = ours.update(groups)
        assert (update.loss, update.grad_norm, update.metrics["skipped_updates"]) == (0, 0, 0)
    assert_identical(weights_of(ours), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logprobs": (0.0,)}, "needs as many"),
        ({"sampled": (True,) * 4}, "first token"),
        ({"support": Support.of([np.int32([9])])}, "as many kept sets, got 1"),
    ],
)
def test_a_malformed_segment_is_refused(checkpoint, change, message):
    broken = replace(segment(PROMPT, (9,)), **change)
    with pytest.raises(ValueError, match=message):
        learner_of(checkpoint).update([task_group(attempt(1.0, broken))])


def test_a_step_with_nothing_to_learn_still_applies_momentum(checkpoint):
    ours = learner_of(checkpoint, lr=1e-3)
    ours.update([group(1, 0)])
    before = weights_of(ours)["lm_head.weight"]
    assert ours.update([group(1, 1)]).grad_norm == 0
    assert not torch.equal(weights_of(ours)["lm_head.weight"], before)


def test_entropy_and_the_gap_to_the_sampler_are_those_before_the_update(checkpoint):
    groups = [group(1, 0, 0.25), group(0, 1)]
    plain = plain_scores(tiny_model(), groups)
    ours = learner_of(checkpoint, lr=1e-2, epochs=2, mini_batch_prompts=1)
    metrics, gaps = ours.update(groups).metrics, (plain.logprobs + 4)[plain.live].abs()
    assert metrics["entropy"] == pytest.approx(plain.entropy[plain.live].mean().item(), rel=1e-5)
    assert metrics["logprob_gap"] == pytest.approx(gaps.max().item(), rel=1e-5)
    assert metrics["logprob_gap_mean"] == pytest.approx(gaps.mean().item(), rel=1e-5)


def test_a_token_without_a_sampler_logprob_has_weight_one_and_is_counted(checkpoint):
    groups = [group(1, 0, logprob=math.nan), group(1, 1, logprob=math.nan)]
    corrected = first_gradients(checkpoint, groups, importance_cap=2)
    assert_same_gradients(corrected, first_gradients(checkpoint, groups))
    metrics = learner_of(checkpoint, importance_cap=2).update(groups).metrics
    assert (metrics["logprobs_missing"], metrics["importance/mean_weight"]) == (10, 1)
    plain = plain_scores(tiny_model(), groups)
    assert metrics["entropy"] == pytest.approx(plain.entropy[plain.live].mean().item(), rel=1e-5)


def test_the_correction_can_be_turned_off_for_stale_rollouts(checkpoint):
    uncorrected = first_gradients(checkpoint, episodes(), max_staleness=1, importance_cap=0)
    assert_identical(uncorrected, first_gradients(checkpoint, episodes()))


@pytest.mark.parametrize("keys", [{}, STATEFUL["ema"]], ids=["grpo", "adpo"])
def test_a_gradient_that_is_not_finite_skips_the_step_and_says_so(checkpoint, keys):
    ours = learner_of(checkpoint, lr=1e-3, **keys)
    ours.update([group(1, 0)])
    before = ours.state_dict()
    with ours._policy.model.model.norm.weight.register_hook(lambda grad: grad * math.inf):
        update = ours.update([group(1, 0)])
    assert not math.isfinite(update.grad_norm)
    assert update.metrics["skipped_updates"] == 1
    assert "step 2: the policy's gradient wasn't finite" in update.notes[0]
    assert_identical(ours.state_dict(), before | {"steps": 2})
    assert 0 < ours.update([group(1, 0)]).grad_norm < math.inf


def test_a_critics_gradient_that_is_not_finite_is_skipped_too(checkpoint):
    ours = learner_of(checkpoint, name="ppo")
    before = ours.state_dict()["algorithm"]
    ours._algorithm._critic.model.bias.register_hook(lambda grad: grad * math.nan)
    update = ours.update([group(1, 0)])
    assert (update.metrics["skipped_updates"], "critic's" in update.notes[0]) == (2, True)
    assert_identical(ours.state_dict()["algorithm"], before)


def notes_on_keys(checkpoint, **keys):
    """Of a second step, as the first also notes that the groups' log-probs are made up."""
    ours = learner_of(checkpoint, **keys)
    ours.update([group(1, 0)])
    return ours.update([group(1, 0)]).notes


def test_keys_that_change_nothing_get_a_note(checkpoint):
    clips, offload = notes_on_keys(checkpoint, clip_high=0.3, offload=True)
    assert "clips and target_kl never act" in clips
    assert "model.offload saves nothing" in offload
    (renamed,) = notes_on_keys(checkpoint, name="rloo", advantage="grpo", reduction="token-mean")
    assert renamed.endswith("sets rloo apart, so this is grpo")
    assert not notes_on_keys(checkpoint, clip_high=0.3, epochs=2)


@pytest.mark.parametrize("narrowing", [{"top_p": 0.9}, {"top_k": 5}], ids=str)
def test_top_p_or_top_k_without_replay_gets_a_note(checkpoint, narrowing):
    (note,) = notes_on_keys(checkpoint, **narrowing)
    assert "so it is biased; rollout.replay_support=true" in note
    assert not notes_on_keys(checkpoint, replay_support=True, **narrowing)


@pytest.mark.parametrize("name", ["grpo", "gspo", "adpo"])  # GSPO takes two passes here
def test_sampled_gradients_scatter_around_the_exact_one_with_exact_metrics(checkpoint, name):
    def first_update(learner):
        learner.load_state_dict(start | {"seed": next(seeds)})
        update = learner.update(episodes())
        return update, torch.cat([x.flatten() for x in steps[learner][-1].gradients.values()])

    exact, sampled = (learner_of(checkpoint, name=name, sample_below=x) for x in (None, 0.5))
    steps = {learner: watch_steps(learner._policy) for learner in (exact, sampled)}
    start, seeds = state_of(exact), itertools.count()
    expected, gradient = first_update(exact)
    updates, draws = zip(*(first_update(sampled) for _ in range(16)), strict=True)

    errors = (torch.stack(draws) - gradient) / gradient.norm()
    assert errors.norm(dim=1).min() > 0.05
    assert errors.mean(0).norm() < 0.4 * errors.norm(dim=1).mean()  # 1 / sqrt(16) if unbiased
    assert updates[0].loss == pytest.approx(expected.loss, abs=1e-5)
    assert updates[0].metrics == pytest.approx(expected.metrics, abs=1e-5)


def test_a_model_that_caps_its_logits_resumes_with_the_same_draws(tmp_path):
    """The first call of such a model runs its head twice."""
    path = save_checkpoint(tmp_path, tiny_model("gemma2"))
    unbroken, resumed = (learner_of(path, sample_below=0.5) for _ in range(2))
    unbroken.update(single_turns())
    resumed.load_state_dict(state_of(unbroken))
    assert resumed.update(single_turns()) == unbroken.update(single_turns())


@pytest.mark.parametrize(("case", "done"), [*((case, 2) for case in STATEFUL), ("ema", 0)])
def test_a_resumed_learner_goes_on_bit_for_bit(checkpoint, tmp_path, case, done):
    unbroken, resumed = (learner_of(checkpoint, lr=1e-3, **STATEFUL[case]) for _ in range(2))
    for _ in range(done):
        unbroken.update(episodes())
    state = state_of(unbroken)
    expected = [unbroken.update(episodes()) for _ in range(2)]
    torch.save(state, tmp_path / "state.pt")
    loaded = torch.load(tmp_path / "state.pt", weights_only=True, mmap=True)
    resumed.update(single_turns())  # A learner may also be sent back to a checkpoint.
    resumed.load_state_dict(loaded)
    assert [resumed.update(episodes()) for _ in range(2)] == expected
    assert_identical(state_of(resumed), state_of(unbroken))
    assert_identical(loaded, state)


@pytest.mark.parametrize(
    ("keys", "change", "message"),
    [
        ({"name": "ppo"}, {}, "another algorithm"),
        ({"lora_rank": 2}, {}, "another model: .*lora_A.* is absent there and .2, 48. here"),
        ({}, {"version": 2}, "has format version 2"),
    ],
)
def test_another_runs_state_is_refused(checkpoint, keys, change, message):
    with pytest.raises(ValueError, match=message):
        learner_of(checkpoint, **keys).load_state_dict(learner_of(checkpoint).state_dict() | change)


@pytest.mark.parametrize("case", ["ppo", "ema"])
def test_a_learner_whose_memory_was_offloaded_goes_on_unchanged(checkpoint, case):
    """What `sleep` does to a GPU's tensors, done to the CPU's."""
    awake, slept = (learner_of(checkpoint, lr=1e-3, **STATEFUL[case]) for _ in range(2))
    for parameter in slept._policy.model.parameters():
        parameter.data = parameter.data.clone()  # A mapped file can't be freed.
    for tensor in slept._algorithm.release():
        tensor.data = tensor.data.clone()
    for _ in range(2):
        assert slept.update(episodes()) == awake.update(episodes())
        tensors = list(slept._release())
        for _ in range(2):
            slept._offload.move_out(slept._release())
        assert not any(local(tensor).untyped_storage().nbytes() for tensor in tensors)
        assert all(p.grad is None for p in slept._policy.model.parameters())
    copies = {"ppo": 7, "ema": 4}[case]  # weights and two moments, and the critic's; one snapshot
    assert len(tensors) >= copies * len(list(slept._policy.model.parameters()))
    assert_identical(state_of(slept), state_of(awake))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_small_update_to_a_bf16_checkpoint_is_not_rounded_away(tmp_path, dtype):
    model = tiny_model().bfloat16()
    ours = learner_of(save_checkpoint(tmp_path / "in", model), lr=1e-6, dtype=dtype)
    ours.update([group(1, 0)])
    ours.save(tmp_path / "out")
    moved = load_model(tmp_path / "out", "cpu").lm_head.weight != model.lm_head.weight
    assert moved.float().mean() > 0.99


def test_bf16_computes_in_bf16_and_comes_near_the_fp32_gradient(checkpoint):
    keys = {"name": "ppo", "kl_coef": 0.1}
    exact = first_gradients(checkpoint, episodes(), **keys)
    rounded = first_gradients(checkpoint, episodes(), dtype="bfloat16", **keys)
    norm = torch.nn.utils.get_total_norm
    assert (
        1e-3 < norm([rounded[name] - exact[name] for name in exact]) / norm(exact.values()) < 0.05
    )


@pytest.mark.filterwarnings("error:prompts run unshared")
@pytest.mark.parametrize("keys", [{}, {"lora_rank": 2}, {"attention": "eager"}], ids=str)
def test_gradient_checkpointing_recomputes_with_prompts_shared_and_dropout_off(tmp_path, keys):
    path = save_checkpoint(tmp_path, tiny_model(attention_dropout=0.5))
    ours = learner_of(path, gradient_checkpointing=True, **keys)
    steps, calls = watch_steps(ours._policy), []
    ours._policy.model.model.layers[0].input_layernorm.register_forward_hook(
        lambda *args: calls.append(args[-1].shape[:2])
    )
    ours.update([group(1, 0)])
    assert calls == [(1, len(PROMPT) + 1 + 2)] * 2
    assert ours._policy.model.config._attn_implementation == keys.get("attention", "sdpa")
    assert_same_gradients(steps[0].gradients, first_gradients(path, [group(1, 0)], **keys))


@pytest.mark.filterwarnings("error:prompts run unshared")
def test_rows_past_a_sliding_window_share_their_prompt(tmp_path):
    model, groups = tiny_model("mistral", sliding_window=3), [group(1, 0)]
    ours = first_gradients(save_checkpoint(tmp_path, model), groups, name="rloo")
    right, wrong = plain_scores(model, groups).logprobs.sum(1)
    assert_same_gradients(ours, gradients(model, (wrong - right) / 2))


@pytest.mark.parametrize(
    ("family", "targets", "layers"),
    [
        ("llama", ["all-linear"], 14),
        ("gemma2", ["q_proj", "1.mlp.up_proj"], 3),
        ("gpt2", ["c_attn"], 2),
        ("qwen3_moe", ["all-linear"], 8),
    ],
)
def test_lora_hands_out_and_saves_the_plain_model_it_amounts_to(tmp_path, family, targets, layers):
    plain, groups = tiny_model(family), [group(1, 0)]
    keys = {"lora_rank": 2, "lora_alpha": 3, "lora_targets": targets, "kl_coef": 0.1, "lr": 1e-2}
    ours = learner_of(save_checkpoint(tmp_path / "in", plain), **keys)
    first, second = (ours.update(groups).metrics["kl"] for _ in range(2))
    assert first == 0 < second
    assert len(ours.state_dict()["model"]) == 2 * layers == len(ours.weights())

    expected, untrained = (plain_scores(m, groups).logprobs for m in (ours._policy.model, plain))
    assert (expected - untrained).abs().max() > 0.05
    assert not plain.load_state_dict(weights_of(ours), strict=False).unexpected_keys
    ours.save(tmp_path / "out")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_identical(saved.state_dict(), plain.state_dict())
    torch.testing.assert_close(plain_scores(saved, groups).logprobs, expected, rtol=0, atol=1e-4)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens", "proj"])
def test_an_adapter_that_cannot_be_trained_is_refused(checkpoint, target):
    with pytest.raises(ValueError, match=f"'{target}' is no linear layer below the head.* q_proj"):
        learner_of(checkpoint, lora_rank=2, lora_targets=[target])


def test_a_checkpoint_with_inconsistent_sampling_settings_is_saved(tmp_path):
    path = save_checkpoint(tmp_path / "in")
    settings = {"temperature": 0.6, "top_k": 5, "eos_token_id": [2, 3]}
    (tmp_path / "in" / "generation_config.json").write_text(json.dumps(settings))
    learner_of(path).save(tmp_path / "out")
    assert load_model(tmp_path / "out", "cpu").generation_config.eos_token_id == [2, 3]
