"""Whole training steps against TRL's own, a process each.

python benchmarks/training_step.py RESULTS.json [CASE ...]

Naming cases times those again, and keeps the file's other results.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERS, LR = 8, 1e-5
STORY = "Tell a long story about {} cats and {} dogs."

Step = dict[str, float]  # its seconds by part, and its answers' mean length


@dataclass(frozen=True)
class Case:
    title: str
    trainer: str
    contestants: tuple[str, ...]
    question: str
    prompts: int
    answer_tokens: int
    steps: int  # the first of several only warms up
    prompt_tokens: int = 0  # to which the question is lengthened
    checkpointing: bool = True  # TRL's default


TRAINERS, PATCHES = ("TRL", "rlfuse train"), ("TRL", "patch()")
CASES = {
    "demo": Case(
        "the demo's sums, 12 tokens", "GRPO", TRAINERS, "What is {} + {}?", 4, 12, 2, 0, False
    ),
    "stories": Case("stories, 96 tokens", "GRPO", TRAINERS, STORY, 4, 96, 1, 0, False),
    "long": Case(
        "a 512-token prompt, 64 tokens", "GRPO", (*TRAINERS, "drop-in"), STORY, 1, 64, 1, 512
    ),
    "sft": Case("SFT, 4 rows of 64 + 64 tokens", "SFT", PATCHES, STORY, 4, 64, 2, 64),
    "dpo": Case("DPO, 2 pairs of 128 + 32 tokens", "DPO", PATCHES, STORY, 2, 32, 2, 128),
}


def tasks(case: Case) -> list[dict[str, Any]]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def prompt(question: str) -> list[dict[str, str]]:
        """Lengthened by repeats of itself, so that two prompts share no more than their start."""

        def missing(text: str) -> int:
            messages = [{"role": "user", "content": text}]
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            return max(case.prompt_tokens - len(ids), 0)

        words = f" {question}" * (missing(question) // len(tokenizer(f" {question}").input_ids))
        text = question + words
        return [{"role": "user", "content": text + " Please" * missing(text)}]

    def answer(word: str) -> list[dict[str, str]]:
        """The template ends it with two more tokens."""
        return [{"role": "assistant", "content": " ".join([word] * (case.answer_tokens - 2))}]

    columns = {
        "GRPO": {"answer": "0"},
        "SFT": {"completion": answer("cat")},
        "DPO": {"chosen": answer("cat"), "rejected": answer("dog")},
    }[case.trainer]
    texts = (case.question.format(a, b) for a in range(2, 10) for b in range(2, 10))
    return [{"prompt": prompt(text), **columns} for text in texts]


def noise(text: str) -> float:
    """A reward that differs within every group, so that rlfuse can skip no row."""
    return zlib.crc32(text.encode()) / 2**32


def rlfuse_steps(case: Case, folder: Path) -> list[Step]:
    from rlfuse.train import fit

    config = {
        "model": {"path": MODEL, "gradient_checkpointing": case.checkpointing},
        "algorithm": {"num_generations": ANSWERS},
        "rollout": {"max_new_tokens": case.answer_tokens},
        "train": {"steps": case.steps, "prompts_per_step": case.prompts, "lr": LR},
        "run": {"dir": str(folder / "run")},
    }
    rows = tasks(case)
    fit(
        config,
        train_data=rows,
        val_data=rows[:1],
        reward=lambda solution_str, **_: noise(solution_str),
    )
    lines = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
    return [
        {
            "step": line["time/step"] - line.get("time/val", 0),
            "update": line["time/update"],
            "sampling": line["time/rollout"],
            "answer_tokens": line["answer/tokens"],
        }
        for line in lines
    ]


def trl_steps(case: Case, contestant: str, folder: Path) -> list[Step]:
    """`update` is the loss and its backward. `unlabelled` is the share of TRL's head's time that
    goes to prompts and padding, which on a GPU it leaves out."""
    import torch
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl.kernels import ChunkedLogProbFunction as Head

    from rlfuse.integrations import trl as ours

    steps: list[Counter[str]] = []

    def now() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            steps.append(Counter(step=-now()))

        def on_step_end(self, *_: Any, **__: Any) -> None:
            steps[-1]["step"] += now()

    def count(owner: Any, name: str, key: str, share: Callable[..., float]) -> None:
        function = getattr(owner, name)

        def timed(*args: Any) -> Any:
            start, result = now(), function(*args)
            steps[-1][key] += (now() - start) * share(*args)
            return result

        setattr(owner, name, timed)

    def unlabelled(ctx: Any, _hidden: Any, _weight: Any, _bias: Any, targets: Any, *_: Any) -> Any:
        ctx.unlabelled = (targets == 0).float().mean().item()  # TRL's stand-in for no label
        return ctx.unlabelled

    def reward(completions: list[Any], **_: Any) -> list[float]:
        return [noise(messages[0]["content"]) for messages in completions]

    options: dict[str, Any] = {"per_device_train_batch_size": case.prompts}
    arguments: dict[str, Any] = {"train_dataset": Dataset.from_list(tasks(case))}
    if case.trainer == "GRPO":
        arguments["reward_funcs"] = reward
        options = {
            "per_device_train_batch_size": case.prompts * ANSWERS,
            "num_generations": ANSWERS,
            "max_completion_length": case.answer_tokens,
        }
    config = getattr(trl, f"{case.trainer}Config")(
        output_dir=str(folder),
        max_steps=case.steps,
        learning_rate=LR,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        activation_checkpointing=case.checkpointing,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        logging_steps=1,
        report_to="none",
        **options,
    )
    if contestant == "patch()":
        ours.patch()
    elif contestant == "TRL":
        count(Head, "forward", "unlabelled", unlabelled)
        count(Head, "backward", "unlabelled", lambda ctx, *_: ctx.unlabelled)
    cls = getattr(ours if contestant == "drop-in" else trl, f"{case.trainer}Trainer")
    trainer = cls(MODEL, args=config, callbacks=[Clock()], **arguments)
    # The drop-in takes these for overrides and moves no rows, which one micro-batch never needs.
    count(trainer, "training_step", "update", lambda *_: 1)
    count(trainer, "_prepare_inputs", "update", lambda *_: -1)
    count(trainer, "_prepare_inputs", "sampling", lambda *_: 1)
    trainer.train()
    logs = (log for log in trainer.state.log_history if "loss" in log)
    return [
        {**step, "answer_tokens": log.get("completions/mean_length", case.answer_tokens)}
        for step, log in zip(steps, logs, strict=True)
    ]


def main(path: Path, names: list[str]) -> None:
    import cpuinfo

    from conftest import pytest_benchmark_update_machine_info

    machine = {"node": None, "cpu": cpuinfo.get_cpu_info()}
    pytest_benchmark_update_machine_info(machine)
    results = json.loads(path.read_text()) if names and path.exists() else {}
    for name in names or CASES:
        timed = {}
        for contestant in CASES[name].contestants:
            with tempfile.TemporaryDirectory() as folder:
                command = [sys.executable, __file__, "--one", name, contestant, folder]
                subprocess.run(command, check=True)
                steps = json.loads((Path(folder) / "steps.json").read_text())
            timed[contestant] = steps[1:] or steps
        results[name] = {"title": CASES[name].title, "machine_info": machine, "steps": timed}
        path.write_text(json.dumps(results, indent=1) + "\n")


def run_one(case: Case, contestant: str, folder: Path) -> None:
    own = contestant == "rlfuse train"
    steps = rlfuse_steps(case, folder) if own else trl_steps(case, contestant, folder)
    (folder / "steps.json").write_text(json.dumps(steps))


if __name__ == "__main__":
    if sys.argv[1] == "--one":
        run_one(CASES[sys.argv[2]], sys.argv[3], Path(sys.argv[4]))
    else:
        main(Path(sys.argv[1]), sys.argv[2:])
