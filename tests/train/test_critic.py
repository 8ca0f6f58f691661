import pytest
import torch
from transformers import AutoTokenizer

from support.in_process import make_job
from support.learners import single_turns, watch_steps
from support.tiny_models import save_checkpoint, tiny_model


def test_a_critic_has_its_own_model_and_epochs(tmp_path):
    small = tiny_model(hidden_size=16)
    settings = {
        "model.path": save_checkpoint(tmp_path / "policy"),
        "algorithm": {"adv_estimator": "gae", "mini_batch_prompts": 2, "epochs": 1},
        "critic": {"model.path": save_checkpoint(tmp_path / "critic", small), "ppo_epochs": 3},
        "data.shuffle": False,
    }
    job = make_job(settings)
    assert not job.plan.shuffle
    learner = job.make_learner(device="cpu")
    critic = learner._algorithm._critic
    assert torch.equal(critic.model.body.embed_tokens.weight, small.model.embed_tokens.weight)
    steps = watch_steps(learner._policy), watch_steps(critic)
    learner.update(single_turns())
    assert list(map(len, steps)) == [2, 6]

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "policy")
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path / "policy")
    with pytest.raises(ValueError, match="critic_path: the tokenizer"):
        make_job(settings)
