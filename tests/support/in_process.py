"""The real `run_job`, with its worker and learner in this process, for tests not about Ray."""

import copy
import tempfile
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from types import SimpleNamespace

from rlfuse.train import build_job, run_config, run_job
from rlfuse.train._job import Actors


def make_job(settings, **objects):
    return build_job(run_config(settings), **objects)


class InProcess:
    """A launcher for `run_job`, which keeps the last learner."""

    def __call__(self, job, say):
        return nullcontext(lambda: self._start(job))

    @contextmanager
    def _start(self, job):
        with closing(job.make_worker(device="cpu")) as worker:
            self.learner = learner = job.make_learner(device="cpu")
            yield Actors(
                workers=worker,
                learner=learner,
                on_learners=lambda function, *args: function(learner, *args),
            )


def run_here(job, reporters=()):
    """Return the `steps`, their `metrics`, the validations `before` and `after`, the `learner`."""
    steps, baselines, launch = [], [], InProcess()
    keeper = SimpleNamespace(
        begin=lambda baseline, _: baselines.append(baseline), step=steps.append
    )
    with tempfile.TemporaryDirectory() as folder:
        config = copy.deepcopy(job.config)
        config.run.dir = folder
        run_job(replace(job, config=config), launch, [keeper, *reporters])
    return SimpleNamespace(
        steps=steps,
        metrics=[step.metrics() for step in steps],
        before=baselines[0],
        after=steps[-1].validation,
        learner=launch.learner,
    )


def train_in_folder(settings, on_step=lambda step: None):
    """Train in `run.dir`, to the end or to a signal."""
    watcher = SimpleNamespace(begin=lambda *_: None, step=on_step)
    with suppress(KeyboardInterrupt):
        run_job(make_job(settings), InProcess(), [watcher])
