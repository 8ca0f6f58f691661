"""Parse a reply, once, into reasoning, content and tool calls.

transformers does it, given a response template: the tokenizer's own, else TRL's for its family.
What isn't a well-formed call stays text.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from rlfuse import _user_code
from rlfuse.rewards import ReplyParts
from rlfuse.rollout._chat import MARK, SAMPLE_CALL, Chat, ToolCall
from rlfuse.rollout._records import Completion

MAX_CALL_CHARS = 100_000
MAX_CALL_DEPTH = 32  # later readers of the arguments recurse

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_THINK, _END_THINK = "<think>", "</think>"
_PROMPT_TAIL = 64  # tokens, more than any opening tag takes
_REASONING_NAMES = ("reasoning_content", "thinking", "reasoning")
_JOINED = {"repeats": True, "join": "", "optional": True, "content_args": {"strip": False}}
# What transformers' parser raises on a malformed call.
_MALFORMED = (ValueError, TypeError, KeyError, RecursionError)

_Fields = dict[str, dict[str, Any]]  # of a response template
_Found = tuple[str, tuple[ToolCall, ...]]  # all that is not a call, and the calls


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str  # all of it, with tags that are special tokens but no end or padding token
    reasoning: str = ""
    content: str  # what is neither reasoning nor a call
    calls: tuple[ToolCall, ...] = ()
    miscalled: tuple[str, ...] = ()  # the tools that `content` calls with no object of arguments
    thinking_opened: bool = False  # by the prompt
    truncated: bool = False

    def parts(self) -> ReplyParts:
        return {
            "reasoning": self.reasoning,
            "content": self.content,
            "tool_calls": [{"name": x.name, "arguments": dict(x.arguments)} for x in self.calls],
            "thinking_opened": self.thinking_opened,
            "truncated": self.truncated,
        }


class ReplyParser:
    """Reads the replies to `chat`'s prompts, or without one, to plain text.

    It looks for calls only if `chat` has tools, and is safe to use from several threads.
    """

    def __init__(self, tokenizer: Any, end_ids: Iterable[int], chat: Chat | None) -> None:
        self._tokenizer = tokenizer
        named = (getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad", "unk"))
        self._hidden = {*end_ids, *named}
        self._tools = chat.tools if chat else []
        self._find_calls: Callable[[str], _Found] | None = None
        self._call_field: _Fields = {}
        self.misses_calls = False  # the chosen format isn't the one that the template writes
        fields = _family_fields(tokenizer, chat) if chat else {}
        if chat and chat.tools:
            fields = self._choose_call_reader(chat, fields)
        self._fields = _text_fields(fields)
        self._is_plain = self._fields == _text_fields({}) and not self._call_field
        _, think, prefill = (chat.written() if chat else "").rpartition(_THINK)
        self._prefill = think + prefill if think and _END_THINK not in prefill else ""

    def parse(self, prompt: Sequence[int], completion: Completion) -> Reply:
        """Only a user's own parser can make this raise."""
        ids = [token for token in completion.tokens if token not in self._hidden]
        text, opened = self._tokenizer.decode(ids), self._left_open(prompt)
        # A model that was trained with a prefilled tag may leave it out.
        prefix = _THINK if _END_THINK in text.partition(_THINK)[0] else opened
        message: Mapping[str, Any] = {"content": text}
        calls: tuple[ToolCall, ...] = ()
        if prefix or _THINK in text or not self._is_plain:
            message, calls = self._read(ids, completion.tokens[-1:], prefix)
        content, unframed = message.get("content", ""), message.get("unframed", "")
        if self._find_calls and not calls:
            rest, calls = self._find_calls(unframed + content)
            content, unframed = (rest, "") if calls else (content, unframed)
        reasoning = (message.get("reasoning", "") + message.get("think", "")).strip()
        content = content.strip() if calls else content or unframed
        if (prefix + text).rfind(_THINK) > (prefix + text).rfind(_END_THINK):
            content = ""  # it ended while thinking
        return Reply(
            text=text,
            reasoning=reasoning,
            content=content.lstrip() if reasoning else content,
            calls=calls,
            miscalled=self._miscalled(content),
            thinking_opened=opened.startswith(_THINK),
            truncated=completion.truncated,
        )

    def _miscalled(self, content: str) -> tuple[str, ...]:
        if self._find_calls not in FORMATS.values():
            return ()
        bodies = [content]
        if self._find_calls is parse_hermes:
            blocks = (block.rpartition(_OPEN) for block in content.split(_CLOSE)[:-1])
            bodies = [body for _, opened, body in blocks if opened]
        known = [tool.get("function", tool).get("name") for tool in self._tools]
        names = ((read_object(body) or {}).get("name") for body in bodies)
        return tuple(name for name in names if name and name in known)

    def _read(
        self, ids: list[int], last: list[int], prefix: str
    ) -> tuple[Mapping[str, Any], tuple[ToolCall, ...]]:
        if self._call_field and ids:
            end = [token for token in last if token in self._hidden]  # it may close a call
            with suppress(*_MALFORMED):
                message = self._apply(ids + end, self._fields | self._call_field, prefix)
                calls, spelling = _checked(message.pop("calls", [])), self._tokenizer.decode(end)
                return {name: text.removesuffix(spelling) for name, text in message.items()}, calls
        return self._apply(ids, self._fields, prefix) if ids else {}, ()

    def _apply(self, reply: str | list[int], fields: _Fields, prefix: str = "") -> dict[str, Any]:
        template = {"start_anchor_pattern": r"\A", "fields": fields}
        parse = self._tokenizer.parse_response
        return dict(parse(reply, template, prefix=prefix, tools=self._tools))

    def _left_open(self, prompt: Sequence[int]) -> str:
        """Return the opening tag that the prompt ends in.

        Given the whole prompt, transformers would decode it for every reply, and where it finds
        no start of a turn, would read the user's text as the model's.
        """
        import regex  # as response templates are written for

        tail = self._tokenizer.decode(list(prompt[-_PROMPT_TAIL - len(self._prefill) :]))
        if self._prefill and tail.rstrip().endswith(self._prefill.rstrip()):
            return _THINK
        patterns = (_pattern(field, "open") for field in self._fields.values())
        found = (regex.search(rf"(?:{one})(?=\s*\Z)", tail) for one in patterns if one)
        return next((match[0] for match in found if match), "")

    def _choose_call_reader(self, chat: Chat, fields: _Fields) -> _Fields:
        """Try readers on a call that the template wrote. Return the fields that go with it."""
        self._find_calls = find_parser(chat.tool_format)
        written = chat.written_call() if chat.introduces_tools else ""
        body = written[written.find("{") : written.rfind("}") + 1]
        found = {"hermes": parse_hermes(written), "json": parse_json(body)}
        fitting = next((name for name in found if found[name][1] == (SAMPLE_CALL,)), None)
        if chat.tool_format != "auto" or not chat.introduces_tools:
            self.misses_calls = bool(written) and chat.tool_format in found.keys() - {fitting}
            return fields
        # The built-in reader also saves the good calls of a turn that has a malformed one.
        self._find_calls = FORMATS[fitting] if fitting else None
        for candidate in _candidates(fields) if written else ():
            field = _call_field(candidate)
            with suppress(*_MALFORMED):
                message = self._apply(written, _text_fields(candidate) | field)
                if _checked(message["calls"]) == (SAMPLE_CALL,):
                    self._call_field = field
                    return candidate
        if not written:  # all that there is to go by is what it tells the model
            if "tool_calls" in fields:
                self._call_field = _call_field(fields)
            elif chat.mentions(_OPEN):
                self._find_calls = parse_hermes
        if not (self._find_calls or self._call_field):
            raise ValueError(
                "the model's chat template has a form of tool call that neither transformers nor "
                "TRL can read: set tools.format (for agents, the Proxy's tool_format) to a parser "
                "of your own, as file.py:function"
            )
        return fields


