"""The keys that every kind of run has."""

from dataclasses import dataclass
from typing import Any, Protocol

from rlfuse.config._keys import GIVEN, POSITIVE, Range, at_least, key


@dataclass
class LoopSection:
    """The base of each kind's `train` section."""

    steps: int = key(25, "rounds of sampling and learning", at_least(1), free=True)
    val_every: int = key(
        0, "steps between validations; 0 is first and last only", at_least(0), free=True
    )
    checkpoint_every: int = key(
        50, "steps between checkpoints; 0 is last only", at_least(0), free=True
    )
    timeout: float = key(
        3600.0,
        "seconds after which a worker or learner that hasn't answered is replaced",
        POSITIVE,
        free=True,
    )
    max_restarts: int = key(
        3,
        "times that one step may lose a worker or a learner before the run stops",
        at_least(0),
        free=True,
    )

    def is_due(self, every: int, step: int) -> bool:
        return step == self.steps or (every > 0 and step % every == 0)


@dataclass
class RunSection:
    dir: str | None = key(
        None,
        "the run's folder; a run there is resumed",
        GIVEN,
        shown="a new folder under `runs/`",
        free=True,
    )
    seed: int = key(
        0, "decides every random choice", Range(lambda n: 0 <= n < 2**63, "from 0 to 2^63 - 1")
    )


class Settings(Protocol):
    """A dataclass of sections, with at least these."""

    @property
    def model(self) -> Any: ...  # it has a `path`

    @property
    def train(self) -> LoopSection: ...

    @property
    def run(self) -> RunSection: ...

    @property
    def log(self) -> Any: ...
