"""The commands that the docs give, on the real model."""

import json
import os
import subprocess
import sys
from statistics import fmean

import pytest

pytestmark = pytest.mark.slow


def train(folder, *words):
    environment = {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"}
    command = [sys.executable, "-m", "rlfuse", "train", *words]
    out = subprocess.check_output(command, cwd=folder, env=environment, text=True, timeout=3600)
    (metrics,) = folder.glob("runs/*/metrics.jsonl")
    return out, [json.loads(line) for line in metrics.read_text().splitlines()]


def test_the_demo_learns_arithmetic(tmp_path):
    out, metrics = train(tmp_path)
    assert metrics[0]["reward/mean"] < 0.5
    assert fmean(step["reward/mean"] for step in metrics[-5:]) >= 0.8
    assert metrics[-1]["val/reward"] >= 0.8
    for label in ("Before training: accuracy", "After training:  accuracy", "before:", "after:"):
        assert label in out


def test_adpo_learns_arithmetic(tmp_path):
    _, metrics = train(tmp_path, "algorithm.name=adpo", "algorithm.anchor_update_mode=ema")
    assert metrics[0]["adpo/anchor_kl"] == 0
    assert metrics[0]["reward/mean"] < 0.5
    # The anchor holds the policy near its start, so sampled answers level off below greedy ones.
    assert fmean(step["reward/mean"] for step in metrics[-5:]) > 2 * metrics[0]["reward/mean"]
    assert metrics[-1]["val/reward"] >= 0.8


def test_gsm8ks_layout_gets_its_own_reward_and_room_to_answer(tmp_path):
    rows = [
        {
            "question": f"A ferry makes {n} trips a day with 14 cars on each. On Monday one trip "
            "was cancelled. How many cars did it carry on Monday and Tuesday together?",
            "answer": f"It made {2 * n - 1} trips.\n#### {14 * (2 * n - 1)}",
        }
        for n in range(3, 13)
    ]
    (tmp_path / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    out, (step,) = train(tmp_path, "data.train=tasks.jsonl", "train.steps=1", "data.val_size=2")
    assert "reward gsm8k" in out
    assert step["answer/tokens"] > 50
    assert step["answer/truncated"] < 0.75  # this model rambles at temperature 1
    assert "hit a limit (rollout.max_new_tokens=256)" in out
