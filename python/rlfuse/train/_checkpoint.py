"""Checkpoints: when a run saves its state, the file that holds it, and how the run goes on from it.

The file is versioned, replaced atomically, and free of arbitrary objects. A model's tensors lie in
a folder that the file names, and which is whole before the file is.
"""

import json
import os
import pickle
import re
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rlfuse.train._job import AttemptSummary, Learner, Plan, State, Step, Summary, Update
from rlfuse.train._shards import check_files, with_stored_tensors, write_shards

_WHOLE, _WITH_SHARDS = 1, 2  # format versions
_SHARDS = "shards"
PARTIAL = ".partial"
_EARLIER = re.compile(r"checkpoint-([0-9]+)\.pt")


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The driver's part of a checkpoint."""

    step: int
    plan: State
    baseline: Summary
    unvalidated: Step | None = None  # that step, if it failed after its update


def saved_step(path: Path) -> int:
    return int(peek_state(path)["step"]) if path.exists() else 0


def earlier_checkpoints(path: Path) -> dict[int, Path]:
    """Return the `checkpoint-STEP.pt` files beside the newest one, by rising step."""
    matches = {file: _EARLIER.fullmatch(file.name) for file in path.parent.glob("checkpoint-*.pt")}
    return dict(sorted((int(match[1]), file) for file, match in matches.items() if match))


class Checkpoints:
    """`path` is the newest checkpoint, and is only ever replaced by a whole one.

    Weights that have diverged show it only at the next update. So an earlier checkpoint stays,
    however few are to be kept, until an update from a later one has had a finite gradient.
    """

    def __init__(
        self,
        path: Path,
        keep: int,
        on_learners: Callable[..., Any],
        on_saved: Callable[[], None],
        say: Callable[[str], None],
    ) -> None:
        self._path, self._keep, self._on_learners = path.absolute(), keep, on_learners
        self._on_saved, self._say = on_saved, say
        self._step = saved_step(path)
        self._sound = max((n for n in earlier_checkpoints(path) if n < self._step), default=0)
        self.unsaved: Progress | None = None  # None too while the learner is ahead of the log

    def restore(self, plan: Plan[Any, Any]) -> Progress | None:
        if not self._path.exists():
            return None
        state = peek_state(self._path)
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
        # The name is new each time, as a killed run's writers may still be at work.
        shards = self._path.parent / _SHARDS / f"{progress.step}-{uuid.uuid4().hex[:8]}"
        try:
            for log in self._path.parent.glob("*.jsonl"):  # a log must reach as far as this
                flush(log)
            # The driver renames, as it alone holds the folder's lock.
            with replacing(self._path) as partial:
                shards.mkdir(parents=True)
                self._on_learners(_dump, partial, shards, state)
                flush(shards)
                flush(shards.parent)
                self._set_aside()
            self._step = progress.step
            self._on_saved()
        except OSError as error:
            self.unsaved = progress
            kept = self._step
            self._say(
                f"Can't save step {progress.step} in {self._path}: {error.strerror or error}. "
                + (f"The checkpoint of step {kept} stays." if kept else "There is none so far.")
            )
        self._remove_old()

    def trust_newest(self) -> None:
        """Take it that the newest checkpoint's weights haven't diverged."""
        if self._sound != self._step:
            self._sound = self._step
            self._remove_old()

    def go_back(self) -> None:
        """Make the last checkpoint from before a divergence the newest, if there is one."""
        self.unsaved = None
        if sound := earlier_checkpoints(self._path).get(self._sound):
            self._set_aside()
            sound.replace(self._path)
            self._step = self._sound
        elif self._step != self._sound:
            self._say(f"The only checkpoint, of step {self._step}, may have diverged already.")

    def _set_aside(self) -> None:
        if self._path.exists():
            self._path.replace(self._path.with_name(f"checkpoint-{self._step}.pt"))

    def _remove_old(self) -> None:
        files = earlier_checkpoints(self._path)
        recent = [step for step in reversed(files) if step < self._step][: self._keep - 1]
        for step in files.keys() - {*recent, self._sound}:
            files[step].unlink(missing_ok=True)
        _remove_unused_shards(self._path)