def _family_fields(tokenizer: Any, chat: Chat) -> _Fields:
    if own := getattr(tokenizer, "response_template", None):
        return dict(own["fields"])
    # TRL is slow to import, and has nothing to add where there are no calls and no channels.
    if chat.introduces_tools or re.search("thinking|reasoning|channel", chat.template):
        from trl.chat_template_utils import add_response_schema

        with suppress(ValueError):  # it knows a family by its template's exact text
            holder: Any = SimpleNamespace(chat_template=chat.template)
            return dict(add_response_schema(holder).response_template["fields"])
    return _rendered_fields(chat)


def _rendered_fields(chat: Chat) -> _Fields:
    """For a family that no library knows: the tags that its template puts around reasoning."""
    answer = {"role": "assistant", "content": MARK}
    thoughtful = chat.written(answer | dict.fromkeys(_REASONING_NAMES, "rlfuse0thought"))
    header = re.sub(r"\s*\Z", "", chat.written())
    before, found, between = thoughtful.partition(MARK)[0].partition("rlfuse0thought")
    if not found or _END_THINK in between or not before.startswith(header):
        return {}
    start, _, end = chat.written(answer).removeprefix(header).partition(MARK)
    opening, closing = before.removeprefix(header).strip(), between.removesuffix(start).strip()
    if not (opening and closing):
        return {}
    fields: _Fields = {"reasoning": {"open": opening, "close": closing}}
    if start.strip() and start.strip() not in opening:
        ending = re.match(r"<[^<>]+>", end)
        fields["content"] = {"open": start.strip()} | ({"close": ending[0]} if ending else {})
    return fields


