"""The files that a run leaves, and what may write to them."""

import json
import math
import os
import re
import shutil
from collections.abc import Sequence
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from rlfuse.config import (
    GIVEN_FILE,
    RESOLVED_FILE,
    Config,
    ConfigSource,
    Schema,
    TrainSection,
    build_config,
    config_yaml,
    parse_config,
    read_resolved,
    read_settings,
    schema_for,
    values_of,
    without_unused,
)
from rlfuse.rewards import DEFAULT_REWARDS
from rlfuse.train._checkpoint import (
    PARTIAL,
    check_version,
    earlier_checkpoints,
    flush,
    replacing,
    verified_step,
)
from rlfuse.train._job import Learner, Step, Summary, check_extra

FORMAT_VERSION = 1

_LOCK = ".lock"
# A run that doesn't record these ignored verl's keys for them, which its command may still have.
_ONCE_IGNORED = ("data.shuffle", "algorithm.critic_path", "algorithm.critic_epochs")
# Keys whose default is for new runs only, with what a run did that doesn't record them.
_LATER_KEYS = {"train.sample_below": None, "tools.format": "hermes", "model.dtype": "float32"}
# Those that decide the learning rate, and so the only ones that may change what a run learns.
_RATE_KEYS = re.compile(r"\w+\.(lr|critic_lr|min_lr_ratio|schedule|warmup_\w+)|train\.steps")


def run_config(source: ConfigSource) -> Any:
    """Build a config to train with. A run that resumes keeps the defaults that it began with."""
    check_extra()
    settings = read_settings(source)
    folder = parse_config(settings).run.dir
    path = Path(folder).expanduser() if folder else None
    if path and os.path.isfile(path / "run.json") and _has_begun(path):
        read_facts(path)  # a later format is refused as such
        saved, keys = _saved_settings(path), schema_for(settings).keys
        kept = {key: saved[key] for key in _LATER_KEYS if key in saved and key in keys}
        settings = kept | without_unused(settings, saved)
        if saved.get("reward.name") in DEFAULT_REWARDS and not saved.get("reward.parts"):
            settings["reward.name"] = settings.get("reward.name") or saved["reward.name"]
    return build_config(settings)


def check_usable(config: Config) -> None:
    """Raise unless `run.dir` can take a new run, or holds one that no one is writing to."""
    folder = config.run.dir
    path = Path(folder or "runs").expanduser().absolute()
    nearest = next(place for place in (path, *path.parents) if place.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"run.dir: {nearest} isn't a folder that can be written to")
    if folder is None or nearest != path:
        return
    if (path / "run.json").exists():
        _lock(path).release()
    elif any(entry.name != _LOCK and entry.suffix != PARTIAL for entry in path.iterdir()):
        raise ValueError(f"run.dir: {folder} isn't empty; choose a new folder")


def read_facts(path: Path) -> dict[str, Any]:
    file = path / "run.json"
    try:
        facts = dict(json.loads(file.read_text()))
    except (TypeError, ValueError):
        raise ValueError(f"{file} is damaged") from None
    check_version(file, facts.get("format_version"), FORMAT_VERSION)
    return facts


