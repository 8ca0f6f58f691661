"""One call of a reward function, with whatever it returns or raises as an `Outcome`."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, TypedDict

from rlfuse._user_code import describe_error
from rlfuse.rewards._lookup import RewardFunction, is_built_in


class Arguments(TypedDict):
    data_source: str
    solution_str: str
    ground_truth: Any
    extra_info: dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    value: float = math.nan
    error: str | None = None  # completes "reward NAME ..."
    timed_out: bool = False
    details: Mapping[str, float] = field(default_factory=dict)  # a returned dict's other numbers


def call(function: RewardFunction, kwargs: Mapping[str, Any], arguments: Arguments) -> Outcome:
    try:
        result = function(**arguments, **kwargs)
        if inspect.iscoroutine(result):
            import asyncio  # slow to import, and seldom needed

            result = asyncio.run(result)
        return _outcome(result)
    except Exception as error:
        plain = is_built_in(function) and isinstance(error, ValueError)
        return Outcome(error=f"failed: {error if plain else describe_error(error)}")


def _outcome(result: Any) -> Outcome:
    named = result if isinstance(result, Mapping) else {}
    value = named.get("score", result)
    if value is None:
        return Outcome()
    if isinstance(value, str) or not hasattr(value, "__float__") or math.isinf(value):
        return Outcome(
            error=f"must return a number (finite), None or a dict with 'score', got {result!r:.60}"
        )
    details = {
        str(name): float(x)
        for name, x in named.items()
        if name != "score" and isinstance(x, Real) and math.isfinite(x)
    }
    return Outcome(float(value), details=details)
