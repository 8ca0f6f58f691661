"""Find a reward function: a built-in by its name, or `file.py:function`."""

from collections.abc import Callable
from typing import Any

from rlfuse._user_code import absolute_spec, is_spec, load
from rlfuse.rewards._builtin import exact, gsm8k, numeric

RewardFunction = Callable[..., Any]

BUILT_IN: dict[str, RewardFunction] = {"exact": exact, "gsm8k": gsm8k, "numeric": numeric}


def absolute_name(name: str) -> str:
    """Return a name for the same function that holds in any working directory."""
    if name in BUILT_IN:
        return name
    if not is_spec(name):
        raise ValueError(
            f"reward.name must be {', '.join(BUILT_IN)} or file.py:function, got {name!r}"
        )
    return absolute_spec(name)


def find_function(name: str) -> RewardFunction:
    return BUILT_IN.get(name) or load(name, "reward")
