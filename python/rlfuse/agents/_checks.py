"""Checks of the arguments that users give."""

import math
from typing import Any


def whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return value


def seconds(name: str, value: Any) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a finite number of seconds above 0, got {value!r}")
    return value


def choice(name: str, value: Any, choices: tuple[str, ...]) -> Any:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
    return value


def as_reward(value: Any) -> float:
    """Take Python's, NumPy's and torch's numbers, but not text that looks like one."""
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise TypeError(f"a reward must be a number, got {type(value).__name__} {value!r:.80}")
    if not math.isfinite(number := float(value)):
        raise ValueError(f"a reward must be finite, got {number}")
    return number
