"""GRPO in one file, with no Ray: transformers samples, and rlfuse scores and differentiates.

Run it with `python examples/grpo.py`. It needs transformers beside rlfuse.
"""

import argparse
import random
import re

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import rlfuse
from rlfuse import models

PROMPTS, GROUP_SIZE, MAX_NEW_TOKENS = 4, 8, 12


def make_task() -> tuple[str, str]:
    a, b = random.randint(2, 9), random.randint(2, 9)
    return f"What is {a} + {b}?", str(a + b)


def reward(text: str, answer: str) -> float:
    return float(re.findall(r"\d+", text)[-1:] == [answer])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--micro-batch", type=int, default=16, help="rows per backward pass")
    args = parser.parse_args(argv)
    random.seed(0)
    torch.manual_seed(0)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    # Small updates round away in bf16, and dropout would make the policy differ from the sampler.
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0.0)
    # Replace the checkpoint's own top-k and penalties: answers must come from the policy itself.
    eos_ids = model.generation_config.eos_token_id
    model.generation_config = GenerationConfig(
        do_sample=True,
        top_k=0,
        max_new_tokens=MAX_NEW_TOKENS,
        num_return_sequences=GROUP_SIZE,
        eos_token_id=eos_ids,
        pad_token_id=tokenizer.pad_token_id,
    )

    for step in range(1, args.steps + 1):
        questions, answers = zip(*(make_task() for _ in range(PROMPTS)), strict=True)
        prompts = tokenizer.apply_chat_template(
            [[{"role": "user", "content": question}] for question in questions],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        ).to(device)
        input_ids = model.generate(**prompts)

        prompt_mask = prompts["attention_mask"].repeat_interleave(GROUP_SIZE, 0).bool()
        completions = input_ids[:, prompt_mask.shape[1] :]
        answer_mask = models.completion_mask(completions, eos_ids)
        attention_mask = torch.cat([prompt_mask, answer_mask], 1)
        loss_mask = torch.cat([torch.zeros_like(prompt_mask), answer_mask], 1)

        texts = tokenizer.batch_decode(completions, skip_special_tokens=True)
        scores = [reward(text, answers[row // GROUP_SIZE]) for row, text in enumerate(texts)]
        rewards = torch.tensor(scores, device=device)
        groups = torch.arange(len(rewards), device=device) // GROUP_SIZE
        advantages = rlfuse.group_advantages(rewards, groups)

        for rows in torch.arange(len(rewards), device=device).split(args.micro_batch):
            result = models.policy_loss(
                model,
                input_ids[rows],
                None,  # one update per batch, so the old policy is the current one
                advantages[rows],
                attention_mask=attention_mask[rows],
                loss_mask=loss_mask[rows],
                groups=groups[rows],  # each prompt is computed once
                denominator=loss_mask.sum(),  # the whole batch's, so that micro-batches add up
            )
            result.loss.backward()
        grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}  reward {rewards.mean():.2f}  grad_norm {grad_norm:.5f}")


if __name__ == "__main__":
    main()
