"""Each process's peak memory, and the bytes that a step moves, as learners are added.

python benchmarks/ranks.py RESULTS.json

Each run is the real trainer on Ray: two GRPO steps of a random Llama in bf16, with a checkpoint
after each and the saved model. Memory is what a process holds alone, without mapped files and
Ray's store, polled every 20 ms.
"""

import json
import multiprocessing
import sys
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

# Layers, learners and LoRA's rank. The first shows what doesn't depend on the model's size.
RUNS = [(2, 1, 0), (24, 1, 0), (24, 2, 0), (24, 4, 0), (24, 2, 16)]


def save_model(folder: Path, layers: int) -> int:
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8192, num_hidden_layers=layers, **sizes))
    model.bfloat16().save_pretrained(folder)
    core = Tokenizer(models.BPE({chr(32 + n): n for n in range(8192)}, merges=[]))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=chr(34))
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    return int(model.num_parameters())


def train(model: Path, folder: Path, learners: int, lora_rank: int) -> None:
    import ray

    from rlfuse.train import fit
    from rlfuse.train._actors import LearnerGroup

    def counted(group: LearnerGroup) -> Any:
        weights = hand_over(group)
        by_rank = [[ray.get(part) for part in parts] for parts in zip(*weights._parts, strict=True)]
        sizes = [[sum(x.nbytes for x in one.values()) for one in rank] for rank in by_rank]
        (folder / "sent.json").write_text(json.dumps(sizes))
        return weights

    hand_over = LearnerGroup.weights
    settings = {
        "model": {"path": str(model), "dtype": "bfloat16", "lora_rank": lora_rank},
        "train": {"learners": learners, "steps": 2, "prompts_per_step": 2, "checkpoint_every": 1},
        "rollout.max_new_tokens": 2,
        "algorithm.num_generations": 2,
        "run.dir": folder / "run",
    }
    tasks = [{"prompt": f"task {n}"} for n in range(5)]
    with patch.object(LearnerGroup, "weights", counted):
        fit(
            settings,
            train_data=tasks[:4],
            val_data=tasks[4:],
            reward=lambda solution_str, **_: sum(map(ord, solution_str)) / 8192,
        )


def measure(model: Path, learners: int, lora_rank: int) -> dict[str, Any]:
    peaks: dict[str, int] = defaultdict(int)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        arguments = model, folder, learners, lora_rank
        run = multiprocessing.get_context("spawn").Process(target=train, args=arguments)
        run.start()
        driver, roles, polls = psutil.Process(run.pid), {}, 0
        while run.is_alive():
            with suppress(psutil.Error):
                if polls % 25 == 0:
                    titles = {x: "".join(x.cmdline()[:1]) for x in driver.children(recursive=True)}
                    roles = {driver: "driver"} | {
                        process: role.lower()
                        for process, title in titles.items()
                        for role in ("Learner", "Worker")
                        if title.startswith(f"ray::{role}")
                    }
                for process, role in roles.items():
                    memory = process.memory_info()
                    peaks[role] = max(peaks[role], memory.rss - memory.shared)
            polls += 1
            run.join(0.02)
        if run.exitcode:
            sys.exit("the run failed")
        sent = json.loads((folder / "sent.json").read_text())
        written: dict[str, int] = defaultdict(int)
        for file in folder.glob("run/shards/2-*/*"):
            written[file.name.split("-")[1]] += file.stat().st_size
    return {
        "peak_bytes": peaks,
        "sent_bytes": sum(map(sum, sent)),
        "sent_by_a_rank": max(map(sum, sent)),
        "largest_bucket": max(map(sum, zip(*sent, strict=True))),
        "written_by_a_rank": max(written.values()),
    }


def main(output: Path) -> None:
    results, parameters = [], {}
    with tempfile.TemporaryDirectory() as name:
        for layers, learners, lora_rank in RUNS:
            model = Path(name, str(layers))
            if layers not in parameters:
                parameters[layers] = save_model(model, layers)
            run = {"parameters": parameters[layers], "learners": learners, "lora_rank": lora_rank}
            results.append(run | measure(model, learners, lora_rank))
            output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
