"""The `reward` keys."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rlfuse.config._keys import POSITIVE, Range, at_least, key, one_of

DEFAULT_WORKERS = 4
DEFAULT_CACHE_SIZE = 10_000
OWN_TIMEOUT = 300.0  # a user's function may load a model, or run tests
BUILT_IN_TIMEOUT = 10.0


@dataclass(frozen=True)
class PartConfig:
    name: str
    weight: float = 1.0
    kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class RewardSection:
    name: str | None = key(
        None, "a built-in, a registered name or `file.py:function`", shown="suits the data"
    )
    kwargs: dict[str, Any] = key({}, "more keywords for it: `reward.kwargs.tolerance=0.01`")
    parts: dict[str, Any] = key(
        {},
        "rewards to add up, by label, each a weight or a `name`, `weight` and `kwargs`: "
        "`reward.parts.format=0.2`",
    )
    files: list[str] = key([], "Python files to import for the rewards that they register")
    check_answers: bool = key(
        True, "stop before training if a built-in can't read a task's right answer"
    )
    timeout: float | None = key(
        None,
        "seconds for one call, after which its reward is missing; `inf` is no limit",
        Range(lambda seconds: seconds > 0, "above 0"),
        shown=f"{OWN_TIMEOUT:g} for your functions, {BUILT_IN_TIMEOUT:g} for built-ins",
        free=True,
    )
    workers: int | None = key(
        None,
        "the most processes that call rewards for one rollout worker; with 0 the worker calls "
        "them itself, with no time limit",
        at_least(0),
        shown=str(DEFAULT_WORKERS),
        free=True,
    )
    cache: str | None = key(
        None,
        "remember rewards, and forget by this policy",
        one_of("lru", "lfu", "fifo", "random", "adaptive"),
        shown="no cache",
        free=True,
    )
    cache_size: int | None = key(
        None,
        "rewards that each rollout worker keeps",
        at_least(1),
        shown=f"{DEFAULT_CACHE_SIZE:,}",
        free=True,
    )
    cache_ttl: float | None = key(
        None, "seconds to keep one", POSITIVE, shown="no limit", free=True
    )

    def resolve(self) -> None:
        read_parts(self)
        for name in ("cache_size", "cache_ttl"):
            if self.cache is None and getattr(self, name) is not None:
                raise ValueError(f"{name} needs reward.cache, such as reward.cache=lru")
        if self.workers == 0 and self.timeout is not None:
            raise ValueError("timeout needs a process to stop, so reward.workers can't be 0")


def read_parts(config: RewardSection) -> dict[str, PartConfig]:
    return {str(label): _part(str(label), value) for label, value in config.parts.items()}


def _part(label: str, value: Any) -> PartConfig:
    given = value if isinstance(value, Mapping) else {"weight": value}
    if unknown := given.keys() - {"name", "weight", "kwargs"}:
        raise ValueError(
            f"parts.{label} takes name, weight and kwargs, not {min(map(str, unknown))!r}; name "
            "a file as in reward.parts.mine.name=file.py:function"
        )
    part = PartConfig(**{"name": label, **given})
    if not is_number(part.weight):
        raise ValueError(f"parts.{label}.weight must be a finite number, got {part.weight!r}")
    if not isinstance(part.name, str) or not isinstance(part.kwargs, Mapping):
        raise ValueError(f"parts.{label} must have text as its name, and keys under kwargs")
    return part


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
