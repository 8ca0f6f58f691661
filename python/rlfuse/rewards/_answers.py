"""Read numbers out of text exactly, without evaluating any of it."""

import re
from fractions import Fraction

_NUMBER = re.compile(
    r"""
    (?P<minus>(?<![\w)])[-\u2212]\$?)?      # not the dash of "3-5"
    (?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)
    (?:(?P<exponent>[eE][-+]?\d{1,3})(?!\d)|/(?P<divisor>\d+)(?![.,]?\d))?
    """,
    re.VERBOSE,
)
_MAX_LENGTH = 1000  # Python refuses to read integers of several thousand digits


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
