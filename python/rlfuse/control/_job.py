"""The job of a Gymnasium run, and its plan: which steps and which episodes to ask for."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import numpy as np
import torch

from rlfuse import _user_code
from rlfuse.config import GymConfig, GymEnvSection, given
from rlfuse.control._learner import ControlLearner
from rlfuse.control._networks import Actor, PolicySpec, policy_spec, read_policy
from rlfuse.control._off_policy import SacLearner, Td3Learner
from rlfuse.control._ppo import PpoLearner
from rlfuse.control._spaces import Actions, States, read_actions, read_states
from rlfuse.control._worker import (
    EpisodePosition,
    GymEpisode,
    GymWorker,
    StepsRequest,
    StepsResult,
    ValidationRequest,
    make_env,
    variants,
)
from rlfuse.train import ActorLayout, AttemptSummary, Job, State, Summary

_Collect = Callable[[Sequence[StepsRequest | ValidationRequest]], list[Any]]
_STEPS, _START, _NOISE = range(3)  # what a seed is for


def control_job(config: GymConfig, **objects: Any) -> Job[StepsRequest | ValidationRequest, Any]:
    if passed := [name for name, value in objects.items() if value is not None]:
        raise ValueError(f"{passed[0]} is for language models, not for a Gymnasium run")
    _check(config)
    located = _located(config)
    spec = policy_spec(config, *_read_spaces(located.env))
    acting = _saved_spec(located, spec) if located.model.path else spec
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
        make_learner=partial(make_learner, located, spec),
        layout=ActorLayout(workers=config.rollout.workers, worker_gpus=0, learner_gpus=0),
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


def _saved_spec(config: GymConfig, wanted: PolicySpec) -> PolicySpec:
    """Any policy for the same spaces can be evaluated. Only a learner needs the very same spec."""
    saved, _ = read_policy(given(config.model.path))
    if (saved.states, saved.actions) != (wanted.states, wanted.actions):
        raise ValueError(
            f"model.path: {config.model.path} has a policy for {saved.states} and {saved.actions}, "
            f"but {config.env.id} has {wanted.states} and {wanted.actions}"
        )
    return replace(saved, noise=wanted.noise) if saved.family == wanted.family else saved


def _read_spaces(config: GymEnvSection) -> tuple[States, Actions]:
    found = []
    for variant in range(len(variants(config))):
        with closing(make_env(config, variant)) as env:
            found.append((read_states(env.observation_space), read_actions(env.action_space)))
        if found[-1] != found[0]:
            raise ValueError(
                f"env.variants must have the same spaces, but entry {variant} has {found[-1]} "
                f"and entry 0 has {found[0]}"
            )
    return found[0]


def _make_worker(config: GymConfig, spec: PolicySpec, *, device: str) -> GymWorker:
    if config.model.path:
        return GymWorker(config.env, spec, read_policy(config.model.path)[1])
    untrained = Actor(spec, torch.Generator().manual_seed(config.run.seed))
    return GymWorker(config.env, spec, untrained.arrays())


def make_learner(config: GymConfig, spec: PolicySpec, *, device: str = "cpu") -> ControlLearner:
    generator = torch.Generator().manual_seed(config.run.seed)
    actor = Actor(spec, generator)
    if config.model.path:
        actor.load(config.model.path)
    if spec.family == "ppo":
        return PpoLearner(config, actor, generator)
    return (SacLearner if spec.family == "sac" else Td3Learner)(config, actor, generator)


class GymPlan:
    """Each request follows from the seed, and from where its copy of the environment stands."""

    def __init__(self, config: GymConfig) -> None:
        self._config = config
        self._variants = len(variants(config.env))
        self._positions: list[EpisodePosition | None] = [None] * (
            self._variants * config.rollout.envs
        )
        self._steps = 0
        # The mean return and length of each variant's episodes, from the last step that ended any.
        self._latest: list[list[float] | None] = [None] * self._variants

    def collect(self, rollout: _Collect) -> tuple[list[StepsResult], Summary]:
        requests = self._requests()
        results: list[StepsResult] = rollout(requests)
        self._positions = [result.position for result in results]
        self._steps += sum(request.steps for request in requests)
        means = [self._track(v, results[v :: self._variants]) for v in range(self._variants)]
        attempts = [
            self._attempt(request.copy, request.variant, episode)
            for request, result in zip(requests, results, strict=True)
            for episode in result.episodes
        ]
        metrics = {
            **_reward_metrics([reward for reward, _ in means]),
            "episode/length": fmean(length for _, length in means),
            "episode/count": len(attempts),
            "env_steps": self._steps,
        }
        return results, Summary(metrics=metrics, attempts=attempts)

    def validate(self, rollout: _Collect, samples: int | None = None) -> Summary:
        starts = range(self._config.train.val_episodes * self._variants)
        groups = [start for start in starts for _ in range(samples or 1)]
        requests = [
            ValidationRequest(
                variant=start % self._variants,
                # Training's episodes have seeds below 2^31.
                seed=2**31 + self._seed(_START, start // self._variants) % 2**31,
                noise_seed=self._seed(_NOISE, number) if samples else None,
            )
            for number, start in enumerate(groups)
        ]
        episodes: list[GymEpisode] = rollout(requests)
        played = list(zip(groups, requests, episodes, strict=True))
        rewards = [
            fmean(episode.reward for _, request, episode in played if request.variant == variant)
            for variant in range(self._variants)
        ]
        metrics = {
            **_reward_metrics(rewards),
            "reward/std": pstdev(episode.reward for episode in episodes),
            "episode/length": fmean(episode.length for episode in episodes),
        }
        attempts = [self._attempt(g, t.variant, episode, t.seed) for g, t, episode in played]
        return Summary(metrics=metrics, attempts=attempts)

    def state_dict(self) -> State:
        positions = [
            one and {"seed": one.seed, "actions": torch.tensor(one.actions)}
            for one in self._positions
        ]
        return {"steps": self._steps, "positions": positions, "latest": list(self._latest)}

    def load_state_dict(self, state: State) -> None:
        saved = len(state["positions"]), len(state["latest"])
        if saved != (len(self._positions), self._variants):
            raise ValueError(
                "the run began with other env.variants or rollout.envs; restore them, or choose a "
                "new run.dir"
            )
        self._steps, self._latest = state["steps"], list(state["latest"])
        self._positions = [
            one and EpisodePosition(seed=one["seed"], actions=one["actions"].numpy().copy())
            for one in state["positions"]
        ]

    def _requests(self) -> list[StepsRequest]:
        steps, copies = given(self._config.rollout.steps), len(self._positions)
        random_steps = max((self._config.algorithm.random_steps or 0) - self._steps, 0)
        return [
            StepsRequest(
                copy=copy,
                variant=copy % self._variants,
                position=position,
                steps=len(range(copy, steps, copies)),
                random_steps=len(range(copy, random_steps, copies)),
                seed=self._seed(_STEPS, self._steps + copy),
            )
            for copy, position in enumerate(self._positions)
        ]

    def _track(self, variant: int, results: Sequence[StepsResult]) -> list[float]:
        """Until a variant's first episode ends, the running ones stand in."""
        if ended := [episode for result in results for episode in result.episodes]:
            self._latest[variant] = [fmean(e.reward for e in ended), fmean(e.length for e in ended)]
        return self._latest[variant] or [
            fmean(result.running_reward for result in results),
            fmean(len(given(result.position).actions) for result in results),
        ]

    def _seed(self, purpose: int, number: int) -> int:
        sequence = np.random.SeedSequence(self._config.run.seed, spawn_key=(purpose, number))
        return int(sequence.generate_state(1, np.uint64)[0])

    def _attempt(
        self, group: int, variant: int, episode: GymEpisode, seed: int | None = None
    ) -> AttemptSummary:
        env = self._config.env
        name = f"{env.id} {env.variants[variant]}" if env.variants else str(env.id)
        return AttemptSummary(
            group=group,
            reward=episode.reward,
            truncated=episode.truncated,
            prompt=name if seed is None else f"{name}, seed {seed}",
            answer=f"{episode.length} steps",
            origin=name,
        )


def _reward_metrics(by_variant: Sequence[float]) -> Mapping[str, float]:
    if len(by_variant) == 1:
        return {"reward/mean": by_variant[0]}
    each = {f"reward/variant_{number}": reward for number, reward in enumerate(by_variant)}
    return {"reward/mean": fmean(by_variant), "reward/worst": min(by_variant), **each}
