"""The rollout worker of a Gymnasium run: what it is asked, its environments, and its results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from rlfuse import _user_code
from rlfuse.config import EPISODE_STEPS, GymEnvSection, given
from rlfuse.control._networks import Policy, PolicySpec, choose, random_action
from rlfuse.control._spaces import Experience, Transitions, read_reward


@dataclass(frozen=True, kw_only=True)
class GymEpisode:
    reward: float  # the undiscounted return
    length: int
    truncated: bool


@dataclass(frozen=True, kw_only=True)
class EpisodePosition:
    """All that rebuilds a running episode."""

    seed: int
    actions: np.ndarray  # so far

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, EpisodePosition)
            and self.seed == other.seed
            and np.array_equal(self.actions, other.actions)
        )


@dataclass(frozen=True, kw_only=True)
class StepsRequest:
    """Asks for the next steps of one copy of the environment. The result is a `StepsResult`."""

    copy: int
    variant: int
    position: EpisodePosition | None  # None begins an episode
    steps: int
    random_steps: int  # the first of them ignore the policy
    seed: int


@dataclass(frozen=True, kw_only=True)
class StepsResult(Experience):
    episodes: tuple[GymEpisode, ...]
    position: EpisodePosition | None
    running_reward: float  # of the unfinished episode


@dataclass(frozen=True, kw_only=True)
class ValidationRequest:
    """Asks for a whole episode. The result is a `GymEpisode`."""

    variant: int
    seed: int
    noise_seed: int | None  # None acts greedily


class GymWorker:
    """Live environments are only a cache: a request says where its episode stands."""

    def __init__(
        self, env: GymEnvSection, spec: PolicySpec, weights: Mapping[str, np.ndarray]
    ) -> None:
        self._env, self._spec = env, spec
        self._running: dict[tuple[int | None, int], _RunningEnv] = {}
        self.load_weights(weights)

    def rollout(self, requests: Sequence[StepsRequest | ValidationRequest]) -> list[Any]:
        try:
            return [
                self._take_steps(r) if isinstance(r, StepsRequest) else self._run_episode(r)
                for r in requests
            ]
        except Exception as error:
            self.close()  # an episode may be half a step from where it seems to be
            raise ValueError(f"{self._env.id}: {_user_code.describe_error(error)}") from error

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        self._policy = Policy(self._spec, weights)

    def sleep(self) -> None:
        """It holds no GPU memory."""

    def close(self) -> None:
        while self._running:
            self._running.popitem()[1].env.close()

    def _running_env(self, copy: int | None, variant: int) -> "_RunningEnv":
        if (copy, variant) not in self._running:
            self._running[copy, variant] = _RunningEnv(make_env(self._env, variant), self._spec)
        return self._running[copy, variant]

    def _take_steps(self, request: StepsRequest) -> StepsResult:
        running, rng = (
            self._running_env(request.copy, request.variant),
            np.random.default_rng(request.seed),
        )
        running.go_to(request.position)
        rows, episodes = [], []
        for number in range(request.steps):
            if running.over:
                running.begin(int(rng.integers(2**31)))
            state = running.state
            if number < request.random_steps:
                action = random_action(self._spec.actions, rng)
            else:
                action = choose(self._policy, state, rng)
            reward = running.step(action)
            rows.append((state, action, reward, running.state, running.terminated, running.over))
            if running.over:
                episodes.append(running.episode())
        return StepsResult(
            group=str(request.variant),
            transitions=Transitions.stack(rows),
            returns=tuple(episode.reward for episode in episodes),
            episodes=tuple(episodes),
            position=running.position(),
            running_reward=running.reward,
        )

    def _run_episode(self, request: ValidationRequest) -> GymEpisode:
        running = self._running_env(None, request.variant)
        rng = None if request.noise_seed is None else np.random.default_rng(request.noise_seed)
        running.begin(request.seed)
        while not running.over:
            running.step(choose(self._policy, running.state, rng))
        return running.episode()


class _RunningEnv:
    """A live environment, and the episode that it is in."""

    def __init__(self, env: Any, spec: PolicySpec) -> None:
        self.env, self._spec = env, spec
        self.over = True

    def begin(self, seed: int) -> None:
        observation, _ = self.env.reset(seed=seed)
        self.state = self._spec.states.encode(observation, "an observation")
        self._seed, self.reward, self.over = seed, 0.0, False
        self._actions: list[np.ndarray] = []

    def step(self, action: np.ndarray) -> float:
        observation, reward, terminated, truncated, _ = self.env.step(
            self._spec.actions.decode(action)
        )
        reward = read_reward(reward)
        self.state = self._spec.states.encode(observation, "an observation")
        self._actions.append(action)
        self.reward += reward
        self.terminated, self.over = bool(terminated), bool(terminated or truncated)
        return reward

    def episode(self) -> GymEpisode:
        return GymEpisode(
            reward=self.reward, length=len(self._actions), truncated=not self.terminated
        )

    def position(self) -> EpisodePosition | None:
        return (
            None if self.over else EpisodePosition(seed=self._seed, actions=np.array(self._actions))
        )

    def go_to(self, position: EpisodePosition | None) -> None:
        if position is None:
            self.over = True
        elif position != self.position():
            self.begin(position.seed)
            for action in position.actions:
                if not self.over:  # an environment that ignores its seed may end sooner
                    self.step(action)


def variants(config: GymEnvSection) -> list[Mapping[str, Any]]:
    return [{**config.kwargs, **variant} for variant in config.variants or [{}]]


def make_env(config: GymEnvSection, variant: int) -> Any:
    """It always has a time limit, so that a validation ends and an episode can be rebuilt."""
    name, limit = given(config.id), config.max_episode_steps
    arguments = variants(config)[variant]
    factory = _user_code.load(name, "environment") if _user_code.is_spec(name) else None
    try:
        if factory is None:
            env = gym.make(name, max_episode_steps=limit, **arguments)
        else:
            env = factory(**arguments)
    except Exception as error:
        raise ValueError(f"env.id: can't make {name}: {type(error).__name__}: {error}") from error
    if not isinstance(env, gym.Env):
        raise ValueError(f"env.id: {name} must return a gymnasium.Env, got {type(env).__name__}")
    if not _has_time_limit(env) or (factory and limit):
        env = gym.wrappers.TimeLimit(env, limit or EPISODE_STEPS)
    return env


def _has_time_limit(env: Any) -> bool:
    while isinstance(env, gym.Wrapper) and not isinstance(env, gym.wrappers.TimeLimit):
        env = env.env
    return isinstance(env, gym.wrappers.TimeLimit)
