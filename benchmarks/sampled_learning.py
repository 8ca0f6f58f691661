"""Whether sampled gradients learn as well as exact ones, by held-out loss over three seeds.

python benchmarks/sampled_learning.py demo RESULTS.json
python benchmarks/sampled_learning.py head RESULTS.json GSM8K_FOLDER

`demo` is the default run of `rlfuse train`. `head` is supervised, and trains a copy of the head
alone. The folder holds GSM8K's train.jsonl and test.jsonl. Under one seed, the exact and
the sampled run see the same data in the same order.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlfuse

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THETA, SEEDS, STEPS = 2**-12, (0, 1, 2), 100
TRAIN_PROBLEMS, TEST_PROBLEMS, HEAD_TOKENS = 400, 50, 512

Problem = tuple[Tensor, Tensor]  # a row of tokens, and the mask of its answer
Run = Callable[[int, float | None], dict[str, float]]


def demo(seed: int, theta: float | None) -> dict[str, float]:
    """The loss is the share of wrong answers to the held-out sums, sampled 16 times each."""
    with tempfile.TemporaryDirectory() as folder:
        run, scores = Path(folder, "run"), Path(folder, "scores.json")
        for words in (
            ["train", f"run.dir={run}", f"run.seed={seed}", f"train.sample_below={theta or 0}"],
            ["eval", run, "eval.samples=16", f"eval.output={scores}"],
        ):
            command = [sys.executable, "-m", "rlfuse", *words]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        attempts = json.loads(scores.read_text())["sampled"]["attempts"]
        return {
            "held_out_loss": 1 - fmean(attempt["reward"] for attempt in attempts),
            "greedy_accuracy": steps[-1]["val/reward"],
            "mean_training_reward": fmean(step["reward/mean"] for step in steps),
        }


def read_problems(file: Path, count: int) -> list[Problem]:
    tokenizer, problems = AutoTokenizer.from_pretrained(MODEL), []
    for row in map(json.loads, file.read_text().splitlines()[:count]):
        messages = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        ids = torch.tensor([prompt + tokenizer.encode(row["answer"] + tokenizer.eos_token)])
        problems.append((ids, torch.arange(ids.shape[1])[None] >= len(prompt)))
    return problems


@torch.no_grad()
def answer_states(model: torch.nn.Module, problems: list[Problem]) -> tuple[Tensor, Tensor]:
    """The hidden state before each answer token, and those tokens."""
    hidden = [model.base_model(ids)[0][:, :-1][mask[:, 1:]] for ids, mask in problems]
    return torch.cat(hidden), torch.cat([ids[mask] for ids, mask in problems])


@torch.no_grad()
def held_out(states: tuple[Tensor, Tensor], weight: Tensor, seen: Tensor) -> dict[str, float]:
    """Also on the tokens that no training step had as a target, whose rows are the risk."""
    hidden, targets = states
    losses = -rlfuse.linear_logprobs(hidden, weight, targets).logprobs
    unseen = losses[~torch.isin(targets, seen)]
    return {"held_out_loss": losses.mean().item(), "unseen_tokens_loss": unseen.mean().item()}


def head_runs(train: list[Problem], test: list[Problem]) -> Run:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    (hidden, targets), test_states = answer_states(model, train), answer_states(model, test)

    def run(seed: int, theta: float | None) -> dict[str, float]:
        torch.manual_seed(seed)
        batches = torch.randint(len(targets), (STEPS, HEAD_TOKENS))
        weight = model.lm_head.weight.detach().clone().requires_grad_()
        optimizer = torch.optim.Adam([weight], lr=1e-4, fused=True)
        before = held_out(test_states, weight, targets)["held_out_loss"]
        for rows in batches:
            operands = hidden[rows], weight, targets[rows], None, torch.ones(HEAD_TOKENS)
            optimizer.zero_grad()
            rlfuse.linear_policy_loss(*operands, sample_below=theta).loss.backward()
            optimizer.step()
        return {"before": before, **held_out(test_states, weight, targets[batches])}

    return run


def main(case: str, results: str, folder: str = "") -> None:
    run: Run = demo
    if case != "demo":
        train = read_problems(Path(folder, "train.jsonl"), TRAIN_PROBLEMS)
        test = read_problems(Path(folder, "test.jsonl"), TEST_PROBLEMS)
        run = head_runs(train, test)
    rows = []
    for seed in SEEDS:
        for theta in (None, THETA):
            rows.append({"seed": seed, "sample_below": theta, **run(seed, theta)})
            print(rows[-1], flush=True)
            Path(results).write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
