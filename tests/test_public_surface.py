"""Everything that programs may rely on is listed, so that it can't change or grow by accident."""

import argparse
import ast
import dataclasses
import importlib
import inspect
import re
from collections import Counter
from pathlib import Path

from rlfuse import cli
from rlfuse.agents._proxy._server import Routes
from rlfuse.config import ALGORITHMS, EvalConfig, GymConfig, LanguageConfig
from rlfuse.config._keys import Schema
from rlfuse.config._verl_keys import HONOURED
from rlfuse.integrations.verl._estimators import ESTIMATORS
from rlfuse.integrations.verl._losses import LOSSES
from rlfuse.ops import OBJECTIVES

LISTED = Path(__file__).with_name("public_surface.txt")
PACKAGE = Path(__file__).parents[1] / "python"
FROM_FACTORIES = [
    f"rlfuse.control.{name}" for name in ("EnhancedTrainer", "Policy", "RLAlgorithm", "Trainer")
]


def modules():
    for path in (PACKAGE / "rlfuse").rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        if not any(part.startswith("_") for part in parts):
            yield importlib.import_module(".".join(parts))


def arguments(function):
    parameters = [
        one.replace(annotation=one.empty, default=one.empty if one.default is one.empty else ...)
        for one in inspect.signature(function).parameters.values()
        if one.name != "self" and not one.name.startswith("_")
    ]
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=")


def describe(name, thing):
    if not inspect.isclass(thing):
        yield name + (arguments(thing) if callable(thing) else "")
        return
    ours = [cls for cls in thing.__mro__ if cls.__module__.startswith("rlfuse")]
    if any(dataclasses.is_dataclass(cls) and cls not in ours for cls in thing.__mro__):
        yield name  # most of its fields are its host's
        yield from (f"{name}.{key}" for cls in ours for key in inspect.get_annotations(cls))
    else:
        made_by_users = {"__init__", "__new__"} & members(ours) and name not in FROM_FACTORIES
        yield name + (arguments(thing) if made_by_users else "")
    for member in members(ours):
        if not member.startswith("_") and inspect.isfunction(method := getattr(thing, member)):
            yield f"{name}.{member}{arguments(method)}"


def members(classes):
    return {member for cls in classes for member in vars(cls)}


def surface():
    seen = {}
    # agents comes last, as it also exports types whose home is rollout.
    for module in sorted(modules(), key=lambda one: ("agents" in one.__name__, one.__name__)):
        for name in module.__all__:
            thing, full = getattr(module, name), f"{module.__name__}.{name}"
            if seen.setdefault(id(thing), full) == full:
                yield from describe(full, thing)
            else:
                yield f"{full} is {seen[id(thing)]}"
    for kind, schema in (
        ("language", LanguageConfig),
        ("gymnasium", GymConfig),
        ("eval", EvalConfig),
    ):
        yield from (f"{kind} key {key}" for key in Schema.of(schema).keys)
    yield from (f"verl key {key}" for key in HONOURED)
    yield from (f"verl loss rlfuse_{name}" for name in LOSSES)
    yield from (f"verl estimator rlfuse_{name}" for name in ESTIMATORS)
    yield from (f"language algorithm {name}" for name in ALGORITHMS)
    yield from (f"language objective {name}" for name in OBJECTIVES)
    for path in PACKAGE.rglob("*.py"):
        yield from (f"variable {name}" for name in re.findall(r'"(RLFUSE_\w+)"', path.read_text()))
    (commands,) = (a for a in cli._parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            yield f"command {command} {' '.join(action.option_strings) or action.dest}"
    app = Routes(store=None, router=None, api_key=None, max_request_bytes=1).app()
    yield from (f"route {' '.join(sorted(route.methods))} {route.path}" for route in app.routes)


def extends(new, old):
    """Whether a signature only gained defaults and optional arguments, its own or its host's."""
    if new.startswith(f"{old}(*args, ") and new.endswith(", **kwargs)"):
        return True
    if old.endswith(", **kwargs)") and new.endswith(", **kwargs)"):
        old, new = (x.replace(", **kwargs)", ")") for x in (old, new))
    if not old.endswith(")") or "(" not in old:
        return False
    name, _, listed = old[:-1].partition("(")
    words = [one for one in listed.split(", ") if one]
    # Positional ones may be added where the positional end, and others at the very end.
    kept = (r"(\w+=, )*\*, " if one == "*" else re.escape(one) + "=?, " for one in words)
    pattern = re.escape(f"{name}(") + "".join(kept) + r"(\*, |\w+=, )*"
    return re.fullmatch(pattern, new.removesuffix(")") + ", ")


def test_the_public_surface_is_the_listed_one():
    found, listed = set(surface()), set(LISTED.read_text().splitlines())
    broken = {old for old in listed - found if not any(extends(new, old) for new in found)}
    assert not broken, "released programs rely on these"
    assert not found - listed, f"make these private, or promise them in {LISTED.name}"


def test_a_class_name_has_one_meaning():
    names = Counter(
        node.name.lstrip("_")
        for path in PACKAGE.rglob("*.py")
        for node in ast.parse(path.read_text(encoding="utf-8")).body
        if isinstance(node, ast.ClassDef)
    )
    # `agents.Trainer` and `control.Trainer` are both released.
    assert [name for name, count in names.items() if count > 1] == ["Trainer"]
