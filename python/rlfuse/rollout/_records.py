"""What goes into a rollout worker and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rlfuse.data import Task

Weights = Any
"""Parameters by name, or a handle to them. Only learners and workers look inside."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """All that shapes an answer. A checkpoint's own generation settings play no part."""

    max_new_tokens: int
    temperature: float = 1.0  # 0 takes the likeliest token
    top_p: float = 1.0
    stop: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Request:
    """Asks for one group. Its random numbers come from `seed`, whichever worker takes it."""

    task: Task
    count: int
    sampling: Sampling
    seed: int


@dataclass(frozen=True, kw_only=True)
class Trajectory:
    """One attempt at a task, as the very tokens that the policy saw and chose."""

    tokens: tuple[int, ...]
    sampled: tuple[bool, ...]  # per token: the policy chose it, so it belongs in the loss
    logprobs: tuple[float, ...]  # per token: the sampler's log-prob, 0 where not sampled
    text: str
    reward: float  # NaN when missing
    truncated: bool  # cut off by the length limit


@dataclass(frozen=True, kw_only=True)
class Group:
    """The attempts of one request. Two requests are two groups even if their prompts are equal."""

    task: Task
    trajectories: tuple[Trajectory, ...]


class RolloutWorker(Protocol):
    def rollout(self, requests: Sequence[Request]) -> list[Group]:
        """Return one group per request, in order."""

    def load_weights(self, weights: Weights) -> None:
        """Act with these weights from now on."""
