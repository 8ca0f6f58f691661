"""Real steps in bf16, on the GPU if there is one. `make gpu-check` runs this without Ray."""

import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import pytest
import torch

from rlfuse.config import ModelSection
from rlfuse.rollout import Prompt, Sampling, make_sampler, on_device
from rlfuse.train._learner import PolicyLearner
from support.learners import TEMPERATURE, attempt, config_of, learner_of, segment, task_group
from support.tiny_models import save_checkpoint, tiny_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLASH = pytest.param(
    "flash_attention_2",
    marks=pytest.mark.skipif(
        DEVICE == "cpu" or not find_spec("flash_attn"), reason="needs flash-attn and a GPU"
    ),
)
PROMPTS = [tuple(range(5, 45)), (*range(5, 25), 60, 61)]


def sampled_groups(sampler, seed):
    """An answer earns the share of its tokens that are even."""
    prompts = [Prompt(tokens, 16, seed=2 * seed + n) for n, tokens in enumerate(PROMPTS)]
    groups = sampler.sample(prompts, Sampling(max_new_tokens=6, temperature=TEMPERATURE))

    def scored(prompt, one):
        given = segment(prompt, tuple(one.tokens))
        given = replace(given, logprobs=(0.0,) * len(prompt) + tuple(one.logprobs))
        return attempt(fmean(token % 2 == 0 for token in one.tokens), given)

    pairs = zip(PROMPTS, groups, strict=True)
    return [task_group(*(scored(prompt, one) for one in group)) for prompt, group in pairs]


@pytest.mark.parametrize("attention", ["sdpa", FLASH])
@pytest.mark.parametrize("name", ["grpo", "adpo"])
def test_a_policy_learns_in_bf16(tmp_path, name, attention):
    path = save_checkpoint(tmp_path, tiny_model(hidden_size=64))
    keys = {"name": name, "attention": attention, "lr": 0.003, "sample_below": 2**-12}
    config = config_of(path, dtype="bfloat16", **keys)
    learner = PolicyLearner(config, device=DEVICE)
    exact = PolicyLearner(config_of(path, name=name), device="cpu")
    sampler = make_sampler(config.model, config.rollout, device=DEVICE)
    rewards = []
    for step in range(20):
        groups = sampled_groups(sampler, step)
        sampler.sleep()
        update = learner.update(groups)
        if step == 0:
            assert update.grad_norm == pytest.approx(exact.update(groups).grad_norm, rel=0.05)
        assert update.metrics.get("logprob_gap_mean", 0) < 0.05
        weights = dict(learner.weights())
        assert {array.itemsize for array in weights.values()} == {2}
        learner.sleep()
        sampler.load_weights(weights)
        rewards.append(fmean(one.reward for group in groups for one in group.trajectories))
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.15


def test_a_learner_needs_no_ray_and_no_config_parser(tmp_path):
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['ray', 'omegaconf', 'pydantic']));"
        "from support.learners import *;"
        "assert learner_of(sys.argv[1]).update(single_turns()).grad_norm"
    )
    command = [sys.executable, "-c", code, save_checkpoint(tmp_path)]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)


@pytest.mark.parametrize(
    ("device", "capable", "dtype"),
    [("cuda", True, "bfloat16"), ("cuda", False, "float32"), ("cpu", True, "float32")],
)
def test_a_new_run_computes_in_bf16_where_the_gpu_can(monkeypatch, device, capable, dtype):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: capable)
    assert on_device(ModelSection(), device).dtype == dtype
    assert on_device(ModelSection(dtype="float32"), device).dtype == "float32"


@pytest.mark.parametrize(
    ("share", "free", "moves"), [(None, 85, False), (None, 75, True), (0.5, 65, False)]
)
def test_a_learner_leaves_its_gpu_only_if_the_sampler_needs_the_room(
    tmp_path, monkeypatch, share, free, moves
):
    learner, moved = learner_of(save_checkpoint(tmp_path), gpu_memory_utilization=share), []
    monkeypatch.setattr(learner._ranks, "device", torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free, 100))
    monkeypatch.setattr(learner._offload, "move_out", moved.append)
    learner.sleep()
    assert bool(moved) == moves
