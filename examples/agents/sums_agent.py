"""An agent written against the plain `openai` client, and its tasks."""

import re

from openai import OpenAI

from rlfuse.agents import PromptTemplate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = PromptTemplate(template="What is {a} + {b}?")

_SUMS = [{"a": a, "b": b} for a in range(2, 10) for b in range(2, 10)]
TRAIN = [task for task in _SUMS if (task["a"] + 3 * task["b"]) % 4]
VAL = [task for task in _SUMS if task not in TRAIN]


def agent(task, resources):
    llm = resources["main_llm"]
    with OpenAI(base_url=llm.endpoint, api_key=llm.api_key) as client:
        answer = client.chat.completions.create(
            model=llm.model,
            messages=[{"role": "user", "content": resources["prompt"].format(**task)}],
        )
    numbers = re.findall(r"\d+", answer.choices[0].message.content)
    return numbers[-1:] == [str(task["a"] + task["b"])]
