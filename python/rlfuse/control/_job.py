"""The job of a Gymnasium run."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rlfuse import _user_code
from rlfuse.config import GymConfig, given
from rlfuse.control._environment import read_spaces, variants
from rlfuse.control._learner import ControlLearner, design_for, new_actor
from rlfuse.control._plan import GymPlan
from rlfuse.control._policy import Design, read_policy
from rlfuse.control._records import Stint, Trial
from rlfuse.control._worker import GymWorker
from rlfuse.train import Job, Layout


def control_job(config: GymConfig, **objects: Any) -> Job[Stint | Trial, Any]:
    if passed := [name for name, value in objects.items() if value is not None]:
        raise ValueError(f"{passed[0]} is for language models, not for a Gymnasium run")
    _check(config)
    located = _located(config)
    design = design_for(config, *read_spaces(located.env))
    acting = _saved_design(located, design) if located.model.path else design
    steps, each = config.train.steps, given(config.rollout.steps)
    count = len(config.env.variants)
    return Job(
        config=config,
        description=(
            f"{config.algorithm.name.upper()} on {f'{count} variants of ' * (count > 1)}"
            f"{config.env.id}: {steps} steps of {each:,} environment steps, {steps * each:,} in all"
        ),
        plan=GymPlan(config),
        make_worker=partial(_make_worker, located, acting),
        make_learner=partial(_make_learner, located, design),
        layout=Layout(workers=config.rollout.workers, worker_gpus=0, learner_gpus=0),
    )


def _check(config: GymConfig) -> None:
    name, rollout = config.algorithm.name, config.rollout
    if config.env.id is None:
        raise ValueError(f"{name} trains on a Gymnasium environment: give env.id, like Pendulum-v1")
    if name == "robust_grpo" and len(config.env.variants) < 2:
        raise ValueError("robust_grpo lifts the worst of env.variants, so give two or more")
    copies = rollout.envs * len(variants(config.env))
    if given(rollout.steps) < copies:
        raise ValueError(
            f"rollout.steps must be at least the {copies} copies of the environment, "
            f"got {rollout.steps}"
        )
    if rollout.workers > copies:
        raise ValueError(
            f"rollout.workers={rollout.workers} is more than the copies of the environment, "
            f"{copies}: raise rollout.envs"
        )


def _located(config: GymConfig) -> GymConfig:
    """With paths that hold in an actor's working directory."""
    name, path = given(config.env.id), config.model.path
    name = _user_code.absolute_spec(name) if _user_code.is_spec(name) else name
    path = path and str(Path(path).expanduser().resolve())
    return replace(config, env=replace(config.env, id=name), model=replace(config.model, path=path))


def _saved_design(config: GymConfig, wanted: Design) -> Design:
    """Any policy for the same spaces can be evaluated. Only a learner needs its very design."""
    saved, _ = read_policy(given(config.model.path))
    if (saved.states, saved.actions) != (wanted.states, wanted.actions):
        raise ValueError(
            f"model.path: {config.model.path} has a policy for {saved.states} and {saved.actions}, "
            f"but {config.env.id} has {wanted.states} and {wanted.actions}"
        )
    return replace(saved, noise=wanted.noise) if saved.family == wanted.family else saved


def _make_worker(config: GymConfig, design: Design, *, device: str) -> GymWorker:
    path = config.model.path
    weights = read_policy(path)[1] if path else new_actor(config, design)[0].arrays()
    return GymWorker(config.env, design, weights)


def _make_learner(config: GymConfig, design: Design, *, device: str) -> ControlLearner:
    return ControlLearner(config, design)
