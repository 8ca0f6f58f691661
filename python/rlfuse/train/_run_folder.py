"""The files that a run leaves."""

import json
import os
from dataclasses import asdict
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf

from rlfuse.train._loop_config import Settings
from rlfuse.train._metrics import step_metrics
from rlfuse.train._records import Learner, Step, Summary

FORMAT_VERSION = 1


def check_usable(folder: str | None) -> None:
    """Raise unless a new run can be written to `folder`."""
    path = Path(folder or "runs").expanduser().absolute()
    if folder is not None and path.is_dir() and any(path.iterdir()):
        content = "already holds a run" if (path / "run.json").exists() else "isn't empty"
        raise ValueError(f"run.dir: {folder} {content}; choose a new folder")
    nearest = next(place for place in (path, *path.parents) if place.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"run.dir: {nearest} isn't a folder that can be written to")


class RunFolder:
    def __init__(self, config: Settings) -> None:
        check_usable(config.run.dir)
        self.path = Path(config.run.dir).expanduser() if config.run.dir else _new_folder()
        self.path.mkdir(parents=True, exist_ok=True)
        self._facts: dict[str, float] = {"format_version": FORMAT_VERSION}
        # Of two runs that start together, one fails here.
        with (self.path / "run.json").open("x") as file:
            json.dump(self._facts, file)
        settings = asdict(cast(Any, config))
        settings["run"]["dir"] = None  # so that the file can start another run
        OmegaConf.save(OmegaConf.create(settings), self.path / "config.yaml")

    def begin(self, baseline: Summary, done: int) -> None:
        self._facts["val_reward_before"] = baseline.reward
        partial = self.path / "run.json.partial"
        partial.write_text(json.dumps(self._facts) + "\n")
        partial.replace(self.path / "run.json")

    def step(self, step: Step) -> None:
        line = json.dumps(step_metrics(step), allow_nan=False)
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(line + "\n")

    def save_model(self, learner: Learner[Any]) -> Path:
        """Save so that `model/` is either whole or absent."""
        partial = self.path / "model.partial"
        learner.save(partial.absolute())
        return partial.rename(self.path / "model")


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
