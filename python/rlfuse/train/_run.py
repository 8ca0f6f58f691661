"""Run a job: its folder, Ray, its actors and the loop."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlfuse.train._loop import run_loop
from rlfuse.train._records import Job
from rlfuse.train._reports._display import Display
from rlfuse.train._reports._writers import open_writers
from rlfuse.train._run_folder import RunFolder


@dataclass(frozen=True, kw_only=True)
class Result:
    """Where a finished run is, and its mean validation reward before and after training."""

    run_dir: Path
    model_dir: Path
    val_reward_before: float
    val_reward_after: float


def run_job(job: Job[Any, Any]) -> Result:
    from rlfuse.train._actors import start_learners, start_workers
    from rlfuse.train._cluster import ray_cluster
    from rlfuse.train._placement import reserve

    with closing(Display(job.config.train.steps)) as display:
        display.say(f"Training {job.description}")
        folder = RunFolder(job.config)
        display.say(f"Writing to {folder.path}")
        with (
            job.services(folder.path),
            open_writers(job.config, folder.path) as writers,
            ray_cluster(),
            reserve(job.layout) as seats,
            start_workers(job, seats) as workers,
            start_learners(job, seats) as learner,
        ):
            before, after = run_loop(job, workers, learner, [folder, *writers, display])
            display.close()
            model_dir = folder.save_model(learner)
    display.compare(after)
    display.say(f"Saved the model in {model_dir}")
    return Result(
        run_dir=folder.path,
        model_dir=model_dir,
        val_reward_before=before.reward,
        val_reward_after=after.reward,
    )
