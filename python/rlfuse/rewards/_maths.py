"""Compare mathematics with math-verify, without letting sympy run a model's text as Python."""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import Any

from rlfuse.rewards._answers import boxed, stated
from rlfuse.rewards._numbers import parse_number, terms, tidy, unwrap_text

CHOICE = re.compile(r"\(?([A-J])\)?")

# A choice's letter, perhaps with its text, but with no other choice.
_CHOSEN = re.compile(
    r"(?i:option |choice )?\(?([A-J])(?:[).:](?!.*\b[A-J](?:[).:]|$)).*)?", re.DOTALL
)
_SPAN = re.compile(r"\$\$(.+?)\$\$|\$([^$]+)\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_CONNECTIVES = re.compile(r"(?:[\s,;.]|and|or)*+")
_LOOSE_NUMBERS = re.compile(r"(?=.*\d)(?:[-+\d\s,;/=]|\.(?!\s)|and|or)*+", re.DOTALL)
_COMMAND = re.compile(r"\\(?:begin|end|text\w*|math\w+|mbox|operatorname)\s*\{[^{}]*\}|\\[a-zA-Z]+")
_WORD = re.compile(
    r"(?<!\w)(?!and\b|(?:arc)?(?:sin|cos|tan|sec|csc|cot)h?\b|(?:log|exp|sqrt|abs|inf)\b)"
    r"(?:[^\W\d_]{3}|(?i:is|so|it|no|of|to|we)\b|[\u2e80-\ud7af])"
)
_OPERATOR = re.compile(r"[\\^+*=<>]")
_SYMBOLIC = re.compile(r"[\w\s.,;:()\[\]{}|!/^+*=<>\u2200-\u22ff-]*")
_FORMULA = re.compile(r"[\^=<>]|sqrt|[a-z] ?[-+*/]|[-+*/] ?\d*[a-z]|^\d+[a-z]$|^\(.+,.+\)$")
# As mathematics, the time 3:30 is 1:10, and the date 2024-01-02 is 2024-02-01.
_NOT_ARITHMETIC = re.compile(r"\d\d?:\d\d(?!\d)|\d+(?:-\d+|(?:[-./]\d+){2,})$")
_UNIT = re.compile(r"(?<=[\d})i])\s*\\(?:text|mbox)\s*\{[^{}\d]*\}(?:\^\{?\d\}?)?$")
_BRACKETED_UNIT = re.compile(r"\s\([^\W\d][a-zA-Z. ]+\)$")
_PLACEHOLDER = re.compile(r"(?i:n/a|#n/a|nan|null|tbd|todo)|[\s?.\-_*$]*")
_ARITHMETIC = re.compile(r"(?:[\d.+\-/^{}()\[\] ]|\\(?:frac|sqrt|pi|times|cdot)){1,40}")
_EXPONENT = re.compile(r"(?<=[\d.])[eE](?=[-+]?\d)")
_SCIENTIFIC = re.compile(r"(?<![\w.])\d++(?:\.\d++)?[eE][-+]?\d{1,3}(?!\d)")
_HARMLESS = re.compile(r"[\d\s.+\-*/()]*|[\w\s+\-*/]*")  # names get no call or attribute

_MAX_BITS = 20_000
_ROUNDING = 5e-5  # relative: six decimal places of a number from 0.01 up

_guarding = ContextVar("guarding", default=False)


def is_equivalent(answer: str, right_answer: str) -> bool:
    """Whether it is the same number, the same text, or the same mathematics to math-verify.

    It has no time limit of its own, as math-verify's work only on the main thread.
    """
    gold, box = final_form(right_answer), boxed(answer)
    given = box or stated(answer)
    if not answer or is_placeholder(gold):
        return False
    if _spelling(given) in (_spelling(gold), _spelling(_BRACKETED_UNIT.sub("", gold))):
        return True
    if (letter := CHOICE.fullmatch(gold)) and (chosen := _CHOSEN.fullmatch(_plain(given))):
        return letter[1] == chosen[1]
    if (number := parse_number(gold)) is not None and (other := parse_number(given)) is not None:
        if number == other:
            return True
        if number.denominator == other.denominator == 1 and "%" not in gold + given:
            return False
    with without_eval():
        right = _read_gold(gold)
        if not right:
            return False
        several = len(_spans(gold)) > 1
        read = _read(given, marked=box is not None, several=several, units=number is not None)
        if not read and box is None:
            # In prose, math-verify would take 2e3 for 2.
            prose = _SCIENTIFIC.sub(lambda match: f"{Decimal(match[0]):f}", tidy(answer))
            read = _parse(prose, units=number is not None, prose=True)
        return bool(_math_verify().verify(right, read, timeout_seconds=None))


def final_form(right_answer: str) -> str:
    """A right answer may be a worked solution, which marks its result."""
    is_stated = re.search(r"(?i:answer(?: is|:))|####", right_answer)
    return boxed(right_answer) or (stated(right_answer) if is_stated else right_answer.strip())


def is_placeholder(text: str) -> bool:
    """Whether it stands in for an answer that is missing or was cut short."""
    braces = re.sub(r"\\[{}]", "", text)
    return bool(_PLACEHOLDER.fullmatch(text)) or braces.count("{") != braces.count("}")


def is_latex(text: str) -> bool:
    return bool(re.search(r"\\[a-zA-Z]{2}|\^\{", text) or _spans(text))


def is_formula(text: str) -> bool:
    """As `x^2 + 1` and `(1, 2)` are, but not a name, a code or a list whose order may matter."""
    return bool(_SYMBOLIC.fullmatch(text) and _FORMULA.search(text) and not _has_words(text))


def is_readable(gold: str) -> bool:
    """Whether it has a number or mathematics that math-verify can read. Words alone don't."""
    if parse_number(gold) is not None or _NOT_ARITHMETIC.match(_spelling(gold)):
        return True
    if _has_words(gold) and not is_latex(gold) and not _OPERATOR.search(gold):
        return bool(terms(gold))
    with without_eval():
        return bool(_read_gold(gold) or _parse(gold if _spans(gold) else f"${gold}$", units=True))


def as_a_reply(gold: str) -> str:
    """Write a right answer as a model would: mathematics in a box, without its `$` signs."""
    if not is_latex(gold) and parse_number(gold) is None:
        return gold
    bare = _without_delimiters(final_form(gold))
    return f"The answer is $\\boxed{{{_BRACKETED_UNIT.sub('', bare).strip()}}}$."


def value_of(term: str | None) -> Fraction | None:
    """Return the value of one of `terms`. This is quick for any text, so it needs no helper."""
    if not term or (number := parse_number(term)) is not None:
        return number if term else None
    term = term.replace(",", "")
    if not _ARITHMETIC.fullmatch(term) or not re.search(r"[\\^]", term) or term.count("(") > 2:
        return None
    with without_eval(), suppress(ArithmeticError, ValueError, TypeError):
        return next(map(_evaluate, _parse(f"${term}$")), None)
    return None


def _evaluate(node: Any) -> Fraction:
    """math-verify leaves it unevaluated, and sympy would spend for ever on `9^{9^{9^9}}`."""
    if node.is_Rational or node.is_Float:
        return Fraction(str(node))
    if node.is_NumberSymbol:
        return Fraction(float(node))
    parts = [_evaluate(part) for part in node.args]
    if node.is_Add or node.is_Mul:
        return Fraction(sum(parts) if node.is_Add else math.prod(parts))
    if not node.is_Pow:
        raise ValueError("not arithmetic")
    base, power = parts
    if abs(power) * max(abs(base.numerator), base.denominator).bit_length() > _MAX_BITS:
        raise OverflowError
    if power.denominator == 1:
        return base ** int(power)
    root = Fraction(math.pow(base, power))
    exact = root.limit_denominator(10**4)
    return exact if math.isclose(exact, root, rel_tol=1e-15) else root


def _plain(text: str) -> str:
    return re.sub(r"\$|\\[()\[\]]", "", unwrap_text(tidy(text))).strip().rstrip(".\u3002")


def _spelling(text: str) -> str:
    """What is left of it without markup and spaces. Case counts only in formulas."""
    text = re.sub(r"\(([a-zA-Z. ]+)\)$", r" \1", _plain(text))
    if _has_words(text) or _NOT_ARITHMETIC.match(text):
        text = re.sub(r"(?<=[^\W\d])[.,!](?!\d)", "", text.casefold())
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(text.split()))


