"""One term of a reward: a function, its keywords and its weight, ready to go to another process."""

import inspect
import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from rlfuse._user_code import absolute_spec, describe_error, is_spec, load
from rlfuse.rewards._builtin import format
from rlfuse.rewards._calls import Arguments
from rlfuse.rewards._lookup import RewardFunction, find_function, is_built_in
from rlfuse.rewards._maths import good_accuracy, require_math_verify
from rlfuse.rewards._ray_use import uses_ray


@dataclass(frozen=True, kw_only=True)
class Part:
    name: str  # for messages
    label: str  # for metrics
    weight: float
    kwargs: Mapping[str, Any]
    built_in: RewardFunction | None
    # A file goes as its path, so that each process imports it for itself. Bytes are a pickle.
    code: str | bytes | RewardFunction
    isolated: bool  # it is called in a helper process

    def load(self) -> RewardFunction:
        function: RewardFunction
        if isinstance(self.code, str):
            function = load(self.code, "reward")
        else:
            function = pickle.loads(self.code) if isinstance(self.code, bytes) else self.code
        return function


def make_part(
    spec: str | RewardFunction,
    kwargs: Mapping[str, Any],
    *,
    isolate: bool | None,
    label: str | None = None,
    weight: float = 1.0,
) -> Part:
    """`isolate=None` isolates a function unless it uses Ray."""
    name = spec if isinstance(spec, str) else _name(spec)
    function = find_function(spec) if isinstance(spec, str) else spec
    try:
        inspect.signature(function).bind(**dict.fromkeys(Arguments.__annotations__), **kwargs)
    except TypeError as error:
        raise ValueError(
            f"reward {name} must take the keywords "
            f"{', '.join([*Arguments.__annotations__, *kwargs])}: {error}"
        ) from None
    if function is good_accuracy:
        require_math_verify()
    built_in = is_built_in(function)
    # sympy and a user's regular expression can each take for ever.
    slow = function is good_accuracy or (function is format and kwargs.get("pattern") is not None)
    isolated = (slow or not built_in) and (not uses_ray(function) if isolate is None else isolate)
    file = absolute_spec(spec) if isinstance(spec, str) and is_spec(spec) else _in_file(function)
    return Part(
        name=name,
        label=label or name.rpartition(":")[2].strip("<>"),
        weight=weight,
        kwargs=dict(kwargs),
        built_in=function if built_in else None,
        code=file or (_pickled(function, name) if isolated else function),
        isolated=isolated,
    )


def _name(function: RewardFunction) -> str:
    inner = function.func if isinstance(function, partial) else function
    return getattr(inner, "__name__", type(inner).__name__)


def _in_file(function: RewardFunction) -> str | None:
    """Return `file.py:name` for a function that such a file defines, as no import finds it."""
    module = _module(function)
    if module is None or not module.__name__.startswith("rlfuse_user_"):
        return None
    names = (name for name, value in vars(module).items() if value is function)
    return next((f"{module.__file__}:{name}" for name in names), None)


def _pickled(function: RewardFunction, name: str) -> bytes:
    try:
        import cloudpickle
    except ImportError as error:
        raise ImportError(f"reward {name} needs cloudpickle: install rlfuse[train]") from error
    module = _module(function)
    by_value = cloudpickle.list_registry_pickle_by_value()
    whole = module is not None and module.__name__ not in by_value and not _importable(module)
    if whole:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(function))
    except Exception as error:
        raise ValueError(
            f"reward {name} can't be sent to another process ({describe_error(error)}); create "
            "what it holds inside it, or put it in a file and name it as file.py:function"
        ) from error
    finally:
        if whole:
            cloudpickle.unregister_pickle_by_value(module)


def _module(function: RewardFunction) -> ModuleType | None:
    inner = function.func if isinstance(function, partial) else function
    return sys.modules.get(getattr(inner, "__module__", None) or "")


def _importable(module: ModuleType) -> bool:
    """`importlib.util.find_spec` would answer from `sys.modules`, which another process lacks."""
    names, folders = module.__name__.split("."), None
    for depth in range(1, len(names) + 1):
        specs = (finder.find_spec(".".join(names[:depth]), folders) for finder in sys.meta_path)
        if (spec := next(filter(None, specs), None)) is None:
            return False
        folders = spec.submodule_search_locations or []
    return True
