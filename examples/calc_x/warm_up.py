"""Teach SmolLM2 the form of a tool call and of an answer: `python warm_up.py FOLDER`.

It reads questions from FOLDER/train.jsonl and writes the model to FOLDER/warm. It never reads a
result: each question is shown with all four operators between its numbers, and the answer repeats
what the calculator would say. Which operator a question needs is left to RL.
"""

import json
import operator
import re
import sys
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlfuse import models

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOL_PROMPT = "Use the calculator."  # as in small.yaml
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
STEPS, LEARNING_RATE = 12, 1.5e-4


def conversation(question, sign):
    a, b = map(int, re.findall(r"\d+", question))
    call = {"name": "calculate", "arguments": {"expression": f"{a}{sign}{b}"}}
    shown = OPERATORS[sign](a, b)
    return [
        {"role": "system", "content": TOOL_PROMPT},
        {"role": "user", "content": question},
        {"role": "assistant", "content": f"<tool_call>{json.dumps(call)}</tool_call>"},
        {"role": "user", "content": f"<tool_response>{shown}</tool_response>"},
        {"role": "assistant", "content": f"### ANSWER: {shown:g} ###"},
    ]


def encode(tokenizer, messages):
    """Return the tokens, and a mask of the assistant's."""
    ids, mask = [], []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            before = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True)
            own = [*tokenizer(message["content"])["input_ids"], tokenizer.eos_token_id]
            mask += [False] * (len(before["input_ids"]) - len(ids)) + [True] * len(own)
            ids = before["input_ids"] + own
    return torch.tensor(ids), torch.tensor(mask)


def main(folder):
    lines = (folder / "train.jsonl").read_text().splitlines()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for step, line in enumerate(lines[:STEPS], start=1):
        question = json.loads(line)["question"]
        rows = [encode(tokenizer, conversation(question, sign)) for sign in OPERATORS]
        ids, mask = (pad_sequence(part, batch_first=True) for part in zip(*rows, strict=True))
        scores = models.score(model, ids, loss_mask=mask, groups=len(rows))
        loss = -scores.logprobs.sum() / mask.sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
    model.save_pretrained(folder / "warm")
    tokenizer.save_pretrained(folder / "warm")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
