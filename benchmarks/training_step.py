"""A whole training step of `rlfuse train` against TRL's GRPOTrainer, a process each.

python benchmarks/training_step.py RESULTS.json
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, ANSWERS, LR = 4, 8, 1e-5
# The question, the longest answer, and the steps to take. The first step warms up.
CASES = {
    "the demo's sums, 12 tokens": ("What is {} + {}?", 12, 4),
    "stories, 96 tokens": ("Tell a long story about {} cats and {} dogs.", 96, 2),
}


def tasks(question: str) -> list[dict[str, Any]]:
    texts = (question.format(a, b) for a in range(2, 10) for b in range(2, 10))
    return [{"prompt": [{"role": "user", "content": text}], "answer": "0"} for text in texts]


def noise(text: str) -> float:
    """A reward that differs within every group, so that rlfuse can skip no row."""
    return zlib.crc32(text.encode()) / 2**32


def rlfuse_steps(question: str, tokens: int, steps: int, folder: Path) -> list[float]:
    from rlfuse.train import fit

    config = {
        "model": {"path": MODEL},
        "algorithm": {"num_generations": ANSWERS},
        "rollout": {"max_new_tokens": tokens},
        "train": {"steps": steps, "prompts_per_step": PROMPTS, "lr": LR},
        "run": {"dir": str(folder / "run")},
    }
    rows = tasks(question)
    fit(
        config,
        train_data=rows,
        val_data=rows[:1],
        reward=lambda solution_str, **_: noise(solution_str),
    )
    lines = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
    return [line["time/step"] - line.get("time/val", 0) for line in lines]


def trl_steps(question: str, tokens: int, steps: int, folder: Path) -> list[float]:
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    seconds: list[float] = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            seconds.append(time.perf_counter() - self.start)

    config = GRPOConfig(
        output_dir=str(folder),
        per_device_train_batch_size=PROMPTS * ANSWERS,
        num_generations=ANSWERS,
        max_completion_length=tokens,
        max_steps=steps,
        learning_rate=LR,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
    )

    def reward(completions: list[Any], **_: Any) -> list[float]:
        return [noise(messages[0]["content"]) for messages in completions]

    data = Dataset.from_list(tasks(question))
    GRPOTrainer(MODEL, reward, config, train_dataset=data, callbacks=[Clock()]).train()
    return seconds


TRAINERS = {"rlfuse": rlfuse_steps, "TRL": trl_steps}


def main(results: Path) -> None:
    rows = []
    for case in CASES:
        for trainer in TRAINERS:
            with tempfile.TemporaryDirectory() as folder:
                subprocess.run([sys.executable, __file__, trainer, case, folder], check=True)
                seconds = json.loads((Path(folder) / "seconds.json").read_text())
            rows.append({"case": case, "contestant": trainer, "seconds": seconds[1:]})
    results.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        main(Path(sys.argv[1]))
    else:
        trainer, case, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
        (folder / "seconds.json").write_text(json.dumps(TRAINERS[trainer](*CASES[case], folder)))
