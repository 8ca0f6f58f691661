"""Compare mathematics with math-verify, without letting sympy run a model's text as Python."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from decimal import Decimal
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import Any

from rlfuse.rewards._answers import parse_number

_DELIMITED = re.compile(r"(?<!\\)\$.*(?<!\\)\$|\\boxed|(?<!\\)\\[(\[]", re.DOTALL)
_WORD = re.compile(r"(?<!\w)[^\W\d_]{3}")
_OPERATOR = re.compile(r"[\\^+*=<>]")
_EXPONENT = re.compile(r"(?<=[\d.])[eE](?=[-+]?\d)")
_HARMLESS = re.compile(r"[\d\s.+\-*/()]*|[\w\s+\-*/]*")  # names get no call or attribute

_guarding = ContextVar("guarding", default=False)


def is_equivalent(answer: str, right_answer: str) -> bool:
    """It has no time limit of its own, as math-verify's work only on the main thread."""
    verifier = _math_verify()
    with without_eval():
        gold = _gold(right_answer.strip())
        given = verifier.parse(answer, parsing_timeout=None)
        return bool(verifier.verify(gold, given, timeout_seconds=None))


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
        logging.getLogger(name).addFilter(lambda _: not _guarding.get())
    return math_verify


@contextmanager
def without_eval() -> Iterator[None]:
    """In this thread, sympy reads only arithmetic, and compiles no chosen name.

    sympy has two ways to run text. It reads it with `eval`, in `parse_expr` and wherever a function
    gets a string in place of an expression. And it sums a series by printing the term, with its
    symbols' names, into a function for `exec`. math-verify hands it pieces of the answer as both.
    """
    _install_guard()
    token = _guarding.set(True)
    try:
        yield
    finally:
        _guarding.reset(token)


@cache
def _install_guard() -> None:
    import sympy.physics.units  # noqa: F401 (`simplify` imports it, and it reads text of its own)
    from sympy import Symbol, Tuple
    from sympy.core.function import AppliedUndef
    from sympy.parsing import sympy_parser
    from sympy.utilities.lambdify import _EvaluatorPrinter

    text_to_code, term_to_code = sympy_parser.stringify_expr, _EvaluatorPrinter.doprint

    def read(s: str, *args: Any, **kwargs: Any) -> Any:
        if _guarding.get() and not _HARMLESS.fullmatch(_EXPONENT.sub("", s)):
            raise ValueError(f"{s!r:.60} is not arithmetic")
        return text_to_code(s, *args, **kwargs)

    def write(self: Any, funcname: str, args: Any, expr: Any, **kwargs: Any) -> Any:
        if _guarding.get():
            term = Tuple(expr)
            if term.has(AppliedUndef) or not all(x.name.isidentifier() for x in term.atoms(Symbol)):
                raise NotImplementedError("a name is not safe to compile")  # sympy then sums slowly
        return term_to_code(self, funcname, args, expr, **kwargs)

    sympy_parser.stringify_expr, _EvaluatorPrinter.doprint = read, write
