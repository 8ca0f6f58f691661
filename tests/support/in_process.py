"""The real loop, worker and learner in this process, for tests that aren't about Ray."""

import tempfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

from rlfuse.train._checkpoints import Checkpoints
from rlfuse.train._interrupts import Interrupts
from rlfuse.train._kinds import build_job
from rlfuse.train._loop import run_loop
from rlfuse.train._metrics import step_metrics
from rlfuse.train._run_folder import RunFolder, run_config


def make_job(settings, **objects):
    return build_job(run_config(settings), **objects)


def run_here(job, reporters=()):
    """Return the `steps`, their `metrics`, the validations `before` and `after`, the `learner`."""
    steps = []
    keeper = SimpleNamespace(begin=lambda *_: None, step=steps.append)
    with (
        tempfile.TemporaryDirectory() as logs,
        job.services(Path(logs)),
        closing(job.make_worker(device="cpu")) as worker,
    ):
        learner = job.make_learner(device="cpu")
        before, after = run_loop(job, worker, learner, [keeper, *reporters])
    metrics = [step_metrics(step) for step in steps]
    return SimpleNamespace(
        steps=steps, metrics=metrics, before=before, after=after, learner=learner
    )


def train_in_folder(settings, on_step=lambda step: None):
    """What `run_job` does, without Ray. Returns the warnings."""
    job, said, interrupts = make_job(settings), [], Interrupts()
    learner = job.make_learner(device="cpu")
    watcher = SimpleNamespace(begin=lambda *_: None, step=on_step)
    with (
        closing(RunFolder(job.config)) as folder,
        job.services(folder.path),
        closing(job.make_worker(device="cpu")) as worker,
        interrupts.handled(),
    ):
        checkpoints = Checkpoints(
            folder.checkpoint,
            job.config.train,
            lambda function, *args: function(learner, *args),
            interrupts,
            said.append,
        )
        try:
            _, after = run_loop(job, worker, learner, [watcher, folder], checkpoints=checkpoints)
        except KeyboardInterrupt:
            checkpoints.save()
            return said
        folder.save_model(learner, after)
    return said