def _spans(text: str) -> list[str]:
    return ["".join(groups) for groups in _SPAN.findall(text.replace("\\$", ""))]


def _without_delimiters(text: str) -> str:
    return _SPAN.sub(lambda span: "".join(span.groups("")), text)


def _has_words(text: str) -> bool:
    return _WORD.search(_COMMAND.sub(" ", text)) is not None


@lru_cache(maxsize=256)
def _read_gold(text: str) -> list[Any]:
    """Nothing, for one that only its spelling can match."""
    if _NOT_ARITHMETIC.match(_spelling(text)):
        return []
    if parse_number(text) is None and not _spans(text):
        text = _BRACKETED_UNIT.sub("", text)
        if _has_words(text) and not _OPERATOR.search(text):
            numbers = terms(text)
            return _read(numbers[0], marked=True) if len(numbers) == 1 else []
    return _read(text, marked=True, several=True)


def _read(text: str, *, marked: bool, several: bool = False, units: bool = False) -> list[Any]:
    """Read all of `text` as one answer; `several` makes a list of the formulas in a sentence.

    math-verify finds no bare LaTeX, and would take the 2 out of a bare `2x + 1`.
    """
    if (number := parse_number(text)) is not None and "%" not in text:
        from sympy import Float, Rational

        if number.denominator == 1 or "." not in text.rstrip("."):
            return [Rational(number)]
        # A decimal stays one: math-verify rounds those before it compares.
        return [Float(str(Decimal(number.numerator) / number.denominator))]
    text = tidy(text)
    if (spans := _spans(text)) and _LOOSE_NUMBERS.fullmatch(_SPAN.sub(" ", text)):  # 4 $\pi$ or 3
        text = re.sub(r"\b(?:and|or)\b", ",", _without_delimiters(text))
    elif spans:
        if not (several or marked or _CONNECTIVES.fullmatch(_SPAN.sub("", text))):
            return []
        text = ", ".join(span.strip().rstrip(",.") for span in spans)
    elif not marked and _has_words(text):
        return []
    text = _UNIT.sub("", " ".join(text.replace("$", "").split()).rstrip("."))
    return _parse(f"${text}$", units=units)


