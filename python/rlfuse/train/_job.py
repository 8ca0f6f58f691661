"""A job: what its plan, learners and reporters promise the loop, and the records they pass."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Generic, Protocol, TypeVar

from rlfuse.config import Config
from rlfuse.rollout import RolloutWorker, Weights

State = dict[str, Any]
"""Nested dicts and lists of CPU tensors, numbers, text and None, or `Shards`."""

BY_SOURCE = "reward/source/"  # begins the name of one data source's mean reward

_Request = TypeVar("_Request")
_Asked = TypeVar("_Asked", covariant=True)
_Result = TypeVar("_Result")
_Experience = TypeVar("_Experience", contravariant=True)


@dataclass(frozen=True, kw_only=True)
class AttemptSummary:
    """A finished answer or episode, as people read it."""

    group: int  # attempts at one task share it
    reward: float  # NaN when missing
    truncated: bool = False
    prompt: str = ""
    answer: str = ""
    origin: str = ""
    error: str | None = None
    transcript: Sequence[Mapping[str, Any]] = ()
    context: Sequence[Mapping[str, str]] = ()  # the task's messages before `prompt`
    source: str = ""
    ground_truth: str = ""
    tokens: int | None = None  # sampled ones
    finish_reason: str = "stop"
    reward_parts: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    place: int | None = None  # in `Update.advantages`, if the learner got it


@dataclass(frozen=True, kw_only=True)
class Summary:
    metrics: Mapping[str, float]  # `reward/mean` among them
    attempts: Sequence[AttemptSummary]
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
    # Each trajectory's mean. One that taught nothing has NaN, which equals nothing.
    advantages: Sequence[float] = field(default=(), compare=False)


@dataclass(frozen=True, kw_only=True)
class Step:
    number: int  # from 1
    rollouts: Summary
    update: Update
    validation: Summary | None = None
    seconds: dict[str, float]  # by phase
    system: Mapping[str, float] = field(default_factory=dict)  # memory, restarts, staleness

    def metrics(self) -> dict[str, float | str | None]:
        """Under the names that `metrics.jsonl` gives them."""
        validation = self.validation.metrics if self.validation else {}
        numbers = {
            "step": self.number,
            **self.rollouts.metrics,
            "loss": self.update.loss,
            "grad_norm": self.update.grad_norm,
            **self.update.metrics,
            "time/step": sum(self.seconds.values()),
            **{f"time/{phase}": seconds for phase, seconds in self.seconds.items()},
            **self.system,
            **{
                "val/reward" if name == "reward/mean" else f"val/{name}": value
                for name, value in validation.items()
                if name != "reward/equal_groups"
            },
        }
        finite = {name: for_json(value) for name, value in numbers.items()}
        return {**finite, "backend": self.update.backend}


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
        """Leave the samplers as much of the GPU's memory as they need, until the next call."""

    def state_dict(self) -> State:
        """Return all that later updates depend on. It may change with the next one."""

    def load_state_dict(self, state: State) -> None:
        """Go on from such a state, which any number of ranks may have saved."""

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
class ActorLayout:
    """What a job asks for. GPU counts are per actor, and ignored on a cluster without GPUs."""

    workers: int = 1
    learners: int = 1
    max_staleness: int = 0  # above 0, sampling and learning run at the same time
    worker_gpus: int = 1
    learner_gpus: int = 1  # 0 or 1
    placement: str = "auto"  # as `rollout.placement`
    stack_workers: bool = True  # several workers may use one GPU at once

    def __post_init__(self) -> None:
        if self.max_staleness and self.placement == "shared":
            raise ValueError(
                "rollout.placement=shared has workers and learners take turns, but with "
                "train.max_staleness above 0 they work at the same time"
            )


@dataclass(frozen=True, kw_only=True)
class Job(Generic[_Request, _Result]):
    """All that differs between kinds of run. Each `make_*(device=...)` is called in a Ray actor.

    A new worker acts with the policy at `model.path` until it is given weights.
    """

    config: Config
    description: str
    plan: Plan[_Request, _Result]
    make_worker: Callable[..., RolloutWorker[_Request, _Result]]
    make_learner: Callable[..., Learner[_Result]]
    layout: ActorLayout
    # What to change when a worker, or a learner, runs out of memory.
    worker_memory_advice: str = "Make the job smaller"
    learner_memory_advice: str = "Make the job smaller"
    # `Learner.weights` is a mapping, of which each rank has its own rows of every array.
    sharded_weights: bool = False
    objects: tuple[str, ...] = ()  # what Python gave in place of keys: "train_data", "agent"
    # Raises if this machine lacks what the job needs. A dry run doesn't ask.
    check: Callable[[], None] = lambda: None
    # Open in the driver for as long as there are workers. It gets a folder for its logs.
    services: Callable[[Path], AbstractContextManager[Any]] = nullcontext


@dataclass(frozen=True, kw_only=True)
class Actors:
    """A job's workers and learners once they run, each side as if it were one."""

    workers: RolloutWorker[Any, Any]
    learner: Learner[Any]
    # Calls `function(learner, *args)` where each learner lives, so that its state needn't travel.
    on_learners: Callable[..., Any]
    health: Callable[[], dict[str, float]] = dict  # peak memory, and the workers' `restarts`


class ActorLostError(RuntimeError):
    """An actor died, hung, or failed in a way that a new one might not."""

    def after(self, restarts: int) -> ChildProcessError:
        return ChildProcessError(f"{self}, and train.max_restarts={restarts} is used up")


def check_extra(*packages: str) -> None:
    """By default, for all that a run needs."""
    needed = packages or ("omegaconf", "pydantic", "ray")
    if missing := [name for name in needed if find_spec(name) is None]:
        raise ImportError(f"training needs {', '.join(missing)}: install rlfuse[train]")


def build_job(config: Config, **objects: Any) -> Job[Any, Any]:
    """`objects` are the keyword arguments of `fit`."""
    job: Job[Any, Any] = resolve_name(config.job)(config, **objects)
    return replace(job, objects=tuple(name for name, one in objects.items() if one is not None))


def for_json(value: float) -> float | None:
    """JSON has no NaN or infinity."""
    return value if math.isfinite(value) else None
