"""Find a reward function: a built-in by its name, or `file.py:function`."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from rlfuse.rewards._builtin import exact, gsm8k, numeric

RewardFunction = Callable[..., Any]

BUILT_IN: dict[str, RewardFunction] = {"exact": exact, "gsm8k": gsm8k, "numeric": numeric}


def absolute_name(name: str) -> str:
    """Return a name for the same function that holds in any working directory."""
    if name in BUILT_IN:
        return name
    file, _, function = name.rpartition(":")
    if not file.endswith(".py"):
        raise ValueError(
            f"reward.name must be {', '.join(BUILT_IN)} or file.py:function, got {name!r}"
        )
    return f"{Path(file).expanduser().resolve()}:{function}"


def find_function(name: str) -> RewardFunction:
    return BUILT_IN.get(name) or _import_function(name)


@cache
def _import_function(spec: str) -> RewardFunction:
    file, _, name = spec.rpartition(":")
    if not Path(file).is_file():
        raise ValueError(f"the reward file {file} doesn't exist")
    module_spec = importlib.util.spec_from_file_location(f"rlfuse_reward_{Path(file).stem}", file)
    assert module_spec is not None
    assert module_spec.loader is not None
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    try:
        module_spec.loader.exec_module(module)
    except Exception as error:
        raise ValueError(
            f"the reward file {file} failed to import: {describe_error(error)}"
        ) from error
    function: RewardFunction | None = getattr(module, name, None)
    if not callable(function):
        defined = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise ValueError(f"{file} has no function {name!r}; it has {defined}")
    return function


def describe_error(error: Exception) -> str:
    """One line for an error in a user's code, with the place that raised it."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if isinstance(error, SyntaxError) else f" ({frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{place}"
