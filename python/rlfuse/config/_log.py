"""The `log` and `eval` keys."""

import math
from dataclasses import dataclass, field
from importlib.util import find_spec

from rlfuse.config._keys import GIVEN, Range, at_least, key


@dataclass
class LogSection:
    samples: int = key(
        4,
        "attempts of each step and each validation to write in `samples/`",
        at_least(0),
        free=True,
    )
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
        Range(lambda ks: bool(ks) and all(type(k) is int and k > 0 for k in ks), "at least 1"),
        shown="the powers of 2 below `eval.samples`, and `eval.samples`",
    )
    threshold: float | None = key(
        None,
        "the least reward that passes",
        Range(math.isfinite, "finite"),
        shown="1; a Gymnasium run gets pass@k only with this or `eval.k`",
    )
    output: str | None = key(None, "a JSON file for the scores and every attempt", GIVEN)

    def resolve(self) -> None:
        if self.k and self.samples is not None and max(self.k) > self.samples:
            raise ValueError(f"k can't be above eval.samples={self.samples}, got {max(self.k)}")
        if self.threshold is not None and self.samples == 0:
            raise ValueError("threshold needs eval.samples above 0")


@dataclass
class EvalSettings:
    eval: EvalSection = field(default_factory=EvalSection)
