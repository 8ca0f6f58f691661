"""Find the tool calls in a model's text. What isn't a well-formed call stays text."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rlfuse import _user_code

MAX_CALL_CHARS = 100_000
MAX_CALL_DEPTH = 32  # later readers of the arguments recurse

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Reply:
    text: str  # all that is not a call
    calls: tuple[ToolCall, ...] = ()


def parse_hermes(text: str) -> Reply:
    """`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, any number of times."""
    kept, calls = [], []
    *blocks, rest = text.split(_CLOSE)
    for block in blocks:
        before, opened, body = block.rpartition(_OPEN)
        call = _read_call(body) if opened else None
        kept.append(before if call else block + _CLOSE)
        calls += [call] if call else []
    return Reply("".join([*kept, rest]).strip(), tuple(calls)) if calls else Reply(text)


def parse_json(text: str) -> Reply:
    """The whole reply is `{"name": ..., "parameters": {...}}`, as Llama 3 writes it."""
    call = _read_call(text)
    return Reply("", (call,)) if call else Reply(text)


def write_call(call: ToolCall, tool_format: str = "hermes") -> str:
    body = json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
    return body if tool_format == "json" else f"{_OPEN}{body}{_CLOSE}"


FORMATS = {"hermes": parse_hermes, "json": parse_json}


def find_parser(tool_format: str = "hermes") -> Callable[[str], Reply]:
    """A user's function takes the text and returns `(name, arguments)` pairs."""
    if tool_format in FORMATS:
        return FORMATS[tool_format]
    if not _user_code.is_spec(tool_format):
        raise ValueError(
            f"the tool-call format must be hermes, json or file.py:function: {tool_format!r}"
        )
    function: Callable[[str], Iterable[Any] | None] = _user_code.load(tool_format, "tool format")

    def parse(text: str) -> Reply:
        pairs = function(text) or ()
        return Reply(text, tuple(ToolCall(name, dict(arguments)) for name, arguments in pairs))

    return parse


def _read_call(body: str) -> ToolCall | None:
    call = _read_object(body) or {}
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):  # as OpenAI's API has them
        arguments = _read_object(arguments)
    if name and isinstance(name, str) and isinstance(arguments, dict):
        return ToolCall(name, arguments)
    return None


def _read_object(text: str) -> dict[str, Any] | None:
    if len(text) > MAX_CALL_CHARS:
        return None
    try:
        value = json.loads(text)
        return value if isinstance(value, dict) and _can_be_sent(value, MAX_CALL_DEPTH) else None
    except (ValueError, RecursionError):
        return None


def _can_be_sent(value: Any, depth: int) -> bool:
    """Python's reader lets through NaN and half surrogate pairs, which no server takes."""
    if isinstance(value, dict | list):
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return depth > 0 and all(_can_be_sent(part, depth - 1) for part in parts)
    if isinstance(value, str):
        return value.encode(errors="replace").decode() == value
    return not isinstance(value, float) or math.isfinite(value)
