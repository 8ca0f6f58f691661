"""A task's prompt as messages and as token ids."""

import re
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from rlfuse.config import DataSection
from rlfuse.data import Task, prompt_messages


class Prompter:
    def __init__(self, tokenizer: Any, config: DataSection) -> None:
        self._tokenizer = tokenizer
        self._config = config
        self.template_kwargs = dict(config.chat_template_kwargs)  # for every `apply_chat_template`
        template = self.template_kwargs.get("chat_template", tokenizer.chat_template)
        self._is_chat = template is not None
        for name in self.template_kwargs.keys() - {"chat_template"}:
            if not re.search(rf"\b{re.escape(name)}\b", str(template or "")):
                raise ValueError(
                    f"data.chat_template_kwargs.{name} would do nothing: the model "
                    + ("has a chat template without it" if template else "has no chat template")
                )

    def messages(self, task: Task) -> list[dict[str, Any]]:
        """With the system prompt and the prompt template applied."""
        return prompt_messages(task, self._config.system_prompt, self._config.prompt_template)

    def encode(self, task: Task) -> list[int]:
        return self.tokenize(self.texts([task]))[0]

    def texts(self, tasks: Sequence[Task]) -> list[str]:
        """Apply the chat template. A model without one gets a plain prompt's text as it is."""
        if not self._is_chat:
            return [self._plain(task) for task in tasks]
        chats = [self.messages(task) for task in tasks]
        try:
            texts: list[str] = self._tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, tokenize=False, **self.template_kwargs
            )
        except (TemplateError, TypeError, ValueError) as error:
            if len(tasks) > 1:  # one at a time, to name the row
                return [self.texts([task])[0] for task in tasks]
            raise ValueError(
                f"{tasks[0].origin}: the model's chat template refuses it: {error}"
            ) from None
        return texts

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode what `texts` returned. A chat template writes its own special tokens."""
        encoded = self._tokenizer(list(texts), add_special_tokens=not self._is_chat, verbose=False)
        return [list(ids) for ids in encoded["input_ids"]]

    def _plain(self, task: Task) -> str:
        messages = self.messages(task)
        if len(messages) > 1:
            raise ValueError(
                f"{task.origin}: the prompt has {len(messages)} messages, but the model's "
                "tokenizer has no chat template; use a chat model, or plain prompts and no "
                "data.system_prompt"
            )
        return str(messages[0]["content"])
