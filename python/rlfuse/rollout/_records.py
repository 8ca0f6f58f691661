"""What goes into a sampler or a rollout worker, and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from rlfuse.data import Task

Weights = Any
"""Arrays by parameter name, or a handle to them. Parameters that never change may be left out."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """All that shapes an answer. A checkpoint's own generation settings play no part."""

    max_new_tokens: int
    temperature: float = 1.0  # 0 takes the likeliest token
    top_p: float = 1.0
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    count: int
    seed: int  # any size


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)  # with the token that ended it
    logprobs: list[float] = field(default_factory=list)  # after temperature, before top-p
    truncated: bool = True


class Sampler(Protocol):
    tokenizer: Any
    end_ids: frozenset[int]

    def sample(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Completion]]:
        """Return each prompt's completions."""

    def text(self, completion: Completion) -> str:
        """Decode, without special tokens."""

    def load_weights(self, weights: Weights) -> None:
        """Wake if asleep, and sample with these weights from now on."""

    def sleep(self) -> None:
        """Leave the GPU's memory to the learner until the next `load_weights`."""

    def close(self) -> None:
        """End what the sampler started."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """Asks for one group. Its random numbers come from `seed`, whichever worker takes it."""

    task: Task
    count: int
    sampling: Sampling
    seed: int
    validating: bool = False


@dataclass(frozen=True, kw_only=True)
class Segment:
    """One sequence, as the very tokens that the policy saw and chose."""

    tokens: tuple[int, ...]
    sampled: tuple[bool, ...]  # per token: the policy chose it, so it belongs in the loss
    logprobs: tuple[float, ...]  # per token: the sampler's log-prob, 0 where not sampled
    rewards: tuple[float, ...] = ()  # per token, on sampled ones only; see `Trajectory.reward`


@dataclass(frozen=True, kw_only=True)
class Trajectory:
    """One attempt at a task, which earns credit as a whole.

    It has several segments where its model calls don't extend one another, and none if it failed
    before the first. Unless the segments place rewards, `reward` lies on the last sampled token.
    """

    segments: tuple[Segment, ...]
    text: str
    reward: float  # NaN when missing
    truncated: bool  # cut off by a limit
    error: str | None = None  # what went wrong, for the user
    metrics: Mapping[str, float] = field(default_factory=dict)  # logged as means over a step
    transcript: tuple[Mapping[str, Any], ...] = ()  # the messages of several turns, as JSON


@dataclass(frozen=True, kw_only=True)
class Group:
    """The attempts of one request. Two requests are two groups even if their prompts are equal."""

    task: Task
    trajectories: tuple[Trajectory, ...]


_Request = TypeVar("_Request", contravariant=True)
_Result = TypeVar("_Result")


class RolloutWorker(Protocol[_Request, _Result]):
    """A result depends on its request and the weights alone, so another worker can redo it."""

    def rollout(self, requests: Sequence[_Request]) -> list[_Result]:
        """Return one result per request, in order."""

    def load_weights(self, weights: Weights) -> None:
        """Act with these weights from now on."""

    def sleep(self) -> None:
        """Leave the GPU's memory to the learner until the next `load_weights`."""

    def close(self) -> None:
        """End what the worker started."""
