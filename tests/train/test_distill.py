"""On-policy distillation: its gradients against float64, its checks, and what it learns."""

import math
import shutil
from itertools import product

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlfuse
from rlfuse.config import build_config, read_settings
from rlfuse.train._eval import read_eval
from rlfuse.train._memory import estimate
from support import oracle
from support.in_process import make_job, run_here, train_in_folder
from support.learners import (
    PROMPT,
    TEMPERATURE,
    attempt,
    by_segment,
    config_of,
    episodes,
    learner_of,
    plain_scores,
    replayed,
    segment,
    task_group,
    watch_steps,
)
from support.tiny_models import (
    VOCAB,
    assert_same_gradients,
    gradients,
    save_checkpoint,
    tiny_model,
    tiny_tokenizer,
)

DIVERGENCE = "distill/divergence"
EXACT = {"distill_loss": "exact"}
PROMPTS = [{"prompt": f"Tell of {n}"} for n in range(8)]


def teacher_model():
    """Of another family and width, with a softcap, and with rows of padding in its head."""
    return tiny_model("gemma2", hidden_size=24, vocab_size=VOCAB + 3, max_position_embeddings=64)


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("student"))


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("teacher"), teacher_model())


@pytest.fixture(scope="module")
def plain_teacher():
    model = teacher_model().double().requires_grad_(False)
    model.set_attn_implementation("eager")
    model.lm_head.register_forward_hook(lambda *call: call[-1][..., :VOCAB])
    return model


@pytest.fixture
def settings(student, teacher):
    return {
        "model.path": student,
        "algorithm.name": "distill",
        "algorithm.teacher": teacher,
        "algorithm.num_generations": 1,
        "rollout.max_new_tokens": 4,
        "train.steps": 1,
    }


def plain_divergence(model, teacher, groups, beta):
    """Laid out as `plain_scores`."""
    ours, theirs = (
        by_segment(lambda ids, lm=lm: (lm(ids).logits / TEMPERATURE).log_softmax(-1), groups)
        for lm in (model, teacher)
    )

    def of(one):
        s, t = (side[one][torch.tensor(one.sampled[1:])] for side in (ours, theirs))
        m = s if beta == 0 else t if beta == 1 else (beta * t.exp() + (1 - beta) * s.exp()).log()
        forward, reverse = ((x.exp() * (x - m)).sum(1) for x in (t, s))
        return forward + reverse if beta in (0, 1) else beta * forward + (1 - beta) * reverse

    attempts = [one for group in groups for one in group.trajectories if one.segments]
    rows = [torch.cat([of(s) for s in one.segments]) for one in attempts]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


