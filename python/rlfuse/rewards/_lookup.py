"""Find a reward function: a built-in or registered one by its name, or `file.py:function`."""

import difflib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from rlfuse._user_code import is_spec, load
from rlfuse.rewards._builtin import calc_x, exact, format, gsm8k, numeric
from rlfuse.rewards._maths import good_accuracy

RewardFunction = Callable[..., Any]
_Function = TypeVar("_Function", bound=RewardFunction)

_FUNCTIONS: tuple[RewardFunction, ...] = (calc_x, exact, format, good_accuracy, gsm8k, numeric)
BUILT_IN = {function.__name__: function for function in _FUNCTIONS}
_registered: dict[str, RewardFunction] = {}


def register(name: str) -> Callable[[_Function], _Function]:
    """Return a decorator that makes a function available as `reward.name=NAME`.

    Register in the process that calls `fit`, or in a file that `reward.files` names. The function
    is sent to the workers. A name that is registered again means the newer function.
    """
    if not isinstance(name, str):
        raise TypeError('register takes a name: write @register("my_reward")')
    if not name or ":" in name:
        raise ValueError(f"a reward's name must be text without a colon, got {name!r}")
    if name in BUILT_IN:
        raise ValueError(f"{name} is a built-in reward; choose another name")

    def decorate(function: _Function) -> _Function:
        _registered[name] = function
        return function

    return decorate


def import_files(files: Sequence[str]) -> None:
    for file in files:
        if not is_spec(spec := f"{file}:__name__"):
            raise ValueError(f"reward.files must name Python files, got {file!r}")
        load(spec, "reward")


def find_function(name: str) -> RewardFunction:
    known = BUILT_IN | _registered
    function: RewardFunction | None = load(name, "reward") if is_spec(name) else known.get(name)
    if function is None:
        near = difflib.get_close_matches(name, known, n=1)
        raise ValueError(
            f"a reward's name must be {', '.join(known)} or file.py:function, got {name!r}; "
            + (f"did you mean {near[0]}?" if near else "reward.files can register more")
        )
    return function


def is_built_in(function: RewardFunction) -> bool:
    return any(function is built_in for built_in in _FUNCTIONS)
