"""The real loop, worker and learner in this process, for tests that aren't about Ray."""

import tempfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

from rlfuse.train._kinds import build_job
from rlfuse.train._loop import run_loop
from rlfuse.train._metrics import step_metrics
from rlfuse.train._settings import build_config, read_settings


def make_job(settings, **objects):
    return build_job(build_config(read_settings(settings)), **objects)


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
