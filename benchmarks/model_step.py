"""A few bf16 steps on a random Qwen-shaped model: time and peak memory against the plain loss.

python benchmarks/model_step.py RESULTS.json
"""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Qwen2Config, Qwen2ForCausalLM

import rlfuse.models
from works.base import DEVICE, ON_GPU, sized

HIDDEN, LAYERS, VOCABULARY, LENGTH = sized(
    cpu=(896, 1, 151_936, 16), gpu=(896, 24, 151_936, 1024), tiny=(56, 1, 1000, 8)
)
ROWS, STEPS = 8, 5


def fused(model: Any, ids: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
    return rlfuse.models.policy_loss(model, ids, None, advantages, loss_mask=mask).loss


def plain(model: Any, ids: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
    log_p = model(ids, use_cache=False).logits[:, :-1].float().log_softmax(-1)
    logprobs = log_p.gather(-1, ids[:, 1:, None])[..., 0]
    return (-advantages * (logprobs - logprobs.detach()).exp())[mask[:, 1:]].mean()


def measure(loss: Any) -> dict[str, Any]:
    torch.manual_seed(0)
    config = Qwen2Config(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=HIDDEN * 38 // 7,
        num_hidden_layers=LAYERS,
        num_attention_heads=14,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    with torch.device(DEVICE):
        model = Qwen2ForCausalLM(config)
        ids, advantages = torch.randint(VOCABULARY, (ROWS, LENGTH)), torch.randn(ROWS, 1)
        mask = (torch.arange(LENGTH) >= LENGTH // 4).expand(ROWS, -1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    seconds, norms = [], []
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    for _ in range(STEPS):
        start = time.perf_counter()
        with torch.autocast(DEVICE, dtype=torch.bfloat16):
            value = loss(model, ids, advantages, mask)
        value.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        norms.append(norm.item())  # Also waits for the GPU.
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() if ON_GPU else None
    return {"seconds": statistics.median(seconds[1:]), "peak_bytes": peak, "grad_norms": norms}


if __name__ == "__main__":
    results = {"rlfuse": measure(fused), "plain": measure(plain)}
    Path(sys.argv[1]).write_text(json.dumps(results, indent=1) + "\n")
    ours, theirs = (result["grad_norms"][0] for result in results.values())
    if not abs(ours - theirs) < 0.03 * theirs:
        sys.exit(f"the gradient's norm is {ours}, but {theirs} with the plain loss")
