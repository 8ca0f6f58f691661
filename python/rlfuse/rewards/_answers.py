"""Find the answer in a reply, and read numbers out of it exactly, without evaluating any of it."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, TypedDict

_REPLY = "rlfuse_reply"

_NUMBER = re.compile(
    r"""
    (?P<minus>(?<![\w)])[-\u2212]\$?)?      # not the dash of "3-5"
    (?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)
    (?:(?P<exponent>[eE][-+]?\d{1,3})(?!\d)|/(?P<divisor>\d+)(?![.,]?\d))?
    """,
    re.VERBOSE,
)
_MAX_LENGTH = 1000  # Python refuses to read integers of several thousand digits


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


def parse_number(text: str) -> Fraction | None:
    """Return the number that `text` is, such as `-1,200.5`, `$3` or `2/3`, or None."""
    match = _NUMBER.fullmatch(text.strip().lstrip("+$").rstrip("%."))
    return _value(match) if match else None


def first_number(text: str) -> Fraction | None:
    match = _NUMBER.search(text)
    return _value(match) if match else None


def last_number(text: str) -> Fraction | None:
    matches = list(_NUMBER.finditer(text))
    return _value(matches[-1]) if matches else None


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > _MAX_LENGTH or (divisor := int(match["divisor"] or 1)) == 0:
        return None
    value = Fraction(match["digits"].replace(",", "") + (match["exponent"] or "")) / divisor
    return -value if match["minus"] else value
