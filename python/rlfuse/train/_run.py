"""Run a job: its folder, its actors and the loop, again after a learner is lost."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rlfuse.config import ConfigSource
from rlfuse.data import Source
from rlfuse.rewards import RewardFunction
from rlfuse.train._checkpoint import Checkpoints, saved_step
from rlfuse.train._interrupts import Interrupts
from rlfuse.train._job import ActorLostError, Actors, Job, Reporter, Summary, build_job
from rlfuse.train._loop import run_loop
from rlfuse.train._reports._display import Display
from rlfuse.train._reports._writers import open_writers
from rlfuse.train._run_folder import RunFolder, check_usable, run_config

StartActors = Callable[[], AbstractContextManager[Actors]]
Launcher = Callable[[Job[Any, Any], Callable[[str], None]], AbstractContextManager[StartActors]]


@dataclass(frozen=True, kw_only=True)
class Result:
    """Where a finished run is, and its mean validation reward before and after training."""

    run_dir: Path
    model_dir: Path
    val_reward_before: float
    val_reward_after: float


def fit(
    config: ConfigSource = None,
    *,
    train_data: Source | None = None,
    val_data: Source | None = None,
    reward: RewardFunction | None = None,
) -> Result:
    """Train as `rlfuse train` does.

    `config` is a YAML file's path, or a dict with nested or dotted keys. `train_data` and
    `val_data` (rows as dicts, or `Task`s) replace `data.train` and `data.val`, and `reward`, a
    function with verl's `compute_score` signature, replaces `reward.name`.
    """
    settings = run_config(config)
    check_usable(settings)
    return run_job(build_job(settings, train_data=train_data, val_data=val_data, reward=reward))


def run_job(
    job: Job[Any, Any], launch: Launcher | None = None, reporters: Sequence[Reporter] = ()
) -> Result:
    """`launch` says where the actors run, by default on Ray."""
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
            after = _Supervisor(job, folder, display).train(launch, reporters)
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

    def train(self, launch: Launcher | None, reporters: Sequence[Reporter]) -> Summary:
        if launch is None:  # Ray takes seconds to import, which a mistyped key shouldn't wait for
            from rlfuse.train._actors import on_ray

            launch = on_ray
        job, folder = self._job, self._folder
        try:
            with (
                job.services(folder.path),
                open_writers(job.config, folder.path) as writers,
                launch(job, self._warn) as start_actors,
                self._interrupts.handled(),  # after Ray, which sets a handler of its own
            ):
                return self._restarting(start_actors, [*reporters, folder, *writers, self._display])
        except (KeyboardInterrupt, Exception):
            if step := saved_step(folder.checkpoint):
                self._warn(f"Step {step} is saved. To resume, repeat with run.dir={folder.path}")
            raise

    def _restarting(self, start_actors: StartActors, reporters: Sequence[Reporter]) -> Summary:
        beginning = self._job.plan.state_dict()
        furthest, failures = -1, 0
        while True:
            try:
                # The actors end first, which releases a background thread that waits for them.
                with ThreadPoolExecutor(1) as background, start_actors() as actors:
                    return self._train_with(actors, reporters, background)
            except ActorLostError as error:
                if self._interrupts.received:
                    raise KeyboardInterrupt from error
                # Only a step that keeps failing ends the run, however many are lost over days.
                reached = self._folder.last_step
                failures = 1 if reached > furthest else failures + 1
                furthest = max(furthest, reached)
                if failures > self._job.config.train.max_restarts:
                    raise error.after(failures - 1) from error
                self._restarts += 1
                step = saved_step(self._folder.checkpoint)
                self._warn(f"Restarting from step {step}, as {error}")
                self._job.plan.load_state_dict(beginning)

    def _train_with(
        self, actors: Actors, reporters: Sequence[Reporter], background: ThreadPoolExecutor
    ) -> Summary:
        def health() -> dict[str, float]:
            own = actors.health()
            return own | {"restarts": self._restarts + own.get("restarts", 0)}

        checkpoints = Checkpoints(self._folder.checkpoint, actors.on_learners, self._warn)
        counted = replace(actors, health=health)
        try:
            after = run_loop(
                self._job, counted, reporters, checkpoints, self._interrupts, background
            )
        except (KeyboardInterrupt, Exception) as error:
            if isinstance(error, Exception):
                actors.workers.close()  # broken ones might not leave shared GPUs to the learners
            with suppress(ActorLostError):  # then the last checkpoint stays
                checkpoints.save()
            raise
        finally:
            self._restarts = int(health()["restarts"])
            background.shutdown(wait=False, cancel_futures=True)
        self._folder.save_model(actors.learner, after)
        return after
