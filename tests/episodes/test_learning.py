"""The commands of the examples that learn on a CPU, on the real model."""

import json
import re
import subprocess
import sys

import pytest

from support.episodes import EXAMPLES

pytestmark = pytest.mark.slow

CALC_X, HUNT = EXAMPLES / "calc_x", EXAMPLES / "treasure_hunt"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


def run(*words):
    subprocess.run([sys.executable, *map(str, words)], check=True, timeout=7200)


def rows(name):
    with open(f"runs/{name}") as file:
        return [json.loads(line) for line in file]


def train(config, *keys):
    """Return the held-out reward before training, and the last step's metrics."""
    run("-m", "rlfuse", "train", config, "run.dir=runs/rl", *keys)
    with open("runs/rl/run.json") as file:
        return json.load(file)["val_reward_before"], rows("rl/metrics.jsonl")[-1]


def test_rl_teaches_smollm2_word_problems_with_the_calculator():
    pytest.importorskip("mcp_server_calculator")

    def numbers(split):
        return {tuple(re.findall(r"\d+", row["question"])) for row in rows(f"calc/{split}.jsonl")}

    run(CALC_X / "problems.py", "runs/calc")
    assert len(numbers("val") - numbers("train")) == 100
    run(CALC_X / "warm_up.py", "runs/calc")
    before, last = train(CALC_X / "small.yaml")
    assert 0.05 < before < 0.8
    assert last["val/reward"] > before + 0.15
    assert last["tools/calls"] > 0.8


def test_rl_teaches_smollm2_a_treasure_hunt_on_openenv():
    pytest.importorskip("openenv")

    def rooms(split):
        return {room for row in rows(f"hunt/{split}.jsonl") for room in row["reset"]["rooms"]}

    run(HUNT / "tasks.py", "runs/hunt")
    assert not rooms("val") & rooms("train")
    before, last = train(HUNT / "hunt.yaml", f"env.server_dir={HUNT}")
    guessing = (1 / 2 + 1 / 4 + 1 / 8) / 3  # between each note's two rooms
    assert last["val/reward"] > max(before, guessing) + 0.2
    assert last["answer/errors"] == 0
