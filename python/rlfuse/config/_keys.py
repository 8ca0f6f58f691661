"""Declare a config key: its default, its meaning and its range, in one place.

A section is a dataclass of such keys. It may have a `resolve()` method, which fills in defaults
that depend on other keys and raises `ValueError`, beginning with the key's name, on a conflict.
"""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import Any


@dataclass(frozen=True)
class Range:
    allows: Callable[[Any], bool]  # never asked about None
    expected: str  # completes "must be ..."


def key(
    default: Any, meaning: str, allowed: Range | None = None, *, shown: str = "", free: bool = False
) -> Any:
    """`shown` stands for the default in the manual, where the value itself says too little.

    A `free` key says how a run is carried out or watched, so it may change when the run resumes.
    """
    metadata = {"meaning": meaning, "allowed": allowed, "shown": shown, "free": free}
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def refuse(section: Any, names: Iterable[str] | None, reason: str, *, prefix: str = "") -> None:
    """Raise if one of these keys, or with None any key, isn't at its default."""
    unset = type(section)()
    for name in (one.name for one in fields(section)) if names is None else names:
        if getattr(section, name) != getattr(unset, name):
            raise ValueError(f"{prefix}{name} {reason}")


def at_least(least: float) -> Range:
    return Range(lambda value: least <= value < math.inf, f"at least {least}")


def one_of(*names: str) -> Range:
    return Range(names.__contains__, f"{', '.join(names[:-1])} or {names[-1]}")


POSITIVE = Range(lambda value: 0 < value < math.inf, "above 0 and finite")
FRACTION = Range(lambda value: 0 <= value <= 1, "from 0 to 1")
GIVEN = Range(bool, "given")
ARGUMENTS = Range(
    lambda words: all(isinstance(word, str) for word in words), "a list: [program, argument, ...]"
)
