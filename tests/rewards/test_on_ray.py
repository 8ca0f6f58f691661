import json
import os
import time

import psutil
import pytest

from rlfuse.rewards import _custom, register
from rlfuse.train import fit
from support.tiny_models import save_checkpoint


@pytest.mark.slow
def test_a_registered_closure_and_good_accuracy_run_in_rays_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(_custom, "_registered", {})
    (pids := tmp_path / "pids").mkdir()

    @register("moody")
    def moody(extra_info, **_):
        (pids / str(os.getpid())).touch()
        time.sleep(600 if extra_info["mood"] == "slow" else 0)
        return os._exit(1) if extra_info["mood"] == "fatal" else 2

    data = tmp_path / "tasks.csv"
    data.write_text("Sums\nPrompt;Answer;mood\na;0.5;good\nb;x^2;slow\nc;1,000;fatal\n")
    settings = {
        "model.path": save_checkpoint(tmp_path / "model"),
        "data": {"train": data, "val": data, "val_size": 1},
        "reward": {"name": "moody", "parts": {"good_accuracy": 0}, "timeout": 5, "cache": "lfu"},
        "algorithm.num_generations": 2,
        "rollout.max_new_tokens": 4,
        "train": {"steps": 1, "prompts_per_step": 3},
        "run.dir": tmp_path / "run",
    }
    result = fit(settings)
    step = json.loads((result.run_dir / "metrics.jsonl").read_text().splitlines()[-1])
    assert (step["reward/mean"], step["reward/missing"]) == (2, 4)
    assert step["reward/timed_out"] == pytest.approx(1 / 3)
    assert "reward/part/good_accuracy" in step
    assert not any(psutil.pid_exists(int(pid)) for pid in os.listdir(pids))
