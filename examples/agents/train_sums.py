"""Train SmolLM2 through an agent's own `openai` calls."""

from sums_agent import MODEL, PROMPT, TRAIN, VAL, agent

from rlfuse.agents import RL, Trainer

CONFIG = {
    "model.path": MODEL,
    "algorithm.name": "grpo",
    "algorithm.num_generations": 8,
    "rollout.max_new_tokens": 12,
    "train.prompts_per_step": 4,
    "train.steps": 10,
    "train.lr": 1e-5,
}

if __name__ == "__main__":
    # 32 agents at once, so that a step's calls are sampled as one batch.
    trainer = Trainer(algorithm=RL(CONFIG), concurrency=32, initial_resources={"prompt": PROMPT})
    print(trainer.fit(agent, TRAIN, VAL))
