"""The kinds of entry in the alias table, and the keys of verl that many entries name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

ALL = "actor_rollout_ref"
ACTOR, MODEL, ROLLOUT = f"{ALL}.actor", f"{ALL}.model", f"{ALL}.rollout"
KL_LOSS, KL_REWARD = f"{ACTOR}.use_kl_loss", "algorithm.use_kl_in_reward"

Given = Mapping[str, Any]
"""By dotted key: the user's settings, verl's among them, and what earlier entries have set."""


@dataclass(frozen=True)
class Need:
    holds: Callable[[Given], Any]
    text: str  # completes "needs ..."


@dataclass(frozen=True)
class Fallback:
    """A value for a key that no other of verl's keys sets. With `even_ours`, that no key sets."""

    value: Any
    even_ours: bool = False


@dataclass(frozen=True)
class Alias:
    """Sets our keys. A `*` in a target stands for what the `*` of verl's key matched."""

    targets: str  # separated by spaces
    # Returns values by target, or raises `ValueError`. Without it, each target gets the value.
    convert: Callable[[Any, Given], Mapping[str, Any]] | None = None
    need: Need | None = field(default=None, kw_only=True)  # without it, the key is ignored
    note: str = field(default="", kw_only=True)
    kind: Any = field(default=None, kw_only=True)  # its type, where that isn't its target's


@dataclass(frozen=True)
class Ignored:
    """Changes the speed or what is logged, or does nothing unless a refused key is on."""

    reason: str


@dataclass(frozen=True)
class Refused:
    """Would change what is learned, so only the values that describe this trainer pass."""

    reason: str
    harmless: tuple[Any, ...] = (False,)
    unless: Need | None = None  # with it, the key is ignored


Rule = Alias | Ignored | Refused


def each(prefix: str, names: str, rule: Rule) -> dict[str, Rule]:
    return {f"{prefix}.{name}" if prefix else name: rule for name in names.split()}
