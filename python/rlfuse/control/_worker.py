"""The rollout worker of a Gymnasium environment."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlfuse import _user_code
from rlfuse.config import GymEnvSection
from rlfuse.control._environment import make_env
from rlfuse.control._policy import Design, Policy, choose, random_action
from rlfuse.control._records import Chunk, Episode, Position, Stint, Transitions, Trial
from rlfuse.control._spaces import read_reward


class _Game:
    """A live environment, and the episode that it is in."""

    def __init__(self, env: Any, design: Design) -> None:
        self.env, self._design = env, design
        self.over = True

    def begin(self, seed: int) -> None:
        observation, _ = self.env.reset(seed=seed)
        self.state = self._design.states.encode(observation, "an observation")
        self._seed, self.reward, self.over = seed, 0.0, False
        self._actions: list[np.ndarray] = []

    def step(self, action: np.ndarray) -> float:
        observation, reward, terminated, truncated, _ = self.env.step(
            self._design.actions.decode(action)
        )
        reward = read_reward(reward)
        self.state = self._design.states.encode(observation, "an observation")
        self._actions.append(action)
        self.reward += reward
        self.terminated, self.over = bool(terminated), bool(terminated or truncated)
        return reward

    def episode(self) -> Episode:
        return Episode(reward=self.reward, length=len(self._actions), truncated=not self.terminated)

    def position(self) -> Position | None:
        return None if self.over else Position(seed=self._seed, actions=np.array(self._actions))

    def go_to(self, position: Position | None) -> None:
        if position is None:
            self.over = True
        elif position != self.position():
            self.begin(position.seed)
            for action in position.actions:
                if not self.over:  # an environment that ignores its seed may end sooner
                    self.step(action)


class GymWorker:
    """Live environments are only a cache: a request says where its episode stands."""

    def __init__(
        self, env: GymEnvSection, design: Design, weights: Mapping[str, np.ndarray]
    ) -> None:
        self._env, self._design = env, design
        self._games: dict[tuple[int | None, int], _Game] = {}
        self.load_weights(weights)

    def rollout(self, requests: Sequence[Stint | Trial]) -> list[Any]:
        try:
            return [self._play(r) if isinstance(r, Stint) else self._try(r) for r in requests]
        except Exception as error:
            self.close()  # an episode may be half a step from where it seems to be
            raise ValueError(f"{self._env.id}: {_user_code.describe_error(error)}") from error

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        self._policy = Policy(self._design, weights)

    def sleep(self) -> None:
        """It holds no GPU memory."""

    def close(self) -> None:
        while self._games:
            self._games.popitem()[1].env.close()

    def _game(self, copy: int | None, variant: int) -> _Game:
        if (copy, variant) not in self._games:
            self._games[copy, variant] = _Game(make_env(self._env, variant), self._design)
        return self._games[copy, variant]

    def _play(self, stint: Stint) -> Chunk:
        game, rng = self._game(stint.copy, stint.variant), np.random.default_rng(stint.seed)
        game.go_to(stint.position)
        rows, episodes = [], []
        for number in range(stint.steps):
            if game.over:
                game.begin(int(rng.integers(2**31)))
            state = game.state
            if number < stint.random_steps:
                action = random_action(self._design.actions, rng)
            else:
                action = choose(self._policy, state, rng)
            reward = game.step(action)
            rows.append((state, action, reward, game.state, game.terminated, game.over))
            if game.over:
                episodes.append(game.episode())
        return Chunk(
            group=str(stint.variant),
            transitions=Transitions.stack(rows),
            returns=tuple(episode.reward for episode in episodes),
            episodes=tuple(episodes),
            position=game.position(),
            running_reward=game.reward,
        )

    def _try(self, trial: Trial) -> Episode:
        game = self._game(None, trial.variant)
        rng = None if trial.noise_seed is None else np.random.default_rng(trial.noise_seed)
        game.begin(trial.seed)
        while not game.over:
            game.step(choose(self._policy, game.state, rng))
        return game.episode()
