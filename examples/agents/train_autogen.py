"""Train SmolLM2 through the AutoGen agent. The argument is the Python that has AutoGen."""

import sys
from pathlib import Path

from rlfuse.agents import RL, Command, Trainer

# Worded unlike the agent's worked examples, so that the model often forgets its tool.
TASKS = [
    {"question": f"Multiply {a} by {b}.", "result": str(a * b)}
    for a, b in zip(range(23, 99, 3), range(97, 21, -2), strict=False)
]
CONFIG = {
    "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "algorithm.num_generations": 6,
    "data.val_size": 1,
    "rollout.max_new_tokens": 40,
    "train.prompts_per_step": 1,
    "train.steps": 1,
}


def command(python):
    return Command([python, Path(__file__).absolute().with_name("autogen_agent.py")])


if __name__ == "__main__":
    print(Trainer(algorithm=RL(CONFIG), concurrency=6).fit(command(sys.argv[1]), TASKS))
