"""The built-in rewards. Each gives 1 for a right answer, and all but one give 0 for any other."""

import math
import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from rlfuse.rewards._answers import first_number, last_number, parse_number
from rlfuse.rewards._maths import is_equivalent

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


def good_accuracy(
    data_source: str,
    solution_str: str,
    ground_truth: str,
    extra_info: Any = None,
    *,
    penalty_scale: float = 0.1,
    max_penalty: float = -0.5,
    ngram_size: int = 4,
) -> float:
    """1 if math-verify accepts the answer, else a penalty that grows with its repetition.

    The penalty is `penalty_scale * max_penalty * (1 - distinct n-grams / all n-grams)`, over
    lower-cased words. A right answer that math-verify can't read raises `ValueError`. The call has
    no time limit of its own, as math-verify's work only on the main thread.
    """
    if not _is_number(penalty_scale) or penalty_scale < 0:
        raise ValueError(f"penalty_scale must be a number, 0 or more, got {penalty_scale!r}")
    if not _is_number(max_penalty) or max_penalty > 0:
        raise ValueError(f"max_penalty must be a number, 0 or less, got {max_penalty!r}")
    if type(ngram_size) is not int or ngram_size < 1:
        raise ValueError(f"ngram_size must be a whole number, 1 or more, got {ngram_size!r}")
    if isinstance(ground_truth, list | dict):
        raise ValueError(f"the right answer, {ground_truth!r:.60}, isn't text")
    if is_equivalent(solution_str, str(ground_truth)):
        return 1.0
    return penalty_scale * max_penalty * _repetition(solution_str, ngram_size) + 0.0  # not -0.0


BUILT_IN: dict[str, Callable[..., float]] = {
    function.__name__: function
    for function in (calc_x, exact, format, good_accuracy, gsm8k, numeric)
}


def _repetition(text: str, size: int) -> float:
    words = text.lower().split()
    ngrams = [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]
    return 1 - len(set(ngrams)) / len(ngrams) if ngrams else 0.0


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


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
