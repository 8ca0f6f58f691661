"""Which steps and which episodes to ask for, all from the seed and where each copy stands."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

import numpy as np
import torch

from rlfuse.config import GymConfig, given
from rlfuse.control._environment import variants
from rlfuse.control._records import Chunk, Episode, Position, Stint, Trial
from rlfuse.train import Attempt, State, Summary

Rollout = Callable[[Sequence[Stint | Trial]], list[Any]]
_STINT, _START, _NOISE = range(3)


class GymPlan:
    def __init__(self, config: GymConfig) -> None:
        self._config = config
        self._variants = len(variants(config.env))
        self._positions: list[Position | None] = [None] * (self._variants * config.rollout.envs)
        self._steps = 0
        # The mean return and length of each variant's episodes, from the last step that ended any.
        self._latest: list[list[float] | None] = [None] * self._variants

    def collect(self, rollout: Rollout) -> tuple[list[Chunk], Summary]:
        stints = self._stints()
        chunks: list[Chunk] = rollout(stints)
        self._positions = [chunk.position for chunk in chunks]
        self._steps += sum(stint.steps for stint in stints)
        means = [self._track(v, chunks[v :: self._variants]) for v in range(self._variants)]
        attempts = [
            self._attempt(stint.copy, stint.variant, episode)
            for stint, chunk in zip(stints, chunks, strict=True)
            for episode in chunk.episodes
        ]
        metrics = {
            **_reward_metrics([reward for reward, _ in means]),
            "episode/length": fmean(length for _, length in means),
            "episode/count": len(attempts),
            "env_steps": self._steps,
        }
        return chunks, Summary(metrics=metrics, attempts=attempts)

    def validate(self, rollout: Rollout, samples: int | None = None) -> Summary:
        starts = range(self._config.train.val_episodes * self._variants)
        groups = [start for start in starts for _ in range(samples or 1)]
        trials = [
            Trial(
                variant=start % self._variants,
                # Training's episodes have seeds below 2^31.
                seed=2**31 + self._seed(_START, start // self._variants) % 2**31,
                noise_seed=self._seed(_NOISE, number) if samples else None,
            )
            for number, start in enumerate(groups)
        ]
        episodes: list[Episode] = rollout(trials)
        played = list(zip(groups, trials, episodes, strict=True))
        rewards = [
            fmean(episode.reward for _, trial, episode in played if trial.variant == variant)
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
        if (len(state["positions"]), len(state["latest"])) != (
            len(self._positions),
            self._variants,
        ):
            raise ValueError(
                "the run began with other env.variants or rollout.envs; restore them, or choose a "
                "new run.dir"
            )
        self._steps, self._latest = state["steps"], list(state["latest"])
        self._positions = [
            one and Position(seed=one["seed"], actions=one["actions"].numpy().copy())
            for one in state["positions"]
        ]

    def _stints(self) -> list[Stint]:
        steps, copies = given(self._config.rollout.steps), len(self._positions)
        random_steps = max((self._config.algorithm.random_steps or 0) - self._steps, 0)
        return [
            Stint(
                copy=copy,
                variant=copy % self._variants,
                position=position,
                steps=len(range(copy, steps, copies)),
                random_steps=len(range(copy, random_steps, copies)),
                seed=self._seed(_STINT, self._steps + copy),
            )
            for copy, position in enumerate(self._positions)
        ]

    def _track(self, variant: int, chunks: Sequence[Chunk]) -> list[float]:
        """Until a variant's first episode ends, the running ones stand in."""
        if ended := [episode for chunk in chunks for episode in chunk.episodes]:
            self._latest[variant] = [fmean(e.reward for e in ended), fmean(e.length for e in ended)]
        return self._latest[variant] or [
            fmean(chunk.running_reward for chunk in chunks),
            fmean(len(given(chunk.position).actions) for chunk in chunks),
        ]

    def _seed(self, purpose: int, number: int) -> int:
        sequence = np.random.SeedSequence(self._config.run.seed, spawn_key=(purpose, number))
        return int(sequence.generate_state(1, np.uint64)[0])

    def _attempt(
        self, group: int, variant: int, episode: Episode, seed: int | None = None
    ) -> Attempt:
        env = self._config.env
        name = f"{env.id} {env.variants[variant]}" if env.variants else str(env.id)
        return Attempt(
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
