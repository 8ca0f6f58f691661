"""The built-in rewards. Each gives 1 for a right answer and 0 for any other."""

from fractions import Fraction
from typing import Any

from rlfuse.rewards._numbers import first_number, last_number, parse_number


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
    if not ground_truth.strip():
        raise ValueError("the right answer is empty")
    return float(solution_str.strip() == ground_truth.strip())


def _gold_number(ground_truth: str) -> Fraction:
    number = parse_number(str(ground_truth))
    if number is None:
        raise ValueError(f"the right answer, {ground_truth!r:.60}, isn't a number")
    return number
