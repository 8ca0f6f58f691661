"""A step's numbers, under the names that `metrics.jsonl` gives them."""

import math

from rlfuse.train._records import Step


def step_metrics(step: Step) -> dict[str, float | str | None]:
    validation = step.validation.metrics if step.validation else {}
    numbers = {
        "step": step.number,
        **step.rollouts.metrics,
        "loss": step.update.loss,
        "grad_norm": step.update.grad_norm,
        **step.update.metrics,
        "time/step": sum(step.seconds.values()),
        **{f"time/{phase}": seconds for phase, seconds in step.seconds.items()},
        **step.system,
        **{
            "val/reward" if name == "reward/mean" else f"val/{name}": value
            for name, value in validation.items()
            if name != "reward/equal_groups"
        },
    }
    finite = {name: for_json(value) for name, value in numbers.items()}
    return {**finite, "backend": step.update.backend}


def for_json(value: float) -> float | None:
    """JSON has no NaN or infinity."""
    return value if math.isfinite(value) else None
