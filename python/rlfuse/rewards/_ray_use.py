"""Tell whether a reward function uses Ray, which a helper process isn't connected to."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any

_MAX_ITEMS = 1000  # of one container: a table of answers holds no actors


def uses_ray(function: Any) -> bool:
    """Follow the names, closures and attributes that it reaches within its own package."""
    home = _package(function.func if isinstance(function, partial) else function)
    todo, seen = [function], {}
    while todo:
        thing = todo.pop()
        if id(thing) in seen:
            continue
        seen[id(thing)] = thing  # kept, so that its id stays its own
        if _package(thing) == "ray" or (isinstance(thing, CodeType) and "ray" in thing.co_names):
            return True
        todo += _reached(thing, home)
    return False


def _package(thing: Any) -> str:
    if inspect.ismodule(thing):
        return thing.__name__.partition(".")[0]
    named = thing if inspect.isroutine(thing) or inspect.isclass(thing) else type(thing)
    return str(getattr(named, "__module__", "")).partition(".")[0]


def _reached(thing: Any, home: str) -> Iterator[Any]:
    if isinstance(thing, partial):
        yield from (thing.func, thing.args, thing.keywords)
    elif inspect.ismethod(thing):
        yield from (thing.__func__, thing.__self__)
    elif isinstance(thing, CodeType):
        yield thing.co_consts
    elif isinstance(thing, list | tuple | dict):
        if len(thing) <= _MAX_ITEMS:
            yield from thing.values() if isinstance(thing, dict) else thing
    elif _package(thing) != home:
        return
    elif inspect.isfunction(thing):
        yield from (thing.__code__, thing.__defaults__, thing.__kwdefaults__)
        yield from (thing.__globals__.get(name) for name in _names(thing.__code__))
        for cell in thing.__closure__ or ():
            with suppress(ValueError):  # it is empty
                yield cell.cell_contents
    else:
        yield from (type(thing), dict(getattr(thing, "__dict__", {})))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)
