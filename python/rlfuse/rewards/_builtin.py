"""The built-in rewards that only read text. Each gives 1 for a right answer and 0 for any other."""

import re
import unicodedata
from fractions import Fraction
from typing import Any

from rlfuse.rewards._numbers import first_number, last_number, parse_number

_TAGS = ("<think>", "</think>", "<answer>", "</answer>")
_OPTION = re.compile(r"\(?([A-Ea-e])(?:[).:].*)?", re.DOTALL)


def numeric(
    data_source: str,
    solution_str: str,
    ground_truth: str,
    extra_info: Any = None,
    *,
    tolerance: float = 0.0,
) -> float:
    """The answer's last number is the right one, to within a relative `tolerance`."""
    if isinstance(tolerance, bool) or not isinstance(tolerance, int | float) or not tolerance >= 0:
        raise ValueError(f"tolerance must be a number, 0 or more, got {tolerance!r}")
    gold, given = _gold_number(ground_truth), last_number(solution_str)
    return float(given is not None and abs(given - gold) <= Fraction(str(tolerance)) * abs(gold))


def gsm8k(data_source: str, solution_str: str, ground_truth: str, extra_info: Any = None) -> float:
    """The number after the answer's last `####` is right; without one, its last number is."""
    _, mark, ending = solution_str.rpartition("####")
    given = first_number(ending) if mark else last_number(solution_str)
    return float(given == _gold_number(ground_truth))


def exact(data_source: str, solution_str: str, ground_truth: str, extra_info: Any = None) -> float:
    """The answer is the right text, apart from white space around it."""
    return float(unicodedata.normalize("NFC", solution_str.strip()) == _gold_text(ground_truth))


def calc_x(data_source: str, solution_str: str, ground_truth: str, extra_info: Any = None) -> float:
    """What follows `### ANSWER:` is the right text, option letter, or value to within 1%.

    Without that mark, the whole answer is compared, or its last number.
    """
    gold = _gold_text(ground_truth)
    _, mark, ending = solution_str.rpartition("### ANSWER:")
    given = (ending.partition("###")[0] if mark else ending).strip()
    if parse_number(gold) is not None:
        return numeric(data_source, given, gold, tolerance=0.01)
    if len(gold) == 1 and (option := _OPTION.fullmatch(given)):
        given = option[1]
    return float(given.casefold() == gold.casefold())


def format(
    data_source: str,
    solution_str: str,
    ground_truth: Any = None,
    extra_info: Any = None,
    *,
    pattern: str | None = None,
) -> float:
    """The answer is `<think>...</think>` and then `<answer>...</answer>`, or has `pattern` in it.

    `pattern` is a regular expression, in which `.` also matches a line break.
    """
    if pattern is not None:
        try:
            return float(re.search(pattern, solution_str, re.DOTALL) is not None)
        except (re.error, TypeError) as error:
            raise ValueError(f"pattern must be a regular expression: {error}") from None
    text = solution_str.strip()
    return float(
        all(text.count(tag) == 1 for tag in _TAGS)
        and text.startswith("<think>")
        and text.partition("</think>")[2].lstrip().startswith("<answer>")
        and text.endswith("</answer>")
    )


def _gold_text(ground_truth: str) -> str:
    if not isinstance(ground_truth, str):
        raise ValueError(f"the right answer, {ground_truth!r:.60}, isn't text")
    if not ground_truth.strip():
        raise ValueError("the right answer is empty")
    return unicodedata.normalize("NFC", ground_truth.strip())


def _gold_number(ground_truth: str) -> Fraction:
    number = parse_number(str(ground_truth))
    if number is None:
        raise ValueError(f"the right answer, {ground_truth!r:.60}, isn't a number")
    return number
