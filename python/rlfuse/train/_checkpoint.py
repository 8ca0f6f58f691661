"""Checkpoints: when a run saves its state, the file that holds it, and how the run goes on from it.

The file is versioned, replaced atomically, and free of arbitrary objects.
"""

import json
import os
import pickle
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rlfuse.train._job import AttemptSummary, Learner, Plan, State, Step, Summary, Update

FORMAT_VERSION = 1
PARTIAL = ".partial"


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The driver's part of a checkpoint."""

    step: int
    plan: State
    baseline: Summary
    unvalidated: Step | None = None  # that step, if it failed after its update


def saved_step(path: Path) -> int:
    return int(read_state(path)["step"]) if path.exists() else 0


class Checkpoints:
    """One file holds the newest checkpoint, and is only ever replaced by a whole one."""

    def __init__(
        self, path: Path, on_learners: Callable[..., Any], say: Callable[[str], None]
    ) -> None:
        self._path, self._on_learners, self._say = path.absolute(), on_learners, say
        self.unsaved: Progress | None = None  # None too while the learner is ahead of the log

    def restore(self, plan: Plan[Any, Any]) -> Progress | None:
        if not self._path.exists():
            return None
        state = read_state(self._path)
        plan.load_state_dict(state["plan"])
        self._on_learners(_load, self._path)
        step = json.loads(state.get("unvalidated", "null"))
        if step:
            step |= {"rollouts": _summary(step["rollouts"]), "update": Update(**step["update"])}
        return Progress(
            step=state["step"],
            plan=state["plan"],
            baseline=_summary(json.loads(state["baseline"])),
            unvalidated=Step(**step) if step else None,
        )

    def save(self) -> None:
        """Save the last step reached, if it is new. A full disk is no reason to drop the run."""
        progress, self.unsaved = self.unsaved, None
        if progress is None:
            return
        state = {"step": progress.step, "plan": progress.plan}
        for name in ("baseline", "unvalidated"):
            if record := getattr(progress, name):
                state[name] = json.dumps(asdict(record), default=float)
        try:
            for log in self._path.parent.glob("*.jsonl"):  # a log must reach as far as this
                flush(log)
            # The driver renames, as it alone holds the folder's lock.
            with replacing(self._path) as partial:
                self._on_learners(_dump, partial, state)
        except OSError as error:
            self.unsaved = progress
            kept = saved_step(self._path)
            self._say(
                f"Can't save step {progress.step} in {self._path}: {error.strerror or error}. "
                + (f"The checkpoint of step {kept} stays." if kept else "There is none so far.")
            )


def _summary(plain: dict[str, Any]) -> Summary:
    attempts = [AttemptSummary(**one) for one in plain["attempts"]]
    return Summary(metrics=plain["metrics"], attempts=attempts)


def _dump(learner: Learner[Any], path: Path, state: State) -> None:
    state = {**state, "learner": learner.state_dict()}
    if not dist.is_initialized() or dist.get_rank() == 0:
        _dump_state(path, state)


def _load(learner: Learner[Any], path: Path) -> None:
    learner.load_state_dict(read_state(path)["learner"])


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a place to write a file that then becomes `path`, whole or not at all."""
    # The name is new each time, as a killed run's writer may still be at work.
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        yield partial
        flush(partial)
        partial.replace(path)
        flush(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Have a file, or a folder's list of files, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_state(path: str | os.PathLike[str], state: State) -> None:
    with replacing(Path(path)) as partial:
        _dump_state(partial, state)


def _dump_state(path: Path, state: State) -> None:
    """Write in place, for a caller that is `replacing` a file."""
    with path.open("wb") as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, "state": state}, file)
        except RuntimeError as error:  # torch trips over a failed write as it closes the archive
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        file.flush()
        os.fsync(file.fileno())


def read_state(path: str | os.PathLike[str]) -> State:
    """Tensors are mapped from the file, so only those that are used get read."""
    if not Path(path).is_file():
        raise ValueError(f"{path} isn't a file")
    try:
        content = torch.load(Path(path), map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise ValueError(f"{path} holds objects other than tensors and plain values") from None
    except (RuntimeError, EOFError, OSError) as error:
        raise ValueError(f"{path} is damaged, or isn't an rlfuse checkpoint") from error
    if not isinstance(content, dict) or content.keys() != {"format_version", "state"}:
        raise ValueError(f"{path} isn't an rlfuse checkpoint")
    check_version(path, content["format_version"], FORMAT_VERSION)
    state: State = content["state"]
    return state


def check_version(path: str | os.PathLike[str], found: object, known: int) -> None:
    if found != known:
        raise ValueError(
            f"{path} has format version {found}, but this rlfuse reads {known}: upgrade rlfuse"
        )
