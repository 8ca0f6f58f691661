"""States, actions and steps in the form that networks read, from the environment's own."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces


@dataclass(frozen=True)
class States:
    """Vectors, or dicts with `sizes` numbers under each of `keys`, joined in that order."""

    sizes: tuple[int, ...]
    keys: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def encode(self, state: Any, what: str = "state") -> np.ndarray:
        if not self.keys:
            return _vector(state, self.sizes[0], what, np.float32)
        if not isinstance(state, Mapping) or state.keys() != set(self.keys):
            found = list(state) if isinstance(state, Mapping) else type(state).__name__
            raise ValueError(f"{what} must be a dict with the keys {list(self.keys)}, got {found}")
        parts = zip(self.keys, self.sizes, strict=True)
        return np.concatenate(
            [_vector(state[k], n, f"{what}[{k!r}]", np.float32) for k, n in parts]
        )


@dataclass(frozen=True)
class Choices:
    """Discrete actions, which a network knows by their index."""

    options: tuple[Any, ...]

    @property
    def size(self) -> int:
        return len(self.options)

    def decode(self, index: Any) -> Any:
        return self.options[index]

    def encode(self, action: Any) -> np.ndarray:
        try:
            return np.array(self.options.index(action), np.int64)
        except ValueError:
            raise ValueError(
                f"action must be one of {list(self.options)}, got {action!r}"
            ) from None


@dataclass(frozen=True)
class Bounds:
    """Continuous actions, which a network knows as flat vectors in [-1, 1]."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return len(self.low)

    @cached_property
    def _ends(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.low), np.array(self.high)

    def decode(self, unit: np.ndarray) -> np.ndarray:
        """-1 and 1 give the bounds exactly, so that `encode` can tell a clipped action."""
        low, high = self._ends
        share = (unit.astype(np.float64) + 1) / 2
        action = np.minimum(np.maximum(low * (1 - share) + high * share, low), high)
        return action.astype(self.dtype).reshape(self.shape)

    def encode(self, action: Any) -> np.ndarray:
        low, high = self._ends
        unit = 2 * (_vector(action, self.size, "action", np.float64) - low) / (high - low) - 1
        if (abs(unit) > 1 + 1e-5).any():
            raise ValueError(f"action must lie from {self.low} to {self.high}, got {action!r}")
        return unit.clip(-1, 1).astype(np.float32)


Actions = Choices | Bounds


class Transitions(NamedTuple):
    """Arrays with a row per step. States are encoded, and actions are as a network knows them."""

    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_states: np.ndarray  # where the step led, even if the episode ended there
    terminated: np.ndarray  # nothing follows; a time limit isn't this
    cut: np.ndarray  # the next row doesn't go on from this one

    @classmethod
    def stack(cls, rows: Sequence[Sequence[Any]]) -> "Transitions":
        states, actions, rewards, next_states, terminated, cut = map(
            np.array, zip(*rows, strict=True)
        )
        cut[-1] = True
        return cls(states, actions, rewards.astype(np.float32), next_states, terminated, cut)

    @classmethod
    def join(cls, parts: Sequence["Transitions"]) -> "Transitions":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True, kw_only=True)
class Experience:
    """Consecutive steps in one group, and the returns of the episodes that ended among them."""

    group: str
    transitions: Transitions
    returns: tuple[float, ...]


def read_states(space: Any) -> States:
    """From a vector's length, a dict's keys or a Gymnasium space."""
    if _is_count(space):
        return States((int(space),))
    if isinstance(space, list | tuple):
        return States((1,) * len(space), _names(space, "observation_space"))
    parts = dict(space) if isinstance(space, spaces.Dict) else {}
    vectors = list(parts.values()) or [space]
    if not isinstance(space, spaces.Space):
        raise TypeError(
            f"observation_space must be a Gymnasium space, a length or dict keys, got {space!r}"
        )
    if not all(isinstance(one, spaces.Box) and len(one.shape) <= 1 for one in vectors):
        raise ValueError(
            f"the observation space {space} isn't supported: it must be a Box of one dimension, or "
            "a Dict of those. gymnasium.wrappers.FlattenObservation makes one"
        )
    return States(tuple(math.prod(one.shape or ()) for one in vectors), tuple(parts))


def read_actions(space: Any) -> Actions:
    """From a number of choices, their names or a Gymnasium space."""
    if _is_count(space):
        return Choices(tuple(range(space)))
    if isinstance(space, list | tuple):
        return Choices(_names(space, "action_space"))
    if not isinstance(space, spaces.Space):
        raise TypeError(
            f"action_space must be a Gymnasium space, a count or a list of names, got {space!r}"
        )
    if isinstance(space, spaces.Discrete):
        return Choices(tuple(range(space.start, space.start + space.n)))
    if not isinstance(space, spaces.Box) or space.dtype.kind != "f":
        raise ValueError(
            f"the action space {space} isn't supported: it must be Discrete, or a Box of floats"
        )
    if not space.is_bounded() or (space.low >= space.high).any():
        raise ValueError(
            f"the action space {space} isn't supported: each action needs a finite range to be "
            "scaled to"
        )
    low, high = (tuple(bound.ravel().tolist()) for bound in (space.low, space.high))
    return Bounds(low, high, space.shape, space.dtype.name)


def read_reward(reward: Any) -> float:
    if isinstance(reward, float) and abs(reward) < 1e38:  # the usual case, at every step
        return float(reward)
    return float(_vector(reward, 1, "reward", np.float32)[0])


def _is_count(space: Any) -> bool:
    return isinstance(space, Integral) and not isinstance(space, bool) and int(space) > 0


def _names(names: Sequence[Any], what: str) -> tuple[str, ...]:
    texts = {name for name in names if isinstance(name, str) and name}
    if not names or len(texts) != len(names):
        raise ValueError(f"{what} must list different names, none empty, got {list(names)}")
    return tuple(map(str, names))


def _vector(value: Any, size: int, what: str, dtype: type) -> np.ndarray:
    """A copy, as environments and callers may reuse their arrays."""
    try:
        found = np.asarray(value)
    except (TypeError, ValueError):
        found = np.asarray(None)
    if found.dtype.kind not in "biuf" or found.size != size:
        raise ValueError(f"{what} must hold {size} number{'s' * (size > 1)}, got {value!r}")
    vector: np.ndarray = found.astype(dtype).reshape(size)
    if not np.isfinite(vector).all():
        raise ValueError(f"{what} must be finite, got {value!r}")
    return vector
