import copy
import json
import math

import pytest
import torch

from rlfuse.data import Task
from rlfuse.rollout._checkpoint import load_model
from rlfuse.rollout._records import Group, Trajectory
from rlfuse.train._learning._algorithm_config import AlgorithmConfig
from rlfuse.train._learning._config import TrainConfig
from rlfuse.train._learning._learner import PolicyLearner
from support import oracle
from support.tiny_models import assert_same_gradients, gradients, save_checkpoint, tiny_model

TASK = Task(prompt=({"role": "user", "content": "the same prompt"},))
PROMPT = (5, 6, 7)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"))


def learner(path, temperature=1.0, algorithm=None, **options):
    configs = TrainConfig(**options), algorithm or AlgorithmConfig()
    return PolicyLearner(path, *configs, temperature=temperature, device="cpu")


def group(*rewards):
    def attempt(index, reward):
        answer = tuple(range(10 * index + 10, 11 * index + 12))
        return Trajectory(
            tokens=PROMPT + answer,
            sampled=(False,) * len(PROMPT) + (True,) * len(answer),
            logprobs=(0.0,) * len(PROMPT + answer),
            text="",
            reward=reward,
            truncated=False,
        )

    return Group(task=TASK, trajectories=tuple(attempt(*pair) for pair in enumerate(rewards)))


def copy_of_weights(learner):
    return {name: torch.tensor(array) for name, array in learner.weights().items()}


@pytest.mark.parametrize("micro_batch_tokens", [1, 16, 2048])
def test_the_gradient_is_plain_grpos_however_the_batch_is_split(checkpoint, micro_batch_tokens):
    groups = [group(1, 0, 0, 0.5), group(1, 1, 1), group(0, math.nan, 2)]
    model, total, tokens = tiny_model(), 0, 0
    for one in groups:
        rewards = torch.tensor([attempt.reward for attempt in one.trajectories]).float()
        known = rewards[rewards.isfinite()]
        advantages = ((rewards - known.mean()) / (known.std() + 1e-6)).nan_to_num()
        for attempt, advantage in zip(one.trajectories, advantages, strict=True):
            ids = torch.tensor(attempt.tokens)
            logits = model(ids[None]).logits[0, len(PROMPT) - 1 : -1] / 0.7
            total += advantage * torch.nn.functional.cross_entropy(
                logits, ids[len(PROMPT) :], reduction="sum"
            )
            tokens += len(logits)
    expected = gradients(model, total / tokens)

    ours = learner(checkpoint, 0.7, micro_batch_tokens=micro_batch_tokens, max_grad_norm=math.inf)
    update = ours.update(groups)
    assert_same_gradients({n: p.grad for n, p in ours._model.named_parameters()}, expected)
    assert update.grad_norm == pytest.approx(torch.nn.utils.get_total_norm(expected.values()))


def padded_logprobs(model, answers):
    rows = []
    for answer in answers:
        ids = torch.tensor(answer.tokens)
        logits = model(ids[None]).logits[0, len(PROMPT) - 1 : -1]
        rows.append(oracle.token_logprobs(logits, ids[len(PROMPT) :], temperature=0.7)[0])
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


