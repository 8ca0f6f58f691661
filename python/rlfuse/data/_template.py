"""A task's messages with the system prompt and the prompt template applied."""

import re
from typing import Any

from rlfuse.config import PLACEHOLDER
from rlfuse.data._task import Task


def prompt_messages(
    task: Task, system_prompt: str | None, template: str | None
) -> list[dict[str, Any]]:
    messages = [dict(message) for message in task.prompt]
    if template is not None:
        asked = [message for message in messages if message["role"] == "user"]
        if not asked:
            raise ValueError(f"{task.origin}: no user message for data.prompt_template to replace")
        asked[-1]["content"] = _fill(template, asked[-1]["content"], task)
    if system_prompt is not None:
        if messages and messages[0]["role"] == "system":  # many chat templates take only one
            messages[0]["content"] = f"{system_prompt}\n\n{messages[0]['content']}"
        else:
            messages.insert(0, {"role": "system", "content": system_prompt})
    return messages


def _fill(template: str, prompt: str, task: Task) -> str:
    def value(match: re.Match[str]) -> str:
        if (column := match[1]) is None:
            return prompt
        if column not in task.extra:
            raise ValueError(
                f"{task.origin}: data.prompt_template has {match[0]}, but the row's other "
                f"columns are {list(task.extra)}"
            )
        return "" if task.extra[column] is None else str(task.extra[column])

    return PLACEHOLDER.sub(value, template)
