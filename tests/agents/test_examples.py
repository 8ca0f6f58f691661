"""The examples, with SmolLM2 and on Ray."""

import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from rlfuse.agents import RL, Store, Trainer, TrajectoryAdapter
from rlfuse.agents._algorithms._base import block_on

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples/agents"


@pytest.fixture(autouse=True)
def beside_the_examples(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)


def metrics_of(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def test_a_plain_openai_agent_learns_its_sums(tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "train_sums.py"], check=True, timeout=3600)
    [run_dir] = (tmp_path / "runs").iterdir()
    metrics = metrics_of(run_dir)
    before = json.loads((run_dir / "run.json").read_text())["val_reward_before"]
    rewards = [step["reward/mean"] for step in metrics]
    print("rewards", rewards, "held out", before, metrics[-1]["val/reward"])
    assert sum(step["answer/errors"] for step in metrics) == 0
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.3
    assert metrics[-1]["val/reward"] > before


def test_apo_beats_a_poor_prompt_on_held_out_tasks():
    best, before, after = import_module("optimize_prompt").search()
    print(best, "held out", before, after)
    assert after >= before + 0.3


@pytest.fixture
def autogen_python(tmp_path):
    """AutoGen's requirements conflict with ours. RLFUSE_AUTOGEN_PYTHON saves the install."""
    if given := os.environ.get("RLFUSE_AUTOGEN_PYTHON"):
        return given
    python = tmp_path / "autogen/bin/python"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "autogen"], check=True, timeout=600)
    install = [python, "-m", "pip", "install", "-qr", EXAMPLES / "autogen-requirements.txt"]
    subprocess.run(install, check=True, timeout=1800)
    return python


def test_an_autogen_agent_with_an_mcp_tool_yields_trainable_trajectories(autogen_python, tmp_path):
    example = import_module("train_autogen")
    with Store(tmp_path / "store.db") as store:
        trainer = Trainer(algorithm=RL(example.CONFIG), concurrency=6, store=store)
        result = trainer.fit(example.command(autogen_python), example.TASKS)
        rollouts = [one for one in block_on(store.query_rollouts()) if one.mode == "train"]
        spans = [block_on(store.query_spans(one.rollout_id)) for one in rollouts]
    trajectories = list(map(TrajectoryAdapter().adapt, rollouts, spans))
    [metrics] = metrics_of(result.run_dir)
    print(
        metrics,
        *((one.reward, len(one.segments), one.transcript[9:]) for one in trajectories),
        sep="\n",
    )

    assert [one.error for one in trajectories] == [None] * 6
    calculated = [
        trajectory
        for rollout, trajectory in zip(rollouts, trajectories, strict=True)
        if any(
            message["role"] == "tool" and rollout.input["result"] in message["content"]
            for message in trajectory.transcript
        )
    ]
    assert any(one.metrics == {"agent/calls": 2, "agent/segments": 1} for one in calculated)
    assert metrics["logprob_gap"] < 1e-2
    assert metrics["grad_norm"] > 0