class RunFolder:
    """Holds the folder's lock, which the system releases however the process ends."""

    def __init__(self, config: Config, objects: Sequence[str] = ()) -> None:
        check_usable(config)
        self.path = Path(config.run.dir).expanduser() if config.run.dir else _new_folder()
        self.path.mkdir(parents=True, exist_ok=True)
        self.checkpoint, self.model = self.path / "checkpoint.pt", self.path / "model"
        self.best, self._metrics = self.path / "best", self.path / "metrics.jsonl"
        self.notes: list[str] = []  # for the user, on how the run resumes
        self._steps = config.train.steps
        self.last_step = 0
        self._lock = _lock(self.path)
        try:
            self._open(config, objects)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._lock.release()

    def is_finished(self) -> bool:
        return self.model.is_dir() and self._facts.get("model_step") == self._steps

    def validation_rewards(self) -> tuple[float, float]:
        """Of a finished run, before and after training."""
        if "val_reward_after" in self._facts:
            return self._facts["val_reward_before"], self._facts["val_reward_after"]
        last = json.loads(self._metrics.read_text().splitlines()[-1])
        return self._facts["val_reward_before"], last["val/reward"]

    def begin(self, baseline: Summary, done: int) -> None:
        self._note(val_reward_before=baseline.reward)
        lines = self._metrics.read_bytes().splitlines() if self._metrics.exists() else []
        with replacing(self._metrics) as partial:
            partial.write_bytes(b"".join(x + b"\n" for x in lines if _logged_step(x) <= done))
        self.last_step = done

    def step(self, step: Step) -> None:
        line = json.dumps(step.metrics(), allow_nan=False, default=float)
        with self._metrics.open("a") as file:
            file.write(line + "\n")
        self.last_step = step.number

    def note_checkpoint(self) -> None:
        if not self._facts.get("has_checkpoint"):
            self._note(has_checkpoint=True)

    def save_model(self, learner: Learner[Any], validation: Summary) -> None:
        self._save(learner, self.model, model_step=self._steps, val_reward_after=validation.reward)

    def save_if_best(self, learner: Learner[Any], step: int, reward: float) -> None:
        best = self.best_validation()
        if reward > (best[1] if best else -math.inf):
            self._save(learner, self.best, best_step=step, val_reward_best=reward)

    def best_validation(self) -> tuple[int, float] | None:
        """Return the step and the reward of the model in `best/`."""
        if self.best.is_dir() and "best_step" in self._facts:
            return self._facts["best_step"], self._facts["val_reward_best"]
        return None

    def _save(self, learner: Learner[Any], folder: Path, **facts: Any) -> None:
        """Save so that `folder` is either whole or absent."""
        new, old = (self.path / f"{age}{folder.name}{PARTIAL}" for age in ("", "old_"))
        try:
            learner.save(new.absolute())
            for file in new.rglob("*"):
                flush(file)
            if folder.exists():
                folder.rename(old)
            new.rename(folder)
        except Exception as error:
            # safetensors and tokenizers raise errors of their own, with Rust's words for errno.
            found = re.search(r"\(os error ([0-9]+)\)", str(error))
            if number := int(found[1]) if found else getattr(error, "errno", None):
                raise OSError(f"can't save {folder}: {os.strerror(number)}") from error
            raise
        finally:
            shutil.rmtree(new, ignore_errors=True)
        self._note(**facts)
        shutil.rmtree(old, ignore_errors=True)

    def _open(self, config: Config, objects: Sequence[str]) -> None:
        self._facts: dict[str, Any] = {"format_version": FORMAT_VERSION, "has_checkpoint": False}
        if _has_begun(self.path):
            self._facts = read_facts(self.path)
            self._check_resumable(config, objects)
            if self.is_finished():
                return
        for leftover in self.path.glob(f"*{PARTIAL}"):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink(missing_ok=True)
        self._note(objects=list(objects))
        # In this order, as a config.yaml alone counts as resolved.
        for name, keys in ((RESOLVED_FILE, config), (GIVEN_FILE, config.given)):
            with replacing(self.path / name) as partial:
                # Without the folder, the file can start another run.
                partial.write_text(config_yaml(keys, {"run.dir": None}), encoding="utf-8")

    def _check_resumable(self, config: Config, objects: Sequence[str]) -> None:
        if (given := self._facts.get("objects", list(objects))) != list(objects):
            raise ValueError(
                f"run.dir: {self.path} already holds a run that was given {given} in Python, not "
                f"{list(objects)}; pass the same to resume it, or choose a new folder"
            )
        taken_up = {key: x for key, x in values_of(config).items() if key in _ONCE_IGNORED}
        stored = parse_config(taken_up | _saved_settings(self.path))
        old, keys = values_of(stored), Schema.of(type(config)).keys
        for key, value in values_of(config).items():
            if old.get(key) != value and not keys[key].free:
                raise ValueError(
                    f"run.dir: {self.path} already holds a run with {key}={old.get(key)!r}, not "
                    f"{value!r}; repeat its settings to resume it, or choose a new folder"
                )
        if self.model.is_dir():
            self._facts.setdefault("model_step", stored.train.steps)
        if self.is_finished():
            return
        done = self._check_checkpoint()
        if done > self._steps:
            raise ValueError(f"train.steps is {self._steps}, but {self.path} is at step {done}")
        self._record_changes(stored, config, done)

    def _check_checkpoint(self) -> int:
        """Return the step to go on from."""
        earlier = list(earlier_checkpoints(self.checkpoint).values())
        if earlier and not self.checkpoint.exists():
            self.notes.append(f"There is no {self.checkpoint}, so {earlier[-1].name} is used.")
            earlier.pop().rename(self.checkpoint)
        if self.checkpoint.exists():
            try:
                return verified_step(self.checkpoint)
            except ValueError as error:
                if earlier:
                    raise ValueError(
                        f"{error}; delete {self.checkpoint.name} to go on from {earlier[-1]}"
                    ) from None
                raise
        if self.model.is_dir():
            raise ValueError(
                f"run.dir: {self.path} already holds a run, with no checkpoint to go on from; "
                f"choose a new folder, with model.path={self.model}"
            )
        if self._facts.get("has_checkpoint", True):
            raise ValueError(
                f"run.dir: {self.path} holds an unfinished run whose {self.checkpoint.name} is "
                "missing; restore it, or choose a new folder"
            )
        return 0

    def _record_changes(self, stored: Config, config: Config, done: int) -> None:
        old, new = values_of(stored), values_of(config)
        changes = [
            {"step": done + 1, "key": key, "from": old[key], "to": value}
            for key, value in new.items()
            if old[key] != value and _RATE_KEYS.fullmatch(key)
        ]
        if not (changes and done):
            return
        self._facts["changes"] = [*self._facts.get("changes", ()), *changes]
        listed = ", ".join(f"{one['key']}={one['to']} (was {one['from']})" for one in changes)
        self.notes.append(f"From step {done + 1} on, {listed}.")
        before, after = stored.train, config.train
        if isinstance(before, TrainSection) and isinstance(after, TrainSection):
            last, expected = (before.lr * before.lr_factor(step) for step in (done, done + 1))
            rate = after.lr * after.lr_factor(done + 1)
            if done < self._steps and not math.isclose(rate, expected):
                self.notes.append(
                    f"So the learning rate goes from {last:.3g} to {rate:.3g}, "
                    f"{rate / last:.3g} times that of step {done}."
                )

    def _note(self, **facts: Any) -> None:
        self._facts.update(facts)
        with replacing(self.path / "run.json") as partial:
            partial.write_text(json.dumps(self._facts, default=float) + "\n")


def _logged_step(line: bytes) -> float:
    """Infinite for a line that was cut."""
    try:
        return float(json.loads(line)["step"])
    except (KeyError, TypeError, ValueError):
        return math.inf


def _has_begun(path: Path) -> bool:
    metrics = path / "metrics.jsonl"
    has_steps = metrics.exists() and metrics.stat().st_size > 0
    return has_steps or any(path.glob("checkpoint*.pt")) or (path / "model").exists()


def _saved_settings(path: Path) -> dict[str, Any]:
    """Return every key as the run used it."""
    saved = read_resolved(path)
    keys = schema_for(saved).keys
    return {key: value for key, value in _LATER_KEYS.items() if key in keys} | saved


def _lock(path: Path) -> BaseFileLock:
    lock = FileLock(path / _LOCK, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ValueError(f"run.dir: another run is writing to {path}") from None
    return lock


def _new_folder() -> Path:
    stamp = datetime.now().strftime("%Y%m%d-%H%M%S")
    names = (stamp if number == 1 else f"{stamp}-{number}" for number in count(1))
    while True:
        path = Path("runs", next(names))
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        return path
