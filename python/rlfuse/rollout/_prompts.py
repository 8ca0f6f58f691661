"""A task's prompt as messages and as token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from rlfuse.data import Task
from rlfuse.data._config import DataConfig


class Prompter:
    def __init__(self, tokenizer: Any, config: DataConfig) -> None:
        self._tokenizer = tokenizer
        self.template_kwargs: dict[str, Any] = {}  # for every `apply_chat_template` call

    def messages(self, task: Task) -> list[dict[str, Any]]:
        return [dict(message) for message in task.prompt]

    def encode(self, task: Task) -> list[int]:
        try:
            return self._encode(self.messages(task))
        except ValueError as error:
            raise ValueError(f"{task.origin}: {error}") from None

    def _encode(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """Apply the chat template. A model without one gets a plain prompt's text as it is."""
        if self._tokenizer.chat_template is None:
            if len(messages) > 1:
                raise ValueError(
                    f"the prompt has {len(messages)} messages, but the model's tokenizer has no "
                    "chat template; use a chat model or plain prompts"
                )
            return list(self._tokenizer(messages[0]["content"])["input_ids"])
        try:
            encoded = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=True, **self.template_kwargs
            )
        except TemplateError as error:
            raise ValueError(f"the model's chat template refuses it: {error}") from None
        return list(encoded["input_ids"])