def _remove_unused_shards(newest: Path) -> None:
    files = [*earlier_checkpoints(newest).values(), *[newest] * newest.exists()]
    try:
        used = {_shards_of(file, peek_state(file)) for file in files}
    except ValueError:  # any of them may be that file's
        return
    for folder in (newest.parent / _SHARDS).glob("*-*"):
        if folder not in used:
            shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):  # unless it is empty
        (newest.parent / _SHARDS).rmdir()


def _shards_of(path: Path, state: State) -> Path:
    return path.parent / _SHARDS / str(state.get(_SHARDS, {}).get("folder", ""))


def _summary(plain: dict[str, Any]) -> Summary:
    attempts = [AttemptSummary(**one) for one in plain["attempts"]]
    return Summary(metrics=plain["metrics"], attempts=attempts)


def _dump(learner: Learner[Any], path: Path, shards: Path, state: State) -> None:
    own, checksums = write_shards(learner.state_dict(), shards)
    state = {**state, "learner": own}
    if checksums:
        state[_SHARDS] = {"folder": shards.name, "checksums": checksums}
    if not dist.is_initialized() or dist.get_rank() == 0:
        _dump_state(path, state, _WITH_SHARDS if checksums else _WHOLE)


def _load(learner: Learner[Any], path: Path) -> None:
    state = peek_state(path)
    learner.load_state_dict(with_stored_tensors(state["learner"], _shards_of(path, state)))


def verified_step(path: Path) -> int:
    """Return a checkpoint's step, once all of its bytes have been checked."""
    state = read_state(path)
    if _SHARDS in state:
        check_files(_shards_of(path, state), state[_SHARDS]["checksums"])
    return int(state["step"])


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
        _dump_state(partial, state, _WHOLE)


def _dump_state(path: Path, state: State, version: int) -> None:
    """Write in place, for a caller that is `replacing` a file."""
    with path.open("wb") as file:
        try:
            torch.save({"format_version": version, "state": state}, file)
        except RuntimeError as error:  # torch trips over a failed write as it closes the archive
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        file.flush()
        os.fsync(file.fileno())


def read_state(path: str | os.PathLike[str]) -> State:
    """Check every byte against the CRC-32s that torch writes but never reads, then load."""
    if not Path(path).is_file():
        raise ValueError(f"{path} isn't a file")
    try:
        with zipfile.ZipFile(path) as archive:
            # A program may have told torch to write none, and then each is 0.
            damaged = archive.testzip() if any(x.CRC for x in archive.infolist()) else None
    except (zipfile.BadZipFile, EOFError, OSError, RuntimeError, ValueError, zlib.error) as error:
        raise ValueError(f"{path} is damaged, or isn't an rlfuse checkpoint") from error
    if damaged is not None:
        raise ValueError(f"{path} is damaged: its contents don't match their checksum")
    return peek_state(path)


def peek_state(path: str | os.PathLike[str]) -> State:
    """Load without checksums. Tensors are mapped, so only those that are used get read."""
    try:
        content = torch.load(Path(path), map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise ValueError(f"{path} holds objects other than tensors and plain values") from None
    except (RuntimeError, EOFError, OSError) as error:
        raise ValueError(f"{path} is damaged, or isn't an rlfuse checkpoint") from error
    if not isinstance(content, dict) or content.keys() != {"format_version", "state"}:
        raise ValueError(f"{path} isn't an rlfuse checkpoint")
    check_version(path, content["format_version"], _WITH_SHARDS)
    state: State = content["state"]
    return state


def check_version(path: str | os.PathLike[str], found: object, known: int) -> None:
    if found not in range(1, known + 1):
        raise ValueError(
            f"{path} has format version {found}, but this rlfuse reads up to {known}: "
            "upgrade rlfuse"
        )
