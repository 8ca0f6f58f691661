"""Find the answer in a reply: past its reasoning, and inside whatever marks it."""

import re
from collections.abc import Mapping
from typing import Any, TypedDict

_REPLY = "rlfuse_reply"

# For text that comes without its parsed parts, or has tags that only its prompt asked for.
_THINKING = {
    **{f"<{tag}>": f"</{tag}>" for tag in ("think", "thinking", "thought", "reasoning")},
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<THINK>": "</THINK>",
    "\u25c1think\u25b7": "\u25c1/think\u25b7",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis": "<|channel|>final",
}
_THINKING_TAG = re.compile("|".join(map(re.escape, [*_THINKING, *_THINKING.values()])))
_SPECIAL_TOKEN = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]>|<(?:unused|extra_id_|SPECIAL_)\d+>")
_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s*\{|\\.|[{}]")
_BETWEEN_BOXES = re.compile(
    r"(?:[\s$,;]|\\[()\[\],; ]|\\q?quad|\\text|[{}]|and|or|\w(?:_\w)? ?=)*+"
)
_STATED = re.compile(r"(?i:answer\**(?: is\b\**:?|:)|\u7b54\u6848[\u662f\u4e3a:\uff1a]+)[\s*]*")


class ReplyParts(TypedDict):
    """A reply as it was parsed from its tokens and its prompt. In an episode, the last turn."""

    reasoning: str  # "" without any
    content: str  # what is neither reasoning nor a call; "" if it was cut off while thinking
    tool_calls: list[dict[str, Any]]  # each {"name": ..., "arguments": {...}}
    thinking_opened: bool  # by the prompt, so the text has no opening tag
    truncated: bool  # by a limit on tokens


def with_reply(columns: Mapping[str, Any], parts: ReplyParts) -> dict[str, Any]:
    """Return a function's `extra_info`. A task's columns keep their names, even `reasoning`."""
    return {**parts, **columns, _REPLY: dict(parts)}


def reply_parts(extra_info: Any) -> Mapping[str, Any]:
    """Return the parts, or nothing for a reply that came as text alone."""
    return extra_info.get(_REPLY, {}) if isinstance(extra_info, Mapping) else {}


def content(text: str, extra_info: Any) -> str:
    """Return a reply without its reasoning. One that ends while thinking has no content."""
    text = reply_parts(extra_info).get("content", text)
    kept: list[str] = []
    start, closing = 0, None
    for tag in _THINKING_TAG.finditer(text):
        if tag[0] == closing:
            start, closing = tag.end(), None
        elif closing is None and tag[0] in _THINKING:
            kept.append(text[start : tag.start()])
            closing = _THINKING[tag[0]]
        elif closing is None:  # the prompt opened it
            kept, start = [], tag.end()
    return "" if closing else _SPECIAL_TOKEN.sub("", "\n".join([*kept, text[start:]])).strip()


def answer_text(text: str, extra_info: Any) -> str:
    """Return what the content's last `<answer>` holds, or without one, all of the content.

    The closing tag may be missing, as it is a common stop string.
    """
    *before, rest = re.split("(?i)<answer>", content(text, extra_info))
    return re.split("(?i)</answer>", rest)[0].strip() if before else rest


def boxed(text: str) -> str | None:
    """Return what the last `\\boxed{}` holds. Boxes in a row, as in "1 or 2", make a list."""
    if "\\boxed" not in text and "\\fbox" not in text:
        return None
    opened: list[re.Match[str]] = []
    row: dict[str, None] = {}
    end = 0
    for token in _BOX_OR_BRACE.finditer(text):
        if token[0] == "{" or len(token[0]) > 2:
            opened.append(token)
        elif token[0] == "}" and opened and (first := opened.pop())[0] != "{":
            if first.start() < end or not (inside := text[first.end() : token.start()].strip()):
                continue  # it holds another box, or nothing
            if not _BETWEEN_BOXES.fullmatch(text, end, first.start()):
                row.clear()
            row[inside], end = None, token.end()
    return ", ".join(row) or None


def stated(text: str) -> str:
    """Return the rest of the line after the last "answer is", or without one, the last line."""
    *before, rest = _STATED.split(text)
    lines = rest.strip().splitlines() or [""]
    return lines[0 if before else -1].rstrip("# ").rpartition("####")[2].strip()
