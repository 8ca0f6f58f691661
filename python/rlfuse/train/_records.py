"""What plans, learners and reporters promise the loop, and the records they pass."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from rlfuse.config import Settings
from rlfuse.rollout import RolloutWorker, Weights
from rlfuse.train._layout import Layout

State = dict[str, Any]
"""Nested dicts and lists of CPU tensors, numbers, text and None: no other objects."""

_Request = TypeVar("_Request")
_Asked = TypeVar("_Asked", covariant=True)
_Result = TypeVar("_Result")
_Experience = TypeVar("_Experience", contravariant=True)


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """A finished answer or episode, as people read it."""

    group: int  # attempts at one task share it
    reward: float  # NaN when missing
    truncated: bool = False
    prompt: str = ""
    answer: str = ""
    origin: str = ""
    error: str | None = None
    transcript: Sequence[Mapping[str, Any]] = ()


@dataclass(frozen=True, kw_only=True)
class Summary:
    metrics: Mapping[str, float]  # `reward/mean` among them
    attempts: Sequence[Attempt]
    notes: Sequence[str] = ()  # for the user; the same text is shown once

    @property
    def reward(self) -> float:
        return self.metrics["reward/mean"]


@dataclass(frozen=True, kw_only=True)
class Update:
    loss: float
    grad_norm: float  # before clipping; not finite if the step was skipped for that
    backend: str
    metrics: Mapping[str, float] = field(default_factory=dict)  # only ever logged
    notes: Sequence[str] = ()  # for the user


@dataclass(frozen=True, kw_only=True)
class Step:
    number: int  # from 1
    rollouts: Summary
    update: Update
    validation: Summary | None
    seconds: Mapping[str, float]  # by phase
    system: Mapping[str, float] = field(default_factory=dict)  # memory, restarts, staleness


class Plan(Protocol[_Asked, _Result]):
    """What to ask the rollout workers for, and what their results say. It lives in the driver."""

    def collect(
        self, rollout: Callable[[Sequence[_Asked]], list[_Result]]
    ) -> tuple[list[_Result], Summary]:
        """Gather the next step's experience."""

    def validate(
        self, rollout: Callable[[Sequence[_Asked]], list[_Result]], samples: int | None = None
    ) -> Summary:
        """Try each validation task once greedily, or `samples` times at random. Changes nothing."""

    def state_dict(self) -> State:
        """Return a snapshot of the position in the data. It is taken at every step."""

    def load_state_dict(self, state: State) -> None:
        """Go on from such a position."""


class Learner(Protocol[_Experience]):
    """With several learners, all get each call with the same arguments, and the first answers.

    Their `torch.distributed` default group is up before they are made.
    """

    def update(self, experience: Sequence[_Experience]) -> Update:
        """Learn from one step's experience."""

    def weights(self) -> Weights:
        """Return what a rollout worker's `load_weights` takes."""

    def sleep(self) -> None:
        """Leave the GPU's memory to the samplers until the next call."""

    def state_dict(self) -> State:
        """Return all that later updates depend on, whole: any number of ranks can load it."""

    def load_state_dict(self, state: State) -> None:
        """Go on from such a state."""

    def save(self, folder: Path) -> None:
        """Write the policy for use outside the trainer, and as a `model.path`."""


class Reporter(Protocol):
    def begin(self, baseline: Summary, done: int) -> None:
        """Take the untrained policy's validation, and forget any steps after `done`.

        Called at the start, and again when the run goes back to a checkpoint.
        """

    def step(self, step: Step) -> None:
        """Take a finished step."""


@dataclass(frozen=True, kw_only=True)
class Job(Generic[_Request, _Result]):
    """All that differs between kinds of run. Each `make_*(device=...)` is called in a Ray actor.

    A new worker acts with the policy at `model.path` until it is given weights.
    """

    config: Settings
    description: str
    plan: Plan[_Request, _Result]
    make_worker: Callable[..., RolloutWorker[_Request, _Result]]
    make_learner: Callable[..., Learner[_Result]]
    layout: Layout
    objects: tuple[str, ...] = ()  # what Python gave in place of keys: "train_data", "agent"
    # Raises if this machine lacks what the job needs. A dry run doesn't ask.
    check: Callable[[], None] = lambda: None
    # Open in the driver for as long as there are workers. It gets a folder for its logs.
    services: Callable[[Path], AbstractContextManager[Any]] = nullcontext