@pytest.mark.parametrize(
    ("anchor", "updates"),
    [
        ({"anchor_update_mode": "on_policy"}, 12),
        ({"anchor_update_mode": "fixed", "beta_anchor_kl": 0.3}, 0),
        ({"anchor_update_mode": "ema", "ema_alpha": 0.75}, 12),
        ({"anchor_update_mode": "kl_triggered", "kl_threshold": 1e-4}, 1),
    ],
    ids=["on_policy", "fixed", "ema", "kl_triggered"],
)
def test_adpo_follows_its_anchor_with_groups_split_across_micro_batches(
    checkpoint, anchor, updates
):
    config = AlgorithmConfig(name="adpo", tau=0.5, **anchor)
    ours = learner(checkpoint, 0.7, config, micro_batch_tokens=16, max_grad_norm=math.inf, lr=1e-4)
    groups = [group(1, 0, 0, 0.5), group(1, 1), group(0, math.nan, 2)]
    answers = [answer for one in groups for answer in one.trajectories]
    rewards, ids = (
        torch.tensor([x.reward for x in answers]),
        torch.tensor([0] * 4 + [1] * 2 + [2] * 3),
    )
    frozen = copy.deepcopy(ours._model)
    for step in range(1, 13):
        model = copy.deepcopy(ours._model)
        logprobs, anchored = (
            padded_logprobs(model, answers),
            padded_logprobs(frozen, answers).detach(),
        )
        expected = oracle.adpo_loss(
            logprobs, anchored, rewards, ids, anchored != 0, objective=config.adpo()
        )
        update = ours.update(groups)
        assert step > 1 or update.metrics["adpo/anchor_kl"] == 0
        assert update.loss == pytest.approx(expected.loss.item(), rel=1e-4)
        ours_gradients = {name: p.grad for name, p in ours._model.named_parameters()}
        plain = gradients(model, expected.loss)
        # u is a difference of fp32 sums near 20, so its rounding doesn't shrink with the gradient.
        torch.testing.assert_close(ours_gradients, plain, rtol=1e-4, atol=5e-5)
        assert plain["lm_head.weight"].abs().max() > 5e-3

        moves = {"on_policy": 1.0, "fixed": 0.0, "ema": 0.25, "kl_triggered": float(step == 10)}
        for old, new in zip(frozen.parameters(), ours._model.parameters(), strict=True):
            old.data.lerp_(new.data, moves[config.anchor_update_mode])
    assert update.metrics["adpo/anchor_updates"] == updates


def test_the_gradient_is_clipped(checkpoint):
    ours = learner(checkpoint, max_grad_norm=0.01)
    assert ours.update([group(1, 0)]).grad_norm > 0.1
    norm = torch.nn.utils.get_total_norm(p.grad for p in ours._model.parameters())
    assert norm == pytest.approx(0.01, rel=1e-3)


def test_two_tasks_with_one_prompt_stay_two_groups_and_cost_no_forward(checkpoint):
    ours, calls = learner(checkpoint), []
    ours._model.register_forward_pre_hook(lambda *_: calls.append(1))
    before = copy_of_weights(ours)
    update = ours.update([group(0, 0), group(1, 1)])
    assert (update.loss, update.grad_norm, calls) == (0, 0, [])
    torch.testing.assert_close(copy_of_weights(ours), before, rtol=0, atol=0)


def test_a_step_with_nothing_to_learn_still_applies_momentum(checkpoint):
    ours = learner(checkpoint, lr=1e-3)
    ours.update([group(1, 0)])
    before = copy_of_weights(ours)["lm_head.weight"]
    assert ours.update([group(1, 1)]).grad_norm == 0
    assert not torch.equal(copy_of_weights(ours)["lm_head.weight"], before)


def test_a_small_update_to_a_bf16_checkpoint_is_not_rounded_away(tmp_path):
    model = tiny_model().bfloat16()
    ours = learner(save_checkpoint(tmp_path / "in", model), lr=1e-6)
    ours.update([group(1, 0)])
    ours.save(tmp_path / "out")
    moved = load_model(tmp_path / "out", "cpu").lm_head.weight != model.lm_head.weight
    assert moved.float().mean() > 0.99


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(checkpoint):
    ours = learner(checkpoint)
    ours._model.lm_head.weight.data[10, 0] = torch.nan
    with pytest.raises(ValueError, match="gradient's norm is nan"):
        ours.update([group(1, 0)])
    assert ours._model.model.norm.weight.isfinite().all()


def test_a_checkpoint_with_inconsistent_sampling_settings_is_saved(tmp_path):
    path = save_checkpoint(tmp_path / "in")
    settings = {"temperature": 0.6, "top_k": 5, "eos_token_id": [2, 3]}
    (tmp_path / "in" / "generation_config.json").write_text(json.dumps(settings))
    learner(path).save(tmp_path / "out")
    assert load_model(tmp_path / "out", "cpu").generation_config.eos_token_id == [2, 3]
