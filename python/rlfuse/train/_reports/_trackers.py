"""Send a run's metrics to TensorBoard and to Weights & Biases."""

import json
import math
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from rlfuse.config import Settings
from rlfuse.train._metrics import step_metrics
from rlfuse.train._records import Step, Summary

FORMAT_VERSION = 1


class TensorBoardWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None

    def begin(self, baseline: Summary, done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.close()
        # TensorBoard drops what earlier files hold from `purge_step` on.
        self._writer = SummaryWriter(str(self._folder), purge_step=done + 1 if done else 0)
        if not done:
            self._log(0, _baseline_numbers(baseline))

    def step(self, step: Step) -> None:
        self._log(step.number, _numbers(step))

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _log(self, step: int, numbers: dict[str, float]) -> None:
        for name, value in numbers.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()  # a run that is killed keeps all that its checkpoint has seen


class WandbWriter:
    """A W&B run can't go back, so a step that is taken again keeps its first numbers there."""

    def __init__(self, config: Settings, folder: Path) -> None:
        import wandb

        self._state = folder / "wandb.json"
        self._id, self._sent = uuid.uuid4().hex[:16], -1
        if self._state.exists():
            state = json.loads(self._state.read_text())
            if state.get("format_version") != FORMAT_VERSION:
                raise ValueError(f"{self._state} is from another version of rlfuse")
            self._id, self._sent = state["id"], state["step"]
        try:
            self._run = wandb.init(
                project=config.log.wandb_project or "rlfuse",
                name=config.log.wandb_name or folder.resolve().name,
                id=self._id,
                dir=folder,
                config=asdict(cast(Any, config)),
                allow_val_change=True,
                resume="allow",
                reinit="create_new",  # the caller of `fit` may have a run of its own
                settings=wandb.Settings(
                    console="off",  # its capture would break the bar
                    # Its system monitor can ask a cloud's metadata address where it runs.
                    x_disable_stats=True,
                    x_disable_machine_info=True,
                    x_disable_meta=True,
                ),
            )
        except wandb.Error as error:
            raise ValueError(
                f"log.wandb: {error} (with WANDB_MODE=offline it needs no account or network)"
            ) from error

    def begin(self, baseline: Summary, done: int) -> None:
        self._log(0, _baseline_numbers(baseline))

    def step(self, step: Step) -> None:
        self._log(step.number, _numbers(step))

    def close(self, *, failed: bool = False) -> None:
        self._run.finish(exit_code=int(failed))

    def _log(self, step: int, numbers: dict[str, float]) -> None:
        if step <= self._sent:
            return
        self._run.log(numbers, step=step, commit=True)
        self._sent = step
        partial = self._state.with_suffix(".partial")
        state = {"format_version": FORMAT_VERSION, "id": self._id, "step": step}
        partial.write_text(json.dumps(state) + "\n")
        partial.replace(self._state)


def _numbers(step: Step) -> dict[str, float]:
    return {
        name: value
        for name, value in step_metrics(step).items()
        if isinstance(value, int | float) and name != "step"
    }


def _baseline_numbers(baseline: Summary) -> dict[str, float]:
    return {"val/reward": baseline.reward} if math.isfinite(baseline.reward) else {}
