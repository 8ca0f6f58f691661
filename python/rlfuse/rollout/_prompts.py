"""A task's prompt as token ids."""

from typing import Any

from jinja2 import TemplateError

from rlfuse.data import Task


def encode_prompt(tokenizer: Any, task: Task) -> list[int]:
    """Apply the chat template. A model without one gets a plain prompt's text as it is."""
    if tokenizer.chat_template is None:
        if len(task.prompt) > 1:
            raise ValueError(
                f"{task.origin}: the prompt has {len(task.prompt)} messages, but the model's "
                "tokenizer has no chat template; use a chat model or plain prompts"
            )
        return list(tokenizer(task.prompt[0]["content"])["input_ids"])
    messages = [dict(message) for message in task.prompt]
    try:
        encoded = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True
        )
    except TemplateError as error:
        raise ValueError(f"{task.origin}: the model's chat template refuses it: {error}") from None
    return list(encoded["input_ids"])
