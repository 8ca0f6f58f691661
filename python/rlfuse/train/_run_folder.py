"""The files that a run leaves, and what may write to them."""

import json
import os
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
from rlfuse.train._checkpoint import PARTIAL, check_version, flush, replacing, saved_step
from rlfuse.train._job import Learner, Step, Summary

FORMAT_VERSION = 1

_LOCK = ".lock"
# Keys whose default is for new runs only, with what a run did that doesn't record them.
_LATER_KEYS = {"train.sample_below": None, "tools.format": "hermes"}


def run_config(source: ConfigSource) -> Any:
    """Build a config to train with. A run that resumes keeps the defaults that it began with."""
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
        self._metrics = self.path / "metrics.jsonl"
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
        with self._metrics.open("a+b") as file:  # line n holds step n
            file.seek(0)
            for _ in range(done):
                file.readline()
            file.truncate(file.tell())
        self.last_step = done

    def step(self, step: Step) -> None:
        line = json.dumps(step.metrics(), allow_nan=False, default=float)
        with self._metrics.open("a") as file:
            file.write(line + "\n")
        self.last_step = step.number

    def save_model(self, learner: Learner[Any], validation: Summary) -> None:
        """Save so that `model/` is either whole or absent."""
        new, old = self.path / f"model{PARTIAL}", self.path / f"old_model{PARTIAL}"
        try:
            learner.save(new.absolute())
            for file in new.rglob("*"):
                flush(file)
            if self.model.exists():
                self.model.rename(old)
            new.rename(self.model)
        finally:
            shutil.rmtree(new, ignore_errors=True)
        self._note(model_step=self._steps, val_reward_after=validation.reward)
        shutil.rmtree(old, ignore_errors=True)

    def _open(self, config: Config, objects: Sequence[str]) -> None:
        self._facts: dict[str, Any] = {"format_version": FORMAT_VERSION}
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
        stored = parse_config(_saved_settings(self.path))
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
        if self.model.is_dir() and not self.checkpoint.exists():
            raise ValueError(
                f"run.dir: {self.path} already holds a run, with no checkpoint to go on from; "
                f"choose a new folder, with model.path={self.model}"
            )
        if (done := saved_step(self.checkpoint)) > self._steps:
            raise ValueError(f"train.steps is {self._steps}, but {self.path} is at step {done}")

    def _note(self, **facts: Any) -> None:
        self._facts.update(facts)
        with replacing(self.path / "run.json") as partial:
            partial.write_text(json.dumps(self._facts, default=float) + "\n")


def _has_begun(path: Path) -> bool:
    metrics = path / "metrics.jsonl"
    has_steps = metrics.exists() and metrics.stat().st_size > 0
    return has_steps or (path / "checkpoint.pt").exists() or (path / "model").exists()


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