def _candidates(fields: _Fields) -> Iterator[_Fields]:
    """The family's own, and then TRL's others: a fine-tune's template is often an edited one."""
    from trl import chat_template_utils

    others = (x for x in vars(chat_template_utils).values() if isinstance(x, dict))
    for candidate in (fields, *(one.get("fields", {}) for one in others)):
        if "tool_calls" in candidate:
            yield candidate


def _text_fields(fields: _Fields) -> _Fields:
    """Return a family's reasoning and content, each gathered from all of its stretches.

    `<think>` is read in one way for all. Several of TRL's templates take it for content until it
    is closed, and look for its end from every character.
    """
    result: _Fields = {"think": {"open": _THINK, "close_pattern": rf"{_END_THINK}\s*"}}
    for name, field in fields.items():
        if name == "content":
            result[name] = field
        elif name in _REASONING_NAMES and _END_THINK not in _pattern(field, "close"):
            result["reasoning"] = field
    if all(_pattern(field, "open") for field in result.values()):
        result["unframed" if "content" in result else "content"] = {}
    return {name: field | _JOINED for name, field in result.items()}


def _call_field(fields: _Fields) -> _Fields:
    field = fields["tool_calls"]
    # For LFM2, a comma opens a further call, but TRL's pattern takes ", f(x)" in prose for one.
    opening = _pattern(field, "open").replace(
        r"<\|tool_call_start\|>\[|,\s*", r"<\|tool_call_start\|>\[|,(?<=<\|tool_call_start\|>.*)\s*"
    )
    closing = _pattern(field, "close")
    if closing and "(?P<" not in closing:  # transformers would close a call that was cut off
        opening = f"(?:{opening})(?=.*?(?:{closing}))"
    rest = {key: value for key, value in field.items() if key != "open"}
    return {"calls": rest | {"open_pattern": opening, "optional": True}}


def _pattern(field: Mapping[str, Any], side: str) -> str:
    literals = field.get(side, [])
    literals = [literals] if isinstance(literals, str) else sorted(literals, key=len, reverse=True)
    return str(field.get(f"{side}_pattern", "|".join(map(re.escape, literals))))


def _checked(parsed: Any) -> tuple[ToolCall, ...]:
    if isinstance(parsed, list):
        return tuple(call for one in parsed for call in _checked(one))
    function = parsed.get("function", parsed) if isinstance(parsed, dict) else None
    if not (call := _read_call(json.dumps(function, ensure_ascii=False))):
        raise ValueError("not a call")
    return (call,)


def parse_hermes(text: str) -> _Found:
    """`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, any number of times."""
    kept, calls = [], []
    *blocks, rest = text.split(_CLOSE)
    for block in blocks:
        before, opened, body = block.rpartition(_OPEN)
        call = _read_call(body) if opened else None
        kept.append(before if call else block + _CLOSE)
        calls += [call] if call else []
    return "".join([*kept, rest]), tuple(calls)


def parse_json(text: str) -> _Found:
    """The whole reply is `{"name": ..., "parameters": {...}}`, as Llama 3 writes it."""
    call = _read_call(re.sub(r"\A\s*<\|\w+\|>|<\|\w+\|>\s*\Z", "", text))  # such as <|python_tag|>
    return ("", (call,)) if call else (text, ())


FORMATS = {"hermes": parse_hermes, "json": parse_json}


def find_parser(tool_format: str) -> Callable[[str], _Found]:
    """A user's function takes the text outside reasoning, and returns `(name, arguments)` pairs."""
    if tool_format == "auto":  # the form that `Chat` teaches
        return parse_hermes
    if tool_format in FORMATS:
        return FORMATS[tool_format]
    if not _user_code.is_spec(tool_format):
        raise ValueError(
            f"the tool-call format must be auto, hermes, json or file.py:function: {tool_format!r}"
        )
    function: Callable[[str], Iterable[Any] | None] = _user_code.load(tool_format, "tool format")

    def parse(text: str) -> _Found:
        pairs = function(text) or ()
        return text, tuple(ToolCall(name, dict(arguments)) for name, arguments in pairs)

    return parse


def _read_call(body: str) -> ToolCall | None:
    call = read_object(body) or {}
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):  # as OpenAI's API has them
        arguments = read_object(arguments)
    if name and isinstance(name, str) and isinstance(arguments, dict):
        return ToolCall(name, arguments)
    return None


def read_object(text: str) -> dict[str, Any] | None:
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
