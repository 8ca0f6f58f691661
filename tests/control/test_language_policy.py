"""A language model as the policy of the in-process API."""

import numpy as np
import pytest
import torch

from rlfuse.control import create_grpo_trainer, create_ppo_trainer
from support.tiny_models import save_checkpoint, tiny_model, tiny_tokenizer

NAMES = ["CREATE_POST", "LIKE_POST"]


def tiny_trainer(create=create_ppo_trainer, names=NAMES, chat=True, **options):
    language = {"model": tiny_model(), "tokenizer": tiny_tokenizer(chat), "instruction": "Pick."}
    return create(action_space=names, **language | options)


def chances(trainer, state):
    with torch.no_grad():
        text = trainer._actor.encode(state, "state")
        return trainer._actor.logprobs(np.array([text]))[0].exp().tolist()


def train(trainer, best, rounds, each):
    for _ in range(rounds):
        for action, state in [*best.items()] * each:
            chosen = trainer.act(state)
            trainer.add_experience(state, chosen, float(chosen == action), True)
        trainer.update_policy()


@pytest.mark.parametrize("name", NAMES)
def test_learns_the_rewarded_action(name):
    trainer, state = tiny_trainer(lr=1e-3), {"followers": 12, "mood": 0.5}
    before = chances(trainer, state)[NAMES.index(name)]
    train(trainer, {name: state}, rounds=6, each=12)
    assert before < 0.8 < 0.9 < chances(trainer, state)[NAMES.index(name)]
    assert trainer.act(state, greedy=True) == name


def test_the_worst_group_is_lifted():
    rewards = {
        "rich": dict(zip(NAMES, (2, 3), strict=True)),
        "poor": dict(zip(NAMES, (0.6, 0), strict=True)),
    }

    def chance_after(coef):
        trainer = tiny_trainer(create_grpo_trainer, robustness_coef=coef, lr=1e-3, batch_size=64)
        for _ in range(3):
            for group in rewards:
                for action in NAMES * 4:
                    trainer.add_experience("feed", action, rewards[group][action], True, group)
            trainer.update_policy()
        return chances(trainer, "feed")[0]

    assert chance_after(0.0) < chances(tiny_trainer(), "feed")[0] < chance_after(3.0)


@pytest.mark.parametrize("chat", [True, False])
def test_the_distribution_is_that_of_decoding_restricted_to_the_names(chat):
    names = ["GO", "GO_ON", "GET", "STOP"]
    actor = tiny_trainer(names=names, chat=chat)._actor
    tokenizer, states = tiny_tokenizer(), ["a long state", "short", "a long state"]
    spellings = [[*tokenizer.encode(name), tokenizer.eos_token_id] for name in names]

    def decoded(state, own):
        logits = actor.network(torch.tensor([actor.prompt(state) + own])).logits[0, -len(own) - 1 :]
        total = 0
        for i, token in enumerate(own):
            allowed = list({other[i] for other in spellings if other[:i] == own[:i]})
            total = total + logits[i, token] - logits[i, allowed].logsumexp(0)
        return total

    expected = torch.stack([decoded(state, own) for state in states for own in spellings]).view(
        3, 4
    )
    ours = actor.logprobs(np.array(states))
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(ours.exp().sum(1), torch.ones(3))
    parameters = list(actor.network.parameters())
    gradients = (torch.autograd.grad(x[:, 1].sum(), parameters) for x in (ours, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    assert (ours[0] - ours[1]).abs().max() > 1e-3
    alone = torch.cat([actor.features(np.array([state])) for state in states])
    torch.testing.assert_close(actor.features(np.array(states)), alone)


def test_saves_and_loads_with_experience_pending(tmp_path):
    folder = save_checkpoint(tmp_path / "model")
    saved, loaded = (create_ppo_trainer(None, NAMES, model=folder, lr=1e-3) for _ in range(2))
    train(saved, {NAMES[0]: np.float32([0.1, 2])}, rounds=1, each=4)
    saved.add_experience({"note": "hi"}, NAMES[1], 1.0, False)
    saved.save(tmp_path / "trainer.pt")
    loaded.load(tmp_path / "trainer.pt")
    for trainer in (saved, loaded):
        train(trainer, {NAMES[0]: {"note": "bye"}}, rounds=1, each=4)
    assert loaded.get_training_stats() == saved.get_training_stats()
    assert chances(loaded, [1]) == chances(saved, [1])
    with pytest.raises(ValueError, match="differs from this one in its actions"):
        tiny_trainer(names=NAMES[::-1]).load(tmp_path / "trainer.pt")
    with pytest.raises(ValueError, match="differs from this one in its model"):
        tiny_trainer(model=tiny_model(hidden_size=16)).load(tmp_path / "trainer.pt")


def test_bad_input():
    with pytest.raises(ValueError, match="no room for an action in the model's 512 positions"):
        tiny_trainer().add_experience("x" * 600, NAMES[0], 0, True)
    with pytest.raises(TypeError, match="state must hold numbers, text, lists and dicts"):
        tiny_trainer().act({"x": object()})
    with pytest.raises(ValueError, match="state must be a dict with the keys"):
        tiny_trainer(observation_space=["x"]).act({"y": 1})
    with pytest.raises(ValueError, match="tokenizer must be given"):
        tiny_trainer(tokenizer=None)
    with pytest.raises(ValueError, match="all float32"):
        tiny_trainer(model=tiny_model().bfloat16())
    with pytest.raises(ValueError, match=r"can't tell the actions .* apart"):
        tiny_trainer(names=["Aé", "Aü"])


@pytest.mark.slow
def test_a_real_model_learns_the_action_that_it_liked_less():
    trainer = create_ppo_trainer(action_space=NAMES, model="HuggingFaceTB/SmolLM2-135M-Instruct")
    state = {"followers": 12, "new_posts": 3}
    before = chances(trainer, state)
    rare = int(np.argmin(before))
    train(trainer, {NAMES[rare]: state}, rounds=4, each=8)
    after = chances(trainer, state)
    print(f"{NAMES[rare]}: {before[rare]:.3f} -> {after[rare]:.3f}")
    assert after[rare] > 0.9
