"""The sections that every kind of run has, and those of `rlfuse eval`."""

from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, ClassVar, Self

from rlfuse.config._keys import FINITE, GIVEN, POSITIVE, Range, at_least, key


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
    keep_checkpoints: int = key(
        1, "how many of the last checkpoints stay in the run's folder", at_least(1), free=True
    )
    keep_best: bool = key(
        True,
        "with `val_every`, keep the model with the best validation reward in `best/`",
        free=True,
    )
    max_skipped_steps: int = key(
        3,
        "the run stops after this many steps in a row whose gradient isn't finite",
        at_least(1),
        free=True,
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
        0, "decides every random choice", Range("from 0 to 2^63 - 1", ge=0, le=2**63 - 1)
    )


@dataclass
class LogSection:
    samples: int = key(
        4,
        "attempts of each step and each validation to write in `samples/`",
        at_least(0),
        free=True,
    )
    rollouts: int = key(
        64,
        "attempts of a step and of a validation to write in `rollouts/`, with all their fields",
        at_least(0),
        free=True,
    )
    rollouts_every: int = key(1, "steps between those of training", at_least(1), free=True)
    tensorboard: bool = key(False, "write the metrics in `tensorboard/` too", free=True)
    wandb: bool = key(False, "send the metrics and the config to Weights & Biases", free=True)
    wandb_project: str | None = key(None, "the project there", GIVEN, shown="`rlfuse`", free=True)
    wandb_name: str | None = key(
        None, "the run's name there", GIVEN, shown="its folder's name", free=True
    )

    def resolve(self) -> None:
        for tracker in ("tensorboard", "wandb"):
            if getattr(self, tracker) and find_spec(tracker) is None:
                raise ValueError(f"{tracker} needs {tracker}: install rlfuse[{tracker}]")
        for name in ("wandb_project", "wandb_name"):
            if getattr(self, name) and not self.wandb:
                raise ValueError(f"{name} needs log.wandb=true")


class Config:
    """The base of each kind of run's dataclass of sections. It has at least these."""

    kind: ClassVar[str]  # for messages
    job: ClassVar[str]  # `module:function` that makes its job, so that `train` needn't know it

    model: Any  # it has a `path`
    train: LoopSection
    run: RunSection
    log: LogSection

    given: Self  # the config as the user gave it, with the keys that follow from others unset


@dataclass
class EvalSection:
    samples: int | None = key(
        None,
        "sampled attempts at each task, beside the greedy one; 0 is none",
        at_least(0),
        shown="the largest `eval.k`, else `algorithm.num_generations`; 0 for Gymnasium",
    )
    k: list[int] | None = key(
        None,
        "the k of pass@k, or a list of them",
        at_least(1),
        shown="the powers of 2 below `eval.samples`, and `eval.samples`",
    )
    threshold: float | None = key(
        None,
        "the least reward that passes",
        FINITE,
        shown="1; a Gymnasium run gets pass@k only with this or `eval.k`",
    )
    output: str | None = key(None, "a JSON file for the scores and every attempt", GIVEN)

    def resolve(self) -> None:
        if self.k == []:
            raise ValueError("k must be at least 1, got []")
        if self.k and self.samples is not None and max(self.k) > self.samples:
            raise ValueError(f"k can't be above eval.samples={self.samples}, got {max(self.k)}")
        if self.threshold is not None and self.samples == 0:
            raise ValueError("threshold needs eval.samples above 0")


@dataclass
class EvalConfig:
    eval: EvalSection = field(default_factory=EvalSection)
