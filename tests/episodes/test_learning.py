"""The calculator example's commands, on the real model."""

import json
import os
import re
import subprocess
import sys

import pytest

from support.episodes import EXAMPLES

pytest.importorskip("mcp_server_calculator")

CALC_X = EXAMPLES / "calc_x"


@pytest.mark.slow
def test_rl_teaches_smollm2_word_problems_with_the_calculator(tmp_path):
    def run(*words):
        environment = {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"}
        command = [sys.executable, *map(str, words)]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=7200)

    def rows(name):
        return [json.loads(line) for line in (tmp_path / "runs" / name).read_text().splitlines()]

    def numbers(split):
        return {tuple(re.findall(r"\d+", row["question"])) for row in rows(f"calc/{split}.jsonl")}

    run(CALC_X / "problems.py", "runs/calc")
    assert len(numbers("val") - numbers("train")) == 100
    run(CALC_X / "warm_up.py", "runs/calc")
    run("-m", "rlfuse", "train", CALC_X / "small.yaml", "run.dir=runs/rl")
    steps = rows("rl/metrics.jsonl")
    before = json.loads((tmp_path / "runs/rl/run.json").read_text())["val_reward_before"]
    assert 0.05 < before < 0.8
    assert steps[-1]["val/reward"] > before + 0.15
    assert steps[-1]["tools/calls"] > 0.8