@pytest.mark.parametrize(
    ("keys", "batch"),
    [
        ({}, episodes),
        ({"advantage": "grpo", "distill_coef": 0.3, "epochs": 2}, replayed),
        ({**EXACT, "importance_cap": 2}, episodes),
        ({**EXACT, "distill_beta": 0, "advantage": "rloo", "distill_coef": 2}, replayed),
        (  # which takes two passes
            {**EXACT, "distill_beta": 0.3, "advantage": "grpo", "epochs": 2}
            | {"reduction": "seq-mean-token-mean", "gradient_checkpointing": True},
            episodes,
        ),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_each_update_has_the_gradient_of_the_formula(student, teacher, plain_teacher, keys, batch):
    usual = {"name": "distill", "teacher": teacher, "attention": "eager", "micro_batch_tokens": 8}
    ours, groups, model = learner_of(student, lr=1e-3, **usual, **keys), batch(), tiny_model()
    steps = watch_steps(ours._policy)
    update = ours.update(groups)

    with torch.no_grad():
        start = plain_scores(model.double(), groups)
    coef, live, advantages = keys.get("distill_coef", 1), start.live, 0 * start.logprobs
    if "advantage" in keys:
        each = oracle.group_advantages(start.rewards, start.groups, keys["advantage"])
        advantages += each[:, None]
    weights = torch.ones_like(advantages)
    if "importance_cap" in keys:
        weights = (start.logprobs - start.sampler).exp().clamp(max=2).nan_to_num(1)
    count = len(live) if "reduction" in keys else start.sampled.sum()
    how = {"reduction": keys.get("reduction", "token-mean"), "denominator": count}
    losses, divergences = [], []
    for step in steps:
        model.load_state_dict(step.weights)
        if exact := "distill_loss" in keys:
            divergence = plain_divergence(model, plain_teacher, groups, keys.get("distill_beta", 1))
        else:
            divergence = start.logprobs - plain_scores(plain_teacher, groups).logprobs
        loss = oracle.policy_loss(
            *(plain_scores(model, groups).logprobs, start.logprobs),
            *(advantages if exact else advantages - coef * divergence, live),
            objective=rlfuse.PPO(),
            token_weights=weights,
            **how,
        ).loss + exact * coef * oracle.reduce(weights * divergence, live, **how)
        expected = {name: x.float() for name, x in gradients(model, loss).items()}
        assert_same_gradients(step.gradients, expected)
        losses.append(loss.item())
        divergences.append(divergence[live].mean().item())
    assert len(steps) == keys.get("epochs", 1)
    assert update.loss == pytest.approx(sum(losses) / len(steps), rel=1e-4)
    assert update.metrics[DIVERGENCE] == pytest.approx(sum(divergences) / len(steps), rel=1e-4)


def test_the_sampled_gradient_is_on_average_the_exact_reverse_kls(student, teacher):
    """Every token is sampled once. Importance weights then give each its probability."""
    every = [
        attempt(0.0, segment(PROMPT, (token,), logprob=-math.log(VOCAB))) for token in range(VOCAB)
    ]
    found = []
    for keys in ({"importance_cap": VOCAB}, EXACT):
        ours = learner_of(student, name="distill", teacher=teacher, **keys)
        found.append(watch_steps(ours._policy))
        assert ours.update([task_group(*every)]).grad_norm > 0.1
    assert_same_gradients(*(steps[0].gradients for steps in found))


@pytest.mark.parametrize("loss", ["sampled", "exact"])
def test_a_run_on_bare_prompts_nears_its_teacher(settings, loss):
    keys = {"algorithm.distill_loss": loss, "train.steps": 12, "train.lr": 1e-2}
    job = make_job(settings | keys | {"algorithm.num_generations": 8}, train_data=PROMPTS)
    assert "No built-in reward suits the tasks" in job.description
    first, *_, last = run_here(job).metrics
    assert last[DIVERGENCE] < 0.6 * first[DIVERGENCE]


def test_rewards_in_the_loss_need_answers(settings):
    keys = {"algorithm.advantage": "grpo", "algorithm.num_generations": 2}
    with pytest.raises(ValueError, match="no answer for reward"):
        make_job(settings | keys, train_data=PROMPTS)


def test_a_run_is_evaluated_without_its_teacher(settings, teacher, tmp_path):
    gone = shutil.copytree(teacher, tmp_path / "teacher")
    train_in_folder(settings | {"algorithm.teacher": str(gone), "run.dir": str(tmp_path / "run")})
    shutil.rmtree(gone)
    config, _ = read_eval(str(tmp_path / "run"), [])
    rlfuse.train.build_job(config)


def test_the_teacher_is_in_the_estimate_and_leaves_the_device_with_the_rest(student, teacher):
    keys = {"name": "distill", "teacher": teacher, "dtype": "bfloat16", **EXACT}
    ours = learner_of(student, **keys)
    assert 0 < ours.update(episodes()).grad_norm < math.inf
    held = sum(tensor.nbytes for tensor in ours._algorithm.release())
    assert estimate(config_of(student, **keys)).state.teacher == held
    assert held == 2 * teacher_model().num_parameters()


def test_another_vocabulary_is_refused_without_any_weights(settings, tmp_path):
    def refused(message, rows=VOCAB, added=()):
        tiny_model(vocab_size=rows).config.save_pretrained(tmp_path)
        tokenizer = tiny_tokenizer()
        tokenizer.add_tokens(list(added))
        tokenizer.save_pretrained(tmp_path)
        with pytest.raises(
            ValueError, match=f"^algorithm.teacher: .* another vocabulary.*{message}"
        ):
            make_job(settings | {"algorithm.teacher": str(tmp_path)})

    refused("'<new>' has id 101 in it, and no id in the student", VOCAB + 1, ["<new>"])
    refused("it has 100 rows, and the student samples 101", VOCAB - 1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"algorithm.teacher": "./absent"}, "^algorithm.teacher: ./absent isn't a folder"),
        ({"rollout.max_new_tokens": 64}, "don't fit the model's 64 positions"),
    ],
)
def test_a_teacher_that_cannot_score_the_answers_is_refused(settings, keys, message):
    with pytest.raises(ValueError, match=message):
        make_job(settings | keys)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("algorithm.teacher=null", "algorithm.teacher must name a model"),
        ("algorithm.name=grpo", "algorithm.teacher needs algorithm.name=distill"),
        ("algorithm.distill_beta=0.5", "distill_beta needs algorithm.distill_loss=exact"),
        ("algorithm.dynamic_sampling=true", "dynamic_sampling needs rewards in the loss"),
        ("algorithm.advantage=grpo algorithm.num_generations=1", "must be at least 2"),
        ("algorithm.distill_loss=exact algorithm.clip_low=0.1", "clip_low needs rewards"),
        ("algorithm.distill_loss=exact train.sample_below=0.1", "train.sample_below doesn't apply"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(words, message):
    with pytest.raises(ValueError, match=message):
        build_config(
            read_settings({"algorithm": {"name": "distill", "teacher": "t"}}, words.split())
        )


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "most_left"), [("sampled", 0.8), ("exact", 0.6)])
def test_smollm2_nears_its_instruct_version_on_held_out_prompts(loss, most_left):
    base = "HuggingFaceTB/SmolLM2-135M"
    tokenizer = AutoTokenizer.from_pretrained(base)
    instruct = AutoModelForCausalLM.from_pretrained(f"{base}-Instruct", dtype=torch.float32)

    def chats(questions, topics):
        texts = [question.format(topic) for question, topic in product(questions, topics.split())]
        return [f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n" for text in texts]

    train = chats(
        ["Tell me about {}.", "Why do people like {}?", "Write a poem on {}.", "Define {}."],
        "music rivers bread chess winter trains dogs books",
    )
    held_out = chats(
        ["What should I know about {}?", "Give me a fact on {}."], "tea owls maps glass"
    )

    @torch.no_grad()
    def reverse_kl(model):
        """Per token of the student's own answers, by transformers alone."""
        torch.manual_seed(0)
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
        inputs = tokenizer(held_out, return_tensors="pt", padding=True)
        ids = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=16, pad_token_id=0)
        answers = rlfuse.models.completion_mask(ids[:, inputs.input_ids.shape[1] :], 0)
        mask = torch.cat([inputs.attention_mask, answers], 1)
        options = {"attention_mask": mask, "logits_to_keep": answers.shape[1] + 1}
        s, t = (
            lm(ids, **options).logits[:, :-1][answers].double().log_softmax(1)
            for lm in (model, instruct)
        )
        return (s.exp() * (s - t)).sum(1).mean().item()

    keys = {
        "model.path": base,
        "algorithm.name": "distill",
        "algorithm.teacher": f"{base}-Instruct",
        "algorithm.distill_loss": loss,
        "algorithm.num_generations": 2,
        "rollout.max_new_tokens": 16,
        "train.steps": 8,
        "train.lr": 5e-5,
    }
    rows = [{"prompt": text} for text in train]
    before = reverse_kl(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32))
    run = run_here(make_job(keys, train_data=rows, val_data=[{"prompt": held_out[0]}]))
    after = reverse_kl(run.learner._policy.model)
    print(loss, f"{before:.2f} -> {after:.2f}", [round(x[DIVERGENCE], 2) for x in run.metrics])
    assert after < most_left * before
