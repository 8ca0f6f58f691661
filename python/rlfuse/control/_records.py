"""What a plan asks of a worker, and what a learner learns from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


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
class Episode:
    reward: float  # the undiscounted return
    length: int
    truncated: bool


@dataclass(frozen=True, kw_only=True)
class Experience:
    """Consecutive steps in one group, and the returns of the episodes that ended among them."""

    group: str
    transitions: Transitions
    returns: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Position:
    """All that rebuilds a running episode."""

    seed: int
    actions: np.ndarray  # so far

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Position)
            and self.seed == other.seed
            and np.array_equal(self.actions, other.actions)
        )


@dataclass(frozen=True, kw_only=True)
class Stint:
    """Asks for the next steps of one copy of the environment. The result is a `Chunk`."""

    copy: int
    variant: int
    position: Position | None  # None begins an episode
    steps: int
    random_steps: int  # the first of them ignore the policy
    seed: int


@dataclass(frozen=True, kw_only=True)
class Chunk(Experience):
    episodes: tuple[Episode, ...]
    position: Position | None
    running_reward: float  # of the unfinished episode


@dataclass(frozen=True, kw_only=True)
class Trial:
    """Asks for a whole episode. The result is an `Episode`."""

    variant: int
    seed: int
    noise_seed: int | None  # None acts greedily
