"""When a run saves its state, and how it picks it up again."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from rlfuse.config import LoopSection
from rlfuse.train._interrupts import Interrupts
from rlfuse.train._records import Attempt, Learner, Plan, State, Summary
from rlfuse.train._state_file import dump_state, flush, read_state, replacing

# Calls `function(learner, *args)` where each learner lives, so that its state needn't travel.
OnLearners = Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The driver's part of a checkpoint."""

    step: int
    plan: State
    baseline: Summary


def saved_step(path: Path) -> int:
    return int(read_state(path)["step"]) if path.exists() else 0


class Checkpoints:
    """One file holds the newest checkpoint, and is only ever replaced by a whole one."""

    def __init__(
        self,
        path: Path,
        config: LoopSection,
        on_learners: OnLearners,
        interrupts: Interrupts,
        say: Callable[[str], None],
    ) -> None:
        self._path = path.absolute()
        self._config, self._on_learners = config, on_learners
        self._interrupts, self._say = interrupts, say
        self._unsaved: Progress | None = None

    def restore(self, plan: Plan[Any, Any]) -> Progress | None:
        if not self._path.exists():
            return None
        state = read_state(self._path)
        plan.load_state_dict(state["plan"])
        self._on_learners(_load, self._path)
        baseline = json.loads(state["baseline"])
        attempts = [Attempt(**attempt) for attempt in baseline["attempts"]]
        summary = Summary(metrics=baseline["metrics"], attempts=attempts)
        return Progress(step=state["step"], plan=state["plan"], baseline=summary)

    @contextmanager
    def whole_step(self) -> Iterator[None]:
        """From the update until `reach`, the learner is ahead of the log and can't be saved."""
        with self._interrupts.deferred():
            self._unsaved = None
            yield

    def reach(self, progress: Progress) -> None:
        self._unsaved = progress
        if self._config.is_due(self._config.checkpoint_every, progress.step):
            self.save()

    def save(self) -> None:
        """Save the last step reached, if it is new. A full disk is no reason to drop the run."""
        progress, self._unsaved = self._unsaved, None
        if progress is None:
            return
        baseline = json.dumps(asdict(progress.baseline), default=float)
        state = {"step": progress.step, "plan": progress.plan, "baseline": baseline}
        try:
            for log in self._path.parent.glob("*.jsonl"):  # a log must reach as far as this
                flush(log)
            # The driver renames, as it alone holds the folder's lock.
            with replacing(self._path) as partial:
                self._on_learners(_dump, partial, state)
        except OSError as error:
            self._unsaved = progress
            kept = saved_step(self._path)
            self._say(
                f"Can't save step {progress.step} in {self._path}: {error.strerror or error}. "
                + (f"The checkpoint of step {kept} stays." if kept else "There is none so far.")
            )


def _dump(learner: Learner[Any], path: Path, state: State) -> None:
    state = {**state, "learner": learner.state_dict()}
    if not dist.is_initialized() or dist.get_rank() == 0:
        dump_state(path, state)


def _load(learner: Learner[Any], path: Path) -> None:
    learner.load_state_dict(read_state(path)["learner"])
