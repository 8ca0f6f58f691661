"""`good_accuracy`: math-verify's verdict, or a penalty for repetition."""

import logging
import re
from decimal import Decimal
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import Any

from rlfuse.config import is_number
from rlfuse.rewards._numbers import parse_number
from rlfuse.rewards._sympy_guard import guarding, without_eval

_DELIMITED = re.compile(r"(?<!\\)\$.*(?<!\\)\$|\\boxed|(?<!\\)\\[(\[]", re.DOTALL)
_WORD = re.compile(r"(?<!\w)[^\W\d_]{3}")
_OPERATOR = re.compile(r"[\\^+*=<>]")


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
    if not is_number(penalty_scale) or penalty_scale < 0:
        raise ValueError(f"penalty_scale must be a number, 0 or more, got {penalty_scale!r}")
    if not is_number(max_penalty) or max_penalty > 0:
        raise ValueError(f"max_penalty must be a number, 0 or less, got {max_penalty!r}")
    if type(ngram_size) is not int or ngram_size < 1:
        raise ValueError(f"ngram_size must be a whole number, 1 or more, got {ngram_size!r}")
    if isinstance(ground_truth, list | dict):
        raise ValueError(f"the right answer, {ground_truth!r:.60}, isn't text")
    verifier = _math_verify()
    with without_eval():
        gold = _gold(str(ground_truth).strip())
        given = verifier.parse(solution_str, parsing_timeout=None)
        if verifier.verify(gold, given, timeout_seconds=None):
            return 1.0
    return penalty_scale * max_penalty * _repetition(solution_str, ngram_size) + 0.0  # not -0.0


def _repetition(text: str, size: int) -> float:
    words = text.lower().split()
    ngrams = [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]
    return 1 - len(set(ngrams)) / len(ngrams) if ngrams else 0.0


@lru_cache(maxsize=256)
def _gold(text: str) -> list[Any]:
    """math-verify finds no bare LaTeX, and would take the 2 out of a bare `2x + 1`."""
    verifier = _math_verify()
    number = None if "%" in text else parse_number(text)
    marked, target = text, verifier.LatexExtractionConfig()
    if number is not None:
        # A decimal stays one: math-verify rounds those before it compares.
        is_decimal = number.denominator != 1 and "/" not in text
        marked = (
            f"{Decimal(number.numerator) / number.denominator:f}" if is_decimal else f"{number}"
        )
        target = verifier.ExprExtractionConfig()
    elif not _DELIMITED.search(text):
        if text.lower() == "n/a" or (_WORD.search(text) and not _OPERATOR.search(text)):
            target = verifier.ExprExtractionConfig()  # as LaTeX, any word is a product of letters
        else:
            marked = f"${' '.join(text.split())}$"
    gold: list[Any] = verifier.parse(
        marked, [target], fallback_mode="no_fallback", parsing_timeout=None
    )
    if not gold:
        raise ValueError(f"math-verify can't read the right answer, {text!r:.60}")
    return gold


def require_math_verify() -> None:
    if find_spec("math_verify") is None:
        raise ImportError("reward good_accuracy needs math-verify: install rlfuse[train]")


@cache
def _math_verify() -> Any:
    require_math_verify()
    import math_verify

    for name in ("math_verify.parser", "math_verify.grader"):  # they warn of having no time limit
        logging.getLogger(name).addFilter(lambda _: not guarding.get())
    return math_verify
