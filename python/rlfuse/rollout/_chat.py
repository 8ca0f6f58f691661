"""Messages as token ids: a task's prompt, and a conversation that grows turn by turn."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rlfuse.config import DataSection
from rlfuse.data import Task, prompt_messages
from rlfuse.rollout._replies import FORMATS, ToolCall, write_call

Message = Mapping[str, Any]

_TOOL_PROMPT = "You can call these tools:\n{tools}"
_EXAMPLE_CALL = ToolCall("TOOL", {"ARGUMENT": "VALUE"})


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
        from jinja2 import TemplateError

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


class Chat:
    """A tokenizer's chat template, with tools given as OpenAI function schemas.

    Where the template ignores tools, or `tool_prompt` is given, the system message introduces
    them (`{tools}` stands for their schemas), calls are text, and results come from the user.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        tool_format: str = "hermes",
        tool_prompt: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._kwargs = dict(template_kwargs or {})
        if self._kwargs.get("chat_template", tokenizer.chat_template) is None:
            raise ValueError("model.path: several turns need a tokenizer with a chat template")
        # A fast tokenizer's first call may change its settings, which fails while another thread
        # is encoding.
        self._encode("")
        self._added = dict(tokenizer.added_tokens_decoder)
        self._tool_format = tool_format
        self._introduction = ""
        self._native = bool(tools) and tool_prompt is None and self._shows(tools)
        if self._native:
            self._kwargs["tools"] = list(tools)
        elif tools:
            if tool_prompt is None:
                example = f"\nTo call one, write: {write_call(_EXAMPLE_CALL, tool_format)}"
                tool_prompt = _TOOL_PROMPT + (example if tool_format in FORMATS else "")
            schemas = (json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
            self._introduction = tool_prompt.replace("{tools}", "\n".join(schemas))

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """Return the tokens up to where the assistant speaks."""
        return self._encode(self._render(messages))

    def after_turn(
        self, history: Sequence[Message], sampled: Sequence[int], replies: Sequence[Message]
    ) -> list[int]:
        """Return the template's tokens from the end of a sampled turn to the start of the next.

        `history` is the messages before the turn, and `replies` those after it. The turn is
        rendered as a marker, so it doesn't matter how the template rewrites earlier turns.
        """
        marker, others = "rlfuse0turn", repr([history, replies])
        while marker in others:
            marker += marker
        turn = {"role": "assistant", "content": marker}
        _, found, rest = self._render([*history, turn, *replies]).partition(marker)
        if not found:
            raise ValueError("the model's chat template leaves out the assistant's last turn")
        tokens = self._encode(rest)
        if sampled and sampled[-1] in tokens and sampled[-1] in self._added:
            end = tokens.index(sampled[-1])
            if not self._tokenizer.decode(tokens[:end]).strip():
                return tokens[end + 1 :]  # the model closed its turn itself
        return tokens

    def as_plain_text(self, text: str) -> str:
        """Break up the names of special tokens, so that an observation can't end its own turn."""
        for token in self._added.values():
            if token.special and len(name := token.content) > 1:
                text = text.replace(name, f"{name[0]} {name[1:]}")
        return text

    def _shows(self, tools: Sequence[Mapping[str, Any]]) -> bool:
        probe = [{"role": "user", "content": "?"}]
        return self._apply(probe, tools=list(tools)) != self._apply(probe)

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False)["input_ids"])

    def _render(self, messages: Sequence[Message]) -> str:
        plain = [_with_read_arguments(message) for message in messages]
        return self._apply(plain if self._native else self._without_tool_roles(plain))

    def _apply(self, messages: Sequence[Message], **more: Any) -> str:
        from jinja2 import TemplateError

        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, add_generation_prompt=True, tokenize=False, **self._kwargs | more
                )
            )
        except TemplateError as error:
            raise ValueError(f"the model's chat template refuses it: {error}") from None

    def _without_tool_roles(self, messages: Sequence[Message]) -> list[Message]:
        result: list[dict[str, Any]] = []
        for before, message in zip([{}, *messages], messages, strict=False):
            if message["role"] == "tool":
                text = f"<tool_response>{message['content']}</tool_response>"
                if before.get("role") == "tool":  # many templates insist that roles alternate
                    text = f"{result.pop()['content']}\n{text}"
                result.append({"role": "user", "content": text})
            elif message.get("tool_calls"):
                functions = [call["function"] for call in message["tool_calls"]]
                calls = [ToolCall(one["name"], one["arguments"]) for one in functions]
                written = "".join(write_call(call, self._tool_format) for call in calls)
                result.append({"role": message["role"], "content": message["content"] + written})
            else:
                result.append(dict(message))
        if self._introduction and result[0]["role"] == "system":
            result[0]["content"] += f"\n\n{self._introduction}"
        elif self._introduction:
            result.insert(0, {"role": "system", "content": self._introduction})
        return list(result)


def _with_read_arguments(message: Message) -> Message:
    """OpenAI's API has a call's arguments as JSON text; templates expect an object."""
    result = {**message, "content": message.get("content") or ""}
    if calls := result.pop("tool_calls", None):
        result["tool_calls"] = [{**call, "function": _read(call["function"])} for call in calls]
    return result


def _read(function: Mapping[str, Any]) -> dict[str, Any]:
    arguments: Any = function.get("arguments") or {}
    try:
        return {**function, "arguments": json.loads(arguments)}
    except (TypeError, ValueError):
        return {**function, "arguments": arguments}
