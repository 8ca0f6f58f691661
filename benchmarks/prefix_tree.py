"""Loss and backward on SmolLM2 with `groups="auto"`, against the same call without groups.

python benchmarks/prefix_tree.py RESULTS.json [--layers N]

In fp32, with gradient checkpointing. A GPU gets a random model of the same shape, to stay offline.
"""

import argparse
import json
import re
import statistics
import time
import timeit
from ctypes import CDLL
from functools import partial
from pathlib import Path
from typing import Any

import cpuinfo
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

import rlfuse.models
from conftest import pytest_benchmark_update_machine_info
from works.base import DEVICE, ON_GPU, TINY

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 1000 if TINY else 49_152
SYSTEM, OBSERVATION, ACTION = 48, 16, 16
GROUPS = {"tree": "auto", "rows": None}

Row = tuple[Tensor, int]  # its tokens, and how many of the last ones are in the loss


def tokens(count: int) -> Tensor:
    return torch.randint(VOCABULARY, (count,))


def answers() -> list[Row]:
    prompt = tokens(512)
    return [(torch.cat([prompt, tokens(64)]), 64) for _ in range(8)]


def episodes() -> list[Row]:
    system, turn = tokens(SYSTEM), OBSERVATION + ACTION
    wholes = [torch.cat([system, tokens(6 * turn)]) for _ in range(4)]
    return [(whole[: SYSTEM + n * turn], ACTION) for whole in wholes for n in range(1, 7)]


def strangers() -> list[Row]:
    return [(tokens(96), 32) for _ in range(4)]


# With how many times each call is timed.
BATCHES = {
    "8 answers of 64 tokens to a 512-token prompt": (answers, 2),
    "4 episodes of 6 turns, a row for each turn": (episodes, 2),
    "4 rows of 96 tokens with nothing in common": (strangers, 8),
}


def load_model(layers: int) -> Any:
    if ON_GPU or TINY:
        config = LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=36 if TINY else 576,
            intermediate_size=96 if TINY else 1536,
            num_hidden_layers=1 if TINY else layers,
            num_attention_heads=9,
            num_key_value_heads=3,
            tie_word_embeddings=True,
        )
        model = AutoModelForCausalLM.from_config(config)
    else:
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        del model.model.layers[layers:]
    model.activation_checkpointing_enable()
    return model.to(DEVICE).train()


def _kibibytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def reset_peak() -> int:
    """Return the bytes in use."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    CDLL(None).malloc_trim(0)  # Otherwise a call reuses, unseen, what the one before it freed.
    Path("/proc/self/clear_refs").write_text("5")
    return _kibibytes("VmRSS") << 10


def measure(model: Any, rows: list[Row], repeats: int) -> dict[str, Any]:
    ids = torch.nn.utils.rnn.pad_sequence([row for row, _ in rows], batch_first=True).to(DEVICE)
    lengths, scored = torch.tensor([(len(row), n) for row, n in rows], device=DEVICE).T[..., None]
    column = torch.arange(ids.shape[1], device=DEVICE)
    masks = {"attention_mask": column < lengths, "loss_mask": column >= lengths - scored}
    advantages = torch.randn(len(rows), 1, device=DEVICE)
    _, shared = rlfuse.models.trie_order([row for row, _ in rows])
    total = int(lengths.sum())
    result: dict[str, Any] = {"tokens": total, "unique": total - sum(shared), "padded": ids.numel()}
    gradients = {}
    for lap in range(repeats):
        for name, groups in sorted(GROUPS.items(), reverse=lap % 2 == 0):
            model.zero_grad()
            before, start = reset_peak(), time.perf_counter()
            loss = rlfuse.models.policy_loss(model, ids, None, advantages, **masks, groups=groups)
            loss.loss.backward()
            gradients[name] = model.model.layers[0].self_attn.k_proj.weight.grad.cpu()  # It waits.
            seconds = time.perf_counter() - start
            peak = torch.cuda.max_memory_allocated() if ON_GPU else _kibibytes("VmHWM") << 10
            entry = result.setdefault(name, {"seconds": [], "peak_bytes": 0})
            entry["seconds"].append(seconds)
            entry["peak_bytes"] = max(entry["peak_bytes"], peak - before)
    # Where nothing is shared, this is all that the two calls do differently.
    for name, groups in GROUPS.items():
        lay_out = partial(rlfuse.models.lay_out, model, ids, *masks.values(), groups)
        result[name]["layout_seconds"] = statistics.median(timeit.repeat(lay_out, number=1))
    result["error"] = float(torch.dist(*gradients.values()) / gradients["rows"].norm())
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--layers", type=int, default=30, help="fewer make a quick run")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = load_model(arguments.layers)
    measure(model, [(tokens(16), 8)] * 2, 1)
    results = []
    for title, (make, repeats) in BATCHES.items():
        x = measure(model, make(), 5 if ON_GPU else repeats)
        results.append({"batch": title, **x})
        tree, rows = (statistics.median(x[name]["seconds"]) for name in GROUPS)
        ratio, ideal = rows / tree, x["tokens"] / x["unique"]
        peaks = " against ".join(f"{x[name]['peak_bytes'] / 1e6:,.0f}" for name in GROUPS)
        print(f"{title}: {ratio:.2f}x, ideal {ideal:.2f}x ({ratio / ideal:.0%}); {peaks} MB")
    machine = {"node": None, "cpu": cpuinfo.get_cpu_info()}
    pytest_benchmark_update_machine_info(machine)
    run = {"machine_info": machine, "layers": arguments.layers, "batches": results}
    arguments.results.write_text(json.dumps(run, indent=1) + "\n")
    if not (error := max(x["error"] for x in results)) < 1e-3:
        raise SystemExit(f"the tree's gradient differs from the rows' by {error:.2g} of its norm")


if __name__ == "__main__":
    main()
