"""Import a user's code: what they name as `file.py:name`, and their modules in other processes."""

import hashlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any


def is_spec(text: str) -> bool:
    return text.rpartition(":")[0].endswith(".py")


def absolute_spec(spec: str) -> str:
    """Return a name for the same object that holds in any working directory."""
    file, _, name = spec.rpartition(":")
    return f"{Path(file).expanduser().resolve()}:{name}"


def load(spec: str, what: str) -> Any:
    """Return the object. `what` is its role, for messages: "reward", "environment"."""
    file, _, name = absolute_spec(spec).rpartition(":")
    if not Path(file).is_file():
        raise ValueError(f"the {what} file {file} doesn't exist")
    try:
        module = _import(file)
    except Exception as error:
        cause = describe_error(error)
        raise ValueError(f"the {what} file {file} failed to import: {cause}") from error
    if not hasattr(module, name):
        defined = [
            key
            for key, value in vars(module).items()
            if (inspect.isfunction(value) or inspect.isclass(value))
            and value.__module__ == module.__name__
        ]
        raise ValueError(f"{file} has no {name!r}; it has {defined}")
    return getattr(module, name)


def import_paths() -> list[str]:
    """For `add_import_paths` in an actor. Ray passes on the script's folder, but no added ones."""
    return [os.path.abspath(path) for path in sys.path]


def add_import_paths(paths: Sequence[str]) -> None:
    sys.path += [path for path in paths if path not in sys.path]


def describe_error(error: BaseException) -> str:
    """One line for an error in a user's code, with the place that raised it."""
    frames = [] if isinstance(error, SyntaxError) else traceback.extract_tb(error.__traceback__)
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


@cache
def _import(file: str) -> ModuleType:
    name = f"rlfuse_user_{hashlib.sha256(file.encode()).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