def _parse(text: str, *, units: bool = False, prose: bool = False) -> list[Any]:
    """With `units`, math-verify drops what may be one, such as the `t` of `4 t`."""
    verifier = _math_verify()
    latex = verifier.LatexExtractionConfig()
    rules = replace(latex.normalization_config, units=units)
    found: list[Any] = verifier.parse(
        text,
        [replace(latex, normalization_config=rules), *[verifier.ExprExtractionConfig()] * prose],
        fallback_mode="no_fallback",
        extraction_mode="any_match" if prose else "first_match",
        parsing_timeout=None,
    )
    return found


def require_math_verify() -> None:
    if find_spec("math_verify") is None:
        raise ImportError("grading mathematics needs math-verify: install rlfuse[train]")


@cache
def _math_verify() -> Any:
    require_math_verify()
    import math_verify

    for name in ("math_verify.parser", "math_verify.grader"):  # they warn of having no time limit
        logging.getLogger(name).addFilter(lambda _: not _guarding.get())
    # Every pair of numbers passes through it, those in sets, equations and matrices too, and no
    # option of `verify` makes its tolerance relative.
    roughly_equal = math_verify.grader.sympy_numeric_eq

    def equal(a: Any, b: Any, *args: Any, **kwargs: Any) -> bool:
        return bool(roughly_equal(a, b, *args, **kwargs)) and (not _guarding.get() or _close(a, b))

    math_verify.grader.sympy_numeric_eq = equal
    return math_verify


def _close(a: Any, b: Any) -> bool:
    """math-verify rounds to six places, or drops a difference under 1e-15, however small both are.

    Where this says no, it goes on to compare them symbolically.
    """
    from sympy import Float, UnevaluatedExpr

    if a.is_Matrix:  # its entries have been here
        return True
    if a.free_symbols or b.free_symbols:
        return False
    rounded = a.has(Float) or b.has(Float)
    if not rounded and a.has(UnevaluatedExpr) != b.has(UnevaluatedExpr):  # 9% passes for 9
        return True
    a, b = a.doit().evalf(50), b.doit().evalf(50)
    return a == b or bool(abs(a - b) <= (_ROUNDING if rounded else 1e-40) * abs(a))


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
