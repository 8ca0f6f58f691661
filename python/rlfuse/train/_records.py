"""What learners and reporters promise the loop, and the records they pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from rlfuse.rollout._records import Group, Weights


@dataclass(frozen=True, kw_only=True)
class Update:
    loss: float
    grad_norm: float  # before clipping
    backend: str
    metrics: Mapping[str, float] = field(default_factory=dict)  # only ever logged


@dataclass(frozen=True, kw_only=True)
class Step:
    number: int  # from 1
    groups: Sequence[Group]
    update: Update
    validation: Sequence[Group] | None
    seconds: Mapping[str, float]  # by phase


class Learner(Protocol):
    def update(self, groups: Sequence[Group]) -> Update:
        """Learn from one step's groups."""

    def weights(self) -> Weights:
        """Return what a rollout worker's `load_weights` takes."""

    def save(self, folder: Path) -> None:
        """Write the policy for use outside the trainer."""


class Reporter(Protocol):
    def baseline(self, validation: Sequence[Group]) -> None:
        """Take the validation of the untrained policy."""

    def step(self, step: Step) -> None:
        """Take a finished step."""
