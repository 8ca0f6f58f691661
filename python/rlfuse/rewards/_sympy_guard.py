"""Keep sympy from running a model's text as Python.

sympy has two ways to do that. It reads text with `eval`, in `parse_expr` and wherever a function
gets a string in place of an expression. And it sums a series by printing the term, with its
symbols' names, into a function for `exec`. math-verify hands it pieces of the answer as both.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

_EXPONENT = re.compile(r"(?<=[\d.])[eE](?=[-+]?\d)")
_HARMLESS = re.compile(r"[\d\s.+\-*/()]*|[\w\s+\-*/]*")  # names get no call or attribute

guarding = ContextVar("guarding", default=False)


@contextmanager
def without_eval() -> Iterator[None]:
    """In this thread, sympy reads only arithmetic, and compiles no chosen name."""
    _install()
    token = guarding.set(True)
    try:
        yield
    finally:
        guarding.reset(token)


@cache
def _install() -> None:
    import sympy.physics.units  # noqa: F401 (`simplify` imports it, and it reads text of its own)
    from sympy import Symbol, Tuple
    from sympy.core.function import AppliedUndef
    from sympy.parsing import sympy_parser
    from sympy.utilities.lambdify import _EvaluatorPrinter

    text_to_code, term_to_code = sympy_parser.stringify_expr, _EvaluatorPrinter.doprint

    def read(s: str, *args: Any, **kwargs: Any) -> Any:
        if guarding.get() and not _HARMLESS.fullmatch(_EXPONENT.sub("", s)):
            raise ValueError(f"{s!r:.60} is not arithmetic")
        return text_to_code(s, *args, **kwargs)

    def write(self: Any, funcname: str, args: Any, expr: Any, **kwargs: Any) -> Any:
        if guarding.get():
            term = Tuple(expr)
            if term.has(AppliedUndef) or not all(x.name.isidentifier() for x in term.atoms(Symbol)):
                raise NotImplementedError("a name is not safe to compile")  # sympy then sums slowly
        return term_to_code(self, funcname, args, expr, **kwargs)

    sympy_parser.stringify_expr, _EvaluatorPrinter.doprint = read, write
