"""Run a job: its folder, Ray, its actors and the loop, again after a learner is lost."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

from rlfuse.train._checkpoints import Checkpoints, saved_step
from rlfuse.train._interrupts import Interrupts
from rlfuse.train._loop import run_loop
from rlfuse.train._placement import Seats, reserve
from rlfuse.train._records import Job, Learner, Reporter, Summary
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
    job.check()
    with (
        closing(Display(job.config.train.steps)) as display,
        closing(RunFolder(job.config, job.objects)) as folder,
    ):
        if folder.is_finished():
            display.say(f"The run in {folder.path} is finished. To go on, raise train.steps.")
        else:
            display.say(f"Training {job.description}")
            done = saved_step(folder.checkpoint)
            display.say(f"Writing to {folder.path}" + (f", after step {done}" if done else ""))
            after = _Supervisor(job, folder, display).train()
            display.close()
            display.compare(after)
            display.say(f"Saved the model in {folder.model}")
        before, final = folder.validation_rewards()
    return Result(
        run_dir=folder.path,
        model_dir=folder.model,
        val_reward_before=before,
        val_reward_after=final,
    )


class _Supervisor:
    def __init__(self, job: Job[Any, Any], folder: RunFolder, display: Display) -> None:
        self._job, self._folder, self._display = job, folder, display
        self._warn = partial(display.say, style="yellow")
        self._interrupts = Interrupts()
        self._restarts = 0

    def train(self) -> Summary:
        # Ray takes seconds to import, which a mistyped key shouldn't wait for.
        from rlfuse.train._cluster import ray_cluster

        job, folder = self._job, self._folder
        try:
            with (
                job.services(folder.path),
                open_writers(job.config, folder.path) as writers,
                ray_cluster(),
                self._interrupts.handled(),  # after Ray, which sets a handler of its own
                reserve(job.layout) as seats,
            ):
                return self._restarting(seats, [folder, *writers, self._display])
        except KeyboardInterrupt:
            if step := saved_step(folder.checkpoint):
                self._warn(f"Step {step} is saved. To resume, repeat with run.dir={folder.path}")
            raise

    def _restarting(self, seats: Seats, reporters: Sequence[Reporter]) -> Summary:
        from rlfuse.train._remote._actor import ActorLostError, given_up

        beginning = self._job.plan.state_dict()
        furthest, failures = -1, 0
        while True:
            try:
                return self._attempt(seats, reporters)
            except ActorLostError as error:
                if self._interrupts.received:
                    raise KeyboardInterrupt from error
                # Only a step that keeps failing ends the run, however many are lost over days.
                reached = self._folder.last_step
                failures = 1 if reached > furthest else failures + 1
                furthest = max(furthest, reached)
                if failures > self._job.config.train.max_restarts:
                    raise given_up(error, failures - 1) from error
                self._restarts += 1
                step = saved_step(self._folder.checkpoint)
                self._warn(f"Restarting from step {step}, as {error}")
                self._job.plan.load_state_dict(beginning)

    def _attempt(self, seats: Seats, reporters: Sequence[Reporter]) -> Summary:
        from rlfuse.train._actors import start_team

        job, folder = self._job, self._folder
        # The actors end first, which releases a background thread that is waiting for them.
        with ThreadPoolExecutor(1) as background, start_team(job, seats, self._warn) as team:
            learner = cast(Learner[Any], team.learners)
            checkpoints = Checkpoints(
                folder.checkpoint,
                job.config.train,
                team.learners.apply,
                self._interrupts,
                self._warn,
            )

            def health() -> dict[str, float]:
                return {**team.peak_memory(), "restarts": self._restarts + team.workers.replaced}

            try:
                _, after = run_loop(
                    job,
                    team.workers,
                    learner,
                    reporters,
                    checkpoints=checkpoints,
                    background=background,
                    health=health,
                )
            except (KeyboardInterrupt, ValueError, ChildProcessError):
                checkpoints.save()  # the learner is sound, unless the step was half done
                raise
            finally:
                self._restarts += team.workers.replaced
                background.shutdown(wait=False, cancel_futures=True)
            folder.save_model(learner, after)
            return after
