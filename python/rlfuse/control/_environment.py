"""Make the environments that the `env` keys name."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

import gymnasium as gym

from rlfuse import _user_code
from rlfuse.config import EPISODE_STEPS, GymEnvSection, given
from rlfuse.control._spaces import Actions, States, read_actions, read_states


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


def read_spaces(config: GymEnvSection) -> tuple[States, Actions]:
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


def _has_time_limit(env: Any) -> bool:
    while isinstance(env, gym.Wrapper) and not isinstance(env, gym.wrappers.TimeLimit):
        env = env.env
    return isinstance(env, gym.wrappers.TimeLimit)
